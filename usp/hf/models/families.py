"""What is particular to a family of models. A type with no entry here is sharded as Llama is."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from usp.hf.models import frames
from usp.hf.models.batch import tokens_of
from usp.hf.models.routing import replace_forward
from usp.hf.patch import replaced

Batch = Mapping[str, Any]


def stock_positions(backbone: Any, batch: Batch) -> Tensor | None:
    """The `position_ids` that the model would derive from the whole batch, where those are more than a count."""
    ids, embeddings = batch.get("input_ids"), getattr(backbone, "embeddings", backbone)
    if hasattr(backbone, "compute_3d_position_ids"):  # multimodal RoPE
        return _positions_on_three_axes(backbone, batch)
    if hasattr(embeddings, "create_position_ids_from_input_ids"):  # RoBERTa's begin after the id of padding
        if ids is None:
            return embeddings.create_position_ids_from_inputs_embeds(batch["inputs_embeds"], embeddings.padding_idx)
        return embeddings.create_position_ids_from_input_ids(ids, embeddings.padding_idx)
    return None


def _positions_on_three_axes(backbone: Any, batch: Batch) -> Tensor | None:
    """On the CPU, because the model loops over frames and would wait for a GPU several times in each."""
    tokens, names = tokens_of(batch), inspect.signature(backbone.compute_3d_position_ids).parameters
    stand_in = {"inputs_embeds": torch.empty(*tokens.shape[:2], 0)}  # it reads only their shape
    arguments = {name: stand_in.get(name, batch.get(name)) for name in names if name != "kwargs"}
    positions = backbone.compute_3d_position_ids(**tree_map_only(Tensor, Tensor.cpu, arguments))
    if getattr(backbone, "rope_deltas", None) is not None:  # which it keeps for generation
        backbone.rope_deltas = backbone.rope_deltas.to(tokens.device, non_blocking=True)
    return positions


@dataclass(frozen=True)
class Family:
    # For "image" and "video": how the ranks share the tower's work. Without one, every rank encodes all.
    split_frames: Mapping[str, Callable[..., frames.Frames]] = field(default_factory=dict)
    # `[rows, length]`, equal for tokens that see each other both ways and negative for others. None if there are none.
    span_ids: Callable[[Batch], Tensor | None] | None = None
    positions: Callable[[Any, Batch], Tensor | None] = stock_positions  # for a batch without position_ids
    adapt: Callable[[Any], None] | None = None  # is called once with the backbone
    arguments: Mapping[str, Any] = field(default_factory=dict)  # that the backbone gets, whatever it was given
    row_arguments: tuple[str, ...] = ()  # with one value for each row, which the model also takes for each token
    shares_prefixes: bool = True


def _runs_of(key: str, values: tuple[int, ...], batch: Batch) -> Tensor | None:
    if batch.get(key) is None:
        return None
    inside = torch.isin(batch[key].cpu(), torch.tensor(values))
    return (F.pad(inside.int(), (1, 0)).diff() == 1).cumsum(1).where(inside, -1)


def _count_real_tokens(backbone: Any, batch: Batch) -> Tensor | None:
    mask = batch.get("attention_mask")
    return None if mask is None else mask.long().cumsum(1) * mask.long() - 1


def _adapt_llama4(backbone: Any) -> None:
    for module in backbone.modules():
        if getattr(module, "attn_temperature_tuning", False) and not module.use_rope:
            replace_forward(module, _with_temperature_by_column, "usp_stock")


def _with_temperature_by_column(module: nn.Module, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Llama 4's layers without RoPE scale each query by its place in the tensor, which must be that in the batch."""
    if (call := kwargs.get("usp_call")) is None:
        return stock(*args, **kwargs)
    rows, length = call.shard.shape
    columns = call.shard.take(torch.arange(length).expand(rows, length))
    scale = ((columns + 1.0) / module.floor_scale).floor().log1p() * module.attn_scale + 1
    with replaced(module, attn_temperature_tuning=False):
        return stock(*args, usp_query_scale=scale, **kwargs)


_BY_IMAGE = {"image": frames.along_first_axis}
_GEMMA4 = Family(
    _BY_IMAGE | {"video": frames.video_as_images},
    span_ids=partial(_runs_of, "mm_token_type_ids", (1, 2)),
    arguments={"logits_to_keep": slice(None)},  # given a number, it drops the other tokens before its last layers
)
_QWEN_VL = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe", "qwen4", "qwen4_moe")
_FAMILIES = {
    **dict.fromkeys(_QWEN_VL, Family({"image": frames.on_grids, "video": frames.on_grids})),
    **dict.fromkeys(("aya_vision", "cohere2_vision", "internvl", "llava"), Family(_BY_IMAGE)),
    "mistral3": Family({"image": frames.mistral3_images}),
    **dict.fromkeys(("idefics2", "idefics3", "smolvlm"), Family({"image": frames.tiles_of_rows})),
    "llava_onevision": Family({"image": frames.onevision_images, "video": frames.onevision_video}),
    "gemma3": Family(_BY_IMAGE, span_ids=partial(_runs_of, "token_type_ids", (1,))),
    **dict.fromkeys(("gemma4", "gemma4_text", "gemma4_unified", "gemma4_unified_text"), _GEMMA4),
    "llama4_text": Family(adapt=_adapt_llama4, shares_prefixes=False),
    "opt": Family(positions=_count_real_tokens),
    "xmod": Family(row_arguments=("lang_ids",)),
}
# Known to use positions in RoPE alone. Other types share a prefix only where it has the same positions.
_RELATIVE_POSITIONS = frozenset(
    """
    apertus arcee bailing_hybrid bamba cohere cohere2 deepseek_v2 deepseek_v3 ernie4_5 exaone4 falcon_h1 gemma gemma2
    gemma3 gemma3_text glm glm4 glm4_moe gpt_neox gpt_oss granite granitemoehybrid helium kimi_linear lara_mini lfm2
    lfm2_moe lfm3 llama mamba2 ministral mistral mixtral nemotron_h olmo olmo2 olmo3 olmo_hybrid olmoe phi phi3 qwen2
    qwen2_moe qwen3 qwen3_5 qwen3_5_moe qwen3_5_moe_text qwen3_5_text qwen3_moe qwen3_next qwen4 qwen4_moe
    qwen4_moe_text qwen4_text seed_oss smollm3 starcoder2 zamba2
    """.split()  # noqa: SIM905
)


def family_of(backbone: Any) -> Family:
    return _FAMILIES.get(backbone.config.model_type) or Family()


def adapt_to_family(backbone: Any) -> None:
    """The text model inside a multimodal one has a family of its own."""
    for part in {backbone, backbone.get_decoder()}:
        if adapt := family_of(part).adapt:
            adapt(part)


def has_relative_positions(backbone: Any) -> bool:
    """Whether the outputs stay the same when all of a document's positions move by one amount."""
    return backbone.config.model_type in _RELATIVE_POSITIONS
