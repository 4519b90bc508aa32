"""The planner's choices and its cost model, with no process group."""

import subprocess
import sys
from collections import Counter
from dataclasses import replace

import pytest

import usp
from usp.kernels import KERNELS
from usp.layout import Grid
from usp.planner import Link, choice, price
from usp.planner.costs import fetched
from usp.planner.hardware import CAPABILITIES
from usp.planner.presets import H100, PRESETS
from usp.planner.timeline import ComputeCost, LinkTime, StageCost, Timeline, TransferCost, WaveCost
from usp.planner.traffic import Traffic
from usp.schedule.attention import PIPELINE_LIMITS, make_schedule
from usp.schedule.waves import wave_steps

K = 1024
LLAMA = {"num_heads": 32, "num_kv_heads": 8}
PACK = [40000, 9000, 300, 12000, 0, 77, 5000, 2100, 800, 15000]

# LoongTrain (arXiv 2406.18485, table 4): ms at U = 1 to 32, by K/V heads and tokens.
LOONGTRAIN = {
    (32, 128 * K): [296.4, 273.6, 137.0, 72.2, 58.4, 60.8],
    (32, 512 * K): [1210, 1106, 708.1, 658.3, 671.9, 684.9],
    (8, 128 * K): [86.0, 75.4, 55.4, 52.1, 55.8, 60.8],
    (8, 1024 * K): [2681, 2607, 2559, 2494, 2530, 2579],
}
# USP (arXiv 2405.07719, table 3): forward iterations a second at U = 1 to 8, by tokens.
USP = {8 * K: [361.969, 454.93, 152.189, 57.098], 128 * K: [5.186, 5.476, 4.235, 2.586]}


def by_grid(plan):
    return {candidate.grid: candidate for candidate in plan.candidates}


@pytest.mark.parametrize(("kv_heads", "tokens"), LOONGTRAIN)
def test_choice_on_loongtrain_cluster(kv_heads, tokens):
    cluster, times = usp.Cluster.of("a100", network_gbit=800), LOONGTRAIN[kv_heads, tokens]
    plan = usp.plan(world_size=64, num_heads=32, num_kv_heads=kv_heads, seq_len=tokens, cluster=cluster)
    as_published = choice.best([c for c in plan.candidates if not c.grid.ring_inner], cluster)
    for candidate in (plan.chosen, as_published):
        assert times[candidate.grid.ulysses.bit_length() - 1] <= 1.1 * min(times)


@pytest.mark.parametrize("tokens", USP)
def test_choice_on_pcie(tokens):
    plan = usp.plan(world_size=8, **LLAMA, seq_len=tokens, training=False, cluster="l20-pcie")
    assert not plan.ring_inner
    assert 1.1 * USP[tokens][plan.ulysses_degree.bit_length() - 1] >= max(USP[tokens])


def test_weighs_every_mesh():
    plan = usp.plan(world_size=24, num_heads=10, num_kv_heads=5)
    plain = {Grid(u, 24 // u) for u in (1, 2, 3, 4, 6, 8)}
    assert by_grid(plan).keys() == plain | {replace(grid, ring_inner=True) for grid in plain if grid.ulysses > 1}
    assert plan.largest_ulysses.grid == Grid(2, 12)
    assert not any(c.grid.ring_inner for c in usp.plan(world_size=8, num_heads=8).candidates)


def test_idle_heads_cost_time():
    plan = usp.plan(world_size=8, num_heads=28, num_kv_heads=4, seq_len=512 * K)
    meshes = by_grid(plan)
    assert meshes[Grid(8, 1)].compute_time / meshes[Grid(4, 2)].compute_time == pytest.approx(32 / 28, rel=0.04)
    assert plan.ulysses_degree < 8


def test_slow_network_carries_the_lighter_axis():
    options = {"world_size": 16, "num_heads": 32, "seq_len": 64 * K, "cluster": "h100-ethernet"}
    few = usp.plan(**options, num_kv_heads=2)
    assert few.ring_degree > 1 and not few.ring_inner
    many = usp.plan(**options | {"world_size": 64}, num_kv_heads=32)
    assert many.ring_inner and many.ring_degree <= 8


@pytest.mark.parametrize("work", [{"seq_len": [2 * K] * 64}, {"seq_len": 128 * K, "window_size": (127, 0)}])
def test_local_work_takes_the_ring(work):
    assert usp.plan(world_size=8, **LLAMA, cluster="a100-pcie", **work).ulysses_degree == 1


def test_memory_rules_out_a_mesh():
    options = {"world_size": 8, **LLAMA, "seq_len": 1024 * K}
    free = usp.plan(**options)

    def with_memory(size):
        return usp.plan(**options, cluster=replace(free.cluster, device=replace(H100, memory_gb=size / 1e9)))

    assert with_memory(free.chosen.device_bytes - 1e6).chosen.device_bytes < free.chosen.device_bytes
    assert "No mesh fits" in with_memory(1e6).reason
    assert not with_memory(min(c.memory_bytes for c in free.candidates) + 1e6).fits


def test_a_tie_says_which_mesh_to_take_and_how_to_be_sure():
    plan = usp.plan(world_size=2, num_heads=32, num_kv_heads=8, seq_len=2**19)
    (rival,) = (c for c in plan.candidates if c is not plan.chosen)
    assert rival.time == pytest.approx(plan.chosen.time, rel=0.03) and plan.chosen.transfer_time < rival.transfer_time
    assert all(part in plan.reason for part in (f"ties with {rival.label}", f"Take {plan.chosen.label}:", "time a few"))


def test_nccl_buffers_are_near_those_reported_for_a_node():
    """In NVIDIA/nccl#1685, the first all-to-all of 8 H100s took 4.34 - 1.06 GB, with 32 channels for each peer."""
    meshes = by_grid(usp.plan(world_size=8, num_heads=8))
    assert meshes[Grid(8, 1)].nccl_bytes == meshes[Grid(1, 8)].nccl_bytes == pytest.approx(3.28e9, rel=0.15)


@pytest.mark.parametrize(
    ("preset", "grid", "mib"),
    [
        ("h100", Grid(1, 1), 0),
        ("h100", Grid(4, 2), (3 + 1) * 32 * 12),
        ("h100", Grid(8, 64), 7 * 32 * 12 + 128),
        ("h100", Grid(2, 8, True), 7 * 32 * 12 + 128),
        ("h100", Grid(1, 64), 7 * 2 * 12 + 128),
        ("h800", Grid(8, 1), 7 * 16 * 12),
        ("h100-pcie", Grid(8, 1), 7 * 2 * 12),
        ("cpu", Grid(2, 8), 0),
    ],
)
def test_nccl_buffers_follow_the_peers_and_their_links(preset, grid, mib):
    assert by_grid(usp.plan(world_size=grid.size, num_heads=8, cluster=preset))[grid].nccl_bytes == mib << 20


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize(
    ("size", "work"),
    [(1, {}), (7, {"seq_len": 3}), (12, {"seq_len": PACK, "causal": False}), (16, {"window_size": (500, 9)})],
)
def test_times_are_consistent(preset, size, work):
    plan = usp.plan(world_size=size, num_heads=12, num_kv_heads=3, cluster=preset, **work)
    for c in plan.candidates:
        assert 0 < c.compute_time <= c.time <= (c.compute_time + c.transfer_time) * (1 + 1e-9)
        assert (c.transfer_time > 0) == (c.sent_bytes > 0)
    assert plan.chosen.time <= choice.TIE * min(c.time for c in plan.candidates)
    assert "\n" not in str(plan) and plan.chosen.label in plan.reason


@pytest.mark.parametrize("grid", [Grid(1, 12), Grid(3, 4), Grid(2, 6, True), Grid(4, 3, True), Grid(6, 2)])
def test_link_loads_are_those_of_the_schedules(grid):
    links = Link("own", 1, 1, 1), Link("node", 4, 1, 1)
    cluster = usp.Cluster("test", H100, 4, links)
    work = usp.plan(world_size=12, num_heads=14, num_kv_heads=2, seq_len=PACK, cluster=cluster).workload
    pricing = price.Pricing(work, cluster, grid.ulysses, grid.ring)
    traffic = Traffic(pricing.pattern, grid, links, range(12), alike=False)
    widths = fetched(pricing.passes[0].stages[0], pricing.shape)
    schedules = [
        make_schedule(
            pricing.pattern, pricing.shape, r * grid.ulysses, CAPABILITIES["flash4"], PIPELINE_LIMITS["cuda"], False
        ).ring
        for r in range(grid.ring)
    ]

    def busiest(messages):
        for link in links:
            loads = Counter()
            for source, target, size in messages:
                if source // link.ranks != target // link.ranks:
                    loads.update({("out", source // link.ranks): size, ("in", target // link.ranks): size})
            yield max(loads.values(), default=0) / 1e9

    cells = [(r, u) for r in range(grid.ring) for u in range(grid.ulysses)]
    for i, steps in enumerate(wave_steps(grid.ring, len(schedules[0].waves))):
        sends = [
            (grid.rank(r, u), grid.rank(peer, u), (rows.stop - rows.start) * widths[u])
            for r, u in cells
            for peer, rows in schedules[r].waves[i].sends
        ]
        assert traffic.wave(steps, widths).links == pytest.approx(list(busiest(sends)))
    counts = pricing.pattern.queries.counts
    sends = [
        (grid.rank(r, u), grid.rank(r, v), counts[r * grid.ulysses + u] * widths[v])
        for r, u in cells
        for v in range(grid.ulysses)
    ]
    assert traffic.exchange(widths).links == pytest.approx(list(busiest(sends)), rel=1e-3)


@pytest.mark.parametrize("preset", ["h100", "a100-ethernet"])
def test_sampling_a_long_ring_changes_little(preset, monkeypatch):
    options = {"world_size": 64, "num_heads": 32, "seq_len": 512 * K, "cluster": preset}
    sampled = usp.plan(**options)
    monkeypatch.setattr(price, "LONG_RING", 64)
    monkeypatch.setitem(price.SAMPLED_RANK_STEPS, "dense", 64 * 64)
    monkeypatch.setattr(choice, "_choose", choice._choose.__wrapped__)
    for rough, full in zip(sampled.candidates, usp.plan(**options).candidates, strict=True):
        assert rough.time == pytest.approx(full.time, rel=0.1), rough.label
        assert rough.sent_bytes == full.sent_bytes


@pytest.mark.parametrize(("transfer", "expected"), [(0.5, 0.5 + 4 + 0.5), (2, 8 * 2)])
def test_pipeline_exposes_its_ends_or_waits_for_the_link(transfer, expected):
    exchange = TransferCost(trip=LinkTime((transfer,), 1e-9))
    stage = StageCost(exchange, ComputeCost(1), [WaveCost(TransferCost(), ComputeCost(), TransferCost())], exchange)
    assert Timeline(H100, free_links=False).run([stage] * 4, 0, False, 1) == pytest.approx(expected)
    assert Timeline(H100, free_links=True).run([stage] * 4, 0, False, 1) == 4


def test_forms_are_those_of_the_kernels():
    assert {name: kernel.capabilities for name, kernel in KERNELS.items()} == CAPABILITIES


def test_planning_does_not_import_torch():
    code = "import sys, usp.cli; usp.cli.main(); sys.exit('torch' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", code, "plan", "--world-size=8", "--num-heads=8"], capture_output=True)
    assert done.returncode == 0 and b"chosen" in done.stdout


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"world_size": 0}, ValueError, "world_size must be at least 1"),
        ({"num_heads": 8.0}, TypeError, "num_heads must be an integer"),
        ({"num_kv_heads": 3}, ValueError, "must divide"),
        ({"seq_len": "128k"}, TypeError, "seq_len must be an integer"),
        ({"seq_len": [0, 0]}, ValueError, "no tokens"),
        ({"seq_len": [5, -1]}, ValueError, "at least 0"),
        ({"window_size": 4096}, TypeError, r"\(left, right\)"),
        ({"causal": "no"}, TypeError, "True or False"),
        ({"cluster": "h1000"}, ValueError, "presets h100"),
        ({"cluster": 8}, TypeError, "usp.Cluster"),
    ],
)
def test_bad_requests(options, error, message):
    with pytest.raises(error, match=message):
        usp.plan(**{"world_size": 8, "num_heads": 8} | options)
