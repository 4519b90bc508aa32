"""Before each optimizer step, checks that a group's ranks have the same gradients, as they do once those are averaged.

It is every step, since a script may unfreeze a weight or leave DDP's wrapper at any of them.
"""

import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache, lru_cache
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from usp.distributed.autograd_graph import leaves_behind
from usp.distributed.collectives import is_mean_in_backward
from usp.distributed.groups import agreement_of


@dataclass
class _Trained:
    """What is known of a model that has trained on shards."""

    group: dist.ProcessGroup
    used: WeakIdKeyDictionary = field(default_factory=WeakIdKeyDictionary)  # the trainable tensors that its layers used
    notes_recomputes: bool = False  # in this pass

    def note(self, outputs: list[Tensor]) -> None:
        self.used.update((tensor, True) for tensor in leaves_behind(outputs, stops_at=is_mean_in_backward))


trained_models: WeakKeyDictionary[nn.Module, _Trained] = WeakKeyDictionary()
_checked: set[int] = set()  # the weights that have been compared since the last training pass, by id


def begin_pass(model: nn.Module, group: dist.ProcessGroup) -> None:
    trained = trained_models.setdefault(model, _Trained(group))
    trained.group, trained.notes_recomputes = group, False
    _checked.clear()


def note_trainable_tensors(model: nn.Module, output: Tensor) -> None:
    """Those behind a shard. A patched `forward` or an attention processor may bring in some that no model holds."""
    trained_models[model].note([output])
    trained_models[model].notes_recomputes = True


def note_recomputed_tensors(outputs: Iterable[Any]) -> None:
    """Before any backward. A reentrant checkpoint shows its part of the graph only in one that runs inside another."""
    for trained in trained_models.values():
        if trained.notes_recomputes and torch._C._current_graph_task_id() >= 0:
            trained.note([x for x in outputs if isinstance(x, Tensor)])


@cache
def watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_step)


@torch.compiler.disable
def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    closure = kwargs.get("closure") or next(filter(callable, args[1:2]), None)
    if closure is None:
        return _check(optimizer)

    def checked_closure() -> Any:  # Lightning runs backward in it
        loss = closure()
        _check(optimizer)
        return loss

    if "closure" in kwargs:
        return args, kwargs | {"closure": checked_closure}
    return (args[0], checked_closure, *args[2:]), kwargs


def _check(optimizer: Optimizer) -> None:
    weights = (weight for each in optimizer.param_groups for weight in each["params"])
    stepped = {id(weight): weight for weight in weights if weight.grad is not None and id(weight) not in _checked}
    _checked.update(stepped)  # an optimizer inside this one may have other weights on each rank
    for model, trained in list(trained_models.items()):
        grads = dict(_gradients(model, trained, stepped))
        if grads and (name := _first_that_differs(grads, trained.group)):
            raise ValueError(
                f"the gradient of {name} differs between the ranks of a sequence-parallel group, so nothing has "
                "averaged it. Put the weight in a model that DDP or FSDP2 averages over all ranks, unfrozen and not "
                "ignored, or prepare that model for training. Call the wrapper and not the model inside it. Under "
                "DDP, run one backward for each forward pass, and do not step under no_sync"
            )


def is_split_over(weight: Tensor, group: dist.ProcessGroup) -> bool:
    """Then it is FSDP2's shard, which that has averaged."""
    return isinstance(weight, DTensor) and _spans(weight.device_mesh, group)


@lru_cache(maxsize=16)
def _spans(mesh: DeviceMesh, group: dist.ProcessGroup) -> bool:
    return set(dist.get_process_group_ranks(group)) <= set(mesh.mesh.flatten().tolist())


def _gradients(model: nn.Module, trained: _Trained, stepped: dict[int, Any]) -> Iterator[tuple[str, Tensor]]:
    """ZeRO's flat shards are neither the model's weights nor used by it."""
    whole = [(number, x) for number, x in enumerate(stepped.values()) if not is_split_over(x, trained.group)]
    names = {id(weight): name for name, weight in model.named_parameters()} if whole else {}
    for number, weight in whole:
        if id(weight) in names or weight in trained.used:
            grad = weight.grad.to_local() if isinstance(weight.grad, DTensor) else weight.grad
            name = names.get(id(weight), f"the optimizer's tensor {number}, which a layer uses,")
            yield name, grad.coalesce().values() if grad.is_sparse else grad


def _first_that_differs(grads: dict[str, Tensor], group: dist.ProcessGroup) -> str | None:
    """By their norms, for which it waits for the device once. Only a checksum travels, unless those differ."""
    names, tensors = list(grads), list(grads.values())
    found = [*torch._foreach_norm(tensors), tensors[0].norm(1)]  # clipping gives a lone tensor the same 2-norm anywhere
    norms = torch.stack([norm.to(found[0].device) for norm in found]).tolist()
    agreement, place = agreement_of(group), {"the place in the script": "an optimizer step"}
    if len(set(agreement.agree(place, zlib.crc32(repr(norms).encode())))) == 1:
        return None
    first, *others = agreement.agree(place, dict(zip([*names, ""], norms, strict=True)))
    differing = (name for name, norm in first.items() for x in others if abs(x.get(name, 0.0) - norm) > 1e-4 * norm)
    return next((name or names[0] for name in differing), None)
