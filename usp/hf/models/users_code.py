"""Tells a script's own code from that of the libraries, whose way with tokens and frames the tests have checked."""

from collections.abc import Callable
from typing import Any

from torch import nn

LIBRARIES = {
    *("torch", "transformers", "diffusers", "accelerate", "deepspeed", "peft", "trl", "liger_kernel", "bitsandbytes"),
    "usp",
}


def is_users(function: Callable[..., Any]) -> bool:
    home = getattr(getattr(function, "func", function), "__module__", None) or ""
    return home.partition(".")[0] not in LIBRARIES


def has_users_forward(module: nn.Module) -> bool:
    """From a class or a patch. A quantized or fused kind of linear layer or norm still treats each token alone."""
    is_token_wise = isinstance(module, (nn.Linear, nn.LayerNorm, nn.RMSNorm))
    return is_patched(module) or (is_users(type(module).forward) and not is_token_wise)


def is_patched(module: nn.Module) -> bool:
    """On this instance, and not with a kernel from the Hub that its class asks for."""
    return "forward" in vars(module) and is_users(module.forward) and not hasattr(module, "kernel_layer_name")


def has_users_forward_hook(module: nn.Module) -> bool:
    return any(map(is_users, (*module._forward_pre_hooks.values(), *module._forward_hooks.values())))
