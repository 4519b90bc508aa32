"""Shards a model at its backbone: whole inputs go in, this rank's tokens pass the layers, whole outputs come out."""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from usp.attention import USPAttention
from usp.distributed.groups import agreement_of
from usp.hf.log import log
from usp.hf.models import media
from usp.hf.models.attention import NAME, ForwardPass
from usp.hf.models.averaging import VisibleGradients
from usp.hf.models.batch import PIXELS, Shard, explaining_different_batches, tokens_of
from usp.hf.models.families import adapt_to_family, family_of
from usp.hf.models.hook_guard import HookGuard
from usp.hf.models.layers import TokenMixing, decoder_layers, has_bidirectional_layers
from usp.hf.models.rope import share_last_position
from usp.hf.models.routing import by_keyword, replace_forward
from usp.hf.models.shard_choice import choose_shard
from usp.hf.models.support import backbone_of, require_models
from usp.hf.outputs.collectives import with_whole_gradient
from usp.hf.outputs.dispatch import gather
from usp.hf.outputs.rows import TokenRows
from usp.hf.outputs.tensor import ShardedTensor, wrap
from usp.hf.outputs.token_map import SharingRanks, TokenMap
from usp.hf.patch import replaced
from usp.hf.randomness import numbers_of_this_rank, seed_from_generators, share_generators

CACHE_NAMES = ("cache", "past_key_values", "cache_params")  # Transformers has renamed it
NO_CACHE = (
    "a sequence-parallel call keeps no K/V cache. To decode, pass use_cache=True under torch.no_grad(), which runs "
    "the model unsharded, or call generate"
)


class NoCache:
    """Stands where the model would return its cache, so that decoding cannot silently go on without one."""

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"{name}: {NO_CACHE}")


class Sharding:
    """What `parallelize` keeps on a backbone, as `usp_sharding`."""

    def __init__(self, backbone: Any) -> None:
        self.config, self.has_dynamic_rope = backbone.config.get_text_config(), share_last_position(backbone)
        self.has_bidirectional_layers = has_bidirectional_layers(backbone)
        self.stock_attention = self.config._attn_implementation
        self.attention: USPAttention | None = None
        self.shares_prefixes = False
        self.token_mixing = TokenMixing(backbone)
        self.hook_guard = HookGuard(backbone, self.attention_behind_hooks)
        self.outer_modules: list[nn.Module] = []  # those outside the layers whose gradients the job averages
        self.visible_gradients = VisibleGradients(backbone)
        self.kernel_logged = self.last_call_had_shards = False
        # What the model around the backbone was called with, for as long as that call lasts.
        self.labels: dict[str, Tensor] = {}
        self.position_ids: Tensor | None = None  # which some heads do not hand on
        self.shard_batch_call: tuple[Shard, dict[str, Any]] | None = None  # the layout, and the local tensors
        self.media_pass: media.MediaPass | None = None  # while the backbone runs

    def __getstate__(self) -> dict[str, Any]:
        """Process groups cannot be stored, so a pickled model runs unsharded until it is parallelized again."""
        return vars(self) | {"attention": None}

    def __deepcopy__(self, memo: dict[int, Any]) -> "Sharding":
        memo[id(self)] = twin = object.__new__(Sharding)
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def is_averaged(self, weight: Tensor) -> bool:
        # Looked up each time, because FSDP2 swaps a module's parameters for the forward pass.
        return any(weight is own for module in self.outer_modules for own in module._parameters.values())

    def attention_behind_hooks(self) -> USPAttention | None:
        """A script that shards batches itself expects its hooks to see shards. Even one rank joins the rows."""
        is_active = self.config._attn_implementation == NAME and not self.last_call_had_shards
        return self.attention if is_active else None

    def ranks_of(self, attention: USPAttention) -> SharingRanks:
        if attention.size == 1:
            return SharingRanks()
        return SharingRanks(attention.group, self.is_averaged, partial(self.visible_gradients.average, attention.group))


def shard_backbone(backbone: Any) -> Sharding:
    """It runs sharded once the result has an `attention`, and its config names usp's."""
    backbone.usp_sharding = Sharding(backbone)
    replace_forward(backbone, run_backbone, stock_name="usp_local_forward")
    media.route_encoders(backbone)
    adapt_to_family(backbone)
    return backbone.usp_sharding


@contextmanager
def unsharded(model: nn.Module) -> Iterator[None]:
    """Inside, the model runs on this rank alone, with the attention that it was loaded with."""
    with ExitStack() as stack:
        for _, inner in require_models(model):
            if sharding := getattr(backbone_of(inner), "usp_sharding", None):
                stack.enter_context(attention_named(inner.config.get_text_config(), sharding.stock_attention))
        yield


@contextmanager
def attention_named(config: Any, name: str) -> Iterator[None]:
    before, config._attn_implementation = config._attn_implementation, name
    try:
        yield
    finally:
        config._attn_implementation = before


def is_sharding(model: Any) -> bool:
    return model.config.get_text_config()._attn_implementation == NAME


@torch.compiler.disable(recursive=False)  # but `stock` is compiled
def run_backbone(backbone: Any, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not is_sharding(backbone):
        return stock(*args, **kwargs)
    kwargs = by_keyword(backbone, args, kwargs)
    if _has_to_run_whole(backbone, kwargs):
        with unsharded(backbone):
            return stock(**kwargs)
    local, token_map, scope = _shard_inputs(backbone, kwargs)
    try:
        output = stock(**local)
    finally:
        _close(scope)
    return _whole_outputs(backbone, output, local["usp_call"], token_map, kwargs)


_close = torch.compiler.disable(ExitStack.close)


@torch.compiler.disable
def _has_to_run_whole(backbone: Any, kwargs: dict[str, Any]) -> bool:
    """A cache and attention weights cannot be sharded. In inference, every rank then runs the whole input."""
    if backbone.usp_sharding.attention is None and not backbone.usp_sharding.shard_batch_call:
        return True
    caches = [kwargs[name] for name in CACHE_NAMES if kwargs.get(name) is not None]
    if any(isinstance(cache, NoCache) for cache in caches):
        raise ValueError(f"this cache is empty: {NO_CACHE}")
    weights = kwargs.get("output_attentions") or backbone.config.output_attentions
    if not torch.is_grad_enabled():
        return bool(caches or weights or kwargs.get("use_cache"))
    if caches or weights:
        raise ValueError(
            f"{'a cache' if caches else 'output_attentions'} does not work in a sequence-parallel training pass: "
            "leave it out, or call the model inside `with usp.hf.unsharded(model):`"
        )
    return False


@torch.compiler.disable
def _shard_inputs(backbone: Any, kwargs: dict[str, Any]) -> tuple[dict[str, Any], TokenMap, ExitStack]:
    """The arguments for this rank's tokens, their map, and a scope to close once the layers have run."""
    sharding = backbone.usp_sharding
    if "usp_shard" in kwargs:
        raise ValueError(
            "this batch from shard_batch reached the backbone directly. Call the model that parallelize was given, "
            "as model(**batch) and not model.forward(**batch), and call parallelize after adding LoRA"
        )
    batch = {key: gather(x) if isinstance(x, ShardedTensor) else x for key, x in kwargs.items()}
    device = tokens_of(batch).device
    if batch.get("token_type_ids") is not None and not sharding.shard_batch_call:  # one row may stand for all
        batch["token_type_ids"] = batch["token_type_ids"].expand(tokens_of(batch).shape[:2])
    shard, local_tensors = sharding.shard_batch_call or (_shard(backbone, batch), {})
    token_map = shard.token_map(sharding.ranks_of(shard.attention))
    if token_map.group:
        with explaining_different_batches():
            share_generators(token_map.group, device, {"batch": shard.digest})
    if batch.get("inputs_embeds") is not None and not local_tensors:
        batch["inputs_embeds"] = with_whole_gradient(batch["inputs_embeds"], token_map, device)
    local: dict[str, Any] = shard.split(batch) | local_tensors | dict(family_of(backbone).arguments)
    local |= {key: batch[key] for medium in PIXELS for key in media.encoder_arguments(backbone, medium) if key in batch}
    local |= media.stand_ins_for_absent_media(backbone, batch)
    local |= {"attention_mask": shard.real.long().to(device, non_blocking=True)}
    call = ForwardPass(shard, set(local), family_of(backbone))
    sharding.token_mixing.prepare(call)
    local["position_ids"].usp_call = call  # the hooks on RoPE are not passed keywords

    if getattr(shard, "tree", None):
        call.random_state = device, seed_from_generators(device)
    scope = ExitStack()
    scope.enter_context(replaced(sharding, media_pass=media.MediaPass(shard, token_map)))
    if token_map.group:
        scope.enter_context(numbers_of_this_rank(token_map.rank, device))
        scope.enter_context(_noise_of_whole_rows(backbone.get_input_embeddings(), shard))
    sharding.hook_guard.guard_new_hooks()
    sharding.last_call_had_shards = bool(local_tensors)
    return {**local, "use_cache": False, "return_dict": True, "usp_call": call}, token_map, scope


def _shard(backbone: Any, batch: dict[str, Any]) -> Shard:
    sharding, family = backbone.usp_sharding, family_of(backbone)
    media.check_media(backbone, backbone.config.model_type, batch)
    batch = {**batch, **_labels(sharding, batch)}
    if batch.get("position_ids") is None:
        given = sharding.position_ids
        batch["position_ids"] = family.positions(backbone, batch) if given is None else given
    is_causal = batch.get("is_causal") is not False and getattr(sharding.config, "is_causal", True) is not False
    is_bidirectional = sharding.has_bidirectional_layers or not is_causal
    # Rows with the same tokens may still have different images, or positions on several axes.
    is_plain = not (is_bidirectional or media.media_in(batch) or getattr(batch["position_ids"], "ndim", 2) > 2)
    span_ids = family.span_ids and family.span_ids(batch)
    may_share = sharding.shares_prefixes and family.shares_prefixes and is_plain
    return choose_shard(backbone, batch, bool(may_share and (span_ids is None or span_ids.max() < 0)), is_bidirectional)


def _labels(sharding: Sharding, batch: dict[str, Any]) -> dict[str, Any]:
    """Those of the model around the backbone, if they have one for each of its tokens."""
    shape = tokens_of(batch).shape[:2]
    labels = {key: x for key, x in sharding.labels.items() if x.shape == shape}
    return {"labels": None, "shift_labels": None} | labels


@contextmanager
def _noise_of_whole_rows(embedding: Any, shard: Shard) -> Iterator[None]:
    """NEFTune divides its noise by the root of the length that the embedding sees, which is that of a shard."""
    alpha = vars(embedding).get("neftune_noise_alpha")
    if alpha is not None:
        embedding.neftune_noise_alpha = alpha * (shard.width / shard.shape[1]) ** 0.5
    try:
        yield
    finally:
        if alpha is not None:
            embedding.neftune_noise_alpha = alpha


@torch.compiler.disable
def _whole_outputs(backbone: Any, output: Any, call: ForwardPass, token_map: TokenMap, kwargs: dict[str, Any]) -> Any:
    sharding, shard = backbone.usp_sharding, call.shard
    sharding.token_mixing.check(call, len(decoder_layers(backbone)))
    if sharding.has_dynamic_rope and not call.rope_saw_last_position:
        raise ValueError("RoPE was computed from one shard alone: remove whatever replaced it, or use sp_size=1")
    drew = call.random_state is not None and seed_from_generators(call.random_state[0]) != call.random_state[1]
    if token_map.group:  # also so that a rank that then reads alone knows the others not to be busy
        drew = agreement_of(token_map.group).agree({"finished": "the layers"}, drew, combine=any)
    if drew:
        raise ValueError(
            "a layer drew random numbers for tokens that several rows share, where each row should have its own: "
            "set share_prefixes=False"
        )
    if not sharding.kernel_logged and shard.attention.kernel_name:
        sharding.kernel_logged = True
        log(f"attention runs on the {shard.attention.kernel_name} kernel")
    wrapped: dict[int, ShardedTensor] = {}  # the last of the hidden states is `last_hidden_state` itself

    def whole(name: str, x: Tensor) -> Tensor:
        if id(x) not in wrapped:
            is_flat = x.ndim == 2  # as router logits are
            local = x[None] if is_flat else x
            if local.shape[:2] != (1, shard.width):
                raise ValueError(f"usp does not know how {name} of shape {list(x.shape)} is sharded: turn it off")
            token_shape = (shard.shape.numel(),) if is_flat else shard.shape
            wrapped[id(x)] = wrap(TokenRows.tokens_first(shard.output_rows(local, token_map), token_map, token_shape))
            wrapped[id(x)].is_side_branch = x is not output.get("last_hidden_state")
        return wrapped[id(x)]

    fields: dict[str, Any] = {name: media.TowerOutput() for name in media.TOWER_OUTPUTS if name in output}
    if not media.media_in(shard.whole):
        fields = dict.fromkeys(fields)
    if "rope_deltas" in output:  # one for each row of the whole batch
        fields["rope_deltas"] = output["rope_deltas"]
    if is_pooled := "pooler_output" in output and getattr(backbone, "pooler", None) is not None:
        fields["pooler_output"] = None
    fields |= {name: tree_map_only(Tensor, partial(whole, name), x) for name, x in output.items() if name not in fields}
    if is_pooled:
        fields["pooler_output"] = _pool(backbone, fields["last_hidden_state"])
    if not (sharding.shard_batch_call or shard.is_bidirectional) and _would_return_a_cache(backbone, kwargs):
        fields |= {
            name: NoCache() for name in [each for each in CACHE_NAMES if each in output.__dataclass_fields__][:1]
        }
    output, return_dict = type(output)(**fields), kwargs.get("return_dict")
    return output if (backbone.config.return_dict if return_dict is None else return_dict) else output.to_tuple()


def _pool(backbone: Any, hidden_states: Tensor) -> Tensor:
    """ALBERT's pooler is given the first token, where BERT's picks it."""
    if hasattr(backbone, "pooler_activation"):
        return backbone.pooler_activation(backbone.pooler(hidden_states[:, 0]))
    return backbone.pooler(hidden_states)


def _would_return_a_cache(backbone: Any, kwargs: dict[str, Any]) -> bool:
    use_cache = kwargs.get("use_cache")
    checkpoints = backbone.training and torch.is_grad_enabled() and getattr(backbone, "gradient_checkpointing", False)
    config = backbone.config.get_text_config()
    return (getattr(config, "use_cache", False) if use_cache is None else use_cache) and not checkpoints
