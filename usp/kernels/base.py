"""The interface of an attention kernel, and what the kernels share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from enum import Enum
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from usp.schedule.kernel_calls import KernelCall, KernelCapabilities

GradientBuffers = tuple[Tensor | None, Tensor | None, Tensor | None]


class Feature(str, Enum):
    PACKING = "packed documents"
    WINDOW = "a window"
    SOFTCAP = "softcap"
    ALIBI = "alibi_slopes"
    DROPOUT = "dropout"
    DETERMINISM = "torch.use_deterministic_algorithms"


class KernelRequirements(NamedTuple):
    """What a call asks of its kernel."""

    device: torch.device
    dtype: torch.dtype
    dim: int  # the larger of the query's and the value's
    features: frozenset[Feature]


class ScoreOptions(NamedTuple):
    """How logits become weights."""

    scale: float
    softcap: float = 0.0
    slopes: Tensor | None = None  # [batch or 1, heads]
    dropout_p: float = 0.0
    seed: int = 0


class Kernel(ABC):
    """Attention on one device. Tensors are [batch, tokens, heads, dim], and the log-sum-exp [batch, heads, tokens].

    A kernel may write a result into the tensor that is offered for it, or return a new one. In backward, `out`
    and `lse` are over all of each query's keys, of which this call may have a part; skipped keys get zero gradient.
    """

    name: str
    capabilities = KernelCapabilities()
    features: frozenset[Feature]

    def unsupported_reason(self, requirements: KernelRequirements) -> str | None:
        """Why this kernel cannot serve the call, if it cannot."""
        if missing := requirements.features - self.features:
            return f"it does not take {' or '.join(sorted(feature.value for feature in missing))}"
        return None

    @abstractmethod
    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, call: KernelCall, scores: ScoreOptions, into: Tensor | None = None
    ) -> tuple[Tensor, Tensor]: ...

    @abstractmethod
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
    ) -> Sequence[Tensor]: ...


class KernelInputs(NamedTuple):
    """One launch of a library's kernel: `[batch, tokens, heads, dim]`, or with `cu_seqlens` `[tokens, heads, dim]`."""

    q: Tensor
    k: Tensor
    v: Tensor
    call: KernelCall
    scores: ScoreOptions
    cu_seqlens: tuple[Tensor, Tensor] | tuple[None, None]


class LibraryKernel(Kernel):
    """Fits a library's kernel to the interface: such kernels take one head dim, and packed samples one at a time."""

    @abstractmethod
    def launch(self, x: KernelInputs, into: Tensor | None) -> tuple[Tensor, Tensor]: ...

    @abstractmethod
    def launch_backward(
        self, x: KernelInputs, dout: Tensor, out: Tensor, lse: Tensor, into: GradientBuffers
    ) -> Sequence[Tensor]: ...

    def takes_dims(self, q: Tensor, v: Tensor) -> bool:
        return q.shape[-1] == v.shape[-1]

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, call: KernelCall, scores: ScoreOptions, into: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        if not self.takes_dims(q, v):
            widened = _widen(q, k, v)
            out, lse = self.forward(widened[0], widened[1], widened[2], call, scores)
            return out[..., : v.shape[-1]], lse
        if len(call.cu_seqlens_q) == 2:
            return self.launch(KernelInputs(q, k, v, call, scores, (None, None)), into)
        samples = [self.launch(x, _sample(into, b)) for b, x in enumerate(_varlen_samples(q, k, v, call, scores))]
        return _stack([out for out, _ in samples], into), _stack([lse for _, lse in samples], None)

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
        if not self.takes_dims(q, v):
            widened = _widen(dout, q, k, v, out)
            grads = self.backward(widened[0], widened[1], widened[2], widened[3], widened[4], lse, call, scores)
            return [grad[..., : x.shape[-1]] for grad, x in zip(grads, (q, k, v), strict=True)]
        lse = lse.contiguous()
        if len(call.cu_seqlens_q) == 2:
            return self.launch_backward(KernelInputs(q, k, v, call, scores, (None, None)), dout, out, lse, into)
        samples = [
            self.launch_backward(
                x, dout[b], out[b], lse[b], (_sample(into[0], b), _sample(into[1], b), _sample(into[2], b))
            )
            for b, x in enumerate(_varlen_samples(q, k, v, call, scores))
        ]
        return [_stack(grads, whole) for grads, whole in zip(zip(*samples, strict=True), into, strict=True)]


def gpu_unsupported_reason(
    requirements: KernelRequirements, majors: Sequence[int], family: str, max_dim: float = 256
) -> str | None:
    """What the kernels for GPUs ask in common."""
    if requirements.device.type != "cuda" or torch.cuda.get_device_capability(requirements.device)[0] not in majors:
        return f"it needs {family}"
    if requirements.dtype not in (torch.bfloat16, torch.float16):
        return "it takes only bfloat16 and float16"
    return f"it takes head dims up to {max_dim}" if requirements.dim > max_dim else None


@lru_cache(maxsize=2048)
def device_ints(values: tuple, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A table from the schedule on the device, sent once for all layers and without a synchronisation."""
    table = torch.tensor(values, dtype=dtype, device="cpu", pin_memory=device.type == "cuda")
    return table.to(device, non_blocking=True)


def _varlen_samples(q: Tensor, k: Tensor, v: Tensor, call: KernelCall, scores: ScoreOptions) -> list[KernelInputs]:
    if (cu_seqlens := call.on_device.get(device := q.device)) is None:
        cu_seqlens = call.on_device[device] = tuple(
            device_ints(x, torch.int32, device) for x in (call.cu_seqlens_q, call.cu_seqlens_k)
        )
    seeded = [scores._replace(seed=scores.seed + b) if b else scores for b in range(q.shape[0])]
    return [KernelInputs(q[b], k[b], v[b], call, own, cu_seqlens) for b, own in enumerate(seeded)]


def _sample(x: Tensor | None, b: int) -> Tensor | None:
    return None if x is None else x[b]


def _stack(samples: Sequence[Tensor], into: Tensor | None) -> Tensor:
    if into is not None and into.data_ptr() == samples[0].data_ptr():  # the kernel has written them there
        return into
    return samples[0][None] if len(samples) == 1 else torch.stack(list(samples))


def _widen(*tensors: Tensor) -> list[Tensor]:
    dim = max(x.shape[-1] for x in tensors)
    return [pad(x, (0, dim - x.shape[-1])) if x.shape[-1] < dim else x for x in tensors]
