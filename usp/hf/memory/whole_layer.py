"""A layer that cannot stop at attention, such as a recurrent one: backward repeats it on all of a rank's tokens.

Only its input is saved, and its feed-forward blocks still run in tiles.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from usp.distributed.autograd_graph import first_order_only
from usp.hf.memory import host
from usp.hf.memory.layer_results import LayerResults
from usp.hf.memory.step import TiledForward
from usp.hf.memory.tiles import RecomputeState, TilePass, cut, leaf, tiled
from usp.hf.models.attention import NAME
from usp.hf.models.backbone import attention_named
from usp.hf.models.stand_ins import running


class _WholeLayer:
    """One call of a layer. Its inputs are the hidden states, and any keyword that needs a gradient."""

    def __init__(self, module: nn.Module, stock: Callable[..., Any], step: TiledForward, kwargs: dict) -> None:
        self.module, self.stock, self.step = module, stock, step
        self.trained = [key for key, x in kwargs.items() if isinstance(x, Tensor) and x.requires_grad]
        self.kwargs = {key: x for key, x in kwargs.items() if key not in self.trained}
        self.results = LayerResults()

    def run(self, x: Tensor, *trained: Tensor, in_tiles: bool = True) -> list[Tensor]:
        """The output and any router logits, each `[rows, length, ...]`."""
        step, tokens = self.step, x.shape[:2]

        def packed(table: Tensor) -> Tensor:
            is_per_token = table.ndim > 1 and table.shape[1] == tokens[1]
            return step.pack(table.expand(*tokens, *table.shape[2:])) if is_per_token else table

        kwargs = self.kwargs | dict(zip(self.trained, trained, strict=True))
        kwargs = tree_map_only(Tensor, packed, kwargs) if step.rows else kwargs
        with (
            attention_named(step.config, NAME),
            running(self.kwargs["usp_call"]),
            self._feed_forward_in_tiles(in_tiles),
        ):
            results = self.results.of(self.stock, step.pack(x), kwargs)
        return [step.unpack(result) for result in results]

    @contextmanager
    def _feed_forward_in_tiles(self, wanted: bool) -> Iterator[None]:
        """Experts run whole if their router's logits are asked for, which have to have a graph."""
        pattern = "MLP$" if self.results.routes else "(MLP|Mo[Ee]|MoeBlock)$"
        blocks = [child for child in self.module.children() if wanted and re.search(pattern, type(child).__name__)]
        before = [vars(block).get("forward") for block in blocks]
        for block in blocks:
            vars(block)["forward"] = partial(tiled, block, block.forward, tokens=self.step.tile)
        try:
            yield
        finally:
            for block, forward in zip(blocks, before, strict=True):
                vars(block).pop("forward")
                vars(block).update({"forward": forward} if forward else {})


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, layer: _WholeLayer, recompute: RecomputeState, x: Tensor, *rest: Tensor
    ) -> tuple[Tensor, ...]:
        trained, step = rest[: len(layer.trained)], layer.step
        ctx.layer, ctx.recompute = layer, recompute
        saved = host.send([x[:, span] for span in cut(x, step.tile)]) if step.offload else [x]
        ctx.save_for_backward(*trained, *saved)
        with TilePass(recompute).tile(0, grad=False):
            results = layer.run(x, *trained)
        if step.offload:
            host.sent(x.device)
        return tuple(results)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        layer, tile_pass, saved = ctx.layer, TilePass(ctx.recompute), ctx.saved_tensors
        trained, parts = saved[: len(layer.trained)], saved[len(layer.trained) :]
        x = torch.cat(list(host.fetch(parts, grads[0].device)), dim=1) if layer.step.offload else parts[0]
        inputs = [leaf(each) for each in (x, *trained)]
        with tile_pass.tile(0, grad=True):
            results = layer.run(*inputs)
        return None, None, *tile_pass.backward(results, grads, inputs), *tile_pass.gradients()


def run_whole_layer(module: nn.Module, stock: Callable[..., Any], x: Tensor, step: TiledForward, kwargs: dict) -> Any:
    layer, recompute = _WholeLayer(module, stock, step, kwargs), RecomputeState(module, x.device)
    inputs = x, *(kwargs[key] for key in layer.trained)
    trains = torch.is_grad_enabled() and any(each.requires_grad for each in (*inputs, *recompute.weights))
    results: Sequence[Tensor]
    if trains and module not in step.hooked:
        results = _Recomputed.apply(layer, recompute, *inputs, *recompute.weights)
    else:
        results = layer.run(*inputs, in_tiles=module not in step.hooked)
    return layer.results.hand_over(results)
