"""Decides, before a step, where each layer's attention output is kept, and which layers cannot run in tiles."""

from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import nn

from usp.attention import USPAttention
from usp.distributed.groups import agreement_of
from usp.hf.free_memory import free_device_bytes, free_host_bytes, ranks_on_this_machine
from usp.hf.memory.footprint import GIB, USABLE, Footprint, KeptOn
from usp.hf.memory.host import PinnedBytes
from usp.hf.models.script_code import has_script_hook


def hooked_layers(layers: list[nn.Module], attention: USPAttention) -> set[nn.Module]:
    """Those inside which a script has hooks on any rank of the group."""
    has_hooks = partial(has_script_hook, in_backward_too=True)
    ranks = [[i for i, layer in enumerate(layers) if any(map(has_hooks, islice(layer.modules(), 1, None)))]]
    if attention.group and attention.size > 1:
        ranks = agreement_of(attention.group).agree({"reduce_memory": True}, ranks[0])
    return {layers[index] for indices in ranks for index in indices}


def choose_kept_on(
    footprint: Footprint, tokens: int, model: nn.Module, device: torch.device, attention: USPAttention, settings: Any
) -> list[KeptOn]:
    """One for each attention layer, the best first. A group's ranks take what the tightest has memory for."""
    host = None
    if settings.offload:
        host = free_pinned_bytes() if settings.host_bytes is None else settings.host_bytes - PinnedBytes.live
    on_host, on_device = footprint.kept(tokens, free_device_bytes(device, USABLE) - _gradients_to_come(model), host)
    needed, problem = footprint.host_bytes(tokens), None
    if host is not None and needed > host:
        problem = (
            f"offload needs {needed / GIB:.3g} GiB of pinned host memory on a rank with {tokens:,} tokens, and that "
            f"rank's share of what is free is {max(0, host) / GIB:.3g} GiB: shorten the sequence, spread it over "
            "more machines, or turn offload off"
        )
    fitting = on_host + on_device
    if attention.group and attention.size > 1:
        fields = {"offload": settings.offload, "keep": settings.keep}
        fitting, problem = agreement_of(attention.group).agree(fields, (fitting, problem), combine=_tightest)
    if problem:
        raise MemoryError(problem)
    kept = fitting if settings.keep is None else min(settings.keep, footprint.attention_layers)
    kept_on: list[KeptOn] = ["host" if index < on_host else "device" for index in range(kept)]
    return kept_on + [None] * (footprint.attention_layers - kept)


def _tightest(ranks: list[Any]) -> tuple[int, str | None]:
    return min(fitting for fitting, _ in ranks), next((problem for _, problem in ranks if problem), None)


def free_pinned_bytes() -> int:
    """This process's share of what the machine has free, and the pinned blocks that it can use again."""
    return int(USABLE * (free_host_bytes() // ranks_on_this_machine() + PinnedBytes.peak)) - PinnedBytes.live


def _gradients_to_come(model: nn.Module) -> int:
    weights = (weight for weight in model.parameters() if weight.requires_grad and weight.grad is None)
    return sum(getattr(weight, "_local_tensor", weight).nbytes for weight in weights)
