"""FlashAttention-4, for Hopper and Blackwell."""

from collections.abc import Sequence
from functools import cache
from importlib import import_module
from inspect import signature
from typing import Any

import torch
from torch import Tensor

from usp.kernels.base import (
    Feature,
    GradientBuffers,
    KernelInputs,
    KernelRequirements,
    LibraryKernel,
    device_ints,
    gpu_unsupported_reason,
)

MANY_SEGMENTS = 257  # from which it compiles variants that look a tile's segment up
TILE = 128  # its dense backward has variants for queries or keys of a single tile


@cache
def _interface() -> Any:
    return import_module("flash_attn.cute.interface")


class Flash4(LibraryKernel):
    name = "flash4"
    features = frozenset({Feature.PACKING, Feature.WINDOW, Feature.SOFTCAP, Feature.ALIBI})

    def unsupported_reason(self, requirements: KernelRequirements) -> str | None:
        if reason := gpu_unsupported_reason(
            requirements, (9, 10), "a Hopper or Blackwell data-centre GPU"
        ) or super().unsupported_reason(requirements):
            return reason
        blackwell = torch.cuda.get_device_capability(requirements.device)[0] == 10
        if requirements.dim > 128 and blackwell:
            return "on Blackwell it takes head dims up to 128"
        if Feature.ALIBI in requirements.features and (blackwell or Feature.SOFTCAP in requirements.features):
            return "it takes alibi_slopes only on Hopper, and without softcap"
        if torch.version.hip:  # whose gfx9 GPUs report Hopper's number
            return "it needs an NVIDIA GPU"
        install = 'install it with `pip install "usp-attention[flash]"`'
        try:
            parameters = signature(_interface()._flash_attn_fwd).parameters
        except Exception as error:  # an old copy fails in many ways beside a newer CuTe DSL
            return f"it does not import ({error}); {install}"
        if not {"out", "return_lse", "max_seqlen_q"} <= parameters.keys():
            return f"this flash_attn.cute is the early one that flash-attn 2 ships; {install}, after flash-attn"
        return None

    def takes_dims(self, q: Tensor, v: Tensor) -> bool:
        # Its backward takes unequal dims only where each query head has a K/V head of its own.
        return super().takes_dims(q, v) or (q.shape[-1], v.shape[-1], q.shape[-2]) == (192, 128, v.shape[-2])

    def launch(self, x: KernelInputs, into: Tensor | None) -> tuple[Tensor, Tensor]:
        return _interface()._flash_attn_fwd(x.q, x.k, x.v, out=into, return_lse=True, **_options(x, False))[:2]

    def launch_backward(
        self, x: KernelInputs, dout: Tensor, out: Tensor, lse: Tensor, into: GradientBuffers
    ) -> Sequence[Tensor]:
        if (
            x.cu_seqlens[0] is None
            and len(x.q) == 1
            and min(x.q.shape[1], x.k.shape[1]) <= TILE
            and x.scores.slopes is None
        ):
            return self._backward_as_packed(x, dout, out, lse, into)
        dq, dk, dv = into
        return _interface()._flash_attn_bwd(x.q, x.k, x.v, out, dout, lse, dq=dq, dk=dk, dv=dv, **_options(x, True))

    def _backward_as_packed(
        self, x: KernelInputs, dout: Tensor, out: Tensor, lse: Tensor, into: GradientBuffers
    ) -> Sequence[Tensor]:
        """A short call is rare in a job of packs, and would compile a kernel of its own."""
        bounds_q, bounds_k = (device_ints((0, rows.shape[1]), torch.int32, rows.device) for rows in (x.q, x.k))
        packed = KernelInputs(x.q[0], x.k[0], x.v[0], x.call, x.scores, (bounds_q, bounds_k))
        dq, dk, dv = (None if buffer is None else buffer[0] for buffer in into)
        return [grad[None] for grad in self.launch_backward(packed, dout[0], out[0], lse[0], (dq, dk, dv))]


def _options(x: KernelInputs, backward: bool) -> dict[str, Any]:
    left, right = x.call.window
    options = {
        "softmax_scale": x.scores.scale,
        "softcap": x.scores.softcap,
        "window_size_left": None if left < 0 else left,
        "window_size_right": None if right < 0 else right,
    }
    if x.scores.slopes is not None:
        options |= import_module("usp.kernels.flash4_alibi").options(x, backward)
    if x.cu_seqlens[0] is None:
        return options
    # These are only upper bounds, and bounds of a single tile would compile variants of their own.
    bounds = {"max_seqlen_q": max(x.call.max_q, 512), "max_seqlen_k": max(x.call.max_k, 512)}
    return {**options, **bounds, "cu_seqlens_q": x.cu_seqlens[0], "cu_seqlens_k": x.cu_seqlens[1]}
