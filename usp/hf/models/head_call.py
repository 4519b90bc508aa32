"""What the model around a backbone was called with, and may not hand on to it."""

from dataclasses import dataclass, field

from torch import Tensor, nn


@dataclass
class HeadCall:
    """Its fields are set for as long as that call lasts."""

    labels: dict[str, Tensor] = field(default_factory=dict)
    position_ids: Tensor | None = None


def head_call_of(backbone: nn.Module) -> HeadCall:
    return vars(backbone).setdefault("usp_head_call", HeadCall())
