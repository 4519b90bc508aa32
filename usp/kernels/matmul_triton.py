"""The softmax between the products of `matmul`. A program has one row of a tile, `[batch × K/V heads, rows, keys]`."""

import triton
import triton.language as tl
from torch import Tensor

from usp.kernels.base import ScoreOptions
from usp.kernels.matmul import KEY_ALIGNMENT, TILE_KEYS

INTEGERS = "all_rows", "group", "first_row", "first_key", "key_blocks"  # which change with the documents


def softmax(
    products: Tensor,
    weights: Tensor,
    out: Tensor,
    top: Tensor,
    total: Tensor,
    bounds: Tensor,
    group: int,
    first_row: int,
    first_key: int,
    scores: ScoreOptions,
) -> None:
    """Writes the weights, and rescales the sums `out` and `total` to each row's new `top` logit."""
    heads, rows, keys = products.shape
    where = bounds, top.shape[1], group, first_row, first_key, keys // KEY_ALIGNMENT
    dims = out.shape[2], triton.next_power_of_2(out.shape[2])
    _softmax[rows, heads](products, weights, out, top, total, *where, *_options(scores), *dims, num_warps=8)


def softmax_backward(
    products: Tensor,
    dweights: Tensor,
    weights: Tensor,
    dlogits: Tensor,
    lse: Tensor,
    delta: Tensor,
    bounds: Tensor,
    group: int,
    first_row: int,
    first_key: int,
    scores: ScoreOptions,
) -> None:
    """Writes the weights, and the gradients of the logits before any softcap."""
    heads, rows, keys = products.shape
    where = bounds, lse.shape[1], group, first_row, first_key, keys // KEY_ALIGNMENT
    tensors = products, dweights, weights, dlogits, lse, delta
    _softmax_backward[rows, heads](*tensors, *where, *_options(scores), num_warps=16)


def _options(scores: ScoreOptions) -> tuple[float, float, int, int]:
    return float(scores.scale), float(scores.softcap), KEY_ALIGNMENT, TILE_KEYS


@triton.jit
def _logits(
    products: tl.tensor,
    bounds: tl.tensor,
    group: tl.int32,
    first_row: tl.int32,
    first_key: tl.int32,
    key_blocks: tl.int32,
    scale: tl.float32,
    SOFTCAP: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    KEYS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """This row's logits, which of them it sees, their offsets in the tile, and which of those are in the row."""
    j = tl.arange(0, KEYS)
    offsets = (tl.program_id(1).to(tl.int64) * tl.num_programs(0) + tl.program_id(0)) * key_blocks * ALIGNMENT + j
    inside = j < key_blocks * ALIGNMENT
    logits = tl.load(products + offsets, inside, 0.0) * scale
    if SOFTCAP != 0:
        logits = (2 * tl.sigmoid(logits * (2 / SOFTCAP)) - 1) * SOFTCAP
    own = bounds + 2 * ((first_row + tl.program_id(0)) // group)
    seen = inside & (first_key + j >= tl.load(own)) & (first_key + j < tl.load(own + 1))
    return logits, seen, offsets, inside


@triton.jit(do_not_specialize=INTEGERS)
def _softmax(
    products: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    top: tl.tensor,
    total: tl.tensor,
    bounds: tl.tensor,
    all_rows: tl.int32,
    group: tl.int32,
    first_row: tl.int32,
    first_key: tl.int32,
    key_blocks: tl.int32,
    scale: tl.float32,
    SOFTCAP: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    KEYS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    logits, seen, offsets, inside = _logits(
        products, bounds, group, first_row, first_key, key_blocks, scale, SOFTCAP, ALIGNMENT, KEYS
    )
    logits = tl.where(seen, logits, float("-inf"))
    row = tl.program_id(1).to(tl.int64) * all_rows + first_row + tl.program_id(0)
    old_top, old_total = tl.load(top + row), tl.load(total + row)
    new_top = tl.maximum(old_top, tl.max(logits, 0))
    values, fade = tl.exp(logits - new_top), tl.exp(old_top - new_top)
    tl.store(weights + offsets, values, inside)
    d = tl.arange(0, BLOCK_DIM)
    tl.store(out + row * DIM + d, tl.load(out + row * DIM + d, d < DIM) * fade, d < DIM)
    new_total = old_total * fade + tl.sum(values, 0)
    tl.debug_barrier()  # every thread has read the old values
    tl.store(top + row, new_top)
    tl.store(total + row, new_total)


@triton.jit(do_not_specialize=INTEGERS)
def _softmax_backward(
    products: tl.tensor,
    dweights: tl.tensor,
    weights: tl.tensor,
    dlogits: tl.tensor,
    lse: tl.tensor,
    delta: tl.tensor,
    bounds: tl.tensor,
    all_rows: tl.int32,
    group: tl.int32,
    first_row: tl.int32,
    first_key: tl.int32,
    key_blocks: tl.int32,
    scale: tl.float32,
    SOFTCAP: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    logits, seen, offsets, inside = _logits(
        products, bounds, group, first_row, first_key, key_blocks, scale, SOFTCAP, ALIGNMENT, KEYS
    )
    row = tl.program_id(1).to(tl.int64) * all_rows + first_row + tl.program_id(0)
    values = tl.where(seen, tl.exp(logits - tl.load(lse + row)), 0.0)
    gradients = values * (tl.load(dweights + offsets, inside, 0.0) - tl.load(delta + row))
    if SOFTCAP != 0:
        gradients *= 1 - logits * logits / (SOFTCAP * SOFTCAP)
    tl.store(weights + offsets, values, inside)
    tl.store(dlogits + offsets, gradients, inside)
