"""The one exchange behind every recurrence: from what each linked run does to a state, to the state that enters it.

An all-to-all gives each rank some heads of all ranks' runs. It folds those along each document, and a second all-to-all
returns the results. So a rank's bytes and work do not grow with the number of ranks, as an all-gather's would.

States are `[key_dim, value_dim]`. A run's map is `[key_dim, value_dim + n]`: its final state from a zero start, and
then its transition. That is a matrix, with `n = key_dim`, or only a decay, with `n = 1`.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from usp.distributed.autograd_graph import first_order_only
from usp.distributed.groups import transfer_group
from usp.kernels.copies import triton_kernels
from usp.layout.placement import even_ranges
from usp.recurrent.runs import Runs


class FoldPlan:
    """Where the runs lie in what a rank receives: for each sender in turn, `[this rank's heads, the sender's runs]`."""

    def __init__(self, runs: Runs, heads: int) -> None:
        schedule = runs.schedule
        shares = [len(share) for share in even_ranges(heads, schedule.ranks)]
        self.heads = shares[schedule.rank]
        self.by_head = [share * len(schedule.own) for share in shares]
        self.by_sender = [self.heads * len(theirs) for theirs in schedule.by_rank]
        places: dict[int, tuple[int, int]] = {}  # of each linked run: where its first head is, and the step to the next
        first = 0
        for theirs in schedule.by_rank:
            places |= {index: (first + slot, len(theirs)) for slot, index in enumerate(theirs)}
            first += self.heads * len(theirs)
        self.edges, self.tables = {}, {}
        for backward in (False, True):
            documents = schedule.edges(backward)
            rows = [(*places[a], *places[b], int(entered)) for edges in documents for a, b, entered in edges]
            bounds = torch.tensor([0, *map(len, documents)], device="cpu").cumsum(0).tolist()
            self.edges[backward], self.tables[backward] = rows, (runs.table(tuple(rows)), runs.table(tuple(bounds)))


_fold_plan = lru_cache(maxsize=16)(FoldPlan)


class StateExchange:
    """One call's exchange, forward and then backward. Both are collective."""

    def __init__(self, runs: Runs, heads: int) -> None:
        self.runs, self.heads, self.plan = runs, heads, _fold_plan(runs, heads)
        self.transitions: Tensor | None = None  # of the heads that this rank folds

    def entering_states(self, maps: Tensor, value_dim: int) -> Tensor:
        """`[heads, linked runs, key_dim, value_dim + n]` to `[linked runs, heads, key_dim, value_dim]`."""
        received = self._all_to_all(maps.flatten(0, 1), self.plan.by_head, self.plan.by_sender)
        self.transitions = received[..., value_dim:]
        return self._fold_and_return(received[..., :value_dim], backward=False)

    def final_state_gradients(self, own_gradients: Tensor) -> Tensor:
        """From the gradient that each run's own outputs give the state that entered it, to that of its final state.

        `[heads, linked runs, key_dim, value_dim]` to `[linked runs, heads, key_dim, value_dim]`.
        """
        received = self._all_to_all(own_gradients.flatten(0, 1), self.plan.by_head, self.plan.by_sender)
        return self._fold_and_return(received, backward=True)

    def _fold_and_return(self, offsets: Tensor, backward: bool) -> Tensor:
        """Along each edge, `result[target] += transition[source] @ result[source] + offsets[source]`."""
        assert self.transitions is not None
        transitions, results = self.transitions, offsets.new_zeros(offsets.shape)
        if backward and transitions.shape[-1] > 1:
            transitions = transitions.mT
        if triton_kernels(results):
            from usp.recurrent.triton_kernels import fold

            fold(results, transitions, offsets, self.plan.heads, *self.plan.tables[backward])
        else:
            apply = torch.matmul if transitions.shape[-1] > 1 else torch.mul
            for *places, entered in self.plan.edges[backward]:
                source, target = (slice(at, at + self.plan.heads * step, step) for at, step in (places[:2], places[2:]))
                results[target] += offsets[source] + (apply(transitions[source], results[source]) if entered else 0)
        returned = self._all_to_all(results, self.plan.by_sender, self.plan.by_head)
        return returned.unflatten(0, (self.heads, len(self.runs.schedule.own))).transpose(0, 1)

    def _all_to_all(self, x: Tensor, sent: list[int], received: list[int]) -> Tensor:
        if self.runs.group is None:
            return x
        arrived = x.new_empty(sum(received), *x.shape[1:])
        dist.all_to_all_single(arrived, x.contiguous(), received, sent, transfer_group(self.runs.group))
        return arrived


def with_final_state_gradients(
    out: Tensor, final_states: Tensor, gradients: Callable[..., Tensor], *saved: Tensor | None
) -> Tensor:
    """`out`, whose backward also gives `final_states` the gradient `gradients(dout, *saved)`.

    The entering states are constants to autograd. This is how later runs, on any rank, reach back to this rank's.
    """
    return _FinalStates.apply(out, final_states, gradients, [None if x is None else x.detach() for x in saved])


class _FinalStates(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, out: Tensor, final_states: Tensor, gradients: Any, saved: list[Tensor | None]) -> Tensor:
        ctx.gradients = gradients
        ctx.save_for_backward(*saved)
        return out.detach()

    @staticmethod
    @first_order_only
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        with torch.autocast(dout.device.type, enabled=False):
            return dout, ctx.gradients(dout, *ctx.saved_tensors), None, None
