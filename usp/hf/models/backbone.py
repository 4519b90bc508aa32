"""Shards a model at its backbone: whole inputs go in, this rank's tokens pass the layers, whole outputs come out."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from usp.attention import USPAttention
from usp.distributed.groups import agreement_of
from usp.hf.models import media
from usp.hf.models.attention import NAME, ForwardPass
from usp.hf.models.base_sharding import BaseSharding
from usp.hf.models.batch import PIXELS, Shard, explaining_different_batches, tokens_of
from usp.hf.models.families import adapt_to_family, family_of
from usp.hf.models.head_call import head_call_of
from usp.hf.models.hook_guard import HookGuard
from usp.hf.models.layers import TokenMixing, decoder_layers, has_bidirectional_layers
from usp.hf.models.rope import share_last_position
from usp.hf.models.routing import by_keyword, replace_forward
from usp.hf.models.script_code import script_forwards
from usp.hf.models.shard_choice import choose_shard
from usp.hf.models.support import backbone_of, is_added_by_script, require_models
from usp.hf.models.whole_outputs import CACHE_NAMES, NO_CACHE, NoCache, whole_outputs
from usp.hf.outputs.collectives import with_whole_gradient
from usp.hf.outputs.dispatch import gather
from usp.hf.outputs.tensor import ShardedTensor
from usp.hf.outputs.token_map import SharingRanks, TokenMap
from usp.hf.patch import replaced
from usp.hf.randomness import numbers_of_this_rank, seed_from_generators, share_generators


class Sharding(BaseSharding):
    """What `parallelize` keeps on a backbone, as `usp_sharding`."""

    def __init__(self, backbone: Any) -> None:
        super().__init__(backbone)
        self.config, self.has_dynamic_rope = backbone.config.get_text_config(), share_last_position(backbone)
        self.family, self.has_bidirectional_layers = family_of(backbone), has_bidirectional_layers(backbone)
        self.encoder_arguments = {medium: media.encoder_arguments(backbone, medium) for medium in PIXELS}
        self.stock_attention = self.config._attn_implementation
        if self.stock_attention == NAME:  # the model was built from a prepared one's config
            self.stock_attention = backbone.get_correct_attn_implementation(None)
        self.shares_prefixes = self.last_call_had_shards = False
        self.token_mixing = TokenMixing(backbone)
        self.hook_guard = HookGuard(backbone, self.attention_behind_hooks, media.tower_modules(backbone))
        self.outer_modules: list[nn.Module] = []  # those outside the layers whose gradients the job averages
        self.head_call = head_call_of(backbone)
        # While the model runs on a batch from `shard_batch`: its layout, and the local tensors.
        self.shard_batch_call: tuple[Shard, dict[str, Any]] | None = None
        self.media_pass: media.MediaPass | None = None  # while the backbone runs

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
        assert attention.group
        this_pass = {"the forward pass, by the attention calls before it": agreement_of(attention.group).calls}
        begin_backward = partial(self.visible_gradients.average, attention.group, **this_pass)
        return SharingRanks(attention.group, self.is_averaged, begin_backward)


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
def unsharded_by_script(model: nn.Module) -> Iterator[None]:
    """As `unsharded`, where a script may have left some of the group's ranks out."""
    for _, inner in require_models(model):
        if is_sharding(inner) and (sharding := getattr(backbone_of(inner), "usp_sharding", None)):
            sharding.meet_if_weights_are_split(inner)
    with unsharded(model):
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
    except Exception as error:  # a script may have called the backbone itself
        backbone.usp_sharding.end_pass(error)
        raise
    finally:
        _close(scope)
    return _finish(backbone, output, local["usp_call"], token_map, kwargs)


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
    for key in sharding.family.row_arguments:
        if batch.get(key) is not None and batch[key].ndim == 1:
            batch[key] = batch[key][:, None].expand(tokens_of(batch).shape[:2])
    shard, local_tensors = sharding.shard_batch_call or (_shard(backbone, batch), {})
    token_map = shard.token_map(sharding.ranks_of(shard.attention))
    if token_map.group and torch.is_grad_enabled():
        sharding.visible_gradients.begin_forward(token_map.group)
    if token_map.group:
        documents = shard.layout.handle.value.summary
        modes = {"grad mode": torch.is_grad_enabled(), "autocast": torch.is_autocast_enabled(device.type)}
        agreed = {"batch": shard.digest, "the layout's documents": documents, "training": backbone.training, **modes}
        with explaining_different_batches():
            share_generators(token_map.group, device, agreed)
        agreement_of(token_map.group).enter_batch(documents)
        sharding.is_in_groups_pass = True
    if not local_tensors:  # such as trainable embeddings or pixels
        trained = {
            key: x for key, x in batch.items() if any(getattr(y, "requires_grad", False) for y in tree_leaves(x))
        }
        batch |= tree_map_only(Tensor, lambda x: with_whole_gradient(x, token_map, device), trained)
    local: dict[str, Any] = shard.split(batch) | local_tensors | dict(sharding.family.arguments)
    local |= {key: batch[key] for keys in sharding.encoder_arguments.values() for key in keys if key in batch}
    local |= media.stand_ins_for_absent_media(backbone, batch)
    local |= {"attention_mask": shard.real.long().to(device, non_blocking=True)}
    call = ForwardPass(shard, set(local), sharding.family)
    sharding.token_mixing.prepare(call)
    local["position_ids"].usp_call = call  # the hooks on RoPE are not passed keywords

    if getattr(shard, "tree", None):
        call.random_state = device, seed_from_generators(device)
    scope = ExitStack()
    scope.enter_context(replaced(sharding, media_pass=media.MediaPass(shard, token_map)))
    if token_map.group:
        scope.enter_context(numbers_of_this_rank(token_map.rank, device))
        scope.enter_context(_noise_of_whole_rows(backbone.get_input_embeddings(), shard))
    sharding.hook_guard.guard_new_hooks(shard.width)
    sharding.last_call_had_shards = bool(local_tensors)
    return {**local, "use_cache": False, "return_dict": True, "usp_call": call}, token_map, scope


def _shard(backbone: Any, batch: dict[str, Any]) -> Shard:
    sharding, family = backbone.usp_sharding, backbone.usp_sharding.family
    _refuse_later_patches(backbone)
    media.check_media(backbone, backbone.config.model_type, batch)
    batch = {**batch, **_labels(sharding, batch)}
    if batch.get("position_ids") is None:
        given = sharding.head_call.position_ids
        batch["position_ids"] = family.positions(backbone, batch) if given is None else given
    is_causal = batch.get("is_causal") is not False and getattr(sharding.config, "is_causal", True) is not False
    is_bidirectional = sharding.has_bidirectional_layers or not is_causal
    # Rows with the same tokens may still have different images, or positions on several axes.
    is_plain = not (is_bidirectional or media.media_in(batch) or getattr(batch["position_ids"], "ndim", 2) > 2)
    span_ids = family.span_ids and family.span_ids(batch)
    may_share = sharding.shares_prefixes and family.shares_prefixes and is_plain
    return choose_shard(backbone, batch, bool(may_share and (span_ids is None or span_ids.max() < 0)), is_bidirectional)


def _refuse_later_patches(backbone: Any) -> None:
    """A script's own code in the layers is compared with one process when the model is prepared, and only then."""
    for forward in script_forwards(backbone) - getattr(backbone, "usp_compared", set()):
        if not is_added_by_script(backbone):
            raise ValueError(
                f"the script brought in {forward} after the model was prepared, so usp "
                "has not checked that it is right on one rank's tokens: change the model before prepare or "
                f"parallelize; or check it yourself, and call usp.hf.FAMILIES.add({backbone.config.model_type!r})"
            )


def _labels(sharding: Sharding, batch: dict[str, Any]) -> dict[str, Any]:
    """Those of the model around the backbone, if they have one for each of its tokens."""
    shape = tokens_of(batch).shape[:2]
    labels = {key: x for key, x in sharding.head_call.labels.items() if x.shape == shape}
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
def _finish(backbone: Any, output: Any, call: ForwardPass, token_map: TokenMap, kwargs: dict[str, Any]) -> Any:
    _check_pass(backbone, call, token_map)
    backbone.usp_sharding.visible_gradients.end_forward(output[0])
    backbone.usp_sharding.log_kernel(call.shard.attention)
    return whole_outputs(backbone, output, call.shard, token_map, kwargs)


def _check_pass(backbone: Any, call: ForwardPass, token_map: TokenMap) -> None:
    """Collective. Raises if the layers did something that is wrong on a shard."""
    sharding = backbone.usp_sharding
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
