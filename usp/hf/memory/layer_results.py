"""What a layer gives besides hidden states: the rest of a tuple, and router logits, which Transformers collects."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from transformers.utils.output_capturing import _active_collector


class LayerResults:
    """Of one call of a layer. They pass through autograd as one list of tensors, each `[rows, length, ...]`."""

    def __init__(self) -> None:
        self.routes = "router_logits" in (_active_collector.get() or ())
        self.rest: tuple[Any, ...] | None = None  # what the layer returns after the hidden states, if it is a tuple

    def of(self, stock: Callable[..., Any], x: Tensor, kwargs: dict[str, Any]) -> list[Tensor]:
        """Runs the layer, of which Transformers collects nothing. Returns its output and any router logits."""
        routers: list[Tensor] = []
        collector = _active_collector.set({"router_logits": routers} if self.routes else None)
        try:
            y = stock(x, **kwargs)
        finally:
            _active_collector.reset(collector)
        y, self.rest = (y[0], y[1:]) if isinstance(y, tuple) else (y, None)
        return [y, *(logits.view(len(x), -1, logits.shape[-1]) for logits in routers)]

    def hand_over(self, results: Sequence[Tensor]) -> Any:
        """Gives Transformers the router logits, and returns what the stock layer would."""
        y, *routers = results
        if routers:
            _active_collector.get()["router_logits"] += [logits.flatten(0, 1) for logits in routers]
        return y if self.rest is None else (y, *self.rest)
