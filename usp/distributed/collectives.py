"""Differentiable collectives on rows of tokens. Layouts and the Hugging Face adapters both move tokens with these."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from usp.distributed.groups import transfer_group


def gather_rows(x: Tensor, dim: int, counts: tuple[int, ...], group: dist.ProcessGroup) -> Tensor:
    """Joins parts of `counts` rows along `dim` in rank order, on every rank. Backward sums the ranks' gradients."""
    return _GatherRows.apply(x.movedim(dim, 0), counts, group).movedim(0, dim)


def exchange_rows(x: Tensor, sent: list[int], received: list[int], group: dist.ProcessGroup) -> Tensor:
    """An all-to-all: `[sum(sent), ...]`, in the order of the receivers, becomes `[sum(received), ...]`."""
    return _ExchangeRows.apply(x, sent, received, transfer_group(group))


def sum_over_group(x: Tensor, group: dist.ProcessGroup) -> Tensor:
    """The sum, on every rank. Backward sums the ranks' gradients."""
    return _Sum.apply(x, group)


def mean_in_backward(x: Tensor, group: dist.ProcessGroup) -> Tensor:
    """`x` itself, whose gradient becomes the mean of the ranks' gradients."""
    return _MeanInBackward.apply(x, group)


def is_mean_in_backward(node: Any) -> bool:
    """Whether an autograd node is that of `mean_in_backward`, behind which every rank has the same gradients."""
    return node.name() == f"{_MeanInBackward.__name__}Backward"


def tie_gradients(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Makes backward reach both tensors if it reaches either, so that all ranks run the same collectives."""
    return _Tie.apply(a, b)


def in_backward(x: Tensor, hook: Callable[[Tensor], object]) -> Tensor:
    """Calls `hook` with the gradient of `x`, if it gets one: DDP passes None to outputs that go unused."""

    def look(grad: Tensor | None) -> None:
        if grad is not None:
            hook(grad)

    if x.requires_grad:
        x.register_hook(look)
    return x


class _GatherRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, counts: tuple[int, ...], group: dist.ProcessGroup) -> Tensor:
        ctx.counts, ctx.group = counts, group
        # gloo gathers only equal sizes.
        parts = x.new_empty(len(counts), max(counts), *x.shape[1:])
        mine = torch.zeros_like(parts[0])
        mine[: len(x)] = x
        dist.all_gather(list(parts), mine, group)
        return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return sum_over_group(grad, ctx.group).split(ctx.counts)[ctx.group.rank()], None, None


class _ExchangeRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, sent: list[int], received: list[int], group: dist.ProcessGroup) -> Tensor:
        ctx.reverse = received, sent, group
        arrived = x.new_empty(sum(received), *x.shape[1:])
        dist.all_to_all_single(arrived, x.contiguous(), received, sent, group)
        return arrived

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return exchange_rows(grad, *ctx.reverse), None, None, None


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group = group
        total = x.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return sum_over_group(grad, ctx.group), None


class _MeanInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group = group
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return sum_over_group(grad / ctx.group.size(), ctx.group), None


class _Tie(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        return a, b

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, ...]:
        return grads
