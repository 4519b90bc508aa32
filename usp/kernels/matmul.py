"""Attention as cuBLAS products over large tiles of scores, for what the flash kernels refuse: heads of over 256.

A flash kernel keeps a tile's output in registers, which such heads overflow. But each of their scores takes so much
arithmetic that it can afford a trip through the GPU's memory.
"""

import math
from collections.abc import Iterator, Sequence
from importlib import import_module
from typing import Any

import torch
from einops import rearrange
from torch import Tensor
from torch.nn.functional import pad

from usp.kernels.base import (
    Feature,
    GradientBuffers,
    Kernel,
    KernelRequirements,
    ScoreOptions,
    gpu_unsupported_reason,
)
from usp.kernels.copies import dots, has_triton
from usp.schedule.kernel_calls import KernelCall

TILE_SCORES, TILE_KEYS = 1 << 26, 8192
TILE_QUERIES = 1024  # at most, since a tile computes its masked scores too
KEY_ALIGNMENT = 64  # cuBLAS is far slower on rows of other lengths


class Matmul(Kernel):
    """Inside, tensors are `[batch × K/V heads, rows, dim]`, with a row for each query head of each token."""

    name = "matmul"
    features = frozenset({Feature.PACKING, Feature.WINDOW, Feature.SOFTCAP, Feature.DETERMINISM})

    def unsupported_reason(self, requirements: KernelRequirements) -> str | None:
        if torch.version.hip or not has_triton():
            return "it needs an NVIDIA GPU, Triton and a C compiler"
        return gpu_unsupported_reason(
            requirements, range(8, 100), "an Ampere GPU or later", max_dim=math.inf
        ) or super().unsupported_reason(requirements)

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, call: KernelCall, scores: ScoreOptions, into: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        tiling = Tiling(q, k, call)
        q, k, v = tiling.queries(q), tiling.keys(k), tiling.keys(v)
        out = q.new_zeros(*q.shape[:2], v.shape[2], dtype=torch.float32)
        top = out.new_full(q.shape[:2], -1e30)  # finite, for the rows that a tile masks wholly
        total = torch.zeros_like(top)
        for rows, keys in tiling:
            products = _product(q[:, rows], k[:, keys].mT)
            weights = torch.empty_like(products, dtype=q.dtype)
            _triton().softmax(products, weights, out, top, total, *tiling.place(rows, keys), scores)
            _add_product(out[:, rows], weights, v[:, keys])
            del products, weights
        lse = tiling.restore((top + total.log())[..., None], torch.float32)[..., 0].mT.contiguous()
        return tiling.restore(out.div_(total[..., None]), q.dtype), lse

    def backward(
        self,
        dout: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        call: KernelCall,
        scores: ScoreOptions,
        into: GradientBuffers = (None, None, None),
    ) -> Sequence[Tensor]:
        tiling, key_count = Tiling(q, k, call), k.shape[1]
        lse, delta = (tiling.queries(x.mT[..., None])[..., 0].contiguous() for x in (lse, dots(dout, out)))
        dout, q, k, v = tiling.queries(dout), tiling.queries(q), tiling.keys(k), tiling.keys(v)
        dq, dk, dv = (x.new_zeros(x.shape, dtype=torch.float32) for x in (q, k, v))
        for rows, keys in tiling:
            products, dweights = _product(q[:, rows], k[:, keys].mT), _product(dout[:, rows], v[:, keys].mT)
            weights, dlogits = (torch.empty_like(products, dtype=q.dtype) for _ in range(2))
            _triton().softmax_backward(
                products, dweights, weights, dlogits, lse, delta, *tiling.place(rows, keys), scores
            )
            _add_product(dq[:, rows], dlogits, k[:, keys], scores.scale)
            _add_product(dk[:, keys], dlogits.mT, q[:, rows], scores.scale)
            _add_product(dv[:, keys], weights.mT, dout[:, rows])
            del products, dweights, weights, dlogits
        return [tiling.restore(dq, q.dtype), *(tiling.restore(x[:, :key_count], q.dtype, 1) for x in (dk, dv))]


class Tiling:
    """The tiles of one call, as slices of rows and of keys. A tile may span documents: each query has its own keys."""

    def __init__(self, q: Tensor, k: Tensor, call: KernelCall) -> None:
        self.kv_heads, self.group = k.shape[2], q.shape[2] // k.shape[2]
        self.step = min(TILE_QUERIES, max(16, TILE_SCORES // (TILE_KEYS * q.shape[0] * q.shape[2])))
        if (key := (Matmul.name, q.device)) not in call.on_device:
            bounds = visible_keys(call)
            on_device = (bounds.pin_memory() if q.is_cuda else bounds).to(q.device, non_blocking=True)
            call.on_device[key] = bounds.numpy(), on_device
        self.bounds, self.device_bounds = call.on_device[key]

    def __iter__(self) -> Iterator[tuple[slice, slice]]:
        for i in range(0, len(self.bounds), self.step):
            bounds = self.bounds[i : i + self.step]
            first, stop = int(bounds[0, 0]), int(bounds[-1, 1])
            stop += -stop % KEY_ALIGNMENT
            for j in range(first - first % KEY_ALIGNMENT, stop, TILE_KEYS):
                yield slice(i * self.group, (i + len(bounds)) * self.group), slice(j, min(stop, j + TILE_KEYS))

    def place(self, rows: slice, keys: slice) -> tuple[Tensor, int, int, int]:
        """What a kernel needs to mask a tile."""
        return self.device_bounds, self.group, rows.start, keys.start

    def queries(self, x: Tensor) -> Tensor:
        return rearrange(x, "b t (h g) d -> (b h) (t g) d", h=self.kv_heads)

    def keys(self, x: Tensor) -> Tensor:
        return pad(rearrange(x, "b t h d -> (b h) t d"), (0, 0, 0, -x.shape[1] % KEY_ALIGNMENT))

    def restore(self, x: Tensor, dtype: torch.dtype, group: int | None = None) -> Tensor:
        pattern = "(b h) (t g) d -> b t (h g) d"
        return rearrange(x.to(dtype), pattern, h=self.kv_heads, g=group or self.group).contiguous()


def visible_keys(call: KernelCall) -> Tensor:
    """`[queries, 2]`: each query's first key and the key after its last. Neither ever falls."""
    cu_q, cu_k = (torch.tensor(x, device="cpu") for x in (call.cu_seqlens_q, call.cu_seqlens_k))
    segment = torch.repeat_interleave(cu_q.diff())
    first, stop = cu_k[segment], cu_k[segment + 1]
    diagonal = torch.arange(len(segment), device="cpu") + stop - cu_q[segment + 1]
    left, right = call.window
    first = first if left < 0 else first.maximum(diagonal - left)
    stop = stop if right < 0 else stop.minimum(diagonal + right + 1)
    return torch.stack([first, stop], 1).int()


def _product(a: Tensor, b: Tensor) -> Tensor:
    return torch.bmm(a, b, torch.float32)


def _add_product(total: Tensor, a: Tensor, b: Tensor, factor: float = 1.0) -> None:
    torch.baddbmm(total, a, b, torch.float32, alpha=factor, out=total)


def _triton() -> Any:
    return import_module("usp.kernels.matmul_triton")
