"""The commands, the examples and the manual's snippets, as users run them."""

import contextlib
import io
import json
import re
import runpy
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from manual import ROOT, anchors, blocks, prose
from ranks import run_ranks

import usp
from usp import cli
from usp.kernels.cpu import CpuFlash
from usp.runtime.ring import Ring
from usp.tools.bench import links
from usp.tools.bench.replay import replayed


def output_of(function, *argv):
    with mock.patch.object(sys, "argv", list(argv)), contextlib.redirect_stdout(io.StringIO()) as out:
        try:
            function()
        except SystemExit as stop:
            print(f"exit: {stop.code}")
    return out.getvalue()


def usp_command(*argv):
    return output_of(cli.main, "usp", *argv)


def example(name, *argv):
    return output_of(lambda: runpy.run_path(str(ROOT / "examples" / name), run_name="__main__"), name, *argv)


def check_and_its_cuts(*arguments):
    """The output, and for each pass its degrees, whether it is backward, its head groups and its waves."""
    cuts, real = set(), Ring.__init__

    def noting(ring, groups, schedule, shape, kernel, backward):
        cuts.add((groups.grid.ulysses, groups.grid.ring, backward, len(schedule.stages), len(schedule.ring.waves)))
        real(ring, groups, schedule, shape, kernel, backward)

    with mock.patch.object(Ring, "__init__", noting):
        return usp_command("check", *arguments), cuts


def test_check():
    text, cuts = run_ranks(4, check_and_its_cuts, "--cpu", "--seq-len", "101", init=False)[0]
    assert text.count(" ok\n") == 24 and "2 × 2" in text and text.endswith("match unsharded attention.\n")
    for ulysses, ring, waves in ((1, 4, 2), (2, 2, 1), (4, 1, 0)):
        for backward in (False, True):
            assert any(cut[:3] == (ulysses, ring, backward) and cut[3] > 1 and cut[4] >= waves for cut in cuts), cuts


def test_check_of_the_recurrences():
    arguments = "--cpu", "--seq-len", "101", "--head-dim", "8", "--recurrent", "--ring-degree", "2"
    text = run_ranks(2, usp_command, "check", *arguments, init=False)[0]
    assert text.count(" ok\n") == 12 and re.search(r"chunk_kda +torch", text)


@pytest.mark.gpu
def test_check_over_nccl():
    text, cuts = run_ranks(3, check_and_its_cuts, backend="nccl", init=False)[0]
    assert text.count(" ok\n") == 16 and "on cuda" in text and text.endswith("match unsharded attention.\n"), text
    assert any(groups > 1 and waves > 1 for *_, groups, waves in cuts), cuts


def test_check_finds_a_wrong_gradient():
    real = CpuFlash.launch_backward
    with mock.patch.object(CpuFlash, "launch_backward", lambda *args: [grad * 1.001 for grad in real(*args)]):
        text = usp_command("check", "--cpu", "--seq-len", "50")
    assert "6 cases FAILED" in text and text.endswith("exit: 1\n")


def test_bench_on_real_ranks(tmp_path):
    arguments = ["--cpu", "--tokens", "64", "--workloads", "window4096-128k", "--json", str(tmp_path / "out.json")]
    run_ranks(2, usp_command, "bench", *arguments, "--libraries", "usp", "ring-flash-attn", "yunchang", init=False)
    (work,) = json.loads((tmp_path / "out.json").read_text())["workloads"]
    # A zigzag ring applies the window to each block, and not to the sequence.
    assert {(row["library"], row["variant"]) for row in work["wrong"]} == {
        ("yunchang", "zigzag"),
        ("ring-flash-attn", "zigzag"),
    }
    sent = {(row["library"], row["grid"]["ring"]): row["sent_bytes"] for row in work["rows"]}
    # A window of one key needs one row from the other rank: forward, backward, and its gradient.
    assert sent["usp", 2] == 3 * 8 * 2 * 128 * 2
    assert sent["ring-flash-attn", 2] == 32 * sent["usp", 2]


def test_bench_as_a_replay():
    arguments = ["--cpu", "--tokens", "128", "--workloads", "packed-128k", "--libraries", "usp", "--no-check"]
    (text,) = run_ranks(1, replay, *arguments, "--ulysses-degrees", "4", init=False)
    assert "mode: replay" in text and re.search(r"4 × 2 +usp +tiled", text)
    assert "would take hours" in usp_command("bench", "--cpu")


def test_bench_of_a_recurrence():
    (text,) = run_ranks(
        1, replay, "--cpu", "--tokens", "32", "--ranks", "2", "--workloads", "delta-dense-128k", init=False
    )
    assert re.search(r"1 × 2 +usp +\d", text) and "all-to-all over heads" in text


def transfers_over_timed_links():
    """Rank 9 of 16, on a clock that only sleep moves."""
    clock = [0.0]
    time = SimpleNamespace(perf_counter=lambda: clock[0], sleep=lambda seconds: clock.append(clock.pop() + seconds))
    x, ends = torch.zeros(16, 250), []  # 1,000 bytes a row
    with mock.patch.object(links, "time", time), replayed(16, 9, links.LinkRates(node=1e-6, network=1e-7)):
        first, second = (dist.all_to_all_single(x, x, async_op=True) for _ in range(2))
        (third,) = dist.batch_isend_irecv([dist.P2POp(dist.isend, x[0], 8), dist.P2POp(dist.irecv, x[:2], 10)])
        for request in (third, first, second):
            request.wait()
            ends.append(clock[0])
    return ends


def test_a_replays_links_queue_their_transfers():
    # An all-to-all takes 7 s in the node, and 80 s on the network beside that.
    assert run_ranks(1, transfers_over_timed_links, init=False)[0] == pytest.approx([16, 80, 160], abs=0.01)


def replay(*argv):
    with mock.patch.dict("os.environ", clear=True):
        return usp_command("bench", *argv)


def test_attention_example():
    alone, sharded = (run_ranks(ranks, example, "attention.py", init=False)[0] for ranks in (1, 4))
    assert "of 2130 tokens" in sharded and alone.splitlines()[1] == sharded.splitlines()[1]


def test_wan_example():
    pytest.importorskip("diffusers").WanPipeline  # noqa: B018  (imported once, and not by each rank)
    alone, sharded = (run_ranks(ranks, example, "wan.py", "--steps", "2", init=False)[0] for ranks in (1, 3))
    figures = [[float(x) for x in re.findall(r"\d\.\d+", text)] for text in (alone, sharded)]
    assert "exit" not in sharded and len(figures[0]) == 3  # two losses, and the sample's deviation
    assert figures[1] == pytest.approx(figures[0], abs=2e-5)


def snippets(page, **names):
    """A page's Python blocks are one program."""
    exec("\n".join(blocks(page)), names or {})


@pytest.mark.parametrize("page", ["README.md", "docs/interface.md", "docs/recurrent.md", "docs/masks.md"])
def test_snippets(page):
    run_ranks(4, snippets, page, init=False)


def test_the_planners_snippet(capsys):
    with replayed(16, 0):
        snippets("docs/planner.md", usp=usp)
    assert "ulysses_degree" in capsys.readouterr().out


def test_links_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name} links to {path}"
            assert not anchor or anchor in anchors(target), f"{page.name} links to {path}#{anchor}"


def test_the_readme_lists_every_page_and_the_source_names_no_other():
    pages = {f"docs/{page.name}" for page in ROOT.glob("docs/*.md")}
    assert pages == set(re.findall(r"^\| \[.*?\]\((docs/.*?)\)", (ROOT / "README.md").read_text(), re.MULTILINE))
    for source in ROOT.glob("usp/**/*.py"):
        assert set(re.findall(r"docs/[\w-]+\.md", source.read_text())) <= pages, source


def losses_of_own_model(ranks, *argv, backend="gloo"):
    text = run_ranks(ranks, example, "own_model.py", "--steps", "3", *argv, backend=backend, init=False)[0]
    return [float(loss) for loss in re.findall(r"loss ([\d.]+)", text)]


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_own_model_under_fsdp_tensor_parallelism_selective_checkpointing_and_compile(backend):
    expected = losses_of_own_model(1, "--backend", "eager")
    assert len(expected) == 3 and expected[2] < expected[0] - 0.5
    assert losses_of_own_model(4, "--tensor-parallel", "2", "--backend", backend) == pytest.approx(expected, rel=1e-5)
