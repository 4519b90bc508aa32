"""What is compiled up front covers every kernel call that new packs bring."""

import random
from functools import partial
from itertools import product
from unittest import mock

import pytest
import torch
from test_kernels import excuse

from usp import USPAttention
from usp.attention import warm_up
from usp.attention.history import CallHistory
from usp.attention.preparation import check_call
from usp.kernels import KERNELS
from usp.kernels.base import ScoreOptions
from usp.kernels.flash4 import MANY_SEGMENTS, Flash4
from usp.layout import Grid
from usp.layout.placement import balanced_placement
from usp.schedule.attention import PIPELINE_LIMITS, AttentionShape, make_schedule
from usp.schedule.kernel_calls import KernelCall
from usp.schedule.mask import CAUSAL, Mask
from usp.schedule.waves import AttentionPattern
from usp.tools.verify import Case, differentiate, error, reference


def kind_of(ratio, window, segments):
    """As FlashAttention-4's compile key tells calls apart."""
    sides = "causal" if window == CAUSAL else tuple(side >= 0 for side in window)
    return ratio, sides, (segments > 1) + (segments >= MANY_SEGMENTS)


def pack(rng, room):
    lengths, mean = [], rng.choice([5, 6.4, 7.5, 11])
    while room:
        lengths.append(min(room, 1 + int(rng.lognormvariate(mean, 1.9))))
        room -= lengths[-1]
    return tuple(lengths)


@pytest.mark.parametrize("window", [CAUSAL, (4095, 0)])
@pytest.mark.parametrize("degrees", [(8, 1), (2, 4), (1, 8)])
def test_variants_cover_the_calls_of_new_packs(degrees, window):
    grid, rng = Grid(*degrees), random.Random(0)
    for shape, _ in product((AttentionShape(1, *heads, 128, 128, 2) for heads in ((32, 8), (28, 4))), range(12)):
        placement, rank = balanced_placement(pack(rng, rng.choice([32, 128, 512]) << 10), grid), rng.randrange(8)
        pattern = AttentionPattern(placement, placement, Mask(*(x if x < placement.longest else -1 for x in window)))
        u = grid.coordinates(rank)[1]
        compiled = {kind_of(*each) for each in warm_up.variants(shape, window, grid, u, packed=True)}
        for backward in (False, True):
            schedule = make_schedule(pattern, shape, rank, Flash4.capabilities, PIPELINE_LIMITS["cuda"], backward)
            calls = [*schedule.ring.local, *(call for wave in schedule.ring.waves for call in wave.calls)]
            ratios = {len(stage[u].q) // len(stage[u].kv) for stage in schedule.stages if stage[u].q}
            assert {kind_of(n, call.window, len(call.cu_seqlens_q) - 1) for n in ratios for call in calls} <= compiled


def test_warming_up_runs_and_draws_no_random_number():
    q, k, state = torch.zeros(1, 9, 4, 8), torch.zeros(1, 9, 2, 8), torch.get_rng_state()
    call = check_call(q, k, k, (True, (2**40, 0), None, 0.0, 0.0), None, None, "tiled", packed=True)
    warm_up.warm_up(call, KERNELS["tiled"], Grid(1, 2), 0, packed=True, backward=True)
    for segments in (1, 2, MANY_SEGMENTS):
        warm_up.run_variant(call, KERNELS["tiled"], warm_up.Variant(2, call.window, segments), backward=True)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    "batches, warmed",
    [
        ("PPPP", ["", "", "P", ""]),
        ("PSPS", ["", "", "PS", ""]),
        ("PPSP", ["", "", "PS", ""]),
        ("SSSP", ["", "", "S", "P"]),
    ],
)
def test_packs_and_single_documents_count_together_towards_the_warm_up(batches, warmed):
    history = CallHistory(3)
    for number, (call, expected) in enumerate(zip(batches, warmed, strict=True)):
        assert history.note(str(number), call, "training") == set(expected)
        assert history.note(str(number), call, "training") == set()  # the next layer
    assert history.note("another", "E", "evaluation") == set()


def test_a_short_dense_backward_of_flash4_goes_as_a_packed_one():
    def backward(q, k, v, out, dout, lse, cu_seqlens_q, cu_seqlens_k, dq, dk, dv, **options):
        assert (q.ndim, lse.shape, cu_seqlens_q.tolist(), cu_seqlens_k.tolist()) == (3, (4, 9), [0, 9], [0, 300])
        return dq.fill_(1), torch.zeros_like(k), torch.zeros_like(v)

    q, k, lse = torch.zeros(1, 9, 4, 8), torch.zeros(1, 300, 2, 8), torch.zeros(1, 4, 9)
    call, dq = KernelCall(slice(0, 9), slice(0, 300), (0, 9), (0, 300), 9, 300, CAUSAL, 0, False), q.clone()
    with mock.patch("usp.kernels.flash4._interface", lambda: mock.Mock(_flash_attn_bwd=backward)):
        grads = Flash4().backward(q, q, k, k, q, lse, call, ScoreOptions(1.0), (dq, None, None))
    assert [grad.shape for grad in grads] == [q.shape, k.shape, k.shape] and dq.all()


@pytest.mark.gpu
def test_after_the_third_pack_flash4_compiles_nothing():
    if reason := excuse("flash4"):
        pytest.skip(reason)
    from flash_attn.cute import interface

    def compiled():
        caches = [x.compile_cache for x in vars(interface).values() if hasattr(x, "compile_cache")]
        return sum(len(cache.cache) for cache in caches)

    def run(lengths):
        case = Case(lengths, heads=4, kv_heads=2, dim=64, dtype=torch.bfloat16)
        inputs, layout = case.inputs(torch.device("cuda")), attn.layout(lengths)
        results = differentiate(partial(attn, layout=layout), case, list(map(layout.shard, inputs)))
        truths = differentiate(partial(reference, lengths=lengths), case, [x.double() for x in inputs])
        assert all(error(x, layout.shard(truth), 2) < 0.02 for x, truth in zip(results, truths, strict=True))

    attn = USPAttention(kernel="flash4")
    for extra in range(3):
        run((700, 300 + extra))
    before = compiled()
    for lengths in ((1500,), (64,), (128,), (3,) * 400, (2, 900, 1)):
        run(lengths)
    assert before and compiled() == before
