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


class Patch(NamedTuple):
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

    def view(self, buffer: Tensor, batch: int, dim: int) -> Tensor:
        shape, strides = (batch, self.rows, self.heads, dim), (self.width, batch * self.width, dim, 1)
        return buffer.as_strided(shape, strides, self.offset)


Patches = tuple[tuple[Patch, ...], ...]  # for each of some tensors


def wide(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which sums are kept."""
    return torch.promote_types(dtype, torch.float32)


def pack(tensors: Sequence[Tensor], buffer: Tensor, patches: Patches) -> None:
    if fused := _fused(buffer):
        return fused.move(tensors, buffer, patches, None)
    for x, own in zip(tensors, patches, strict=True):
        for patch in own:
            patch.view(buffer, len(x), x.shape[3]).copy_(patch.inside(x))


def unpack(tensors: Sequence[Tensor], buffer: Tensor, patches: Patches, adds: Sequence[bool]) -> None:
    """Fills the tensors' patches. Where it adds to them, it sums overlapping patches before it rounds."""
    if fused := _fused(buffer):
        return fused.move(tensors, buffer, patches, tuple(adds))
    for x, own, add in zip(tensors, patches, adds, strict=True):
        total = x.to(wide(x.dtype)) if add and own else x
        for patch in own:
            (Tensor.add_ if add else Tensor.copy_)(patch.inside(total), patch.view(buffer, len(x), x.shape[3]))
        x.copy_(total)


def merge(out: Tensor, lse: Tensor, part: Tensor, part_lse: Tensor) -> None:
    """Folds attention over some more keys into `out` and `lse`."""
    if fused := _fused(out):
        return fused.merge(out, lse, part, part_lse)
    out.copy_(out.to(lse.dtype).lerp_(part.to(lse.dtype), torch.sigmoid(part_lse - lse).mT[..., None]))
    torch.logaddexp(lse, part_lse, out=lse)


def dots(a: Tensor, b: Tensor) -> Tensor:
    """The dot product of each head's two vectors, as [batch, heads, rows]."""
    if fused := _fused(a):
        return fused.dots(a, b)
    return a.to(wide(a.dtype), copy=True).mul_(b).sum(-1).mT


def _fused(x: Tensor) -> Any:
    return _triton_kernels() if x.is_cuda and x.dtype != torch.float64 and x.numel() else None


@cache
def _triton_kernels() -> Any:
    """Triton builds its launchers with a C compiler. Without either, torch does the same in more launches."""
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    return import_module("usp.kernels.fused") if compiler and find_spec("triton") else None
