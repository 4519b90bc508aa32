"""A decoder layer in tiles: the layer's own `forward` runs on each tile, and only attention sees all the tokens.

A tile's run meets attention through Transformers' registry. There it either stops, having delivered its Q, K and V,
or is handed its rows of attention's output and runs to the end.

    forward    stop each tile; attend; finish each tile
    backward   finish each tile and backpropagate to attention's output; attention's backward; stop each tile and
               backpropagate from Q, K and V
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers import AttentionInterface

from usp.distributed.autograd_graph import first_order_only
from usp.hf.memory import host
from usp.hf.memory.head_slices import SlicedAttention
from usp.hf.memory.layer_results import LayerResults
from usp.hf.memory.step import TiledForward
from usp.hf.memory.tiles import RecomputeState, TilePass, cut, leaf, place
from usp.hf.memory.whole_layer import run_whole_layer
from usp.hf.models.attention import attend
from usp.hf.models.backbone import attention_named

TILE = "usp_tile"
PER_TOKEN = ("position_embeddings", "position_ids")

AttentionInterface.register(TILE, lambda *args, usp_tile, **options: usp_tile(*args, **options))


class _Stop(Exception):
    pass


class _Layer:
    """One call of a layer."""

    def __init__(
        self, module: nn.Module, stock: Callable[..., Tensor], x: Tensor, step: TiledForward, kwargs: dict
    ) -> None:
        self.name, self.stock, self.step, self.kwargs = type(module).__name__, stock, step, kwargs
        self.recompute = RecomputeState(module, x.device)
        self.spans, self.length, self.device = cut(x, step.tile), x.shape[1], x.device
        self.trains = torch.is_grad_enabled() and (x.requires_grad or bool(self.recompute.weights))
        self.offload = step.offload and self.trains
        self.kept_on = step.kept_on[module] if self.trains else None
        self.results = LayerResults()
        self.seeds: list[int] = []  # of attention's dropout
        self.arguments: Any = None  # of attention, as the last tile gave them
        self.halfway: Any = None  # what the first half of backward leaves for the second

    def forward(self, x: Tensor) -> tuple[list[Tensor], list[list[Tensor]]]:
        """Returns the output and any router logits; and, to save, the input, attention's output and its log-sum-exp."""
        tile_pass, results = TilePass(self.recompute), list[Tensor]()
        saved = [self._save(x, self.offload), [], []]
        out, lses = self._attend(tile_pass, self._tiles([x], False))
        if self.kept_on:
            saved[1:] = self._save(out, self.kept_on == "host"), host.send(lses) if self.kept_on == "host" else lses
        for index, span in enumerate(self.spans):
            with tile_pass.tile(index, grad=False):
                place(results, self._run(span, x[:, span], out[:, span])[1], span, self.length)
        if self.offload:
            host.sent(self.device)
        self.arguments = None
        return results, saved

    def backward_to_attention(self, grads: Sequence[Tensor], saved: Sequence[list[Tensor]]) -> None:
        tile_pass, (inputs, outs, lses), wholes = TilePass(self.recompute), saved, list[Tensor]()
        if on_host := self.kept_on == "host":
            lses = list(host.fetch(lses, self.device))
        elif not self.kept_on:
            out, lses = self._attend(tile_pass, self._tiles(inputs, self.offload))
            outs = [out]
        tiles = zip(self.spans, self._tiles(inputs, self.offload), self._tiles(outs, on_host), strict=True)
        for index, (span, x, out) in enumerate(tiles):
            x, out = leaf(x), leaf(out)
            with tile_pass.tile(index, grad=True):
                qkv, results = self._run(span, x, out)
            qkv = [part.detach() for part in qkv]
            found = tile_pass.backward(results, [grad[:, span] for grad in grads], [x, out])
            place(wholes, [*found, *qkv, *([out] if on_host else [])], span, self.length)
        self.halfway = tile_pass, inputs, lses, *wholes, *([] if on_host else outs)

    def backward_from_attention(self) -> list[Tensor | None]:
        (tile_pass, inputs, lses, dx, dout, *grads, out), self.halfway = self.halfway, None
        SlicedAttention(self.step, self.arguments, grads).backward(tile_pass, grads, out, dout, lses, self.seeds)
        del out, dout
        for index, (span, x) in enumerate(zip(self.spans, self._tiles(inputs, self.offload), strict=True)):
            x = leaf(x)
            with tile_pass.tile(index, grad=True):
                qkv = self._run(span, x, None)[0]
            dx[:, span] += tile_pass.backward(qkv, [grad[:, span] for grad in grads], [x])[0]
        self.arguments = None
        return [dx, *tile_pass.gradients()]

    def _save(self, x: Tensor, on_host: bool) -> list[Tensor]:
        return host.send([x[:, span] for span in self.spans]) if on_host else [x]

    def _tiles(self, saved: Sequence[Tensor], on_host: bool) -> Iterator[Tensor]:
        return host.fetch(saved, self.device) if on_host else (saved[0][:, span] for span in self.spans)

    def _attend(self, tile_pass: TilePass, tiles: Iterator[Tensor]) -> tuple[Tensor, list[Tensor]]:
        qkv: list[Tensor] = []
        for index, (span, x) in enumerate(zip(self.spans, tiles, strict=True)):
            with tile_pass.tile(index, grad=False):
                place(qkv, self._run(span, x, None)[0], span, self.length)
        out, lses, self.seeds = SlicedAttention(self.step, self.arguments, qkv).forward(tile_pass, qkv)
        return out, lses

    def _run(self, span: slice, x: Tensor, out: Tensor | None) -> tuple[list[Tensor], list[Tensor]]:
        """A tile's Q, K and V and, given attention's output, its results. All are `[rows, tokens, ...]`."""
        qkv, results = list[Tensor](), list[Tensor]()

        def meet(module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Any, **options: Any) -> tuple[Tensor, None]:
            qkv.extend(part.to(v.dtype).transpose(1, 2) for part in (q, k, v))
            self.arguments = module, mask, options
            if out is None:
                raise _Stop
            return out, None

        tables = {key: self.kwargs[key] for key in PER_TOKEN if key in self.kwargs}
        kwargs = {**self.kwargs, **tree_map_only(Tensor, lambda table: table[:, span], tables), "usp_tile": meet}
        with attention_named(self.step.config, TILE), suppress(_Stop):
            results = self.results.of(self.stock, x, kwargs)
        if len(qkv) != 3:
            raise ValueError(
                f"{self.name} called Transformers' attention registry {len(qkv) // 3} times, and reduce_memory needs "
                "it called once: remove whatever replaced the layer's attention, or leave reduce_memory out"
            )
        return qkv, results


# Backward is two nodes, because autograd holds a node's incoming gradient until the node returns. So the gradient
# of the layer's output is gone before attention's backward, where memory peaks.
class _FromAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layer: _Layer, x: Tensor, *weights: Tensor) -> Tensor:
        ctx.layer = layer
        return x.new_empty(0)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.layer.backward_from_attention()


class _ToAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layer: _Layer, x: Tensor, link: Tensor) -> tuple[Tensor, ...]:
        results, saved = layer.forward(x)
        ctx.layer, ctx.counts = layer, [len(group) for group in saved]
        ctx.save_for_backward(*(tensor for group in saved for tensor in group))
        return tuple(results)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        tensors = iter(ctx.saved_tensors)
        ctx.layer.backward_to_attention(grads, [[next(tensors) for _ in range(count)] for count in ctx.counts])
        return None, None, grads[0].new_empty(0)


def _run_whole(stock: Callable[..., Tensor], x: Tensor, step: TiledForward, kwargs: dict) -> Tensor:
    """As in the plain model. Tiles run without a graph, so what a hook kept of one would have no gradient."""

    def meet(module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Any, **options: Any) -> tuple[Tensor, None]:
        q, k, v = (step.pack(part.transpose(1, 2)).transpose(1, 2) for part in (q, k, v))
        return step.unpack(attend(module, q, k, v, mask, **options)[0]), None

    with attention_named(step.config, TILE):
        return stock(x, **kwargs, usp_tile=meet)


def run_layer(module: nn.Module, stock: Callable[..., Tensor], x: Tensor, step: TiledForward, kwargs: dict) -> Any:
    if module not in step.kept_on:
        return run_whole_layer(module, stock, x, step, kwargs)
    if module in step.hooked:
        return _run_whole(stock, x, step, kwargs)
    tables = [table for key in PER_TOKEN for table in tree_leaves(kwargs.get(key)) if table is not None]
    if any(table.requires_grad or table.shape[1] != x.shape[1] for table in tables):
        raise ValueError(
            f"reduce_memory cannot cut the positions of {type(module).__name__} into tiles: it takes tables of shape "
            "[rows, length, ...] that are not trained. Leave reduce_memory out"
        )
    layer = _Layer(module, stock, x, step, kwargs)
    link = _FromAttention.apply(layer, x, *layer.recompute.weights)
    return layer.results.hand_over(_ToAttention.apply(layer, x.detach(), link))
