"""Ranks that make different calls, forward or backward, raise; and checking that costs a few requests a rank."""

import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch.distributed as dist
from cases import check
from ranks import run_ranks
from torch.utils.checkpoint import checkpoint

from usp import USPAttention
from usp.distributed.agreement import Agreement
from usp.distributed.groups import agreement_of
from usp.tools.verify import Case

Q, K, V, _ = Case((10,)).inputs("cpu")


def disagreeing():
    attn, odd, case = USPAttention(2, 2), dist.get_rank() == 2, Case((30, 10))
    mistakes = {
        "query heads": lambda call: {"q": call["q"][:, :, :4]},
        "dtype": lambda call: {name: call[name].half() for name in "qkv"},
        "causal": lambda call: {"causal": False},
        "window_size": lambda call: {"window_size": (3, 0)},
        "softmax_scale": lambda call: {"softmax_scale": 0.5},
        "requires_grad": lambda call: {"q": call["q"].requires_grad_()},
        "shard length": lambda call: {"q": call["q"][:, 1:]},
        "documents": lambda call: {"layout": attn.layout([10, 30])},
        "used a layout": lambda call: {"layout": None},
    }
    for field, mistake in mistakes.items():
        layout = attn.layout(case.lengths)
        call = dict(zip("qkv", map(layout.shard, case.inputs("cpu")), strict=False), layout=layout, causal=True)
        with pytest.raises(ValueError, match="rank 2") as raised:
            attn(**call | (mistake(call) if odd else {}))
        assert field in str(raised.value)
        check(attn, case)


def test_ranks_that_disagree_all_raise_and_then_go_on():
    run_ranks(4, disagreeing)


def changing_later():
    """Rank 1 switches to a call that the ranks have agreed on before, and that has the same messages."""
    dist.init_process_group("gloo", timeout=timedelta(seconds=5))
    attn = USPAttention(2)
    layout = attn.layout(10)
    qkv = [layout.shard(x) for x in (Q, K, V)]
    for scale in (0.5, 1.0, 1.0, 1.0):
        attn(*qkv, layout=layout, softmax_scale=scale)
    with pytest.raises((ValueError, RuntimeError)) as raised:
        attn(*qkv, layout=layout, softmax_scale=0.5 if attn.rank else 1.0)
    if attn.rank:
        with pytest.raises(RuntimeError, match="out of step"):
            attn(*qkv, layout=layout, softmax_scale=1.0)
    return str(raised.value)


def test_a_later_change_on_one_rank_never_gives_a_result():
    assert "disagree on softmax_scale" in run_ranks(2, changing_later, init=False)[1]


def skipping_a_call():
    dist.init_process_group("gloo", timeout=timedelta(seconds=3))
    attn = USPAttention(2)
    if attn.rank == 0:
        with pytest.raises(RuntimeError, match=r"Ranks \[1\] did not make this attention call"):
            attn(Q, K, V)


def test_a_rank_that_skips_a_call_is_named():
    run_ranks(2, skipping_a_call, init=False)


def waits_for_nobody():
    attn, meetings = USPAttention(1, 2), []
    agreement = agreement_of(attn.group)
    for step in range(6):
        layout, before = attn.layout([step + 1, 9 - step]), agreement.progress[0]
        q, k, v = (layout.shard(x).requires_grad_(step > 0) for x in (Q, K, V))
        for layer in range(12):
            options = {"layout": layout, "window_size": (3 if layer % 2 else -1, 0)}
            q = checkpoint(attn, q, k, v, **options, use_reentrant=False) if step > 3 else attn(q, k, v, **options)
        if step:
            q.sum().backward()
        meetings.append(agreement.progress[0] - before)
    return meetings


def test_layers_that_repeat_do_not_wait_for_other_ranks():
    first, second = run_ranks(2, waits_for_nobody)
    # Once a step's pattern is known, ranks meet at its first call and at its first backward.
    assert first == second and [first[step] for step in (0, 2, 3, 5)] == [3, 2, 2, 2]


def restarting():
    """The second agreement finds the first one's records in the store, as a restarted job may."""
    for calls in (5, 1):
        time.sleep(0.2 * (dist.get_rank() == calls % 3))
        agreement = agreement_of(dist.group.WORLD)
        for call in range(calls):
            assert agreement.agree({"call": call}, dist.get_rank() + calls) == [calls, calls + 1, calls + 2]
        dist.barrier()


def test_old_records_in_the_store_are_not_heard():
    run_ranks(3, restarting)


def two_calls(attn, layout):
    qkv = [layout.shard(x).requires_grad_() for x in (Q, K, V)]
    return [attn(*qkv, layout=layout, causal=True).sum() for _ in range(2)]


def different_backwards(mistake, steps_before):
    attn = USPAttention(1, 2)
    layout = attn.layout(10)
    for _ in range(steps_before):
        sum(two_calls(attn, layout)).backward()
    losses = two_calls(attn, layout)
    with pytest.raises(ValueError, match="Every rank has to run backward through the same calls"):
        if mistake == "other calls":
            losses[attn.rank].backward()
        elif attn.rank:
            sum(losses).backward()
        else:
            two_calls(attn, layout)
    check(attn, Case((30, 10)))


@pytest.mark.parametrize("steps_before", [0, 3])
@pytest.mark.parametrize("mistake", ["other calls", "skipped"])
def test_ranks_whose_backwards_differ_all_raise_and_then_go_on(mistake, steps_before):
    run_ranks(2, different_backwards, mistake, steps_before, timeout=60)


def skipping_backward_of_unshard():
    layout = USPAttention(1, 2).layout(10)
    whole = layout.unshard(layout.shard(Q).requires_grad_())
    with pytest.raises(ValueError, match="run backward through the same calls"):
        whole.sum().backward() if dist.get_rank() else layout.unshard(layout.shard(Q).requires_grad_())


def test_unshard_is_checked_too():
    run_ranks(2, skipping_backward_of_unshard, timeout=60)


def skipping_an_inner_backward():
    """Rank 0 has begun the call that history predicts, and fails in its transfer at the group's timeout."""
    dist.init_process_group("gloo", timeout=timedelta(seconds=5))
    attn = USPAttention(2)
    layout = attn.layout(10)
    for _ in range(2):
        sum(two_calls(attn, layout) + two_calls(attn, layout)).backward()
    losses = two_calls(attn, layout) + two_calls(attn, layout)
    del losses[1 : 1 + attn.rank]
    with pytest.raises((ValueError, RuntimeError)) as raised:
        sum(losses).backward()
    return str(raised.value)


def test_a_later_skip_on_one_rank_never_gives_gradients():
    assert "run backward through the same calls" in run_ranks(2, skipping_an_inner_backward, init=False)[1]


def layers_with_their_own_modules():
    first, second = USPAttention(1, 2), USPAttention(2, 1)
    layout = first.layout(10)
    with pytest.raises(ValueError, match="used a layout"):
        second(*map(layout.shard, (Q, K, V)))


def test_a_forgotten_layout_raises_in_any_module_of_the_group():
    run_ranks(2, layers_with_their_own_modules)


class CountingStore:
    def __init__(self, store):
        self.store, self.requests, self.bytes = store, 0, 0

    def __getattr__(self, name):
        def request(*args):
            result = getattr(self.store, name)(*args)
            self.requests += 1
            self.bytes += sum(len(x) for x in (*args, result) if isinstance(x, (str, bytes)))
            return result

        return request


def cost_of_a_meeting(ranks):
    timeout = timedelta(seconds=60)
    server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)

    def client(rank):
        agreement = Agreement(dist.TCPStore("127.0.0.1", server.port), list(range(ranks)), rank, timeout)
        agreement.store = CountingStore(agreement.store)
        assert agreement.agree({"documents": "x" * 400}, own=rank < 3) == [True] * 3 + [False] * (ranks - 3)
        return agreement.store.requests, agreement.store.bytes

    with ThreadPoolExecutor(ranks) as pool:
        return [sum(column) for column in zip(*pool.map(client, range(ranks)), strict=True)]


def test_a_meetings_requests_and_bytes_grow_linearly():
    (few,), (many,) = (run_ranks(1, cost_of_a_meeting, ranks, init=False) for ranks in (8, 64))
    assert all(7 * a < b < 8.5 * a for a, b in zip(few, many, strict=True))
