"""All that one rank does in a call, as integers: head groups, the Ulysses exchange and the ring's waves."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from usp.layout import Grid
from usp.layout.heads import Stage, head_stages, split_heads
from usp.layout.placement import Piece, Placement, contiguous_placement, rebalanced_placement
from usp.profiling import phase
from usp.schedule.kernel_calls import KernelCall, KernelCapabilities
from usp.schedule.mask import Mask
from usp.schedule.waves import AttentionPattern, RingSchedule, ring_schedule

TILE = 128  # the query rows that a GPU kernel gives to one block of threads
BACKWARD_WORK = 2.5  # times forward's
REBALANCE_ABOVE = 1.15  # the busiest rank's area over the mean, above which moving contiguous shards pays


class AttentionShape(NamedTuple):
    """The sizes of a call, apart from its tokens."""

    batch: int
    heads: int
    kv_heads: int
    dim: int
    value_dim: int
    itemsize: int
    dropout: bool = False  # its masks follow the kernel calls, so backward has to make the calls that forward made


class PipelineLimits(NamedTuple):
    """How finely a pass is cut. A unit is one wave of one head group.

    More units hide more transfer and take less memory, but each has a fixed cost.
    """

    unit_flops: float  # the least work that outlasts the Python of a unit
    stage_tiles: int  # the least query tiles in a forward call, for its last ones not to leave the device idle
    stage_bytes: int  # the queries of a head group, above which it is cut however little work it has
    wave_bytes: int  # a wave should receive at most this, or a third of the rank's Q, K and V if that is more
    max_units: int = 8  # more than these hide no more


PIPELINE_LIMITS = {
    "cuda": PipelineLimits(unit_flops=1.2e12, stage_tiles=512, stage_bytes=512 << 20, wave_bytes=32 << 20),
    "cpu": PipelineLimits(unit_flops=2e8, stage_tiles=1, stage_bytes=512 << 20, wave_bytes=32 << 20),
}


@contextmanager
def cut_by(limits: PipelineLimits) -> Iterator[None]:
    """Inside, every pass is cut by `limits`, so that a short input can have several waves and head groups."""
    usual = dict(PIPELINE_LIMITS)
    PIPELINE_LIMITS.update(dict.fromkeys(usual, limits))
    try:
        yield
    finally:
        PIPELINE_LIMITS.update(usual)


class PeerRows(NamedTuple):
    """What passes between a rank and one peer in the Ulysses exchange."""

    u: int  # the peer's Ulysses index, which decides the heads that it gets
    spans: tuple[range, ...]  # the rows of this rank's shard that the peer attends with
    arriving: int  # the number of rows of the peer's shard that this rank attends with


ExchangeRoute = tuple[
    PeerRows, ...
]  # for each rank of the Ulysses group or, where shards are moved, of the whole group


@dataclass(frozen=True)
class AttentionSchedule:
    """One rank's forward or backward: for each of `stages`, an all-to-all in, the `ring`, and an all-to-all out."""

    u: int  # the rank's Ulysses index
    heads: range  # the query heads that this rank attends with
    rows: int  # and the number of their rows
    key_rows: int  # the rows of keys that its ring rank holds
    shares_kv: bool  # several Ulysses ranks read one K/V head
    moved: bool  # the all-to-all also moves contiguous shards into the balanced order, and spans all P ranks
    exchanges: bool  # there is an all-to-all
    stages: tuple[Stage, ...]
    q_route: ExchangeRoute  # which rows go to each peer
    kv_route: ExchangeRoute  # the same object, on all ranks, if the keys are the queries' tokens
    ring: RingSchedule
    single_kernel_call: KernelCall | None  # if the schedule is nothing but one call on all the rank's tensors


@lru_cache(maxsize=32)
def place_shards(counts: tuple[int, ...], key_counts: tuple[int, ...], grid: Grid, mask: Mask) -> AttentionPattern:
    """Attends to contiguous shards where they are, unless that would leave ring ranks idle."""
    pattern = AttentionPattern(contiguous_placement(counts, grid), contiguous_placement(key_counts, grid), mask)
    if counts == key_counts and max(pattern.areas) * grid.ring > REBALANCE_ABOVE * sum(pattern.areas):
        return AttentionPattern(rebalanced_placement(counts, grid), rebalanced_placement(counts, grid), mask)
    return pattern


@lru_cache(maxsize=64)
@phase("schedule")
def make_schedule(
    pattern: AttentionPattern,
    shape: AttentionShape,
    rank: int,
    capabilities: KernelCapabilities,
    limits: PipelineLimits,
    backward: bool,
) -> AttentionSchedule:
    grid = pattern.queries.grid
    r, u = grid.coordinates(rank)
    stages, waves, local_first = plan_pipeline(pattern, shape, limits, backward)
    ring = _ring_schedule(pattern, r, capabilities, waves, local_first)
    q_route = _route(pattern.queries, rank)
    kv_route = q_route if pattern.keys.same_as(pattern.queries) else _route(pattern.keys, rank)
    heads = split_heads(shape.heads, grid.ulysses)
    shares_kv = any(mine.start % (shape.heads // shape.kv_heads) for mine in heads)
    rows, moved = pattern.queries.rows[r], pattern.queries.moved
    exchanges = grid.ulysses > 1 or moved
    alone = len(stages) == len(ring.local) == 1 and not (exchanges or ring.has_traffic or ring.merges or ring.unwritten)
    single_kernel_call = ring.local[0] if alone else None
    return AttentionSchedule(
        u,
        heads[u],
        rows,
        pattern.keys.rows[r],
        shares_kv,
        moved,
        exchanges,
        stages,
        q_route,
        kv_route,
        ring,
        single_kernel_call,
    )


_ring_schedule = lru_cache(maxsize=2)(ring_schedule)  # the two passes often have the same


def plan_pipeline(
    pattern: AttentionPattern, shape: AttentionShape, limits: PipelineLimits, backward: bool
) -> tuple[tuple[Stage, ...], int, bool]:
    """The head groups, the number of waves, and whether local keys come first. All ranks find the same.

    Backward has more work and more buffers, and on a ring more keys to spread over, so it cuts forward's groups finer.
    """
    grid, rows, remote = pattern.queries.grid, max(pattern.queries.rows), max(pattern.remote_rows)
    heads = -(-shape.heads // grid.ulysses)
    query_bytes = shape.batch * rows * heads * shape.dim * shape.itemsize
    exchanges, area = grid.ulysses > 1 or pattern.queries.moved, shape.batch * heads * max(pattern.areas)
    units = 2 * area * (shape.dim + shape.value_dim) / limits.unit_flops if exchanges or remote else 0
    if remote:  # a ring's unit takes more Python inside an exchange, and with the kernel calls of many documents
        units /= 1 + exchanges / 2 + (len(pattern.queries.lengths) > 1)

    head_bytes = shape.batch * (shape.dim + shape.value_dim) * shape.itemsize  # of one row of one K/V head
    kv_heads = -(-shape.kv_heads // grid.ulysses)
    budget = max(limits.wave_bytes, (query_bytes + rows * kv_heads * head_bytes) // 3, 1)
    wanted = max(limits.max_units, -(-remote * kv_heads * head_bytes // budget))

    # A tile of queries runs on one multiprocessor, so the work is counted in tiles that see the most keys.
    left, right, longest = pattern.mask.left, pattern.mask.right, pattern.longest
    tiles = math.ceil(area / TILE / max(1, longest if min(left, right) < 0 else min(longest, left + right + 1)))
    # With no mask there are no short tiles to fill a call's last round, so it needs more rounds.
    unmasked = max(left, right) < 0
    filling = int(tiles / limits.stage_tiles / (1.5 if unmasked else 1))
    counts = [max(query_bytes // limits.stage_bytes, min(int(units), wanted, filling))]
    if backward and not shape.dropout:
        units *= BACKWARD_WORK
        counts.append(min(int(units), wanted, filling if unmasked and not remote else wanted))
    elif not shape.dropout:
        budget *= 3  # forward has no gradients of its waves to hold
    # The ring would have to fetch a K/V head again for each group that shared it.
    share_kv = grid.ulysses > 1 and not remote
    stages = head_stages(shape.heads, shape.kv_heads, grid.ulysses, tuple(counts), share_kv)
    if not remote:
        return stages, 1, False

    fitting = budget // (head_bytes * max(len(group.kv) for stage in stages for group in stage))
    steps, affordable = grid.ring - 1, int(units / len(stages))
    # A second wave brings sums in fp32, so the first may pass the budget by half.
    waves = 1 if remote <= 1.5 * fitting else -(-steps // max(1, fitting // max(pattern.keys.rows)))
    # With few head groups to hide transfers under, waves have to do it.
    hiding = min(affordable, limits.max_units // len(stages)) // 2
    waves = max(1, min(steps, affordable, max(waves, hiding)))
    return stages, waves, hiding > 1 or waves > 1


def _route(placement: Placement, rank: int) -> ExchangeRoute:
    grid, counts = placement.grid, placement.counts
    r, _ = grid.coordinates(rank)
    if not placement.moved:
        return tuple(PeerRows(u, (range(counts[rank]),), counts[peer]) for u, peer in enumerate(grid.members(r)))
    (mine,) = placement.shard(rank)
    route, start = [], 0
    for peer, count in enumerate(counts):
        peer_r, peer_u = grid.coordinates(peer)
        spans = (range(a - mine.start, b - mine.start) for (_, a, b), _ in placement.parts(peer_r, [mine]))
        arriving = sum(placed.piece.size for placed in placement.parts(r, [Piece(0, start, start + count)]))
        route.append(PeerRows(peer_u, tuple(spans), arriving))
        start += count
    return tuple(route)
