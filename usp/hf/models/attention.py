"""The attention and mask functions that usp puts in Transformers' registries."""

from abc import ABC, abstractmethod
from collections import Counter
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from usp.hf.models.batch import Shard
from usp.hf.models.families import Family
from usp.hf.models.masks import MaskDescription, describe_mask, layout_under

NAME, ATTENTION = "usp", "attention"

LOST_LAYOUT = (
    "a part of a sequence-parallel model was called on its own, so its attention does not know which tokens it has. "
    "Call the model or its base_model, or call the part inside `with usp.hf.unsharded(model):`. If this model was "
    "built from a prepared model's config, prepare it too, or make it with copy.deepcopy(model)"
)

# Arguments that models hand to every attention function, and that do not change what it computes.
_INERT = {
    "position_ids",
    "position_embeddings",
    "cache_position",
    "logits_to_keep",
    "use_cache",
    "return_dict",
    "output_router_logits",
    "output_hidden_states",
}


class ForwardPass:
    """One forward pass. It reaches each layer as the keyword `usp_call`, so a recomputed layer sees its own batch."""

    def __init__(self, shard: Shard, passed: set[str], family: Family) -> None:
        self.shard, self.family = shard, family
        self.passed = passed  # the caller's own keywords, which models forward to attention unread
        self.counts: Counter[str] = Counter()  # of the calls that usp has sharded, by kind
        self.rope_saw_last_position = False
        self.random_state: tuple[torch.device, int] | None = None  # before the layers, if they must draw nothing
        self.layouts: dict[MaskDescription, Any] = {}

    def layout(self, mask: MaskDescription) -> Any:
        if mask not in self.layouts:
            span_ids = self.family.span_ids(self.shard.whole) if mask.has_spans and self.family.span_ids else None
            self.layouts[mask] = layout_under(mask, self.shard, span_ids)
        return self.layouts[mask]

    def count(self, kind: str, caller: str, unread: dict[str, Any]) -> None:
        """Notes a call of usp's. Its `unread` arguments must be such as change nothing."""
        for argument in unread.keys() - _INERT - self.passed - {"usp_call"}:
            if unread[argument] is not None and unread[argument] is not False:
                raise ValueError(f"{caller} passes {argument!r} to {kind}, which usp does not implement: use sp_size=1")
        self.counts[kind] += 1


class KeySelection(ABC):
    """A model's choice of keys for each query, which brings its own way to attend to them."""

    @abstractmethod
    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float | None, dropout_p: float) -> Tensor:
        """All are `[1, this rank's tokens, heads, dim]`."""


@torch.compiler.disable
def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    *,
    usp_call: ForwardPass | None = None,
    usp_keep: Any = None,
    usp_query_scale: Tensor | None = None,  # [1, width]
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sliding_window: int | None = None,  # the mask has it too, and some models put it only there
    is_causal: bool | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes `[1, heads, width, dim]` and returns `[1, width, heads, dim]`, as Transformers' own functions do."""
    if usp_call is None:
        raise ValueError(LOST_LAYOUT)
    name = type(module).__name__
    _check_mask(name, attention_mask, getattr(module, "is_causal", None) if is_causal is None else is_causal, usp_call)
    selection = others.pop("indices") if isinstance(others.get("indices"), KeySelection) else None
    usp_call.count(ATTENTION, name, others)

    shard, mask = usp_call.shard, attention_mask
    if any((len(x), x.shape[2]) != (1, shard.width) for x in (query, key)):
        raise ValueError(
            f"{name} attends with {query.shape[2]} queries to {key.shape[2]} keys, where this rank has {shard.width} "
            "tokens. usp does not shard attention to added or pooled tokens: train at sp_size=1"
        )
    if usp_query_scale is not None:
        query = query * usp_query_scale.to(query.device)[:, None, :, None]
    q, k, v = (x.transpose(1, 2)[:, : shard.count] for x in (query, key, value))
    # Under autocast, a norm or RoPE can leave Q and K in fp32 beside a half-precision V.
    q, k = q.to(v.dtype), k.to(v.dtype)
    if selection:
        out = selection.attend(q, k, v, scaling, dropout)
    else:
        seen = {"layout": usp_call.layout(mask), "causal": mask.causal, "window_size": mask.window_size}
        scores = {"softmax_scale": scaling, "softcap": softcap or 0.0, "sinks": s_aux, "dropout_p": dropout}
        out = shard.attention(q, k, v, **seen, **scores, keep=usp_keep)
    if shard.width > shard.count:
        out = F.pad(out, (0, 0, 0, 0, 0, shard.width - shard.count))
    if shard.holds_padding:  # a pad attends to nothing
        out = out * shard.real.to(out.device)[..., None, None]
    return out, None


def _check_mask(name: str, mask: Any, is_causal: bool | None, call: ForwardPass) -> None:
    """Some of Transformers' kernels follow the layer's `is_causal`, and others its mask."""
    if not isinstance(mask, MaskDescription):
        cause = "it does not come from Transformers' mask functions"
    elif mask.unknown_rule:
        cause = f"it has the rule {mask.unknown_rule}"
    elif mask.has_spans and call.family.span_ids is None:
        cause = "it has two-way spans, and usp does not know how this type marks them"
    elif not mask.has_spans and is_causal not in (None, mask.causal):
        cause = f"it disagrees with is_causal={is_causal}"
    elif not (mask.causal or call.shard.is_bidirectional):
        cause = "it is bidirectional, in a causal model or for a batch from shard_batch"
    elif call.shard.has_gaps and (mask.chunk_size or mask.window_size != (-1, -1)):
        raise ValueError(
            f"{name} has a sliding window or chunks, and this attention_mask has padding between real tokens, which "
            "some kernels count in them and others do not: pad rows at their ends only"
        )
    else:
        return
    raise ValueError(f"{name} uses a mask that usp does not implement: {cause}. Train it at sp_size=1")


AttentionInterface.register(NAME, attend)
AttentionMaskInterface.register(NAME, describe_mask)
