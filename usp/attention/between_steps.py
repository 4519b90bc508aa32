"""What the training adapters do to a `USPAttention` between its calls. Scripts need none of it."""

import torch

from usp.attention.module import USPAttention
from usp.distributed.groups import connect, split_group, transfer_group
from usp.distributed.layout import Layout
from usp.planner import Plan


def has_made_a_layout(attention: USPAttention) -> bool:
    """It, or another module on the same ranks."""
    return attention._preparer.value.layout_guard.has_met_a_layout


def change_mesh(attention: USPAttention, plan: Plan) -> None:
    """Collective. Takes on the mesh of a plan for the same ranks, after which earlier layouts no longer fit."""
    assert plan.grid.size == attention.size
    if attention.group:
        attention.agree(mesh=str(plan.grid))
        attention._use(split_group(attention.group, plan.grid), attention.kernel)
    attention.plan = plan


def schedule_ahead(attention: USPAttention, layout: Layout) -> None:
    """Works out now, for `layout`, the schedules of the calls that the last layout had. It does not communicate."""
    attention._preparer.value.repeat_for(layout.handle.value)


def connect_peers(attention: USPAttention, device: torch.device, has_recurrent_layers: bool = False) -> None:
    """Collective. Has NCCL allocate its buffers now, and not in the first call.

    Attention sends along the mesh's two axes, and recurrent layers between any two of its ranks.
    """
    attention._groups.connect(device)
    if has_recurrent_layers and attention.group:
        connect(transfer_group(attention.group), device)
