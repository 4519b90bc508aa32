"""The ring: one forward and one backward loop, over head groups and their waves.

Both are generators, from head groups that have arrived to head groups that are done. Each starts the transfers of
the next wave before it attends to the present one. All ranks issue their transfers in the same order.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from usp.buffer import Buffer
from usp.calls import Call
from usp.kernels.base import Kernel, Scores
from usp.kernels.moves import merge, wide
from usp.mesh import Groups
from usp.pipeline import ahead
from usp.waves import RingSchedule


@dataclass
class Work:
    """One head group on one ring rank. Generators keep it past its end, so its lists are emptied to free them."""

    inputs: list[Tensor]  # Q, K and V; in backward after the output's gradient and the output
    lse: Tensor
    scores: Scores
    open: Callable[[], list[Tensor]]
    sums: list[Tensor] = field(default_factory=list)  # where the results are gathered

    @cached_property
    def results(self) -> list[Tensor]:
        """The output, or dQ, dK and dV. They take no memory until they are asked for."""
        return self.open()

    def take(self) -> list[Tensor]:
        """The results of work that is done."""
        self.sums.clear()
        return vars(self).pop("results")


@dataclass(frozen=True)
class Ring:
    groups: Groups
    schedule: RingSchedule
    kernel: Kernel

    def forward(self, works: Iterable[Work]) -> Iterator[Work]:
        schedule = self.schedule
        for work, i, staged in self._fetched(works):
            if i == 0:
                self._begin_output(work)
                self._attend(work, work.inputs[-2:], schedule.local, -1)
            staged.wait()
            if calls := schedule.waves[i].calls:
                self._attend(work, staged.kv(), calls, i)
            del staged
            if i == len(schedule.waves) - 1:
                work.inputs.clear()
                _finish(work, 1)
                yield work

    def backward(self, works: Iterable[Work]) -> Iterator[Work]:
        for work, i, inbox in ahead(self._partial_gradients(works), self.schedule.lookahead):
            inbox.wait()
            inbox.add_to(work.sums[1:], self.schedule.waves[i].collect)
            del inbox
            if i == len(self.schedule.waves) - 1:
                _finish(work, 3)
                yield work

    def _fetched(self, works: Iterable[Work]) -> Iterator[tuple[Work, int, Buffer]]:
        schedule = self.schedule

        def fetches() -> Iterator[tuple[Work, int, Buffer]]:
            for work in works:
                outbox = Buffer(work.inputs, schedule.outbox_rows) if schedule.outbox else None
                if outbox:
                    outbox.fill(work.inputs[-2:], schedule.outbox)
                for i, wave in enumerate(schedule.waves):
                    staged = Buffer(work.inputs, wave.rows)
                    staged.fill(work.inputs[-2:], wave.own)
                    staged.transfer(self.groups, wave.receives, outbox or staged, wave.sends)
                    yield work, i, staged
                    del staged
                del outbox

        return ahead(fetches(), schedule.lookahead)

    def _partial_gradients(self, works: Iterable[Work]) -> Iterator[tuple[Work, int, Buffer]]:
        """Computes each wave's gradients, and starts those of the peers' keys on their way home."""
        schedule = self.schedule
        for work, i, staged in self._fetched(works):
            wave = schedule.waves[i]
            if i == 0:
                self._begin_gradients(work)
                self._differentiate(work, work.inputs[-2:], work.sums[1:], schedule.local, schedule.unwritten, -1)
            staged.wait()
            partial = Buffer(work.inputs, wave.rows)
            if wave.calls:
                self._differentiate(work, staged.kv(), partial.kv(), wave.calls, wave.unwritten, i)
            del staged
            inbox = Buffer(work.inputs, wave.inbox_rows)
            inbox.transfer(self.groups, wave.returns, partial, wave.receives)
            partial.add_to(work.sums[1:], wave.read)
            del partial
            if i == len(schedule.waves) - 1:
                work.inputs.clear()
                _finish(work, 1)
            yield work, i, inbox
            del inbox

    def _begin_output(self, work: Work) -> None:
        """The output is written in place, or merged in fp32."""
        if self.schedule.merges:
            q, _, v = work.inputs
            work.sums = [q.new_zeros(*q.shape[:3], v.shape[3], dtype=wide(q.dtype))]
            work.lse.fill_(-torch.inf)
        else:
            work.sums = work.results[:]

    def _begin_gradients(self, work: Work) -> None:
        """dQ, dK and dV are gathered in place, or in fp32 if they come in many parts."""
        many = self.schedule.merges, *[len(self.schedule.waves) > 1] * 2
        for i, (x, parts) in enumerate(zip(work.inputs[2:], many, strict=True)):
            work.sums.append(x.new_empty(x.shape, dtype=wide(x.dtype)) if parts else work.results[i])
        if self.schedule.merges:
            work.sums[0].zero_()

    def _attend(self, work: Work, kv: Sequence[Tensor], calls: Sequence[Call], wave: int) -> None:
        q, merges = work.inputs[0], self.schedule.merges
        for call in calls if q.numel() else ():
            out, lse = _rows(work.sums[0], call.q), _rows(work.lse, call.q, 2)
            inputs = _rows(q, call.q), _rows(kv[0], call.k), _rows(kv[1], call.k)
            part, part_lse = self.kernel.forward(*inputs, call, _scores(work, call, wave), None if merges else out)
            if merges:
                merge(out, lse, part, part_lse)
            else:
                _put(out, part)
                lse.copy_(part_lse)
            del part

    def _differentiate(
        self,
        work: Work,
        kv: Sequence[Tensor],
        dkv: Sequence[Tensor],
        calls: Sequence[Call],
        unwritten: Sequence[slice],
        wave: int,
    ) -> None:
        dout, out, q = work.inputs[:3]
        if unwritten:
            torch._foreach_zero_([_rows(total, rows) for rows in unwritten for total in dkv])
        for call in calls if q.numel() else ():
            targets = _rows(work.sums[0], call.q), _rows(dkv[0], call.k), _rows(dkv[1], call.k)
            adds = self.schedule.merges, call.adds, call.adds
            into: Any = [None if add or x.dtype != q.dtype else x for x, add in zip(targets, adds, strict=True)]
            grads = self.kernel.backward(
                _rows(dout, call.q),
                _rows(q, call.q),
                _rows(kv[0], call.k),
                _rows(kv[1], call.k),
                _rows(out, call.q),
                _rows(work.lse, call.q, 2),
                call,
                _scores(work, call, wave),
                into,
            )
            for target, grad, add in zip(targets, grads, adds, strict=True):
                target.add_(grad) if add else _put(target, grad)
            del grads, grad


def _finish(work: Work, count: int) -> None:
    """Rounds the first `count` sums into the results."""
    for i, result in enumerate(work.results[:count]):
        _put(result, work.sums[i])
        work.sums[i] = result


def _scores(work: Work, call: Call, wave: int) -> Scores:
    """Gives each call a dropout mask of its own."""
    if not work.scores.dropout_p:
        return work.scores
    return work.scores._replace(seed=hash((work.scores.seed, wave + 1, call.q.start, call.k.start)) % 2**62)


def _rows(x: Tensor, rows: slice, axis: int = 1) -> Tensor:
    size = rows.stop - rows.start
    return x if size == x.shape[axis] else x.narrow(axis, rows.start, size)


def _put(target: Tensor, result: Tensor) -> None:
    if result.data_ptr() != target.data_ptr():
        target.copy_(result)
