"""An exception on only some ranks of a group ends the job: a script that caught it would leave the rest waiting."""

from collections.abc import Iterable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from usp.distributed.autograd_graph import nodes_behind
from usp.distributed.groups import agreement_of

PATIENCE = timedelta(seconds=20)
_MARK = "usp_group"


class FailedAlone(BaseException):
    """Not an `Exception`, so that it passes a loop that skips bad batches."""


def end_job_unless_all_failed(group: dist.ProcessGroup, error: Exception) -> None:
    """For a rank on which `error` left a pass that the group began together. Returns if all failed at the same call."""
    if torch._C._current_graph_task_id() >= 0:  # a checkpoint stops its recompute so; a real error will leave backward
        return
    agreement = agreement_of(group)
    if agreement.broken:  # `error` says so, and so will every later call
        return
    try:
        agreement.agree({"the place in the script": "an exception in the model"}, patience=PATIENCE)
    except (ValueError, RuntimeError, TimeoutError):
        raise FailedAlone(
            f"rank {dist.get_rank()} raised {type(error).__name__}: {error}\nThe other ranks of its sequence-parallel "
            "group did not raise at the same place, and would wait for it, so the job cannot skip this batch. Mend the "
            "cause, or leave such batches out before calling the model"
        ) from error


def mark_as_shared(x: Tensor, group: dist.ProcessGroup | None) -> None:
    """Notes in the graph that a backward which reaches `x` needs all the ranks of `group`."""
    node: Any = x.grad_fn
    if group is not None and node is not None:
        node.metadata[_MARK] = group


def end_job_if_backward_failed_alone(outputs: Iterable[Any], error: Exception) -> None:
    """For a backward from `outputs`, which are tensors or edges of the graph. Most have nothing to do with a group."""
    if shared := next((node for node in nodes_behind(outputs) if _MARK in node.metadata), None):
        end_job_unless_all_failed(shared.metadata[_MARK], error)
