"""Which diffusers models can be sharded: those with a plan, and with nothing attached that looks across tokens."""

import sys
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from usp.hf.diffusion.processors import attention_modules, has_scripts_plan
from usp.hf.diffusion.specs import diffusers_classes, spec_of
from usp.hf.models.script_code import has_script_forward, is_from_script
from usp.hf.models.support import ADAPTERS

# The files in `diffusers.hooks` whose hooks treat each token alike, and decide nothing from a shard's values.
HOOKS = ("group_offloading", "layerwise_casting", "pyramid_attention_broadcast", "taylorseer_cache")


def find_transformers(module: nn.Module) -> list[nn.Module]:
    """The diffusers transformers in `module`, but not those inside another of diffusers' models, such as a UNet."""
    classes = diffusers_classes(module)
    if any(cls.__name__ == "ModelMixin" for cls in classes):
        return [module] if has_plan(module) or any(".transformers." in cls.__module__ for cls in classes) else []
    return list(dict.fromkeys(found for child in module.children() for found in find_transformers(child)))


def holds_a_plan(module: nn.Module) -> bool:
    return any(map(has_plan, find_transformers(module)))


def has_plan(model: Any) -> bool:
    return bool(model._cp_plan or spec_of(model).plan)


def check_model(model: Any) -> None:
    """Raises if sharding the tokens could change what the model computes."""
    name = type(model).__name__
    if cause := spec_of(model).refusal:
        raise ValueError(f"usp cannot shard {name}, because {cause}: run it without sequence parallelism")
    if not has_plan(model):
        raise ValueError(
            f"{name} declares no _cp_plan, so usp cannot tell which of its tensors hold tokens: give it one as "
            "docs/diffusion.md describes, or run it without sequence parallelism"
        )
    if getattr(model, "_parallel_config", None) is not None:
        raise ValueError(f"{name} already has diffusers' own parallelism: leave out enable_parallelism")
    for adapter in getattr(model, "peft_config", {}).values():
        options = [option for option in ("alora_invocation_tokens", "velora_config") if getattr(adapter, option, None)]
        if options or adapter.peft_type not in ADAPTERS:
            raise ValueError(
                f"{options[0] if options else type(adapter).__name__} is not among the adapters that are known to act "
                "on each token alone: use plain LoRA"
            )
    registries = [vars(module)["_diffusers_hook"] for module in model.modules() if "_diffusers_hook" in vars(module)]
    for kind in {type(hook) for registry in registries for hook in registry.hooks.values()}:
        if kind.__module__.removeprefix("diffusers.hooks.") not in HOOKS:
            raise ValueError(
                f"{name} has a {kind.__name__}, which would see one rank's tokens and take them for all: remove it. "
                "Of diffusers' caches, Pyramid Attention Broadcast and TaylorSeer work"
            )
    if (
        spec_of(model).calls_sdpa
        and nn.functional.scaled_dot_product_attention is not torch._C._nn.scaled_dot_product_attention
    ):
        raise ValueError(
            f"{name} calls torch's scaled_dot_product_attention, which has been replaced by a function that would "
            "attend within one rank's tokens: leave it as it is, and choose usp's kernel with kernel="
        )
    if not has_scripts_plan(model) and (place := _first_with_script_code(model)):
        raise ValueError(
            f"{place} runs code that is not diffusers' own, and would get one rank's tokens. If it treats each token "
            "alone, and attends only through dispatch_attention_fn, say so with "
            "`model.usp_spec = usp.hf.diffusion.specs.spec_of(model)`. Otherwise run it outside the model"
        )


def check_call(model: Any, own_hook: Any) -> None:
    """Raises for what would be wrong in this call on shards. `own_hook` is the pre-hook that splits the arguments."""
    hooks = list(model._forward_pre_hooks.values())
    if any(map(is_from_script, hooks[hooks.index(own_hook) + 1 :])):
        raise ValueError(
            f"a pre-hook that was added to {type(model).__name__} after parallelize would get one rank's tokens: "
            "register it with prepend=True"
        )
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        raise ValueError(
            "torch.func and forward-mode derivatives do not work on shards: make that call inside "
            "`with usp.hf.unsharded(model):`"
        )
    for name, module in attention_modules(model).items() if torch.is_grad_enabled() else ():
        if any(isinstance(x, Tensor) and x.requires_grad and x.is_leaf for x in vars(module.processor).values()):
            raise ValueError(
                f"the processor of {name} holds a trainable tensor, whose gradient would cover one rank's tokens: "
                "pass it in the model's attention_kwargs, or make the processor a module with that parameter"
            )


def _first_with_script_code(model: Any) -> str | None:
    """Apart from a script's own processors, which are watched as they run."""
    attending, home = attention_modules(model), diffusers_classes(model)[0].__module__
    processors = [module.processor for module in attending.values()]
    for kind in {type(each) for each in processors if type(each).__module__ == home}:
        if is_from_script(kind.__call__) or is_from_script(
            getattr(sys.modules[home], "dispatch_attention_fn", nn.Module)
        ):
            return kind.__name__
    watched = {part for each in processors if isinstance(each, nn.Module) for part in each.modules()}
    found = (name for name, module in model.named_modules() if module not in watched and has_script_forward(module))
    return next((name or f"The forward of {type(model).__name__}" for name in found), None)
