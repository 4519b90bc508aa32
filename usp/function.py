"""The autograd function: the Ulysses exchange around the ring, pipelined over head groups."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple
from weakref import ref

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from usp.buffer import Buffer, Pool
from usp.heads import HeadGroup, Stage
from usp.kernels.base import Kernel, Scores
from usp.kernels.moves import dots, merge, wide
from usp.mesh import Groups
from usp.ring import Ring, Work
from usp.schedule import Schedule
from usp.ulysses import Departures, arrivals
from usp.waves import Move


class Kept:
    """Holds a call's results, so that the same call in a checkpoint's recompute does no work.

    Pass a new one as `keep=` to each call, and the same to its recompute. Between them its tensors may be moved
    off the device and back.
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


class Job(NamedTuple):
    """All of a pass but its tensors."""

    groups: Groups
    schedule: Schedule
    kernel: Kernel
    scores: Scores

    @property
    def stages(self) -> tuple[Stage, ...]:
        return self.schedule.stages

    @property
    def ring(self) -> Ring:
        return Ring(self.groups, self.schedule.ring, self.kernel)

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, saved: list | None
    ) -> tuple[Tensor, Tensor]:
        """Returns the output and this rank's log-sum-exp, and appends each head group's tensors to `saved`."""
        if (call := self.schedule.only_call) and sinks is None:
            out, lse = self.kernel.forward(q, k, v, call, self.scores)
            if saved is not None:
                saved.append([out.detach(), q, k, v])
            return out.detach(), lse  # autograd would not let the caller change a view in place
        lse = q.new_empty(len(q), len(self.schedule.heads), self.schedule.rows, dtype=wide(q.dtype))
        departures = Departures(self.groups, self.schedule, q, [(*q.shape[:3], v.shape[3])])

        def works() -> Iterator[Work]:
            for stage, inputs in zip(self.stages, arrivals(self.groups, self.schedule, [q], [k, v]), strict=True):
                if saved is not None:
                    saved.append(inputs[:])
                yield self._work(stage, inputs, lse, partial(departures.open, stage))

        for i, work in enumerate(self.ring.forward(works())):
            (out,) = work.take()
            if sinks is not None:
                # A sink is one more key, whose value is zero. It stays finite for rows that have no other.
                logits = sinks[self._heads(self.stages[i]), None].to(lse.dtype).clamp_min(-1e30)
                merge(out, work.lse, q.new_zeros(v.shape[3]).expand_as(out), logits.expand_as(work.lse))
            if saved is not None:
                saved[i].insert(0, out)
            del out
            departures.send()
        return departures.finish()[0], lse

    def backward(
        self, dout: Tensor, like: Sequence[torch.Size], lse: Tensor, sinks: Tensor | None, saved: list, sharded: bool
    ) -> Sequence[Tensor | None]:
        """`saved` has the output, Q, K and V: for each head group or, if `sharded`, once as the caller has them.

        It is emptied on the way, so that the gradients take their place.
        """
        if (call := self.schedule.only_call) and sinks is None:
            out, q, k, v = saved.pop()
            return *self.kernel.backward(dout, q, k, v, out, lse, call, self.scores), None
        departures = Departures(self.groups, self.schedule, dout, like)
        dsinks = None if sinks is None else torch.zeros_like(sinks, dtype=lse.dtype)
        shares = _Shares([stage[self.schedule.u] for stage in self.stages])

        def open_results(stage: Stage, inputs: list[Tensor]) -> list[Tensor]:
            results, group = departures.open(stage), stage[self.schedule.u]
            return results if group.last else [results[0], *shares.open(group, inputs[-2:])]

        def works() -> Iterator[Work]:
            shards = saved.pop() if sharded else []
            arriving = arrivals(self.groups, self.schedule, [dout, *shards[:2]], shards[2:])
            del shards
            for stage, inputs in zip(self.stages, arriving, strict=True):
                inputs += [] if sharded else saved.pop(0)
                work = self._work(stage, inputs, lse, partial(open_results, stage, inputs))
                if sinks is not None and dsinks is not None:
                    mine = self._heads(stage)
                    dsinks[mine] = -((sinks[mine, None] - work.lse).exp_() * dots(*inputs[:2])).sum((0, 2))
                yield work

        for stage, work in zip(self.stages, self.ring.backward(works()), strict=True):
            shares.close(stage[self.schedule.u], work.take()[1:])
            departures.send()
        return *departures.finish(), dsinks

    def regroup(self, saved: list[list[Tensor]], forward: "Job") -> list[list[Tensor]]:
        """Cuts what the forward pass saved into this pass's head groups, each of which lies in one of its own."""
        if self.stages == forward.stages:
            return saved
        wholes, parts = ([stage[self.schedule.u] for stage in job.stages] for job in (forward, self))
        cut = []
        for part in parts:
            i = next((i for i, whole in enumerate(wholes) if part.q.start in whole.q), 0)
            q, kv = (part.q, wholes[i].q), (part.kv, wholes[i].kv)
            pairs = zip(saved[i], (q, q, kv, kv), strict=True)
            cut.append([x.narrow(2, max(0, mine.start - whole.start), len(mine)) for x, (mine, whole) in pairs])
        return cut

    def _heads(self, stage: Stage) -> slice:
        mine = stage[self.schedule.u].q
        return slice(mine.start, mine.stop)

    def _work(self, stage: Stage, inputs: list[Tensor], lse: Tensor, results: Callable[[], list[Tensor]]) -> Work:
        heads, scores = stage[self.schedule.u].q, self.scores
        first = max(0, heads.start - self.schedule.heads.start)
        if scores.slopes is not None:
            scores = scores._replace(slopes=scores.slopes[:, self._heads(stage)])
        if scores.dropout_p:
            scores = scores._replace(seed=hash((scores.seed, first)))
        return Work(inputs, lse.narrow(1, first, len(heads)), scores, results)


class _Shares:
    """dK and dV of a K/V head that several head groups read. The last adds the others' to its own, and rounds once.

    Groups share a head only where the ring has no traffic, so each is opened and closed before the next.
    """

    def __init__(self, groups: list[HeadGroup]) -> None:
        self.groups = groups

    def open(self, group: HeadGroup, kv: list[Tensor]) -> list[Tensor]:
        """Where a group that is not the last writes."""
        readers, rows = [each for each in self.groups if each.kv == group.kv], kv[0].shape[1]
        if group.first:
            self.moves = tuple(Move(0, i * rows, rows) for i in range(len(readers) - 1))
            self.buffer = Buffer(kv, len(self.moves) * rows, Pool())
        return [x.narrow(1, readers.index(group) * rows, rows) for x in self.buffer.kv()]

    def close(self, group: HeadGroup, grads: list[Tensor]) -> None:
        if group.last and not group.first:
            self.buffer.add_to(grads, self.moves)
            del self.buffer


class Attend(torch.autograd.Function):
    """`jobs` has the forward pass, and the backward pass if there will be one."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, jobs: list[Job], keep: Kept | None
    ) -> Tensor:
        saved: list[list[Tensor]] = []
        if keep is not None and keep.out is not None and keep.lse is not None:
            out, lse = keep.out.detach(), keep.lse
        else:
            out, lse = jobs[0].forward(q, k, v, sinks, saved if keep is None and len(jobs) > 1 else None)
            if keep is not None:
                keep.fill(out, lse, jobs[0].scores.seed)
        if keep is not None:
            saved = [[out, q, k, v]]
        ctx.jobs, ctx.like, ctx.sharded = jobs, (q.shape, k.shape, v.shape), keep is not None
        ctx.save_for_backward(lse, sinks, *(x for group in saved for x in group))
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        (forward, job), (lse, sinks, *saved) = ctx.jobs, ctx.saved_tensors
        ctx.maybe_clear_saved_tensors()  # unless the graph is retained
        saved = [saved[i : i + 4] for i in range(0, len(saved), 4)]
        saved = saved if ctx.sharded else job.regroup(saved, forward)
        with without_autocast(dout):
            return *job.backward(aligned(dout), ctx.like, lse, sinks, saved, ctx.sharded), None, None


def without_autocast(x: Tensor) -> AbstractContextManager:
    device = x.device.type
    return torch.autocast(device, enabled=False) if torch.is_autocast_enabled(device) else nullcontext()


def aligned(x: Tensor) -> Tensor:
    """The kernels take any strides that keep each head's vector whole, apart from the others, on 16 bytes."""
    batch, row, head, inner = x.stride()
    if inner == 1 and batch and row and head and not (batch | row | head) % 8 and not x.data_ptr() % 16:
        return x
    return x.clone(memory_format=torch.contiguous_format)
