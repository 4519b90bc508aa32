"""The ring: one forward and one backward loop, over head groups and their waves.

Both are generators, from head groups that have arrived to head groups that are done. Each starts the transfers of
the next wave before it attends to the present one. All ranks issue their transfers in the same order.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from usp.buffer import Buffer, Pool
from usp.calls import Call
from usp.kernels.base import Kernel, Scores
from usp.kernels.moves import merge, wide
from usp.mesh import Groups
from usp.pipeline import ahead
from usp.waves import RingSchedule

OUT = 0
DQ, DK, DV = range(3)


@dataclass
class Work:
    """One head group on one ring rank. Generators keep it past its end, so its lists are emptied to free them."""

    inputs: list[Tensor]  # in backward the output's gradient and the output; then Q, K and V
    lse: Tensor
    scores: Scores
    make_results: Callable[[], list[Tensor]]
    results: list[Tensor] = field(default_factory=list)  # the output, or dQ, dK and dV
    sums: list[Tensor] = field(default_factory=list)  # for each result: itself, or its sum so far in fp32

    @property
    def q(self) -> Tensor:
        return self.inputs[-3]

    @property
    def kv(self) -> list[Tensor]:
        return self.inputs[-2:]

    def open(self) -> list[Tensor]:
        """The results, which take no memory until they are first asked for."""
        self.results = self.results or self.make_results()
        return self.results

    def round(self, *which: int) -> None:
        """Turns those sums into their results."""
        for i in which:
            _put(self.open()[i], self.sums[i])
            self.sums[i] = self.results[i]

    def take(self) -> list[Tensor]:
        """The results of work that is done."""
        results, self.results, self.sums = self.results, [], []
        return results


@dataclass(frozen=True)
class Ring:
    groups: Groups
    schedule: RingSchedule
    kernel: Kernel

    def forward(self, works: Iterable[Work]) -> Iterator[Work]:
        schedule = self.schedule
        for work, i, staged in ahead(self._fetches(works, Pool()), schedule.lookahead):
            if i == 0:
                self._begin_output(work)
                self._attend(work, work.kv, schedule.local, -1)
            staged.wait()
            if calls := schedule.waves[i].calls:
                self._attend(work, staged.kv(), calls, i)
            del staged
            if i == len(schedule.waves) - 1:
                work.inputs.clear()
                work.round(OUT)
                yield work

    def backward(self, works: Iterable[Work]) -> Iterator[Work]:
        """The gradients of a wave's keys go home under the next wave's kernels."""
        schedule, pool = self.schedule, Pool()
        returning: list[tuple[Work, int, Buffer]] = []
        for work, i, staged in ahead(self._fetches(works, pool), schedule.lookahead):
            wave = schedule.waves[i]
            if i == 0:
                self._begin_gradients(work)
                self._differentiate(work, work.kv, work.sums[DK:], schedule.local, schedule.unwritten, -1)
            staged.wait()
            partial = Buffer(work.kv, wave.rows, pool)
            if wave.calls:
                self._differentiate(work, staged.kv(), partial.kv(), wave.calls, wave.unwritten, i)
            done = self._collect(returning)
            inbox = Buffer(work.kv, wave.inbox_rows, pool)
            inbox.transfer(self.groups, wave.returns, partial, wave.receives)
            if wave.kept:
                inbox.fill(partial.kv(), wave.kept)
            returning.append((work, i, inbox))
            del staged, partial, inbox
            if i == len(schedule.waves) - 1:
                work.inputs.clear()
                work.round(DQ)
            yield from done if schedule.lookahead else self._collect(returning)
        yield from self._collect(returning)

    def _fetches(self, works: Iterable[Work], pool: Pool) -> Iterator[tuple[Work, int, Buffer]]:
        """Starts each wave's K/V rows on their way."""
        schedule = self.schedule
        for work in works:
            outbox = Buffer(work.kv, schedule.outbox_rows, pool) if schedule.outbox else None
            if outbox:
                outbox.fill(work.kv, schedule.outbox)
            for i, wave in enumerate(schedule.waves):
                staged = Buffer(work.kv, wave.rows, pool)
                staged.fill(work.kv, wave.own)
                staged.transfer(self.groups, wave.receives, outbox or staged, wave.sends)
                yield work, i, staged
                del staged
            del outbox

    def _collect(self, returning: list[tuple[Work, int, Buffer]]) -> list[Work]:
        """Adds up the gradients that are on their way home, if any. Returns their head group, if it is then done."""
        if not returning:
            return []
        work, i, inbox = returning.pop()
        inbox.wait()
        inbox.add_to(work.sums[DK:], self.schedule.waves[i].collect)
        if i < len(self.schedule.waves) - 1:
            return []
        work.round(DK, DV)
        return [work]

    def _begin_output(self, work: Work) -> None:
        """The output is written in place, or merged in fp32."""
        if self.schedule.merges:
            q, _, v = work.inputs
            work.sums = [q.new_zeros(*q.shape[:3], v.shape[3], dtype=wide(q.dtype))]
            work.lse.fill_(-torch.inf)
        else:
            work.sums = work.open()[:]

    def _begin_gradients(self, work: Work) -> None:
        """dQ, dK and dV are gathered in place, or in fp32 if they come in many parts."""
        many = self.schedule.merges, *[len(self.schedule.waves) > 1] * 2
        for i, (x, parts) in enumerate(zip((work.q, *work.kv), many, strict=True)):
            work.sums.append(x.new_empty(x.shape, dtype=wide(x.dtype)) if parts else work.open()[i])
        if self.schedule.merges:
            work.sums[DQ].zero_()

    def _attend(self, work: Work, kv: Sequence[Tensor], calls: Sequence[Call], wave: int) -> None:
        q, merges = work.q, self.schedule.merges
        for call in calls if q.numel() else ():
            out, lse = _rows(work.sums[OUT], call.q), _rows(work.lse, call.q, 2)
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
            targets = _rows(work.sums[DQ], call.q), _rows(dkv[0], call.k), _rows(dkv[1], call.k)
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
