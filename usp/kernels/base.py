"""The interface of an attention kernel, and what the kernels share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from enum import Enum
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from usp.calls import Call, Form

Into = tuple[Tensor | None, Tensor | None, Tensor | None]


class Feature(str, Enum):
    PACKING = "packed documents"
    WINDOW = "a window"
    SOFTCAP = "softcap"
    ALIBI = "alibi_slopes"
    DROPOUT = "dropout"
    DETERMINISM = "torch.use_deterministic_algorithms"


class Needs(NamedTuple):
    """What a call asks of its kernel."""

    device: torch.device
    dtype: torch.dtype
    dim: int  # the larger of the query's and the value's
    features: frozenset[Feature]


class Scores(NamedTuple):
    """How logits become weights."""

    scale: float
    softcap: float = 0.0
    slopes: Tensor | None = None  # [batch or 1, heads]
    dropout_p: float = 0.0
    seed: int = 0


class Kernel(ABC):
    """Attention on one device. Tensors are [batch, rows, heads, dim], and the log-sum-exp [batch, heads, rows].

    A kernel may write a result into the tensor that is offered for it, or return a new one. In backward, `out`
    and `lse` are those of the whole row, of which this call may be a part; skipped keys get zero gradient.
    """

    name: str
    form = Form()
    features: frozenset[Feature]

    def lacks(self, needs: Needs) -> str | None:
        """Why this kernel cannot serve the call, if it cannot."""
        if missing := needs.features - self.features:
            return f"it does not take {' or '.join(sorted(feature.value for feature in missing))}"
        return None

    @abstractmethod
    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, call: Call, scores: Scores, into: Tensor | None = None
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
        call: Call,
        scores: Scores,
        into: Into = (None, None, None),
    ) -> Sequence[Tensor]: ...


class Inputs(NamedTuple):
    """One launch of a library's kernel: dense, or with `cuts` one row of the batch without its batch axis."""

    q: Tensor
    k: Tensor
    v: Tensor
    call: Call
    scores: Scores
    cuts: tuple[Tensor, Tensor] | tuple[None, None]


class LibraryKernel(Kernel):
    """Fits a library's kernel to the interface: such kernels take one head dim, and packed rows one at a time."""

    @abstractmethod
    def launch(self, x: Inputs, into: Tensor | None) -> tuple[Tensor, Tensor]: ...

    @abstractmethod
    def launch_backward(self, x: Inputs, dout: Tensor, out: Tensor, lse: Tensor, into: Into) -> Sequence[Tensor]: ...

    def takes_dims(self, q: Tensor, v: Tensor) -> bool:
        return q.shape[-1] == v.shape[-1]

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, call: Call, scores: Scores, into: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        if not self.takes_dims(q, v):
            wide = _widen(q, k, v)
            out, lse = self.forward(wide[0], wide[1], wide[2], call, scores)
            return out[..., : v.shape[-1]], lse
        if len(call.q_cuts) == 2:
            return self.launch(Inputs(q, k, v, call, scores, (None, None)), into)
        rows = [self.launch(x, _row(into, b)) for b, x in enumerate(_packed_rows(q, k, v, call, scores))]
        return _stack([out for out, _ in rows]), _stack([lse for _, lse in rows])

    def backward(
        self,
        dout: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        call: Call,
        scores: Scores,
        into: Into = (None, None, None),
    ) -> Sequence[Tensor]:
        if not self.takes_dims(q, v):
            wide = _widen(dout, q, k, v, out)
            grads = self.backward(wide[0], wide[1], wide[2], wide[3], wide[4], lse, call, scores)
            return [grad[..., : x.shape[-1]] for grad, x in zip(grads, (q, k, v), strict=True)]
        lse = lse.contiguous()
        if len(call.q_cuts) == 2:
            return self.launch_backward(Inputs(q, k, v, call, scores, (None, None)), dout, out, lse, into)
        rows = [
            self.launch_backward(x, dout[b], out[b], lse[b], (_row(into[0], b), _row(into[1], b), _row(into[2], b)))
            for b, x in enumerate(_packed_rows(q, k, v, call, scores))
        ]
        return [_stack(grads) for grads in zip(*rows, strict=True)]


def gpu_lacks(needs: Needs, majors: Sequence[int], family: str) -> str | None:
    """What the flash kernels for GPUs ask in common."""
    if needs.device.type != "cuda" or torch.cuda.get_device_capability(needs.device)[0] not in majors:
        return f"it needs {family}"
    if needs.dtype not in (torch.bfloat16, torch.float16):
        return "it takes only bfloat16 and float16"
    return "it takes head dims up to 256" if needs.dim > 256 else None


@lru_cache(maxsize=2048)
def device_ints(values: tuple, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A table from the schedule on the device, sent once for all layers and without a synchronisation."""
    table = torch.tensor(values, dtype=dtype, device="cpu", pin_memory=device.type == "cuda")
    return table.to(device, non_blocking=True)


def _packed_rows(q: Tensor, k: Tensor, v: Tensor, call: Call, scores: Scores) -> list[Inputs]:
    cuts = device_ints(call.q_cuts, torch.int32, q.device), device_ints(call.k_cuts, torch.int32, q.device)
    return [Inputs(q[b], k[b], v[b], call, scores._replace(seed=scores.seed + b), cuts) for b in range(len(q))]


def _row(x: Tensor | None, b: int) -> Tensor | None:
    return None if x is None else x[b]


def _stack(rows: Sequence[Tensor]) -> Tensor:
    return rows[0][None] if len(rows) == 1 else torch.stack(list(rows))


def _widen(*tensors: Tensor) -> list[Tensor]:
    dim = max(x.shape[-1] for x in tensors)
    return [pad(x, (0, dim - x.shape[-1])) if x.shape[-1] < dim else x for x in tensors]
