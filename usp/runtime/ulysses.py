"""The Ulysses all-to-all: from shards of tokens with all heads, to a ring rank's tokens with some heads, and back.

    [batch, shard's tokens, all heads, dim]  <->  [batch, ring rank's tokens, one head group, dim]

Head groups cross one at a time, under other groups' kernels. With one Ulysses rank they are plain slices.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor

from usp.distributed.groups import MeshGroups, transfer_group
from usp.distributed.meter import Meter, wait_for
from usp.kernels.copies import Region, RegionCopy
from usp.layout.heads import Stage
from usp.profiling import phase
from usp.schedule.attention import AttentionSchedule, ExchangeRoute

HeadsByRank = tuple[range, ...]  # of one tensor: its heads for each Ulysses rank


class AllToAll:
    """One all-to-all of some tensors' heads, worked out once. A row of all the tensors travels as one.

    It has two flat buffers. Kernels read and write the ring's side in place, so only the shards' side is copied.
    For Q, K and V the ring's side is `[ring rank's tokens, batch, heads × dim + kv_heads × (dim + value_dim)]`, with
    this rank's heads. The shards' side has such rows of this rank's tokens for each peer, with that peer's heads.
    """

    def __init__(
        self,
        group: dist.ProcessGroup | None,
        route: ExchangeRoute,
        u: int,
        batch: int,
        carried: slice,
        tensors: Sequence[tuple[int, HeadsByRank]],
    ) -> None:
        """`carried` says which of a pass's tensors it carries, and `tensors` has their head dims and heads."""
        self.group, self.carried = group, carried
        widths = [sum(len(heads[i]) * dim for dim, heads in tensors) for i in range(len(tensors[0][1]))]

        def regions(i: int, rows: range, offset: int) -> list[Region]:
            found = []
            for dim, heads in tensors:
                found.append(Region(rows.start, len(rows), heads[i].start, len(heads[i]), offset, widths[i]))
                offset += len(heads[i]) * dim
            return found

        table, offset = [], 0
        for peer in route:
            for rows in peer.spans:
                table.append(regions(peer.u, rows, offset))
                offset += len(rows) * batch * widths[peer.u]
        by_tensor = ([row[i] for row in table] for i in range(len(tensors)))
        self.copy = RegionCopy([[region for region in own if region.rows and region.heads] for own in by_tensor])
        self.shard_sizes = [sum(map(len, peer.spans)) * batch * widths[peer.u] for peer in route]
        self.ring_sizes = [peer.arriving * batch * widths[u] for peer in route]
        self.shard_size, self.ring_size = sum(self.shard_sizes), sum(self.ring_sizes)
        mine = regions(u, range(sum(peer.arriving for peer in route)), 0)
        self.ring_views = [region.strides(batch, dim) for region, (dim, _) in zip(mine, tensors, strict=True)]

    def views(self, ring_side: Tensor) -> list[Tensor]:
        return [ring_side.as_strided(*view) for view in self.ring_views]

    @phase("all_to_all")
    def start_to_ring(self, shards: Sequence[Tensor]) -> tuple[Tensor, Any]:
        """Returns the ring's side, and what to wait for."""
        ring_side, shard_side = shards[0].new_empty(self.ring_size), shards[0].new_empty(self.shard_size)
        self.copy.pack(shards[self.carried], shard_side)
        return ring_side, self._start(ring_side, shard_side, self.ring_sizes, self.shard_sizes)

    @phase("all_to_all")
    def start_to_shards(self, ring_side: Tensor) -> tuple[Tensor, Any]:
        """Returns the shards' side, and what to wait for."""
        shard_side = ring_side.new_empty(self.shard_size)
        return shard_side, self._start(shard_side, ring_side, self.shard_sizes, self.ring_sizes)

    def _start(self, target: Tensor, source: Tensor, received: list[int], sent: list[int]) -> Any:
        if meter := Meter.running:
            meter.sent_bytes += (sum(sent) - sent[dist.get_rank(self.group)]) * source.itemsize
        return dist.all_to_all_single(target, source, received, sent, self.group, async_op=True)


class Exchange:
    """The all-to-alls of one pass in one direction, for tensors of these head `dims`.

    The first `query_count` tensors have the queries' tokens and heads, and the others those of the keys.
    """

    def __init__(
        self,
        groups: MeshGroups,
        schedule: AttentionSchedule,
        batch: int,
        dims: Sequence[int],
        query_count: int,
        *,
        to_shards: bool,
    ) -> None:
        self.query_count = query_count
        self.head_groups = [stage[schedule.u] for stage in schedule.stages]
        # A K/V head that several Ulysses ranks read gets a gradient from each.
        self.adds = tuple(i >= query_count and schedule.shares_kv for i in range(len(dims)))
        group = transfer_group(groups.whole) if schedule.moved and groups.whole else groups.ulysses
        routes = [(schedule.q_route, slice(None))]
        if schedule.kv_route is not schedule.q_route and query_count < len(dims):
            routes = [(schedule.q_route, slice(query_count)), (schedule.kv_route, slice(query_count, None))]

        def of_stage(stage: Stage) -> list[AllToAll]:
            q = tuple(each.q for each in stage)
            kv = tuple(
                each.kv if (each.last_kv_reader if to_shards else each.first_kv_reader) else range(0) for each in stage
            )
            tensors = [(dim, q if i < query_count else kv) for i, dim in enumerate(dims)]
            return [AllToAll(group, route, schedule.u, batch, carried, tensors[carried]) for route, carried in routes]

        self.all_to_alls = [of_stage(stage) for stage in schedule.stages] if schedule.exchanges else []

    def slices(self, stage: int, tensors: Sequence[Tensor]) -> list[Tensor]:
        """A head group, where nothing has to travel."""
        if len(self.head_groups) == 1:
            return list(tensors)
        q, kv, *_ = self.head_groups[stage]
        heads = [q if i < self.query_count else kv for i in range(len(tensors))]
        return [x.narrow(2, mine.start, len(mine)) for x, mine in zip(tensors, heads, strict=True)]


def scatter_heads(exchange: Exchange, shards: list[Tensor]) -> Iterator[list[Tensor]]:
    """Yields each head group of the shards when it has arrived, and the next is on its way."""
    stages = exchange.all_to_alls
    if not stages:
        yield from (exchange.slices(stage, shards) for stage in range(len(exchange.head_groups)))
        return
    shared_kv: list[Tensor] = []
    started = [each.start_to_ring(shards) for each in stages[0]]
    for stage, head_group in enumerate(exchange.head_groups):
        tensors = []
        for each in stages[stage]:
            ring_side, request = started.pop(0)
            tensors += each.views(ring_side)
            wait_for(request)
            del ring_side, request
        if stage + 1 < len(stages):  # no sooner, or the two would share the link
            started = [each.start_to_ring(shards) for each in stages[stage + 1]]
        if not head_group.first_kv_reader:
            tensors[exchange.query_count :] = shared_kv
        shared_kv = [] if head_group.last_kv_reader else tensors[exchange.query_count :]
        yield tensors


class HeadGather:
    """Collects the head groups of the output, or of dQ, dK and dV, into shards of these `shapes`.

    After an exchange the shards are made last, when the ring's buffers are gone.
    """

    def __init__(self, exchange: Exchange, like: Tensor, shapes: Sequence[Sequence[int]]) -> None:
        self.exchange, self.like, self.shapes = exchange, like, shapes
        self.shards = [] if exchange.all_to_alls else [like.new_empty(shape) for shape in shapes]
        self.ring_sides: dict[int, list[Tensor]] = {}  # by stage
        self.shard_sides: list[tuple[AllToAll, Tensor]] = []
        self.requests: list[Any] = []

    def allocate(self, stage: int) -> list[Tensor]:
        """Where the ring writes the results of a head group."""
        if self.shards:
            return self.exchange.slices(stage, self.shards)
        ring_sides, results = self.ring_sides.setdefault(stage, []), []
        for each in self.exchange.all_to_alls[stage]:
            ring_sides.append(self.like.new_empty(each.ring_size))
            results += each.views(ring_sides[-1])
        return results

    def send(self, stage: int) -> None:
        """Starts a finished head group on its way, and frees the ring's side of the one before."""
        if self.shards:
            return
        earlier, self.requests = self.requests, []
        for each, ring_side in zip(self.exchange.all_to_alls[stage], self.ring_sides.pop(stage), strict=True):
            shard_side, request = each.start_to_shards(ring_side)
            self.shard_sides.append((each, shard_side))
            self.requests.append(request)
        for request in earlier:
            wait_for(request)

    @phase("unpack")
    def finish(self) -> list[Tensor]:
        if self.shards:
            return self.shards
        adds, like = self.exchange.adds, self.like
        shards = [
            (like.new_zeros if add else like.new_empty)(shape) for add, shape in zip(adds, self.shapes, strict=True)
        ]
        landed = len(self.shard_sides) - len(self.requests)
        for i, (each, shard_side) in enumerate(self.shard_sides):
            if i >= landed:
                wait_for(self.requests.pop(0))
            each.copy.unpack(shards[each.carried], shard_side, adds[each.carried])
        return shards
