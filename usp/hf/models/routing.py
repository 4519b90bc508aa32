"""Puts a function in the place of one module's `forward`."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn


def replace_forward(module: nn.Module, function: Callable[..., Any], stock_name: str, name: str = "forward") -> None:
    """Makes `function(module, stock, ...)` the module's method `name`, where `stock` is that method as it is now.

    `stock` is kept in the attribute `stock_name`, so that a copy of the module gets one of its own.
    """
    forward: Any = partial(_call, module, function, stock_name)
    signature = inspect.signature(getattr(type(module), name, type(module).forward))  # which Trainer reads
    parameters = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    forward.__signature__ = inspect.Signature(parameters[1:])
    vars(module).update({stock_name: getattr(module, name), name: forward})


def _call(module: nn.Module, function: Callable[..., Any], stock_name: str, /, *args: Any, **kwargs: Any) -> Any:
    return function(module, getattr(module, stock_name), *args, **kwargs)


@torch.compiler.disable
def by_keyword(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    if not args:
        return dict(kwargs)
    for cls in (cls for cls in type(module).__mro__ if "forward" in vars(cls)):
        _, *parameters = inspect.signature(vars(cls)["forward"]).parameters.values()
        if parameters[0].kind != inspect.Parameter.VAR_POSITIONAL:  # or a subclass only hands its arguments on
            break
    return {**{each.name: x for each, x in zip(parameters, args, strict=False)}, **kwargs}
