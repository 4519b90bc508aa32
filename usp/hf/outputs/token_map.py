"""Which rank holds each position of a tensor. Integers on the host, equal on all ranks of the group."""

import zlib
from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

PADDING = -1  # in the place of a rank: the model skipped this position, so it has no value


class SharingRanks(NamedTuple):
    """The ranks that share a tensor. With no group, every rank has all of it."""

    group: ProcessGroup | None = None
    is_averaged: Callable[[Tensor], bool] = lambda weight: False  # the job averages its gradient over all ranks
    # Collective, before any weight gets a gradient. Returns whether the ranks met, and so compared its keywords.
    begin_backward: Callable[..., bool] = lambda **agreed: False


class TokenMap:
    """`owners[i]` is the rank that holds position i. A rank stores a row for each of its positions, in their order."""

    def __init__(self, owners: Tensor, sharing: SharingRanks, checksum: int = 0) -> None:
        self.owners, self.sharing, self.group = owners, sharing, sharing.group
        self.rank, self.size = (self.group.rank(), self.group.size()) if self.group else (0, 1)
        self.checksum = checksum  # a checksum of how these positions were chosen, for the ranks to compare
        self._device_positions: dict[tuple[torch.device, bool], Tensor] = {}

    @cached_property
    def positions(self) -> Tensor:
        """This rank's positions."""
        return (self.owners == self.rank).nonzero().flatten()

    @cached_property
    def row_numbers(self) -> Tensor:
        """At each of this rank's positions, the row that stores it."""
        return (self.owners == self.rank).cumsum(0) - 1

    @property
    def numbered(self) -> Tensor:
        return counting_to(len(self.owners))

    @cached_property
    def counts(self) -> tuple[int, ...]:
        """The number of rows on each rank."""
        return tuple(torch.bincount(self.owners - PADDING, minlength=self.size + 1).tolist()[1:])

    @cached_property
    def is_padding(self) -> Tensor:
        return self.owners == PADDING

    @property
    def has_padding(self) -> bool:
        return sum(self.counts) < len(self.owners)

    def positions_on(self, device: torch.device) -> Tensor:
        key = device, torch.is_inference_mode_enabled()
        if key not in self._device_positions:
            self._device_positions[key] = to_device(self.positions, device)
        return self._device_positions[key]

    def same_as(self, other: "TokenMap") -> bool:
        return self is other or (self.group is other.group and torch.equal(self.owners, other.owners))

    def same_padding(self, other: "TokenMap") -> bool:
        return self is other or torch.equal(self.is_padding, other.is_padding)

    def select(self, picks: Tensor) -> tuple["TokenMap", Tensor]:
        """The map of the positions `picks`, and which of this rank's rows it takes."""
        picks = picks.flatten().contiguous()
        chosen = TokenMap(self.owners[picks], self.sharing, zlib.crc32(picks.numpy().data, self.checksum))
        return chosen, self.row_numbers[picks[chosen.positions]]

    @cached_property
    def filled(self) -> "TokenMap":
        """With the padding dealt out among the ranks that have rows."""
        if not self.has_padding:
            return self
        ranks = torch.tensor([rank for rank, count in enumerate(self.counts) if count] or [0], device="cpu")
        dealt = ranks[self.is_padding.cumsum(0) % len(ranks)]
        return TokenMap(torch.where(self.is_padding, dealt, self.owners), self.sharing, self.checksum)

    @cached_property
    def replicated(self) -> "TokenMap":
        """With every row on every rank."""
        return TokenMap(self.owners.clamp(max=0), SharingRanks(), self.checksum) if self.group else self

    @cached_property
    def gather_order(self) -> Tensor:
        """Where each position that is not padding lies, among all ranks' rows joined in rank order."""
        return inverse(self.owners[~self.is_padding].argsort(stable=True))


def counting_to(stop: int) -> Tensor:
    """`torch.arange(stop)`, which must not be changed: all batches share it."""
    return _numbers(1 << max(0, stop - 1).bit_length())[:stop]


@lru_cache(maxsize=4)
@torch.inference_mode(False)  # training may use it later
def _numbers(count: int) -> Tensor:
    return torch.arange(count, device="cpu")


def inverse(permutation: Tensor) -> Tensor:
    return torch.empty_like(permutation).scatter_(0, permutation, torch.arange(len(permutation), device="cpu"))


def to_device(indices: Tensor, device: torch.device) -> Tensor:
    """Without waiting for the device."""
    if indices.is_inference() and not torch.is_inference_mode_enabled():  # which autograd could not save
        indices = indices.clone()
    return (indices.pin_memory() if device.type == "cuda" else indices).to(device, non_blocking=True)
