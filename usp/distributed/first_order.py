"""For the `backward` of an autograd function that has no second derivative."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch


def first_order_only(backward: Callable[..., Any]) -> Callable[..., Any]:
    """torch's `once_differentiable` raises later, and never if the second pass names its `inputs`: that pass would
    silently leave this function's part out."""

    @wraps(backward)
    def checked(ctx: Any, *grads: Any) -> Any:
        if torch.is_grad_enabled():
            raise ValueError(
                "create_graph=True does not work through usp's layers, which have no second derivative: run that pass "
                "without usp, as inside `with usp.hf.unsharded(model):`"
            )
        return backward(ctx, *grads)

    return checked
