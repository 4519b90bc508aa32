"""A rank's gradients of the weights cover its own tokens, until DDP, FSDP2 or ZeRO average them.

This averages them sooner where a script would see them. `step_check` catches a step for which nothing has.
"""

from functools import partial
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from usp.distributed.collectives import mean_in_backward, sum_over_group
from usp.distributed.groups import agreement_of
from usp.hf.models import step_check
from usp.hf.models.script_code import is_from_script


class VisibleGradients:
    """Those that `torch.autograd.grad` returns, that a script's hooks on weights get, and that `no_sync` leaves."""

    script_runs_between_batches: ClassVar[bool] = True  # of a step; it does not in Trainer's own loop

    def __init__(self, model: nn.Module) -> None:
        self.model, self.last_backward, self.passes, self.is_under_no_sync = model, -1, 0, False

    def begin_forward(self, group: dist.ProcessGroup) -> None:
        """Before each pass over shards that may have a backward."""
        step_check.begin_pass(self.model, group)
        ddp = DistributedDataParallel._active_ddp_module
        self.is_under_no_sync = (
            ddp is not None and not ddp.require_backward_grad_sync and self.script_runs_between_batches
        )
        self.passes += 1
        for weight in (x for module in self.model.modules() for x in module._parameters.values() if x is not None):
            if not isinstance(weight, nn.Parameter) and weight.requires_grad:
                raise ValueError(
                    "a weight of the model was replaced by a trainable tensor that is no parameter, as by FSDP1 or "
                    "torch.func.functional_call, so usp cannot see that its gradient is averaged: use FSDP2, copy "
                    "fast weights into the parameters, or call the model inside `with usp.hf.unsharded(model):`"
                )

    def end_forward(self, output: Tensor) -> None:
        """It walks the whole graph, and so only at passes 1, 2, 4 and so on."""
        if self.passes.bit_count() == 1 and output.requires_grad and self.model in step_check.trained_models:
            step_check.note_trainable_tensors(self.model, output)

    def average(self, group: Any, **agreed: Any) -> bool:
        """Hooks those weights, once in each backward pass. Collective.

        Returns whether the ranks met for that. If so, they have compared `agreed` too.
        """
        if self.last_backward == (backward := torch._C._current_graph_task_id()):
            return False
        self.last_backward = backward
        weights = [w for w in self.model.parameters() if w.requires_grad and type(w) is nn.Parameter]
        returns_gradients = not torch.autograd._is_checkpoint_valid()  # which is how torch tells
        visible = [i for i, weight in enumerate(weights) if returns_gradients or _has_a_scripts_hook(weight)]
        for i in agreement_of(group).agree(agreed | {"weights": len(weights)}, visible, combine=_union):
            handle = weights[i].register_hook(partial(_mean, group))
            _run_first(weights[i]._backward_hooks, handle.id)
            torch.autograd.Variable._execution_engine.queue_callback(handle.remove)
        if self.is_under_no_sync and not returns_gradients:
            torch.autograd.Variable._execution_engine.queue_callback(partial(_average_accumulated, weights, group))
        return True


def _average_accumulated(weights: list[nn.Parameter], group: dist.ProcessGroup) -> None:
    """`no_sync` puts off the average over groups, and a script may then clip or read its own group's gradients."""
    own = [i for i, weight in enumerate(weights) if weight.grad is not None]
    for i in agreement_of(group).agree({"weights under no_sync": len(weights)}, own, combine=_union):
        grad = weights[i].grad
        weights[i].grad = grad = torch.zeros_like(weights[i]) if grad is None else grad
        dist.all_reduce(grad.detach().div_(group.size()), group=group)


def _has_a_scripts_hook(weight: Tensor) -> bool:
    tables = weight._backward_hooks, weight._post_accumulate_grad_hooks
    return any(is_from_script(hook) for table in tables if table for hook in table.values())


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
    for weight in (x for x in (head.parameters() if head is not None else ()) if isinstance(x, DTensor)):
        vars(weight).pop("full_tensor", None)
        if enabled:
            vars(weight)["full_tensor"] = partial(_gathered_with_mean_gradient, weight)


def _gathered_with_mean_gradient(weight: DTensor, **options: Any) -> Tensor:
    whole = DTensor.full_tensor(weight, **options)
    for group in () if options else weight.device_mesh.get_all_groups():
        whole = mean_in_backward(whole, group)
    return whole
