"""Counts what a rank sends, and replays a rank alone with local copies for its transfers."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, lru_cache
from importlib import import_module
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor

from usp.distributed.agreement import Agreement
from usp.tools.bench.links import NODE, LinkRates, Links, Transfer, meet

NOISE_ELEMENTS = 1 << 26  # more than a GPU's cache holds


class Traffic(NamedTuple):
    """What one call moves: the tensors that it fills, and the bytes to and from other ranks, by their global rank."""

    filled: list[Tensor]
    sent: dict[int, float]
    received: dict[int, float]
    is_cuda: bool


def _by_peer(group: Any, size: float, shares: Sequence[int] | None = None) -> dict[int, float]:
    """Divides `size` bytes among a group's ranks, and leaves out this one."""
    ranks, me = dist.get_process_group_ranks(group or dist.group.WORLD), dist.get_rank()
    shares = shares or [1] * len(ranks)
    unit = size / max(1, sum(shares))
    return {rank: unit * share for rank, share in zip(ranks, shares, strict=True) if rank != me}


def _all_to_all(
    output: Tensor,
    input: Tensor,
    output_split_sizes: Sequence[int] | None = None,
    input_split_sizes: Sequence[int] | None = None,
    group: Any = None,
    **_: Any,
) -> Traffic:
    sent = _by_peer(group, input.nbytes, input_split_sizes)
    return Traffic([output], sent, _by_peer(group, output.nbytes, output_split_sizes), input.is_cuda)


def _point_to_point(ops: Sequence[dist.P2POp]) -> Traffic:
    me, traffic = dist.get_rank(), Traffic([], defaultdict(float), defaultdict(float), ops[0].tensor.is_cuda)
    for op in ops:
        if op.op is dist.irecv:
            traffic.filled.append(op.tensor)
        if op.peer != me:
            (traffic.received if op.op is dist.irecv else traffic.sent)[op.peer] += op.tensor.nbytes
    return traffic


def _gather(output: Tensor, input: Tensor, group: Any = None, **_: Any) -> Traffic:
    """Across nodes, a node takes in each part once, and its GPUs pass it on."""
    parts, node = _by_peer(group, max(output.nbytes, input.nbytes)), dist.get_rank() // NODE
    neighbours, total = [rank for rank in parts if rank // NODE == node], sum(parts.values())
    parts = {rank: size / (1 + len(neighbours)) for rank, size in parts.items() if rank // NODE != node}
    parts |= dict.fromkeys(neighbours, (total - sum(parts.values())) / max(1, len(neighbours)))
    return Traffic([output], parts, parts, input.is_cuda)


TRANSFERS: dict[str, Callable[..., Traffic]] = {
    "all_to_all_single": _all_to_all,
    "batch_isend_irecv": _point_to_point,
    "all_gather_into_tensor": _gather,
    "reduce_scatter_tensor": lambda output, input, op=None, group=None, **_: _gather(output, input, group),
}


@contextmanager
def counted() -> Iterator[list[int]]:
    """Yields a list that gets the bytes that this rank sends in each transfer."""
    sent: list[int] = []

    def counting(name: str) -> Callable[..., Any]:
        real = getattr(dist, name)

        def call(*args: Any, **named: Any) -> Any:
            sent.append(round(sum(TRANSFERS[name](*args, **named).sent.values())))
            return real(*args, **named)

        return call

    with _replaced(counting):
        yield sent


@contextmanager
def replayed(world_size: int, rank: int, rates: LinkRates | None = None) -> Iterator[None]:
    """Makes this process one rank of a job whose transfers are copies of random numbers, on the compute stream.

    Results have no meaning. With `rates` it is a simulation: a transfer also occupies a link, and a meeting of the
    ranks takes the host's time. Without them, neither the network nor NCCL's share of the GPU shows.
    """
    links = Links(rates, rank) if rates else None

    def copying(name: str) -> Callable[..., Any]:
        def call(*args: Any, **named: Any) -> Any:
            traffic = TRANSFERS[name](*args, **named)
            transfer = links.start(traffic.sent, traffic.received, traffic.is_cuda) if links else Transfer()
            _fill(traffic.filled)
            if name == "batch_isend_irecv":
                return [transfer]
            return transfer if named.get("async_op") else transfer.wait()

        return call

    def agree(self: Agreement, fields: Any, own: Any = None, *, combine: Any = list, **_: Any) -> Any:
        if links:
            meet(len(self.ranks))
        self.backward_of_last_meeting = torch._C._current_graph_task_id()
        return combine([own] * len(self.ranks))

    import_module("torch.testing._internal.distributed.fake_pg")
    with ExitStack() as stack:
        dist.init_process_group("fake", rank=rank, world_size=world_size, store=dist.HashStore())
        stack.callback(dist.destroy_process_group)
        stack.enter_context(_replaced(copying))
        stack.enter_context(mock.patch.multiple(Agreement, agree=agree, _connect=lambda *_: None))
        yield


def _replaced(make: Callable[[str], Callable[..., Any]]) -> Any:
    functions: dict[str, Any] = {name: make(name) for name in TRANSFERS}
    return mock.patch.multiple(dist, **functions)


def _fill(targets: list[Tensor]) -> None:
    """In one launch, as NCCL would."""
    if any(x.numel() > NOISE_ELEMENTS for x in targets):
        targets = [part for x in targets for part in x.view(-1).split(NOISE_ELEMENTS)]
    sources = [_noise_like(x.shape, x.dtype, x.device) for x in targets]
    if len(targets) > 1:
        torch._foreach_copy_(targets, sources)
    elif targets:
        targets[0].copy_(sources[0])


@lru_cache(maxsize=1024)
def _noise_like(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    return _noise(dtype, device)[: shape.numel()].view(shape)


@cache
def _noise(dtype: torch.dtype, device: torch.device) -> Tensor:
    if device.type == "cpu":  # drawing them all would take longer than a small replay
        return torch.randn(NOISE_ELEMENTS >> 8, dtype=dtype).repeat(1 << 8)
    return torch.randn(NOISE_ELEMENTS, dtype=dtype, device=device)
