"""`reduce_memory`: routes the `forward` of a model, its body, its layers and its last norm through the tiles."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from usp.attention import USPAttention, arguments
from usp.attention.between_steps import connect_peers
from usp.distributed.groups import ALONE
from usp.hf.log import log
from usp.hf.memory.footprint import Footprint, KeptOn, layer_tile
from usp.hf.memory.head import PROBE, TiledLoss, innermost
from usp.hf.memory.layer import run_layer
from usp.hf.memory.placement import choose_kept_on, hooked_layers
from usp.hf.memory.refusals import check_loss_function, check_tileable, check_whole
from usp.hf.memory.step import TiledForward
from usp.hf.memory.tiles import leaf, tiled
from usp.hf.model_config import layer_kinds
from usp.hf.models.attention import LOST_LAYOUT, NAME, ForwardPass
from usp.hf.models.backbone import attention_named
from usp.hf.models.batch import IGNORE, Shard, targets_of
from usp.hf.models.families import family_of
from usp.hf.models.head_call import head_call_of
from usp.hf.models.layers import TokenMixing, decoder_layers
from usp.hf.models.loader_labels import without_loaders_labels
from usp.hf.models.routing import by_keyword, replace_forward
from usp.hf.models.support import backbone_of, is_causal_lm, require_models
from usp.hf.patch import replaced
from usp.layout import Grid

_ABOUT_ROWS = ("attention_mask", "position_ids", "cu_seq_lens_q", "seq_idx", "token_type_ids", "mm_token_type_ids")


@dataclass
class Settings:
    offload: bool
    keep: int | None
    tile: int | None
    host_bytes: int | None
    kernel: str | None
    loss_only: bool = False  # a Trainer is evaluating, and will drop the logits
    kept_on: tuple[KeptOn, ...] = ()  # as the last training step chose them
    hooked_layers: int = 0  # in the last training step


def reduce_memory(
    model: nn.Module,
    offload: bool = False,
    *,
    keep: int | None = None,
    tile: int | None = None,
    host_bytes: int | None = None,
    kernel: str | None = None,
) -> None:
    """Makes a Transformers model train in memory that grows by a few hidden states a token, with equal results.

    Layers and the loss run in tiles of `tile` tokens, and backward recomputes all but attention, whose output `keep`
    layers save; by default as many as fit. With `offload`, what is saved waits in pinned host memory, of which this
    process takes at most `host_bytes`. Call it before `prepare`; a second call adds to the first's settings.
    `kernel` is for a model that is not sharded. A training call with labels returns no logits.
    """
    if not isinstance(offload, bool):
        raise TypeError(f"offload must be True or False, not {offload!r}")
    if host_bytes is not None and not offload:
        raise ValueError("host_bytes limits what offload takes: pass offload=True too")
    for name, value, least in (("keep", keep, 0), ("tile", tile, 1), ("host_bytes", host_bytes, 0)):
        if value is not None:
            arguments.integer(name, value, least)
    for entry, inner in require_models(model):
        check_tileable(entry, inner)
        _reduce(inner, Settings(offload, keep, tile, host_bytes, kernel))


def _reduce(inner: Any, settings: Settings) -> None:
    if hasattr(inner, "usp_memory"):
        given = {name: getattr(settings, name) for name in ("offload", "keep", "tile", "host_bytes", "kernel")}
        vars(inner.usp_memory).update({name: x for name, x in given.items() if x is not None and x is not False})
        return
    body = backbone_of(inner)
    layers, norms = _parts(body.get_decoder())
    check_whole(*layers, *norms)
    for module in (inner, body, *norms):
        module.usp_memory = settings
    body.usp_token_mixing = TokenMixing(body)  # for when it is not sharded
    inner.usp_head_call = head_call_of(body)
    _route(body, _run_body)
    if is_causal_lm(inner):
        _route(inner, _run_model)
    for norm in norms:
        _route(norm, _run_norm)
    for layer in layers:
        _route(layer, _run_layer)
        layer._z3_leaf = True  # ZeRO-3 gathers such a module's weights together, and puts no hook inside it
        layer.register_forward_pre_hook(_require_grad)


def _parts(decoder: Any) -> tuple[list[Any], list[Any]]:
    """The layers, and the norm after them."""
    (stack,) = (child for child in decoder.children() if isinstance(child, nn.ModuleList))
    others = (module for child in decoder.children() for module in innermost(child))
    return [getattr(layer, "_orig_mod", layer) for layer in stack], [m for m in others if "Norm" in type(m).__name__]


def _route(module: nn.Module, function: Callable[..., Any]) -> None:
    """In a backbone that `parallelize` has routed already, it goes inside, where the tokens are this rank's."""
    replace_forward(
        module, function, "usp_stock", "usp_local_forward" if hasattr(module, "usp_sharding") else "forward"
    )


def _run_model(model: Any, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    kwargs = without_loaders_labels(by_keyword(model, args, kwargs))
    with replaced(model.usp_head_call, position_ids=kwargs.get("position_ids")):
        return _with_tiled_loss(model, stock, kwargs)


def _with_tiled_loss(model: Any, stock: Callable[..., Any], kwargs: dict[str, Any]) -> Any:
    settings = model.usp_memory
    if kwargs.get("labels") is None:
        return stock(**kwargs)
    targets = targets_of(kwargs)
    assert targets is not None
    targets = targets.masked_fill(targets == kwargs.get("ignore_index", IGNORE), IGNORE)
    if kwargs.get("use_cache") is None and _cache(kwargs) is None:
        kwargs["use_cache"] = False
    kwargs["usp_targets"], skip = targets, kwargs.get("skip_logits")
    if not (model.training or settings.loss_only if skip is None else skip):
        return stock(**kwargs)
    check_loss_function(model)
    check_whole(*innermost(model.get_output_embeddings()))
    loss = TiledLoss(model, targets, settings.tile)
    with loss.swapped_into(model):
        output = stock(**kwargs)
    if not loss.finished:  # TRL or Liger has put in a head of its own, which builds no logits either
        return output
    if isinstance(output, tuple):
        return tuple(value for value in output if getattr(value, "shape", None) != (1, 1, len(PROBE)))
    return type(output)(**{key: value for key, value in output.items() if key != "logits"})


@torch.compiler.disable
def _run_body(body: Any, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    kwargs, decoder = by_keyword(body, args, kwargs), body.get_decoder()
    config, targets, rows = decoder.config, kwargs.pop("usp_targets", None), None
    trains, use_cache = body.training and torch.is_grad_enabled(), kwargs.get("use_cache")
    wanted = {
        "a cache": use_cache or _cache(kwargs) is not None or (use_cache is None and config.use_cache and not trains),
        "output_attentions": kwargs.get("output_attentions", config.output_attentions),
    }
    if whole := [name for name, value in wanted.items() if value]:
        if trains:
            raise ValueError(f"reduce_memory cannot train with {whole[0]}: leave it out")
        return stock(**kwargs)
    tokens = kwargs["input_ids"] if kwargs.get("input_ids") is not None else kwargs["inputs_embeds"]
    if "usp_call" not in kwargs:
        if config._attn_implementation == NAME:
            raise ValueError(LOST_LAYOUT)
        batch = {key: kwargs.get(key) for key in _ABOUT_ROWS}
        if batch["position_ids"] is None:
            batch["position_ids"] = body.usp_head_call.position_ids
        alone = USPAttention(group=ALONE, kernel=body.usp_memory.kernel or "auto")
        rows = Shard({**batch, "input_ids": torch.zeros(tokens.shape[:2]), "shift_labels": targets}, alone)
        if batch["attention_mask"] is None:  # or Transformers would write the packing into its mask rule
            kwargs["attention_mask"] = torch.ones(rows.shape, dtype=torch.long, device=tokens.device)
        kwargs["usp_call"] = ForwardPass(rows, {*kwargs, "labels"}, family_of(body))
        body.usp_token_mixing.prepare(kwargs["usp_call"])
    step = _plan_step(body, tokens, kwargs["usp_call"].shard.attention, rows)
    with attention_named(config, NAME):
        output = stock(**{**kwargs, "use_cache": False, "usp_step": step})
    body.usp_token_mixing.check(kwargs["usp_call"], len(decoder_layers(body)))
    return output


def _cache(kwargs: dict[str, Any]) -> Any:
    return kwargs.get("past_key_values") if kwargs.get("cache") is None else kwargs["cache"]


def _plan_step(body: Any, tokens: Tensor, attention: USPAttention, rows: Shard | None) -> TiledForward:
    decoder, settings = body.get_decoder(), body.usp_memory
    if tokens.device.type not in ("cpu", "cuda"):
        raise ValueError(f"reduce_memory runs on CUDA devices and on the CPU, not on {tokens.device.type}")
    layers, norms = _parts(decoder)
    if wrappers := [type(layer).__name__ for layer in layers if "usp_stock" not in vars(layer)]:
        raise ValueError(
            f"the layers are inside {wrappers[0]}, but reduce_memory checkpoints them itself and runs under FSDP2 "
            "only: turn fsdp_activation_checkpointing off, and set fsdp_version to 2"
        )
    check_whole(*layers, *norms)
    for layer in layers:
        layer.gradient_checkpointing = False  # Trainer may have turned it on since, and the tiles take its place
    grid = Grid(attention.ulysses_degree, attention.ring_degree)
    footprint = Footprint.of(decoder.config, _itemsize(decoder, layers[0]), grid, settings.tile)
    kinds = dict(zip(layers, layer_kinds(decoder.config), strict=False))
    attending = [layer for layer, kind in kinds.items() if kind.only_attends]
    kept_on: list[KeptOn] = [None] * len(attending)
    if torch.is_grad_enabled():
        # NCCL's buffers come out of the free memory.
        connect_peers(attention, tokens.device, any(kind.recurs for kind in kinds.values()))
        kept_on = choose_kept_on(footprint, tokens.shape[:2].numel(), body, tokens.device, attention, settings)
        if len(settings.kept_on) - settings.kept_on.count(None) != (kept := len(kept_on) - kept_on.count(None)):
            log(f"{kept} of {len(kept_on)} layers keep attention's output, and the others recompute it")
        settings.kept_on = tuple(kept_on)
    # A window is the cheaper to recompute, and the last layers hold their memory for the shortest time.
    order = sorted(attending, key=lambda layer: (kinds[layer].name == "sliding_attention", -layers.index(layer)))
    by_layer = dict(zip(order, kept_on, strict=True))
    step = TiledForward(decoder.config, footprint.tile, settings.offload, by_layer, rows)
    if torch.is_grad_enabled():
        step.hooked = hooked_layers(layers, attention)
        if len(step.hooked) != settings.hooked_layers:
            log(f"{len(step.hooked)} of {len(layers)} layers have hooks inside, so they run whole and not in tiles")
        settings.hooked_layers = len(step.hooked)
    return step


def _itemsize(decoder: Any, layer: Any) -> int:
    """Of the hidden states. They have the embedding's dtype, or the one that FSDP2 computes in."""
    policy = layer._get_fsdp_state()._mp_policy if hasattr(layer, "_get_fsdp_state") else None
    return (getattr(policy, "param_dtype", None) or decoder.get_input_embeddings().weight.dtype).itemsize


@torch.compiler.disable
def _run_layer(layer: Any, stock: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
    step = kwargs.pop("usp_step", None)
    if step is None:
        return stock(*args, **kwargs)
    kwargs = by_keyword(layer, args, kwargs)

    def without_checkpointing(*args: Any, **kwargs: Any) -> Tensor:
        layer.gradient_checkpointing = False  # TRL turns it on again between forward and backward
        return stock(*args, **kwargs)

    return run_layer(layer, without_checkpointing, kwargs.pop("hidden_states"), step, kwargs)


@torch.compiler.disable
def _run_norm(norm: Any, stock: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    return tiled(norm, stock, x, norm.usp_memory.tile or layer_tile(x.shape[-1] * x.itemsize))


def _require_grad(layer: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """ZeRO-3 collects a layer's gradients when its input gets one. With none to wait for, it collects too early."""
    trains = torch.is_grad_enabled() and any(weight.requires_grad for weight in layer.parameters())
    return (leaf(args[0]), *args[1:]) if trains and not args[0].requires_grad else None
