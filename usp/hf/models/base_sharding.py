"""What `parallelize` keeps on a model of either library, as `usp_sharding`."""

import copy
from typing import Any

import torch
from torch import nn

from usp.attention import USPAttention
from usp.distributed.groups import agreement_of
from usp.distributed.lone_failure import end_job_unless_all_failed
from usp.hf.log import log
from usp.hf.models.averaging import VisibleGradients
from usp.hf.models.step_check import is_split_over, watch_optimizers


class BaseSharding:
    def __init__(self, module: nn.Module) -> None:
        self.attention: USPAttention | None = None
        self.visible_gradients = VisibleGradients(module)
        self.kernel_logged = False
        self.is_in_groups_pass = False  # then the other ranks would not know of an exception on this one

    def __getstate__(self) -> dict[str, Any]:
        """Process groups cannot be stored, so a pickled model runs unsharded until it is parallelized again."""
        return vars(self) | {"attention": None}

    def __deepcopy__(self, memo: dict[int, Any]) -> "BaseSharding":
        memo[id(self)] = twin = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def use(self, attention: USPAttention, model: nn.Module, name: str) -> None:
        """`model` is the one whose gradients the job averages, and `name` that of the sharded part."""
        self.attention, self.visible_gradients.model = attention, model
        if attention.size > 1:
            watch_optimizers()
        source = "as given" if attention.plan is None else "from the planner"
        log(f"{name}: ulysses_degree={attention.ulysses_degree}, ring_degree={attention.ring_degree}, {source}")

    @torch.compiler.disable
    def end_pass(self, error: BaseException | None) -> None:
        was_in_pass, self.is_in_groups_pass = self.is_in_groups_pass, False
        if was_in_pass and isinstance(error, Exception) and self.attention and self.attention.group:
            end_job_unless_all_failed(self.attention.group, error)

    def meet_if_weights_are_split(self, model: nn.Module) -> None:
        """Before an unsharded call, in which a rank that was alone would wait for the weights' shards for ever."""
        group = self.attention.group if self.attention and self.attention.size > 1 else None
        if group is None or not any(is_split_over(x, group) or _is_partitioned(x) for x in model.parameters()):
            return
        try:
            agreement_of(group).agree({"the place in the script": "an unsharded call"})
        except ValueError as error:
            raise ValueError(
                "FSDP2 or ZeRO-3 has spread the weights over the ranks, so all have to generate or sample, even inside "
                f"usp.hf.unsharded: make the call on every rank, and use the main process's result ({error})"
            ) from None

    def log_kernel(self, attention: USPAttention | None) -> None:
        if not self.kernel_logged and attention and attention.kernel_name:
            self.kernel_logged = True
            log(f"attention runs on the {attention.kernel_name} kernel")


def _is_partitioned(weight: nn.Parameter) -> bool:
    """By ZeRO-3, and not gathered for now, as a script may do before it generates on one rank."""
    return hasattr(weight, "ds_status") and weight.ds_status.name != "AVAILABLE"
