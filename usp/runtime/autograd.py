"""Attention as an autograd function, which eager calls use. `custom_op` serves compiled ones."""

from typing import Any
from weakref import ref

import torch
from torch import Tensor

from usp.distributed.autograd_graph import first_order_only
from usp.runtime.context import AttentionContext
from usp.runtime.passes import SavedHeadGroups


class Kept:
    """Holds a call's results, so that the same call in a checkpoint's recompute does no work.

    Pass a new one as `keep=` to each call, and the same to its recompute. Between them its tensors may be moved
    off the device and back: `out`, which is the call's output, and `lse`, its log-sum-exp.
    """

    def __init__(self) -> None:
        self.out: Tensor | None = None
        self.lse: Tensor | None = None
        self.seed = 0
        self._returned: tuple[ref[Tensor], int] | None = None

    def fill(self, out: Tensor, lse: Tensor, seed: int) -> None:
        self.out, self.lse, self.seed = out.detach(), lse, seed
        self._returned = None if out.is_inference() else (ref(self.out), out._version)

    def check(self, q: Tensor) -> None:
        """Refuses to stand in for a call that it may not hold the results of."""
        if self.out is None:
            return
        if torch._C._current_graph_task_id() < 0 or (self.out.shape[:3], self.out.dtype) != (q.shape[:3], q.dtype):
            raise ValueError(
                "This Kept holds another call's results. Make a new one for each call, outside checkpoint."
            )
        if self._returned and self._returned[0]() is self.out and self._returned[1] != self.out._version:
            raise ValueError("The output that this Kept holds was changed in place. Change a copy of it.")


def draw_seed() -> Tensor:
    """For dropout. From the host's generator, which checkpointing restores, and which does not wait for the GPU."""
    return torch.randint(2**62, (), device="cpu")


def attend(
    context: AttentionContext,
    number: int,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    slopes: Tensor | None,
    keep: Kept | None,
) -> Tensor:
    """The output's shard. `number` is the call's number in the group's agreement."""
    return _Attention.apply(q, k, v, sinks, slopes, (context, number, keep, torch.is_grad_enabled()))


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, slopes: Tensor | None, call: tuple[Any, ...]
    ) -> Tensor:
        context, number, keep, grad_enabled = call
        seed = int(draw_seed()) if context.scores.dropout_p else 0
        saved: SavedHeadGroups = []
        if keep is not None:
            if keep.out is None or keep.lse is None:
                keep.fill(*context.forward(q, k, v, sinks, slopes, seed), seed)
            out, lse, seed = keep.out.detach(), keep.lse, keep.seed
        else:
            # What the all-to-all delivered is saved in place of the shards, so that backward need not send it again.
            saves_exchanged = context.exchanges and grad_enabled and True in ctx.needs_input_grad
            out, lse = context.forward(q, k, v, sinks, slopes, seed, saved if saves_exchanged else None)
        saved_as_shards = not saved
        ctx.call = context, number, seed, saved_as_shards
        saved = saved or [[out, q, k, v]]
        ctx.save_for_backward(lse, sinks, slopes, *[x for group in saved for x in group])
        return out

    @staticmethod
    @first_order_only
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        (context, number, seed, saved_as_shards), (lse, sinks, slopes, *saved) = ctx.call, ctx.saved_tensors
        ctx.maybe_clear_saved_tensors()  # unless the graph is retained
        if agreement := context.groups.agreement:
            agreement.enter_backward(number)
        saved = [saved[i : i + 4] for i in range(0, len(saved), 4)]
        return *context.backward(dout, lse, sinks, slopes, seed, saved, saved_as_shards), None, None
