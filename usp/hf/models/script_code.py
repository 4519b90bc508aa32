"""Tells a script's own code from that of the libraries, whose way with tokens and frames the tests have checked."""

import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import nn

LIBRARIES = {
    *("torch", "transformers", "diffusers", "accelerate", "deepspeed", "peft", "trl", "liger_kernel", "bitsandbytes"),
    *("kernels", "transformer_engine", "usp"),
}


def is_library(module_name: str) -> bool:
    return module_name.partition(".")[0] in LIBRARIES


def is_from_script(function: Callable[..., Any]) -> bool:
    function = getattr(function, "func", function)
    if not is_library(getattr(function, "__module__", None) or ""):
        return True
    inside = getattr(function, "__wrapped__", None)
    return inside is not None and (_is_scripts_wrapper(function) or is_from_script(inside))


def _is_scripts_wrapper(wrapper: Any) -> bool:
    """By its globals, since `functools.wraps` has given it the `__module__` of the function inside.

    The libraries decorate their own layers from other installed packages, and those decorators are trusted too.
    """
    home = getattr(wrapper, "__globals__", {"__name__": "functools"})
    name, is_installed = home.get("__name__", ""), "-packages" in (home.get("__file__") or "")
    return not (is_installed or is_library(name) or name.partition(".")[0] in sys.stdlib_module_names)


def has_script_forward(module: nn.Module) -> bool:
    """From a class or a patch. A quantized or fused kind of linear layer or norm still treats each token alone."""
    is_token_wise = isinstance(module, (nn.Linear, nn.LayerNorm, nn.RMSNorm))
    return is_patched(module) or (not is_token_wise and is_from_script(type(module).forward))


def script_forwards(backbone: Any) -> set[str]:
    """Describes those that run on one rank's tokens, in words that hold for a copy or a pickle of the model too."""
    modules = (m for m in backbone.get_decoder().modules() if m is not backbone and has_script_forward(m))
    return {_described(each) for m in modules for each in (type(m).forward, m.forward) if is_from_script(each)}


def _described(forward: Any) -> str:
    """The same before and after a library wraps it."""
    function = inspect.unwrap(getattr(forward, "func", forward), stop=_is_scripts_wrapper)
    if (code := getattr(function, "__code__", None)) is None:
        return f"a {type(function).__name__} as a layer's forward"
    return f"a layer's forward ({Path(code.co_filename).name}, line {code.co_firstlineno})"


def is_patched(module: nn.Module) -> bool:
    """On this instance, and not with a kernel from the Hub that its class asks for."""
    return "forward" in vars(module) and is_from_script(module.forward) and not _has_hub_kernel(module)


def _has_hub_kernel(module: nn.Module) -> bool:
    """`kernelize` binds another layer class's `forward` to the module."""
    is_bound = inspect.ismethod(module.forward)
    return hasattr(module, "kernel_layer_name") and is_bound and module.forward.__qualname__.endswith(".forward")


def has_script_hook(module: nn.Module, *, in_backward_too: bool = False) -> bool:
    tables = module._forward_pre_hooks, module._forward_hooks, module._backward_hooks if in_backward_too else {}
    return any(is_from_script(hook) for table in tables for hook in table.values())
