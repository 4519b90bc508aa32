"""Profiler ranges, and the counts behind `log_statistics`."""

import re
import time
from unittest import mock

import torch
import torch.distributed as dist
from cases import CUTS, cut
from manual import ROOT
from ranks import run_ranks

import usp
from usp.attention.preparation import check_call
from usp.attention.warm_up import warm_up
from usp.distributed.meter import metered
from usp.hf.models.ahead import work_ahead
from usp.layout import Grid
from usp.tools.bench.replay import counted


def step(attn, lengths, heads=(6, 2, 2)):
    layout = attn.layout(lengths)
    torch.manual_seed(0)
    inputs = [layout.shard(torch.randn(1, sum(lengths), n, 8)).requires_grad_() for n in heads]
    attn(*inputs, layout=layout, causal=True).square().sum().backward()
    return [x.grad for x in inputs]


def profiled():
    attn = usp.USPAttention(2, 2)
    with torch.profiler.profile() as profile:
        watched = step(attn, [90, 7, 30])
        work_ahead({})  # which a prepared loader calls
        call = check_call(*watched, (True, (-1, -1), None, 0, 0), None, None, "auto")
        warm_up(call, call.kernels[0], Grid(2, 2), 0, True, True)  # which only a GPU's third batch calls
    with mock.patch.object(torch.autograd.profiler, "record_function", side_effect=AssertionError):
        assert all(map(torch.equal, watched, step(attn, [90, 7, 30])))
    kernels = [event for event in profile.events() if event.name.startswith("aten::_scaled_dot_product_flash")]
    assert kernels and all("usp::kernels" in names_around(event) for event in kernels)
    return {event.name for event in profile.events() if event.name.startswith("usp::")}


def names_around(event):
    return [event.name, *names_around(event.cpu_parent)] if event else []


def test_the_manuals_phases_show_under_a_profiler_and_only_there():
    manual = set(re.findall(r"`(usp::\w+)`", (ROOT / "docs/profiling.md").read_text()))
    assert run_ranks(4, profiled) == [manual] * 4


def counts():
    lengths = [70, 3, 22, 9]
    for degrees in ((1, 4), (2, 2), (4, 1)):
        attn = usp.USPAttention(*degrees)
        for name in CUTS:
            with cut(name), counted() as sent, metered() as meter:
                step(attn, lengths)
            assert meter.sent_bytes == sum(sent) > 0
            dist.all_reduce(pairs := torch.tensor(meter.pairs))
            assert pairs == 4 * meter.group_pairs == 6 * sum(n * (n + 1) // 2 for n in lengths)
    with metered() as meter, mock.patch.object(time, "perf_counter", side_effect=[10, 13]):
        attn.agree(step=1)
    assert meter.wait_seconds == 3


def test_the_meter_counts_what_is_sent_and_computed():
    run_ranks(4, counts)
