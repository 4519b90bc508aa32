"""The memory-bound steps around attention: packing for a transfer, unpacking, and merging partial results."""

import os
import shutil
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Region(NamedTuple):
    """Some rows and heads of a [batch, rows, heads, dim] tensor, and where they lie in a flat buffer.

    There, from `offset` on, each row of each sample takes `width` elements, and a row's samples are together.
    """

    row: int
    rows: int
    head: int
    heads: int
    offset: int
    width: int

    def inside(self, x: Tensor) -> Tensor:
        return x[:, self.row : self.row + self.rows, self.head : self.head + self.heads]

    def strides(self, batch: int, dim: int) -> tuple[tuple[int, ...], tuple[int, ...], int]:
        """The arguments of `as_strided` that view it in the buffer, as `[batch, rows, heads, dim]`."""
        return (batch, self.rows, self.heads, dim), (self.width, batch * self.width, dim, 1), self.offset


def accumulation_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which sums are kept."""
    return torch.float64 if dtype == torch.float64 else torch.float32


class RegionCopy:
    """Copies between some tensors and one flat buffer, in one launch. `regions` has a list for each tensor."""

    def __init__(self, regions: Sequence[Sequence[Region]]) -> None:
        self.regions, self.is_empty = regions, not any(regions)
        self.launches: dict[Any, Any] = {}  # by direction and strides

    def pack(self, tensors: Sequence[Tensor], buffer: Tensor) -> None:
        if self.is_empty or self._launch(tensors, buffer, None):
            return
        for x, regions in zip(tensors, self.regions, strict=True):
            for region in regions:
                buffer.as_strided(*region.strides(len(x), x.shape[3])).copy_(region.inside(x))

    def unpack(self, tensors: Sequence[Tensor], buffer: Tensor, adds: tuple[bool, ...]) -> None:
        """Where it adds to a tensor, it sums overlapping regions before it rounds."""
        if self.is_empty or self._launch(tensors, buffer, adds):
            return
        for x, regions, add in zip(tensors, self.regions, adds, strict=True):
            total = x.to(accumulation_dtype(x.dtype)) if add and regions else x
            for region in regions:
                part = buffer.as_strided(*region.strides(len(x), x.shape[3]))
                (Tensor.add_ if add else Tensor.copy_)(region.inside(total), part)
            x.copy_(total)

    def _launch(self, tensors: Sequence[Tensor], buffer: Tensor, adds: tuple[bool, ...] | None) -> bool:
        """Returns False where Triton cannot do it. One copy always gets the same shapes, dtypes and device."""
        key = adds, *map(Tensor.stride, tensors)
        launch: Any = self.launches.get(key)
        if launch is None:
            kernels = triton_kernels(buffer)
            launch = self.launches[key] = kernels.CopyLaunch(tensors, buffer, self.regions, adds) if kernels else False
        if launch:
            launch(tensors, buffer)
        return bool(launch)


def merge(out: Tensor, lse: Tensor, part: Tensor, part_lse: Tensor) -> None:
    """Folds attention over more keys into `out`, `[batch, rows, heads, dim]`, and `lse`, `[batch, heads, rows]`."""
    if kernels := triton_kernels(out):
        return kernels.merge(out, lse, part, part_lse)
    out.copy_(out.to(lse.dtype).lerp_(part.to(lse.dtype), torch.sigmoid(part_lse - lse).mT[..., None]))
    torch.logaddexp(lse, part_lse, out=lse)


def dots(a: Tensor, b: Tensor) -> Tensor:
    """The dot product of each head's two vectors, as [batch, heads, rows]."""
    if kernels := triton_kernels(a):
        return kernels.dots(a, b)
    return a.to(accumulation_dtype(a.dtype), copy=True).mul_(b).sum(-1).mT


def triton_kernels(x: Tensor) -> Any:
    return _import_triton_kernels() if x.is_cuda and x.dtype != torch.float64 and x.numel() else None


def has_triton() -> bool:
    """Triton builds its launchers with a C compiler."""
    return bool((os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")) and find_spec("triton"))


@cache
def _import_triton_kernels() -> Any:
    """Without them, torch does the same in more launches."""
    return import_module("usp.kernels.copies_triton") if has_triton() else None
