"""The process groups of a U × R mesh, made once and shared.

Transfers run in groups that usp has made. NCCL runs a group's calls in order, so in the job's own they would wait for
FSDP's or DDP's. Their streams have high priority, so that their kernels start ahead of attention's waiting blocks.
"""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property, partial
from hashlib import blake2b
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from usp.distributed.agreement import Agreement
from usp.layout import Grid

AXES = ("ring", "ulysses")
T = TypeVar("T")

# Keyed by the default group, so that a process that destroys it and starts another begins afresh.
_made: dict[ProcessGroup | None, dict[Any, Any]] = {}


@dataclass(frozen=True, eq=False)
class MeshGroups:
    """This rank's groups: of all the ranks that share a sequence, of its ring, and of its all-to-all.

    One process with no process group has a 1 × 1 grid and nothing else.
    """

    grid: Grid
    whole: ProcessGroup | None = None
    ring: ProcessGroup | None = None
    ulysses: ProcessGroup | None = None

    def connect(self, device: torch.device) -> None:
        for group in (self.ring, self.ulysses):
            if group:
                connect(group, device)

    def __deepcopy__(self, memo: dict) -> "MeshGroups":
        return self  # a copy of a model shares the process groups

    @cached_property
    def agreement(self) -> Agreement | None:
        return agreement_of(self.whole) if self.whole and self.grid.size > 1 else None

    @cached_property
    def rank(self) -> int:
        return self.whole.rank() if self.whole else 0

    @cached_property
    def mesh(self) -> DeviceMesh | None:
        if not (self.whole and self.ring and self.ulysses):
            return None
        ranks, grid = dist.get_process_group_ranks(self.whole), self.grid
        table = [[ranks[rank] for rank in grid.members(r)] for r in range(grid.ring)]
        device = "cuda" if "nccl" in dist.get_backend_config(self.whole) else "cpu"
        return DeviceMesh.from_group([self.ring, self.ulysses], device, table, mesh_dim_names=AXES)


ALONE = MeshGroups(Grid(1, 1))  # as `group=`: this rank's own tokens, whatever process groups there are


def once_per_job(key: Any, make: Callable[[], T]) -> T:
    if dist.group.WORLD not in _made:
        _made.clear()
    made = _made.setdefault(dist.group.WORLD, {})
    if key not in made:
        made[key] = make()
    return made[key]


def agreement_of(group: ProcessGroup) -> Agreement:
    def make() -> Agreement:
        return Agreement(group.get_group_store(), dist.get_process_group_ranks(group), group.rank(), _timeout_of(group))

    return once_per_job(("agreement", group.group_name), make)


def group_named(name: str) -> ProcessGroup | None:
    """Layouts are pickled with their group's name, because the group itself cannot be."""
    return next((group for group, its in dist.distributed_c10d._world.pg_names.items() if its == name), None)


def default_group() -> ProcessGroup | None:
    if dist.is_initialized():
        return dist.group.WORLD
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise RuntimeError(
            f"WORLD_SIZE is {os.environ['WORLD_SIZE']} but there is no process group, so each rank would attend to its "
            "own shard alone. Call torch.distributed.init_process_group() before building USPAttention."
        )
    return None


def split_group(group: ProcessGroup, grid: Grid) -> MeshGroups:
    """Arranges `group` as `grid`. If the group is larger, its consecutive blocks of ranks are replicas."""

    def make() -> MeshGroups:
        blocks = range(0, group.size(), grid.size)
        rings = [[b + grid.rank(r, u) for r in range(grid.ring)] for b in blocks for u in range(grid.ulysses)]
        rows = [[b + rank for rank in grid.members(r)] for b in blocks for r in range(grid.ring)]
        whole = _subgroup(group, [range(b, b + grid.size) for b in blocks])
        return _mesh_groups(grid, whole, _subgroup(group, rings), _subgroup(group, rows))

    return once_per_job((group.group_name, grid), make)


def adopt_mesh(mesh: DeviceMesh) -> MeshGroups:
    """The groups of a mesh that has "ring" and "ulysses" axes, and perhaps others for data parallelism."""
    names = tuple(name for name in mesh.mesh_dim_names or () if name in AXES)
    if len(names) != 2:
        raise ValueError(
            f'mesh needs axes named "ring" and "ulysses", but has {mesh.mesh_dim_names}. Name them so, or pass a '
            'one-dimensional mesh such as mesh["sp"] for usp to split.'
        )
    ring, ulysses = mesh.get_group("ring"), mesh.get_group("ulysses")

    def make() -> MeshGroups:
        ranks = mesh[names].mesh
        for table, ring_inner in ((ranks, names[1] == "ring"), (ranks.T, names[0] == "ring")):
            if torch.equal(table.flatten(), ranks.flatten().sort().values):
                grid = Grid(ulysses.size(), ring.size(), ring_inner)
                return _mesh_groups(grid, mesh[names]._flatten().get_group(), ring, ulysses)
        raise ValueError(f"The mesh's ranks must ascend along its axes, as init_device_mesh makes them, not {ranks}.")

    return once_per_job((ring.group_name, ulysses.group_name), make)


def transfer_group(group: ProcessGroup) -> ProcessGroup:
    """usp's own group of the same ranks. They all have to ask for it together the first time."""

    def make() -> ProcessGroup:
        ranks = dist.get_process_group_ranks(group)
        if len(ranks) == 1 or ranks != sorted(ranks):  # a new group would number them otherwise
            return group
        return _as_own(_group_apart(ranks, ("transfers", group.group_name), _options_like(group)))

    return once_per_job(("transfers", group.group_name), make)


def connect(group: ProcessGroup, device: torch.device) -> None:
    """Collective. Has NCCL connect every peer, and so allocate all its buffers for them.

    Left alone it would stop to do so at each peer's first message, in any step and when memory may be full. It also
    needs every rank in a group's first call, which a wave may not have.
    """
    if group.size() > 1 and device.type == "cuda" and _uses_nccl(group):
        once_per_job((group.group_name, device), partial(_greet_every_peer, group, device))


def _as_own(group: ProcessGroup) -> ProcessGroup:
    return once_per_job(("transfers", group.group_name), lambda: group)


def _mesh_groups(grid: Grid, whole: ProcessGroup, ring: ProcessGroup, ulysses: ProcessGroup) -> MeshGroups:
    # The whole group's too, which a batch may need later: torch names groups by their count, which has to stay equal.
    ring, ulysses, _ = map(transfer_group, (ring, ulysses, whole))
    groups = MeshGroups(grid, whole, ring, ulysses)
    once_per_job((ring.group_name, ulysses.group_name), lambda: groups)  # for `adopt_mesh` to find its own mesh
    return groups


def _uses_nccl(group: ProcessGroup) -> bool:
    return bool(re.search(r"cuda:nccl(?!4py)", dist.get_backend_config(group)))  # nccl4py takes other options


def _greet_every_peer(group: ProcessGroup, device: torch.device) -> None:
    """A message of any size connects all of a peer's channels. The ring's sends use the same connections."""
    received, sent = torch.zeros(2, group.size(), 4, device=device)
    dist.all_to_all(list(received), list(sent), group)


def _timeout_of(group: ProcessGroup) -> timedelta:
    options = getattr(group._get_backend(group._device_types[0]), "options", None)
    return getattr(options, "_timeout", dist.default_pg_timeout)


def _options_like(group: ProcessGroup) -> dict[str, Any]:
    options: dict[str, Any] = {"backend": dist.get_backend(group), "timeout": _timeout_of(group)}
    if _uses_nccl(group):
        options["pg_options"] = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
        options["pg_options"]._timeout = options["timeout"]  # torch warns if the two differ
    return options


def _subgroup(group: ProcessGroup, parts: Sequence[Sequence[int]]) -> ProcessGroup:
    """This rank's group among `parts`, which divide `group`."""
    if len(parts) == 1:
        return group
    members = dist.get_process_group_ranks(group)
    lists = tuple(tuple(members[i] for i in part) for part in parts)

    def make() -> Any:
        if group.size() == dist.get_world_size():
            return _as_own(dist.new_subgroups_by_enumeration(list(map(list, lists)), **_options_like(group))[0])
        mine = next(ranks for ranks in lists if dist.get_rank() in ranks)
        return _as_own(_group_apart(mine, (mine, lists), _options_like(group)))

    return once_per_job(lists, make)


def _group_apart(ranks: Sequence[int], identity: Any, options: dict[str, Any]) -> Any:
    """Makes a group that the job's other ranks take no part in, and names it by `identity`.

    torch would name it by a count of groups, and ranks whose counts differ hang. From 2.15 it would also advance the
    count that names the whole job's next group. And with a bound device it would split the world's communicator.
    """
    c10d: Any = dist.distributed_c10d
    world, name = c10d._get_default_group(), blake2b(repr(identity).encode(), digest_size=20).hexdigest()
    device, naming = world.bound_device_id, c10d._process_group_name  # `new_group` has no argument for either
    world.bound_device_id, c10d._process_group_name = None, lambda *args, **kwargs: name
    try:
        return dist.new_group(list(ranks), use_local_synchronization=True, device_id=device, **options)
    finally:
        world.bound_device_id, c10d._process_group_name = device, naming
