"""RoPE on a shard.

Dynamic RoPE and LongRoPE choose their frequencies by the largest position, which may be on another rank. So the
model's own module is shown that position after the shard's, and its entry is cut from the tables again.
"""

import inspect
from typing import Any

import torch
from torch import Tensor, nn


def share_last_position(model: nn.Module) -> bool:
    """Hooks the modules that need it, and returns whether there are any."""
    kinds = {module: str(getattr(module, "rope_type", "")) for module in model.modules()}  # one, or one a layer type
    modules = [module for module, kind in kinds.items() if "dynamic" in kind or "longrope" in kind]
    for module in modules:
        module.register_forward_pre_hook(_add_last_position, with_kwargs=True)
        module.register_forward_hook(_drop_last_position, with_kwargs=True)
    return bool(modules)


@torch.compiler.disable
def _add_last_position(rope: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    # By keyword, because ZeRO-3 replaces positional tensors with new ones, which lack the marks.
    kwargs = {**dict(zip(inspect.signature(rope.forward).parameters, args, strict=False)), **kwargs}
    call = getattr(kwargs["position_ids"], "usp_call", None)
    if call is None:
        return None
    call.rope_saw_last_position = True
    kwargs["position_ids"] = nn.functional.pad(kwargs["position_ids"], (0, 1), value=call.shard.max_position)
    kwargs["position_ids"].usp_extended = True
    return (), kwargs


@torch.compiler.disable
def _drop_last_position(rope: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
    if not hasattr(kwargs.get("position_ids"), "usp_extended"):
        return output
    return output[:, :-1] if isinstance(output, Tensor) else tuple(table[:, :-1] for table in output)
