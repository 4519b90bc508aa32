"""Compiles at once all the kernel variants that new documents could need, because one rank's stall is every rank's.

Left alone, a rank would meet them one by one and at other steps than its peers: its first lone document, its first
keys from another rank, its first pass that is cut into finer head groups.
"""

from collections.abc import Iterator
from itertools import product
from typing import TYPE_CHECKING, NamedTuple

import torch

from usp.kernels.base import Kernel
from usp.kernels.copies import Region, RegionCopy, accumulation_dtype, merge
from usp.kernels.flash4 import MANY_SEGMENTS, Flash4
from usp.layout import Grid
from usp.layout.heads import head_stages
from usp.profiling import phase
from usp.schedule.attention import PIPELINE_LIMITS, AttentionShape
from usp.schedule.kernel_calls import KernelCall

if TYPE_CHECKING:
    from usp.attention.preparation import CheckedCall

ROWS = 1024


class Variant(NamedTuple):
    """What FlashAttention-4 compiles a kernel for, of the things that change with the documents."""

    ratio: int  # of query heads to K/V heads
    window: tuple[int, int]  # only which sides are open counts
    segments: int


def variants(shape: AttentionShape, window: tuple[int, int], grid: Grid, u: int, packed: bool) -> set[Variant]:
    left, right = window
    segments = (1, 2, MANY_SEGMENTS) if packed else (1, 2) if grid.ring > 1 else (1,)
    # Documents shorter than a window lose it. Keys from other ranks may lie wholly inside either side.
    windows = {window, (-1, right if right <= 0 else -1)}
    found = set(product(_ratios(shape, grid, u, share_kv=grid.ulysses > 1), windows, segments))
    if grid.ring > 1:
        found |= set(product(_ratios(shape, grid, u, share_kv=False), product({left, -1}, {right, -1}), segments))
    return {Variant(*each) for each in found}


@phase("warm_up")
@torch.no_grad()
def warm_up(call: "CheckedCall", kernel: Kernel, grid: Grid, u: int, packed: bool, backward: bool) -> None:
    if grid.size > 1:
        _run_copies(call, backward)
    if isinstance(kernel, Flash4) and not call.has_slopes:
        for variant in sorted(variants(call.shape, call.window, grid, u, packed)):
            run_variant(call, kernel, variant, backward)


def run_variant(call: "CheckedCall", kernel: Kernel, variant: Variant, backward: bool) -> None:
    ratio, (left, right), segments = variant
    dim, value_dim, bounds = call.shape.dim, call.shape.value_dim, (*range(segments), ROWS)
    q, k, v = (_zeros(call, *sizes) for sizes in ((2 * ratio, dim), (2, dim), (2, value_dim)))
    rows, window = slice(0, ROWS), (min(left, ROWS), min(right, ROWS))
    launch = KernelCall(rows, rows, bounds, bounds, ROWS, ROWS, window, 0, False)
    out, lse = kernel.forward(q, k, v, launch, call.scores)
    if backward:
        kernel.backward(torch.zeros_like(out), q, k, v, out, lse, launch, call.scores)


def _ratios(shape: AttentionShape, grid: Grid, u: int, share_kv: bool) -> Iterator[int]:
    for counts in product(range(1, PIPELINE_LIMITS["cuda"].max_units + 1), repeat=2):
        stages = head_stages(shape.heads, shape.kv_heads, grid.ulysses, counts, share_kv)
        yield from (len(stage[u].q) // len(stage[u].kv) for stage in stages if stage[u].q)


def _run_copies(call: "CheckedCall", backward: bool) -> None:
    """Packing K and V, merging outputs, and adding up gradients in the model's dtype or in float32."""
    dim, value_dim = call.shape.dim, call.shape.value_dim
    wide, width = accumulation_dtype(call.dtype), dim + value_dim
    kv, buffer = [_zeros(call, 1, dim), _zeros(call, 1, value_dim)], _zeros(call, 1, width).flatten()
    regions = [[Region(0, ROWS, 0, 1, offset, width)] for offset in (0, dim)]
    RegionCopy(regions).pack(kv, buffer)
    lse, part_lse = buffer.new_zeros(2, 1, 1, ROWS, dtype=wide)
    merge(kv[1].to(wide), lse, kv[1], part_lse)
    for dtype in (call.dtype, wide) if backward else ():
        RegionCopy(regions).unpack([x.to(dtype) for x in kv], buffer, (True, True))


def _zeros(call: "CheckedCall", heads: int, dim: int) -> torch.Tensor:
    return torch.zeros(1, ROWS, heads, dim, dtype=call.dtype, device=call.device)
