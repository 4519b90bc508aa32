"""A rank's gradients of the weights cover its own tokens, until DDP, FSDP2 or ZeRO average them.

This averages them sooner where a script would see them, and catches a step for which nothing has.
"""

import zlib
from functools import cache, partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from usp.distributed.collectives import mean_in_backward, sum_over_group
from usp.distributed.groups import agreement_of
from usp.hf.models.users_code import is_users

_watched: WeakKeyDictionary[nn.Module, dist.ProcessGroup] = WeakKeyDictionary()
_checked: set[int] = set()  # the weights that a step has compared since the last training pass, by id


class VisibleGradients:
    """Those that `torch.autograd.grad` returns, and those that a script's hooks on weights get."""

    def __init__(self, model: nn.Module) -> None:
        self.model, self.last_backward = model, -1

    def begin_forward(self) -> None:
        """Before each pass over shards that may have a backward."""
        _checked.clear()
        for weight in (x for module in self.model.modules() for x in module._parameters.values() if x is not None):
            if not isinstance(weight, nn.Parameter) and weight.requires_grad:
                raise ValueError(
                    "a weight of the model was replaced by a trainable tensor that is no parameter, as by FSDP1 or "
                    "torch.func.functional_call, so usp cannot see that its gradient is averaged: use FSDP2, copy "
                    "fast weights into the parameters, or call the model inside `with usp.hf.unsharded(model):`"
                )

    def average(self, group: Any) -> None:
        """Hooks those weights for the backward pass that is under way. Collective."""
        if self.last_backward == (backward := torch._C._current_graph_task_id()):
            return
        self.last_backward = backward
        weights = [w for w in self.model.parameters() if w.requires_grad and type(w) is nn.Parameter]
        returns_gradients = not torch.autograd._is_checkpoint_valid()  # which is how torch tells
        visible = [i for i, weight in enumerate(weights) if returns_gradients or _has_a_scripts_hook(weight)]
        for i in agreement_of(group).agree({"weights": len(weights)}, visible, combine=_union):
            handle = weights[i].register_hook(partial(_mean, group))
            _run_first(weights[i]._backward_hooks, handle.id)
            torch.autograd.Variable._execution_engine.queue_callback(handle.remove)


def _has_a_scripts_hook(weight: Tensor) -> bool:
    tables = weight._backward_hooks, weight._post_accumulate_grad_hooks
    return any(is_users(hook) for table in tables if table for hook in table.values())


def _union(indices: list[list[int]]) -> list[int]:
    return sorted(set().union(*indices))


def _run_first(hooks: Any, key: int) -> None:
    """torch calls hooks in the order in which they were inserted, whatever `move_to_end` says."""
    for other in [other for other in hooks if other != key]:
        hooks[other] = hooks.pop(other)


def _mean(group: dist.ProcessGroup, grad: Tensor | None) -> Tensor | None:
    return None if grad is None else sum_over_group(grad / group.size(), group)


def average_gathered_head(model: Any, enabled: bool) -> None:
    """TRL's fused loss reads the head's weights with `full_tensor()` where FSDP2 has left them sharded, as in a
    multimodal model. That gradient goes round FSDP2, and each shard would keep only its own group's part."""
    head = model.get_output_embeddings()
    for weight in (x for x in (head.parameters() if head else ()) if isinstance(x, DTensor)):
        vars(weight).pop("full_tensor", None)
        if enabled:
            vars(weight)["full_tensor"] = partial(_gathered_with_mean_gradient, weight)


def _gathered_with_mean_gradient(weight: DTensor, **options: Any) -> Tensor:
    whole = DTensor.full_tensor(weight, **options)
    for group in () if options else weight.device_mesh.get_all_groups():
        whole = mean_in_backward(whole, group)
    return whole


def check_at_each_step(model: nn.Module, group: dist.ProcessGroup) -> None:
    _watch_optimizers()
    _watched[model] = group


@cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_check)


@torch.compiler.disable
def _check(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """Every step, since a script may unfreeze a weight or leave DDP's wrapper at any of them."""
    # FSDP2 and ZeRO hand an optimizer shards, which they have averaged.
    weights = (weight for each in optimizer.param_groups for weight in each["params"])
    stepped = {id(w): w for w in weights if type(w.grad) is Tensor and not w.grad.is_sparse and id(w) not in _checked}
    _checked.update(stepped)  # an optimizer inside this one may have other weights on each rank
    for model, group in list(_watched.items()) if stepped else ():
        names = {id(weight): name for name, weight in model.named_parameters() if id(weight) in stepped}
        # The others may have been used inside the model all the same, by a module or a processor of the script's.
        grads: dict[str, Any] = {
            names.get(key, f"stepped tensor {i}"): w.grad for i, (key, w) in enumerate(stepped.items())
        }
        if names and (name := _first_that_differs(grads, group)):
            raise ValueError(
                f"the gradient of {name} differs between the ranks of a sequence-parallel group, so nothing has "
                "averaged it. Wrap the model in DDP or FSDP2, or prepare it for training; call the wrapper and not "
                "the model inside it; register and unfreeze weights before wrapping; and under DDP, add the losses "
                "of one forward pass up for one backward"
            )


def _first_that_differs(grads: dict[str, Tensor], group: dist.ProcessGroup) -> str | None:
    """By their norms, for which it waits for the device once. Only a checksum travels, unless those differ."""
    found = torch._foreach_norm(list(grads.values()))
    norms = torch.stack([norm.to(found[0].device) for norm in found]).tolist()
    agreement, place = agreement_of(group), {"the place in the script": "an optimizer step"}
    if len(set(agreement.agree(place, zlib.crc32(repr(norms).encode())))) == 1:
        return None
    first, *others = agreement.agree(place, dict(zip(grads, norms, strict=True)))
    differing = (name for name, norm in first.items() for x in others if abs(x.get(name, 0.0) - norm) > 1e-4 * norm)
    return next(differing, None)
