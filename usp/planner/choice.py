"""Prices every mesh, and picks one."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

from usp.layout import Grid
from usp.planner.cluster import Cluster
from usp.planner.presets import DEFAULT
from usp.planner.price import Candidate, Pricing
from usp.planner.workload import Workload, integer, lengths_of, mask_of

# Less than the model's usual error. Transfers slow the kernels that hide them, so within this the least transfer wins.
TIE = 1.03
LARGEST_SIZE = 16384  # of the ranks, the heads and their dim


@dataclass(frozen=True, repr=False)
class Plan:
    chosen: Candidate
    candidates: tuple[Candidate, ...]  # by Ulysses degree
    workload: Workload
    cluster: Cluster = field(compare=False)

    @property
    def grid(self) -> Grid:
        return self.chosen.grid

    @property
    def ulysses_degree(self) -> int:
        return self.grid.ulysses

    @property
    def ring_degree(self) -> int:
        return self.grid.ring

    @property
    def ring_inner(self) -> bool:
        """Whether neighbouring ranks, which have the fastest links, form a ring and not a Ulysses group."""
        return self.grid.ring_inner

    @property
    def fits(self) -> bool:
        """Whether one layer's attention and NCCL's buffers, with nothing else of the model, are predicted to fit."""
        return _fits(self.chosen, self.cluster)

    @property
    def largest_ulysses(self) -> Candidate:
        """The usual rule's choice: the largest degree that divides the heads."""
        even = (c for c in self.candidates if not c.grid.ring_inner and self.workload.num_heads % c.grid.ulysses == 0)
        return max(even, key=lambda candidate: candidate.grid.ulysses)

    @property
    def reason(self) -> str:
        chosen, memory = self.chosen, self.cluster.device.memory_gb
        others = [candidate for candidate in self.candidates if candidate is not chosen]
        if not self.fits:
            least = min(candidate.device_bytes for candidate in self.candidates) / 1e9
            return f"No mesh fits: attention alone needs {least:,.1f} GB of the device's {memory:g}, so add ranks."
        if not others:
            return f"{chosen.label} is the only mesh with no more Ulysses ranks than heads."
        rule = self.largest_ulysses
        rival = min(others, key=lambda candidate: candidate.time) if rule is chosen else rule
        name = f"{rival.label}, the {'next best' if rule is chosen else 'largest U that divides the heads'}"
        if not _fits(rival, self.cluster):
            return f"{chosen.label} is the fastest that fits in {memory:g} GB, which {name}, does not."
        if rival.time <= TIE * chosen.time:
            return _tie(chosen, rival, name)
        waits = [candidate.time - candidate.compute_time for candidate in (rival, chosen)]
        cause = f"waits {_ms(waits[0])} for transfers against {_ms(waits[1])}"
        if rival.compute_time - chosen.compute_time > waits[0] - waits[1]:
            uneven = "splits the heads unevenly and " if self.workload.num_heads % rival.grid.ulysses else ""
            cause = f"{uneven}computes for {_ms(rival.compute_time)} against {_ms(chosen.compute_time)}"
        return f"{chosen.label} is {rival.time / chosen.time:.2f} times as fast as {name}, which {cause}."

    def __str__(self) -> str:
        return (
            f"ulysses_degree={self.ulysses_degree}, ring_degree={self.ring_degree}{', ring inner' * self.ring_inner}: "
            f"a predicted {_ms(self.chosen.time)} a layer on {self.cluster.name} for {self.workload}"
        )

    def __repr__(self) -> str:
        return f"Plan({self})"


def plan(
    *,
    world_size: int,
    num_heads: int,
    num_kv_heads: int | None = None,
    head_dim: int = 128,
    seq_len: int | Sequence[int] | None = None,
    batch_size: int = 1,
    causal: bool = True,
    window_size: tuple[int, int] = (-1, -1),
    training: bool = True,
    cluster: Cluster | str | os.PathLike | None = None,
) -> Plan:
    """The best mesh for `world_size` ranks that share a sequence. It needs no process group and no GPU.

    `seq_len` is one length, or those of the documents packed in a row. `cluster` is as for `Cluster.of`.
    """
    sizes = world_size, num_heads, num_kv_heads, head_dim, seq_len, batch_size
    return _choose(*checked_request(*sizes, causal, window_size, training, cluster))


def checked_request(
    world_size: int,
    num_heads: int,
    num_kv_heads: int | None,
    head_dim: int,
    seq_len: int | Sequence[int] | None,
    batch_size: int,
    causal: bool,
    window_size: tuple[int, int],
    training: bool,
    cluster: Cluster | str | os.PathLike | None,
) -> tuple[Workload, Cluster, int]:
    """The arguments of `plan`, as the workload, the cluster and the number of ranks."""
    size, heads = integer("world_size", world_size), integer("num_heads", num_heads)
    kv_heads = heads if num_kv_heads is None else integer("num_kv_heads", num_kv_heads)
    if heads % kv_heads:
        raise ValueError(f"num_kv_heads={kv_heads} must divide num_heads={heads}.")
    if not isinstance(causal, bool) or not isinstance(training, bool):
        raise TypeError(f"causal and training must be True or False, not {causal!r} and {training!r}.")
    lengths = lengths_of(seq_len, size)
    mask = mask_of(causal, window_size, max(lengths))
    batch, dim = integer("batch_size", batch_size), integer("head_dim", head_dim)
    for name, value in (("world_size", size), ("num_heads", heads), ("head_dim", dim)):
        if value > LARGEST_SIZE:
            raise ValueError(f"{name} is {value:,}, and the planner's limit is {LARGEST_SIZE:,}.")
    cluster = Cluster.of(DEFAULT if cluster is None else cluster)
    cluster.check_size(size)
    return Workload(lengths, mask, batch, heads, kv_heads, dim, training), cluster, size


def best(candidates: Sequence[Candidate], cluster: Cluster) -> Candidate:
    capable = [candidate for candidate in candidates if _fits(candidate, cluster)] or candidates
    # The two orders of the same degrees compute alike, so there the model's error is no reason to take the slower.
    capable = [
        c for c in capable if all(c.time <= other.time for other in capable if other.grid.ulysses == c.grid.ulysses)
    ]
    fastest = min(candidate.time for candidate in capable)
    return min((c for c in capable if c.time <= TIE * fastest), key=lambda c: (c.transfer_time, c.time))


def meshes(size: int, num_heads: int, cluster: Cluster) -> Iterator[list[Grid]]:
    """For each pair of degrees, the orders of the axes that the cluster's links tell apart."""
    tiered = any(1 < link.ranks < size for link in cluster.links)
    for ulysses in (u for u in range(1, min(size, num_heads) + 1) if size % u == 0):
        orders = (False, True) if tiered and 1 < ulysses < size else (False,)
        yield [Grid(ulysses, size // ulysses, ring_inner) for ring_inner in orders]


@lru_cache(maxsize=32)  # each layer of a model asks
def _choose(work: Workload, cluster: Cluster, size: int) -> Plan:
    candidates: list[Candidate] = []
    for grids in meshes(size, work.num_heads, cluster):
        candidates += map(Pricing(work, cluster, grids[0].ulysses, grids[0].ring).price, grids)
    return Plan(best(candidates, cluster), tuple(candidates), work, cluster)


def _tie(chosen: Candidate, rival: Candidate, name: str) -> str:
    advice = "Either will do."
    if chosen.transfer_time < rival.transfer_time:
        advice = (
            f"Take {chosen.label}: its transfers last {_ms(chosen.transfer_time)} against {_ms(rival.transfer_time)}, "
            "so it loses less if your links are slower than assumed."
        )
    return (
        f"{chosen.label} ties with {name}: they are within {TIE - 1:.0%}, which is less than the prediction's error. "
        f"{advice} To be sure, time a few training steps on each."
    )


def _fits(candidate: Candidate, cluster: Cluster) -> bool:
    return candidate.device_bytes <= cluster.device.memory_gb * 1e9


def _ms(seconds: float) -> str:
    return f"{seconds * 1e3:,.0f} ms" if seconds >= 0.1 else f"{seconds * 1e3:.3g} ms"
