"""`parallelize`, and the hooks that it puts around a Transformers model's own code."""

import copy
import sys
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from usp.attention import USPAttention
from usp.hf.model_config import attention_share, heads_of
from usp.hf.models import averaging
from usp.hf.models.attention import NAME
from usp.hf.models.backbone import is_sharding, shard_backbone, unsharded_by_script
from usp.hf.models.batch import Shard
from usp.hf.models.comparison import check_and_compare
from usp.hf.models.explicit_shards import holds_shards, local_outputs, whole_arguments
from usp.hf.models.liger import choose_triton_rope
from usp.hf.models.loader_labels import without_loaders_labels
from usp.hf.models.media import check_media, require_the_same_media
from usp.hf.models.qwen4 import freeze_indexers
from usp.hf.models.router import reduce_router_statistics
from usp.hf.models.routing import by_keyword
from usp.hf.models.support import backbone_of, is_causal_lm, require_models
from usp.hf.randomness import share_generators


def parallelize(
    model: nn.Module,
    ulysses_degree: int | None = None,
    ring_degree: int | None = None,
    *,
    share_prefixes: bool = True,
    **options: Any,
) -> USPAttention:
    """Makes the Transformers models in `model` sequence-parallel, with or without PEFT. Collective.

    Give every rank of the group the same whole batch, and call the model as always. Its outputs have the whole shape,
    such as `[rows, length, vocabulary]`, though a rank stores only its own tokens. Average the gradients of `model`
    over all ranks, as DDP and FSDP2 do. Returns the `USPAttention`, whose keyword arguments `options` are.

    With `share_prefixes`, rows that begin with the same tokens compute those once, where that changes no result.
    """
    found = require_models(model)
    for entry, inner in found:
        check_and_compare(entry, inner)
    choose_triton_rope()
    inside = {module for _, inner in found for module in backbone_of(inner).modules()}
    outer = [module for module in model.modules() if module not in inside and module._parameters]
    attentions = []
    for entry, inner in found:
        config = _adapt(entry, inner)
        attention = _attention_for(config, ulysses_degree, ring_degree, options)
        sharding = backbone_of(inner).usp_sharding
        sharding.use(attention, model, type(inner).__name__)
        sharding.outer_modules, sharding.shares_prefixes = [*outer, inner.get_input_embeddings()], share_prefixes
        config._attn_implementation = NAME
        attentions.append(attention)
    if _drop_loaders_labels not in model._forward_pre_hooks.values():
        model.register_forward_pre_hook(_drop_loaders_labels, with_kwargs=True, prepend=True)
    if attention.group and attention.size > 1:
        device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
        share_generators(attention.group, device if "nccl" in attention.group.name() else torch.device("cpu"), {})
    return attentions[0]


def _attention_for(config: Any, ulysses: int | None, ring: int | None, options: dict[str, Any]) -> USPAttention:
    share = attention_share(config)
    if not share and ulysses is None and ring is None and getattr(options.get("mesh"), "ndim", 1) == 1:
        ring = 1  # which leaves each rank the fewest runs of tokens
    return USPAttention(ulysses, ring, **{**(heads_of(config) if share else {}), "attention_share": share, **options})


def _adapt(entry: nn.Module, inner: Any) -> Any:
    """Adds whatever hooks are not there yet, and returns the config of the text layers."""
    backbone = backbone_of(inner)
    if not hasattr(backbone, "usp_sharding"):
        _own_config(inner)
        shard_backbone(backbone)
        reduce_router_statistics(inner)
        freeze_indexers(backbone)
        if hasattr(inner, "generate"):
            inner.generate = partial(_generate, inner, inner.generate)
    if _before_forward not in entry._forward_pre_hooks.values():
        entry.register_forward_pre_hook(_before_forward, with_kwargs=True)
        entry.register_forward_hook(_after_forward, always_call=True)
    return inner.config.get_text_config()


def _own_config(model: Any) -> None:
    """Models built from one config object share it, and only this one is changing its attention."""
    copies: dict[int, Any] = {}
    copy.deepcopy(model.config, copies)
    for module in model.modules():
        if id(vars(module).get("config")) in copies:
            module.config = copies[id(module.config)]


def _generate(model: Any, stock: Any, /, *args: Any, **kwargs: Any) -> Any:
    kwargs = without_loaders_labels(kwargs)
    shard = kwargs.pop("usp_shard", None)
    if isinstance(shard, Shard):
        for key in ("position_ids", "shift_labels"):
            kwargs.pop(key, None)
        for key, value in shard.whole.items():
            if isinstance(value, Tensor) and (key in kwargs or key == "position_ids"):
                kwargs[key] = value.to(model.device)
    _refuse_shards(args, kwargs)
    with unsharded_by_script(model):
        return stock(*args, **without_loaders_labels(kwargs))


def _refuse_shards(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if holds_shards(*args, *kwargs.values()):
        raise ValueError(
            "one rank's shard of a batch was given to a model that is running unsharded. Call generate(**batch), or "
            'use batch["usp_shard"].whole; and do not set the attention implementation of a prepared model'
        )


@torch.compiler.disable
def _drop_loaders_labels(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return args, without_loaders_labels(kwargs)


@torch.compiler.disable
def _before_forward(entry: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Tells the backbone what it is not passed: the labels, and the shards of a batch from `shard_batch`."""
    ((_, inner),), kwargs = require_models(entry), without_loaders_labels(kwargs)
    backbone = backbone_of(inner)
    sharding = backbone.usp_sharding
    sharding.is_in_groups_pass = False
    if not is_sharding(inner):
        _refuse_shards(args, kwargs)
    elif holds_shards(*args, *kwargs.values()):
        if not is_causal_lm(inner) and backbone is not inner:
            raise ValueError(f"shard_batch is for language models: give {type(inner).__name__} the whole batch")
        args, (kwargs, sharding.shard_batch_call) = (), whole_arguments(by_keyword(inner, args, kwargs))
    elif is_causal_lm(inner):
        check_media(backbone, inner.config.model_type, kwargs)
        if not hasattr(backbone, "get_image_features"):
            require_the_same_media(inner, kwargs)
        averaging.average_gathered_head(inner, enabled=True)
        labels = {key: kwargs[key] for key in ("labels", "shift_labels") if torch.is_tensor(kwargs.get(key))}
        sharding.head_call.labels, sharding.head_call.position_ids = labels, kwargs.get("position_ids")
    return args, kwargs


@torch.compiler.disable
def _after_forward(entry: Any, args: tuple[Any, ...], output: Any) -> Any:
    ((_, inner),) = require_models(entry)
    sharding = backbone_of(inner).usp_sharding
    if is_causal_lm(inner):
        averaging.average_gathered_head(inner, enabled=False)
    shard_batch_call, sharding.shard_batch_call = sharding.shard_batch_call, None
    sharding.head_call.labels, sharding.head_call.position_ids = {}, None
    sharding.end_pass(sys.exc_info()[1] if output is None else None)
    return local_outputs(output, shard_batch_call[0]) if shard_batch_call else None
