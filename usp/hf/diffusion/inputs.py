"""Checks that a group's ranks call the model on the same inputs. Shards of different noise would train plausibly."""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import keystr, tree_flatten_with_path

from usp.distributed.groups import agreement_of

# Scripts sample on their first rank alone, while the others wait at a barrier that cannot tell it so.
FIRST_RANK_WAITS = timedelta(minutes=2)

CALLED_APART = (
    "the ranks of a sequence-parallel group do not all call the model, or not on inputs of the same shapes. Give "
    "them the same data, and sample on all of them. On one rank alone, use `with usp.hf.unsharded(model):`"
)
DIFFERENT_VALUES = (
    "differs between the ranks of a sequence-parallel group, which have to see the same data, noise and timesteps. "
    "usp shares the global generators at parallelize, at each call of the model and at each batch of a prepared "
    "loader. Give a later seed, a torch.Generator or a sampler the group's number, `dist.get_rank() // "
    "attention.size` or `accelerator.process_index`, in place of the rank. Where one rank samples alone, give "
    "the pipeline a generator, or call it inside torch.random.fork_rng(). If an encoder only rounds "
    "differently on each GPU, turn torch.backends.cudnn.benchmark off, or broadcast its output over attention.group"
)


def check_same_inputs(arguments: dict[str, Any], group: dist.ProcessGroup) -> None:
    """Raises on every rank unless all have the same `arguments`. It waits for the device once."""
    leaves = {f"{path[0].key}{keystr(path[1:])}": x for path, x in tree_flatten_with_path(arguments)[0]}  # type: ignore[attr-defined]
    tensors = {name: x.detach() for name, x in sorted(leaves.items()) if isinstance(x, Tensor)}
    fields = {"the call of a diffusion model with gradients": torch.is_grad_enabled()}
    sums = {name: _checksum(x) for name, x in tensors.items()}
    own = {name: repr(total.item()) for name, total in sums.items()}
    patience = FIRST_RANK_WAITS if group.rank() == 0 and not torch.is_grad_enabled() else None
    agreement = agreement_of(group)
    try:
        described = {name: _description(x) for name, x in leaves.items()}
        different = agreement.agree(fields | described, own, combine=_different, patience=patience)
    except (ValueError, TimeoutError) as error:
        raise ValueError(f"{CALLED_APART} ({error})") from None
    if different:
        raise ValueError(f"{different[0]} {DIFFERENT_VALUES}")


def _description(x: Any) -> str:
    if isinstance(x, Tensor):
        return f"{x.dtype} {list(x.shape)}" + (" with a gradient" if x.requires_grad else "")
    return repr(x) if isinstance(x, (int, float, str, type(None))) else type(x).__name__


def _checksum(x: Tensor) -> Tensor:
    """One number that depends on each value and on its place."""
    values = (torch.view_as_real(x) if x.is_complex() else x).flatten().float()
    return (values * torch.arange(1, len(values) + 1, device=x.device).float().sin()).sum()


def _different(everyones: list[dict[str, str]]) -> list[str]:
    return [name for name, first in everyones[0].items() if any(each[name] != first for each in everyones)]
