"""The causal depthwise convolution: each linked run fetches the few inputs that come before it."""

from functools import lru_cache
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from usp.distributed.autograd_graph import first_order_only
from usp.distributed.collectives import exchange_rows
from usp.kernels.copies import accumulation_dtype
from usp.recurrent.runs import Runs


class HaloPlan:
    """The rows that a rank sends, and where those that it receives go in `[runs, width, channels]`.

    The last of a run's `width` slots has the input just before it. The first is never read.
    """

    def __init__(self, runs: Runs, width: int) -> None:
        schedule, self.group = runs.schedule, runs.group
        sent: list[list[int]] = [[] for _ in range(schedule.ranks)]
        slots: list[list[int]] = [[] for _ in range(schedule.ranks)]
        sequences = dict(zip(schedule.own, schedule.own_sequences, strict=True))
        for index, run in enumerate(schedule.linked):
            for back, (rank, row) in enumerate(schedule.preceding(index, width - 1), 1):
                if rank == schedule.rank:
                    sent[run.rank].append(row)
                if run.rank == schedule.rank:
                    slots[rank].append((sequences[index] + 1) * width - back)
        self.sent, self.received = [len(rows) for rows in sent], [len(rows) for rows in slots]
        self.rows, self.slots = (runs.table(tuple(n for each in lists for n in each)) for lists in (sent, slots))


_halo_plan = lru_cache(maxsize=16)(HaloPlan)


def fetch_preceding(x: Tensor, width: int, runs: Runs) -> tuple[Tensor, Tensor]:
    """Of `x`, `[tokens, channels]`: the alias that the convolution has to read, and `[runs, width, channels]`."""
    plan = _halo_plan(runs, width)
    x, arrived = _Fetch.apply(x, plan)
    before = arrived.new_zeros(runs.count * width, x.shape[1]).index_copy_(0, plan.slots, arrived)
    return x, before.unflatten(0, (runs.count, width))


class _Fetch(torch.autograd.Function):
    """Passes `x` through, so that backward adds a few rows to the convolution's gradient, and not a tensor of zeros."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, plan: HaloPlan) -> tuple[Tensor, Tensor]:
        ctx.plan, rows = plan, x.index_select(0, plan.rows)
        return x.view_as(x), exchange_rows(rows, plan.sent, plan.received, plan.group) if plan.group else rows

    @staticmethod
    @first_order_only
    def backward(ctx: Any, dx: Tensor, of_arrived: Tensor) -> tuple[Tensor, None]:
        plan = ctx.plan
        returned = exchange_rows(of_arrived, plan.received, plan.sent, plan.group) if plan.group else of_arrived
        return dx.index_add_(0, plan.rows, returned), None


def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, before: Tensor | None, runs: Runs
) -> Tensor:
    """In plain torch, on one row in which each run has its `width` slots in front of it."""
    width, dtype = weight.shape[1], accumulation_dtype(x.dtype)
    tokens, slots = _spaced_rows(runs, width)
    row = x.new_zeros(len(tokens) + len(slots), x.shape[1]).index_copy_(0, tokens, x)
    if before is not None:
        row.index_copy_(0, slots, before.flatten(0, 1))
    out = F.conv1d(
        row.T.to(dtype), weight[:, None].to(dtype), bias if bias is None else bias.to(dtype), groups=len(weight)
    )
    out = out.T[tokens - (width - 1)]
    return (F.silu(out) if activation else out).to(x.dtype)


@lru_cache(maxsize=16)
@torch.inference_mode(False)  # training may use them later
def _spaced_rows(runs: Runs, width: int) -> tuple[Tensor, Tensor]:
    sizes = [size for start, stop in pairwise(runs.schedule.cu_seqlens) for size in (width, stop - start)]
    is_token = torch.tensor([False, True] * runs.count, device="cpu").repeat_interleave(
        torch.tensor(sizes, device="cpu")
    )
    return is_token.nonzero().flatten().to(runs.device), (~is_token).nonzero().flatten().to(runs.device)
