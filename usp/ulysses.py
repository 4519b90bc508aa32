"""The all-to-all between shards of tokens with all heads, and a ring rank's tokens with some heads.

Head groups cross one at a time, each under its neighbour's kernels. With one Ulysses rank they are slices.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import chain, zip_longest
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor

from usp.heads import Stage
from usp.kernels.moves import Patch, Patches, pack, unpack
from usp.mesh import Groups
from usp.schedule import Route, Schedule

Part = tuple[int, tuple[range, ...]]  # a tensor's head dim, and its heads for each Ulysses rank


def arrivals(groups: Groups, schedule: Schedule, queries: list[Tensor], keys: list[Tensor]) -> Iterator[list[Tensor]]:
    """Yields each head group of the shards when it has arrived, and the next is on its way."""
    tensors = queries + keys

    def start(stage: Stage) -> list[_AllToAll]:
        parts = _parts(stage, tuple(x.shape[3] for x in tensors), len(queries), leaving=False)
        return [each.scatter(tensors) for each in _all_to_alls(groups, schedule, tensors[0], parts, len(queries))]

    if not schedule.exchanges:
        yield from (_slices(stage, tensors, len(queries)) for stage in schedule.stages)
        return
    shared: list[Tensor] = []
    started = start(schedule.stages[0])
    for stage, following in zip_longest(schedule.stages, schedule.stages[1:]):
        views = [view for each in started for view in each.arrived()]
        started = start(following) if following else []  # no sooner, or the two would share the link
        if not stage[schedule.u].first:
            views[len(queries) :] = shared
        shared = [] if stage[schedule.u].last else views[len(queries) :]
        yield views


class Departures:
    """Collects the head groups of the output, or of dQ, dK and dV, into shards of these `shapes`.

    After an exchange the shards are made last, when the ring's buffers are gone.
    """

    def __init__(self, groups: Groups, schedule: Schedule, like: Tensor, shapes: Sequence[Sequence[int]]) -> None:
        self.groups, self.schedule, self.like, self.shapes = groups, schedule, like, shapes
        self.shards = [] if schedule.exchanges else [like.new_empty(shape) for shape in shapes]
        self.opened: list[list[_AllToAll]] = []
        self.travelling: list[_AllToAll] = []
        self.back: list[_AllToAll] = []

    def open(self, stage: Stage) -> list[Tensor]:
        """Where the ring writes the results of this group, which is the next."""
        if self.shards:
            return _slices(stage, self.shards, 1)
        parts = _parts(stage, tuple(shape[3] for shape in self.shapes), 1, leaving=True)
        self.opened.append(_all_to_alls(self.groups, self.schedule, self.like, parts, 1))
        return [view for each in self.opened[-1] for view in each.views()]

    def send(self) -> None:
        """Starts the oldest open group on its way, and frees the ring's side of the one before."""
        if self.opened:
            started = [each.gather() for each in self.opened.pop(0)]
            self.back += [each.returned() for each in self.travelling]
            self.travelling = started

    def finish(self) -> list[Tensor]:
        # A K/V head that several Ulysses ranks read gets a gradient from each.
        adds = [i > 0 and self.schedule.shares_kv for i in range(len(self.shapes))]
        makers = (self.like.new_zeros if add else self.like.new_empty for add in adds)
        shards = self.shards or [make(shape) for make, shape in zip(makers, self.shapes, strict=True)]
        for each in chain(self.back, map(_AllToAll.returned, self.travelling)):
            unpack(shards[each.own], each.shard_side, each.patches, adds[each.own])
        return shards


def _slices(stage: Stage, tensors: Sequence[Tensor], queries: int) -> list[Tensor]:
    heads = (stage[0].q if i < queries else stage[0].kv for i in range(len(tensors)))
    pairs = zip((x.detach() for x in tensors), heads, strict=True)
    return [x if len(mine) == x.shape[2] else x.narrow(2, mine.start, len(mine)) for x, mine in pairs]


@lru_cache(maxsize=256)
def _parts(stage: Stage, dims: tuple[int, ...], queries: int, leaving: bool) -> tuple[Part, ...]:
    q = tuple(group.q for group in stage)
    kv = tuple(group.kv if (group.last if leaving else group.first) else range(0) for group in stage)
    return tuple((dim, q if i < queries else kv) for i, dim in enumerate(dims))


def _all_to_alls(
    groups: Groups, schedule: Schedule, like: Tensor, parts: tuple[Part, ...], queries: int
) -> list["_AllToAll"]:
    """One for all the tensors, unless those after the first `queries` have other tokens."""
    group = groups.whole if schedule.moved else groups.ulysses
    routes = [(schedule.q_route, slice(None))]
    if schedule.kv_route is not schedule.q_route and queries < len(parts):
        routes = [(schedule.q_route, slice(queries)), (schedule.kv_route, slice(queries, None))]
    return [_AllToAll(group, like, own, _geometry(route, schedule.u, len(like), parts[own])) for route, own in routes]


class _Geometry(NamedTuple):
    """Where the tensors lie in the two buffers of an all-to-all, and what of each goes to each peer."""

    shard_patches: Patches
    shard_sizes: list[int]
    ring_patches: list[tuple[Patch, int, int]]  # each with its batch and head dim
    ring_sizes: list[int]


@lru_cache(maxsize=256)
def _geometry(route: Route, u: int, batch: int, parts: tuple[Part, ...]) -> _Geometry:
    """A row of all the parts travels as one."""
    widths = [sum(len(heads[i]) * dim for dim, heads in parts) for i in range(len(parts[0][1]))]

    def patches(i: int, span: range, offset: int) -> list[Patch]:
        found = []
        for dim, heads in parts:
            found.append(Patch(span.start, len(span), heads[i].start, len(heads[i]), offset, widths[i]))
            offset += len(heads[i]) * dim
        return found

    table, offset = [], 0
    for leg in route:
        for span in leg.spans:
            table.append(patches(leg.u, span, offset))
            offset += len(span) * batch * widths[leg.u]
    mine = patches(u, range(sum(leg.arriving for leg in route)), 0)
    return _Geometry(
        tuple(tuple(row[i] for row in table if row[i].rows and row[i].heads) for i in range(len(parts))),
        [sum(map(len, leg.spans)) * batch * widths[leg.u] for leg in route],
        [(patch, batch, dim) for patch, (dim, _) in zip(mine, parts, strict=True)],
        [leg.arriving * batch * widths[u] for leg in route],
    )


class _AllToAll:
    """Rows land where the kernels read them, and leave from where they write: only the shards' side copies."""

    request: Any

    def __init__(self, group: dist.ProcessGroup | None, like: Tensor, own: slice, geometry: _Geometry) -> None:
        self.group, self.own = group, own  # which of the tensors it carries
        self.patches, self.shard_sizes, self.ring_patches, self.ring_sizes = geometry
        self.ring_side = like.new_empty(sum(self.ring_sizes))

    def views(self) -> list[Tensor]:
        return [patch.view(self.ring_side, batch, dim) for patch, batch, dim in self.ring_patches]

    def scatter(self, shards: list[Tensor]) -> "_AllToAll":
        self.shard_side = self.ring_side.new_empty(sum(self.shard_sizes))
        pack(shards[self.own], self.shard_side, self.patches)
        self.request = dist.all_to_all_single(
            self.ring_side, self.shard_side, self.ring_sizes, self.shard_sizes, self.group, async_op=True
        )
        return self

    def arrived(self) -> list[Tensor]:
        views = self.views()
        self.request.wait()
        del self.request, self.shard_side, self.ring_side
        return views

    def gather(self) -> "_AllToAll":
        self.shard_side = self.ring_side.new_empty(sum(self.shard_sizes))
        self.request = dist.all_to_all_single(
            self.shard_side, self.ring_side, self.shard_sizes, self.ring_sizes, self.group, async_op=True
        )
        return self

    def returned(self) -> "_AllToAll":
        self.request.wait()
        del self.request, self.ring_side
        return self
