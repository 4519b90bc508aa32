"""One call's checked arguments, and the way from them to the autograd function."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from usp import checks
from usp.calls import CAUSAL, OPEN, Mask
from usp.function import Attend, Job, Kept, aligned, without_autocast
from usp.kernels import able_kernels, choose_kernel
from usp.kernels.base import Feature, Kernel, Needs, Scores
from usp.layout import Placement
from usp.mesh import Groups
from usp.schedule import PACES, Shape, make_schedule
from usp.waves import Pattern


class Request:
    def __init__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        kernel: str,
        *,
        packed: bool = False,
        causal: bool = False,
        window_size: tuple[int, int] = OPEN,
        softmax_scale: float | None = None,
        softcap: float = 0.0,
        sinks: Tensor | None = None,
        alibi_slopes: Tensor | None = None,
        dropout_p: float = 0.0,
        keep: Kept | None = None,
    ) -> None:
        self.q, self.k, self.v = q, k, v = checks.tensors(q, k, v)
        self.window = checks.window(causal, window_size)
        checks.per_head("sinks", sinks, q)
        checks.per_head("alibi_slopes", alibi_slopes, q, per_sample=True)
        if alibi_slopes is not None and alibi_slopes.requires_grad and torch.is_grad_enabled():
            raise ValueError("alibi_slopes gets no gradient. Pass alibi_slopes.detach().")
        if keep is not None and not isinstance(keep, Kept):
            raise TypeError(f"keep must be a usp.Kept, not {keep!r}.")
        if keep is not None:
            keep.check(q)
        self.sinks, self.keep = sinks, keep
        self.scores = Scores(
            checks.scale(softmax_scale, q.shape[-1]),
            checks.number("softcap", 0.0 if softcap is None else softcap, 0, math.inf),
            None if alibi_slopes is None else torch.atleast_2d(alibi_slopes.detach()),
            checks.number("dropout_p", dropout_p, 0, 1),
        )
        used = {
            Feature.PACKING: packed,
            Feature.WINDOW: self.window not in (OPEN, CAUSAL),
            Feature.SOFTCAP: self.scores.softcap,
            Feature.ALIBI: alibi_slopes is not None,
            Feature.DROPOUT: self.scores.dropout_p,
            Feature.DETERMINISM: torch.are_deterministic_algorithms_enabled(),
        }
        features = frozenset(feature for feature, present in used.items() if present)
        (batch, _, heads, dim), (_, _, kv_heads, value_dim) = q.shape, v.shape
        dims = dim + _padding(dim), value_dim + _padding(value_dim)
        self.shape = Shape(batch, heads, kv_heads, *dims, q.itemsize, self.scores.dropout_p > 0)
        self.kernels = able_kernels(kernel, Needs(q.device, q.dtype, max(dims), features))

    def fields(self) -> dict[str, Any]:
        """What the ranks have to agree on."""
        q, k, v, keep = self.q, self.k, self.v, self.keep
        return {
            "batch size": q.shape[0],
            "query heads": q.shape[2],
            "K/V heads": k.shape[2],
            "head dim": q.shape[3],
            "value head dim": v.shape[3],
            "dtype": str(q.dtype),
            "device": q.device.type,
            "the mask's causal": self.window[1] == 0,
            "the mask's window_size": self.window,
            "softmax_scale": self.scores.scale,
            "softcap": self.scores.softcap,
            "dropout_p": self.scores.dropout_p,
            "sinks": self.sinks is not None,
            "alibi_slopes": self.scores.slopes is not None,
            "keep": keep and ("empty" if keep.out is None else "filled"),
            "requires_grad": self.differentiable,
        }

    @property
    def differentiable(self) -> bool:
        inputs = self.q, self.k, self.v, self.sinks
        return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in inputs)

    def mask(self, longest: int) -> Mask:
        # Kernels add a window to positions in 32 bits, and one that hides nothing may be far larger.
        left, right = (side if side < max(1, longest) else -1 for side in self.window)
        return Mask(left, right, positional=self.scores.slopes is not None)

    def pattern(self, queries: Placement, keys: Placement) -> Pattern:
        return Pattern(queries, keys, self.mask(max(queries.longest, keys.longest)))

    def run(self, groups: Groups, pattern: Pattern) -> tuple[Tensor, Kernel]:
        q, k, v = (aligned(pad(x, (0, n)) if (n := _padding(x.shape[3])) else x) for x in (self.q, self.k, self.v))
        sinks, scores, keep = self.sinks, self.scores, self.keep
        if scores.dropout_p:
            # From the host's generator, which checkpointing restores, and which costs the GPU no synchronisation.
            seed = hash((int(torch.randint(2**62, (), device="cpu")), dist.get_rank() if dist.is_initialized() else 0))
            scores = scores._replace(seed=keep.seed if keep and keep.out is not None else seed % 2**62)
        kernel = choose_kernel(self.kernels, pattern.keys.longest)
        pace = PACES["cpu" if q.is_cpu else "cuda"]
        jobs = [
            Job(groups, make_schedule(pattern, self.shape, groups.rank, kernel.form, pace, backward), kernel, scores)
            for backward in ((False, True) if self.differentiable else (False,))
        ]
        with without_autocast(q), torch.cuda.device_of(q):
            groups.connect(q.device)
            out = Attend.apply(q, k, v, sinks, jobs, keep)
        return out if out.shape[3] == self.v.shape[3] else out[..., : self.v.shape[3]], kernel


def _padding(dim: int) -> int:
    """Kernels take head dims that are multiples of 8."""
    return -dim % 8
