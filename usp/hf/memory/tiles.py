"""Runs token-local work a tile of tokens at a time, forward and backward.

A module's weights are gathered once, outside the loop, and autograd is handed each weight's gradient once, after it.
So DDP, FSDP2 and ZeRO see the same collectives however many tiles a rank has.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from usp.distributed.autograd_graph import first_order_only, leaves_behind
from usp.hf import randomness
from usp.kernels.copies import accumulation_dtype

MODES = ("training", "_active_adapter", "_disable_adapters")  # which a script may switch between forward and backward


def cut(x: Tensor, tokens: int) -> list[slice]:
    """Spans of the length of `x`, which is `[rows, length, ...]`, with at most `tokens` in all rows together."""
    step = max(1, tokens // len(x))
    return [slice(start, start + step) for start in range(0, x.shape[1], step)]


def place(wholes: list[Tensor], parts: Sequence[Tensor], span: slice, length: int) -> None:
    """Copies a tile's results into the whole tensors, which the first tile creates."""
    if not wholes:
        wholes += [part.new_empty(len(part), length, *part.shape[2:]) for part in parts]
    for whole, part in zip(wholes, parts, strict=True):
        whole[:, span] = part.detach()


class RecomputeState:
    """What it takes to repeat a module's call later: its weights and modes, autocast, and a seed for each tile."""

    def __init__(self, module: nn.Module, device: torch.device) -> None:
        self.name, self.device = type(module).__name__, device
        self.slots: list[tuple[dict, str, Tensor]] = [
            (owner._parameters, name, weight)
            for owner in module.modules()
            for name, weight in owner._parameters.items()
            if weight is not None and weight.requires_grad
        ]
        self.weights: list[Tensor] = list({id(weight): weight for _, _, weight in self.slots}.values())
        tables = map(vars, module.modules())
        self.modes = [(table, name, table[name]) for table in tables for name in MODES if name in table]
        self.autocast = torch.get_autocast_dtype(device.type), torch.is_autocast_enabled(device.type)
        self.seed, self.drew = randomness.seed_from_generators(device), False

    @contextmanager
    def seeded(self, index: int) -> Iterator[None]:
        """The program's own generators move on only if the module is random, and then by one draw."""
        with randomness.seeded(self.seed + index + 1, self.device) as drew:
            yield
        if any(drew) and not self.drew:
            self.drew = True
            torch.rand((), device=self.device)


class TilePass:
    """One pass over the tiles. Inside, aliases stand in for the weights, so no hook on a weight sees a tile."""

    def __init__(self, recompute: RecomputeState) -> None:
        self.recompute = recompute
        self.aliases = {id(weight): weight.detach().requires_grad_() for weight in recompute.weights}
        self.sums: dict[int, Tensor] = {}
        self.swaps = [(table, name, self.aliases[id(weight)]) for table, name, weight in recompute.slots]
        self.swaps += [(table, name, mode) for table, name, mode in recompute.modes if table[name] != mode]

    @contextmanager
    def tile(self, index: int, grad: bool) -> Iterator[None]:
        recompute = self.recompute
        held = [table[name] for table, name, _ in self.swaps]
        for table, name, value in self.swaps:
            table[name] = value
        # Autocast's cache would hand a weight that it cast without a graph to a tile that needs one.
        autocast = torch.autocast(recompute.device.type, *recompute.autocast, cache_enabled=False)
        try:
            with recompute.seeded(index), autocast, torch.set_grad_enabled(grad):
                yield
        finally:
            for (table, name, _), value in zip(self.swaps, held, strict=True):
                table[name] = value

    def backward(self, outputs: Sequence[Tensor], grads: Sequence[Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
        """Returns the gradients of `inputs`, and adds those of the weights to their sums, in fp32."""
        if not self.sums:
            _refuse_other_leaves(outputs, [*inputs, *self.aliases.values()], self.recompute.name)
        with torch.autocast(self.recompute.device.type, enabled=False):
            found = torch.autograd.grad(outputs, [*inputs, *self.aliases.values()], grads, allow_unused=True)
        for key, grad in zip(self.aliases, found[len(inputs) :], strict=True):
            if grad is not None and key in self.sums:
                self.sums[key].add_(grad)
            elif grad is not None:
                self.sums[key] = grad.to(accumulation_dtype(grad.dtype), copy=True)
        return [torch.zeros_like(x) if grad is None else grad for x, grad in zip(inputs, found, strict=False)]

    def gradients(self) -> list[Tensor | None]:
        """One for each of the replay's weights, in its dtype."""
        return [self.sums.pop(key).to(alias.dtype) if key in self.sums else None for key, alias in self.aliases.items()]


def _refuse_other_leaves(outputs: Sequence[Tensor], known: Sequence[Tensor], name: str) -> None:
    """Only a tile's inputs and the module's parameters get their gradients."""
    ids = set(map(id, known))
    for tensor in leaves_behind(outputs):
        if id(tensor) not in ids:
            raise ValueError(
                f"{name} uses a trainable tensor of shape {list(tensor.shape)} that is not one of its "
                "parameters, and reduce_memory would give it no gradient: register it on the module that uses it"
            )


def leaf(x: Tensor) -> Tensor:
    return x.detach().requires_grad_()


class _Tiled(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, run: Callable, recompute: RecomputeState, spans: list[slice], *weights: Tensor
    ) -> Tensor:
        tile_pass, y = TilePass(recompute), list[Tensor]()
        for index, span in enumerate(spans):
            with tile_pass.tile(index, grad=False):
                place(y, [run(x[:, span])], span, x.shape[1])
        ctx.call = run, recompute, spans
        ctx.save_for_backward(x)
        return y[0]

    @staticmethod
    @first_order_only
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (run, recompute, spans), (x,) = ctx.call, ctx.saved_tensors
        tile_pass, dx = TilePass(recompute), list[Tensor]()
        for index, span in enumerate(spans):
            part = leaf(x[:, span])
            with tile_pass.tile(index, grad=True):
                y = run(part)
            place(dx, tile_pass.backward([y], [dy[:, span]], [part]), span, x.shape[1])
        return dx[0], None, None, None, *tile_pass.gradients()


def tiled(module: nn.Module, run: Callable[[Tensor], Tensor], x: Tensor, tokens: int) -> Tensor:
    """`run(x)`, where `run` treats each token alone with the weights of `module`. Only `x` is saved."""
    recompute = RecomputeState(module, x.device)
    return _Tiled.apply(x, run, recompute, cut(x, tokens), *recompute.weights)
