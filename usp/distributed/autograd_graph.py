"""Checks on autograd's graph: which tensors it trains, and that no second derivative is asked of it."""

from collections.abc import Callable, Iterable, Iterator
from functools import wraps
from typing import Any

import torch
from torch import Tensor


def leaves_behind(outputs: Iterable[Tensor], stops_at: Callable[[Any], bool] = lambda node: False) -> Iterator[Tensor]:
    """The trainable tensors that backward reaches from `outputs`, without passing a node that `stops_at` picks."""
    return (node.variable for node in nodes_behind(outputs, stops_at) if hasattr(node, "variable"))


def nodes_behind(outputs: Iterable[Any], stops_at: Callable[[Any], bool] = lambda node: False) -> Iterator[Any]:
    """`outputs` are tensors or edges of the graph."""
    seen, waiting = set(), list[Any](x.grad_fn if isinstance(x, Tensor) else x.node for x in outputs)
    while waiting:
        if (node := waiting.pop()) is None or node in seen or stops_at(node):
            continue
        seen.add(node)
        yield node
        waiting += [following for following, _ in node.next_functions]


def refuse_create_graph() -> None:
    """Called in backward, where gradients are enabled only for a second derivative."""
    if torch.is_grad_enabled():
        raise ValueError(
            "create_graph=True does not work through usp's layers and sharded outputs, which have no second "
            "derivative: run that pass without usp, as inside `with usp.hf.unsharded(model):`"
        )


def first_order_only(backward: Callable[..., Any]) -> Callable[..., Any]:
    """For the `backward` of an autograd function. torch's `once_differentiable` raises later, and never if the second
    pass names its `inputs`: that pass would silently leave this function's part out."""

    @wraps(backward)
    def checked(ctx: Any, *grads: Any) -> Any:
        refuse_create_graph()
        return backward(ctx, *grads)

    return checked
