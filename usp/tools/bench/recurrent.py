"""Times the recurrences beside two other ways to shard them, and beside the kernel with no exchange."""

import random
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from importlib import import_module
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from usp.attention import USPAttention
from usp.distributed.collectives import exchange_rows
from usp.distributed.groups import ALONE
from usp.layout.placement import balanced_placement
from usp.recurrent.call import why_not_fla
from usp.tools.bench.links import LinkRates
from usp.tools.bench.measure import DTYPE, time_calls
from usp.tools.bench.replay import replayed
from usp.tools.bench.workloads import K, Workload, long_tailed
from usp.tools.verify_recurrent import WEIGHTS, RecurrentCase

FUNCTIONS = {"delta": "chunk_gated_delta_rule", "kda": "chunk_kda", "mamba2": "mamba_chunk_scan_combined"}
FLOOR, FLA, BY_HEADS = "floor", "flash-linear-attention", "all-to-all over heads"
Method = tuple[int, Callable[..., Tensor]]  # this rank's tokens, and the function of them


def suite(seed: int) -> list[Workload]:
    lengths = {"dense": (128 * K,), "packed": long_tailed(128 * K, random.Random(seed), 32 * K)}
    return [Workload(f"{name}-{kind}-128k", 8, lengths[kind], kv_heads=32) for name in FUNCTIONS for kind in lengths]


def methods(work: Workload, device: torch.device) -> list[tuple[str, int]]:
    """Each with its Ulysses degree, which for usp changes only the layout."""
    found = [(name, u) for u in sorted({1, work.ranks}) for name in (FLOOR, "usp")]
    if not work.name.startswith("mamba2") and not why_not_fla(device.type, DTYPE, work.dim):
        found.append((FLA, work.ranks))
    return found + [(BY_HEADS, work.ranks)] * (work.heads % work.ranks == 0)


def measure(work: Workload, name: str, ulysses: int, device: torch.device, rates: LinkRates | None) -> dict[str, Any]:
    """The slowest rank's times. A replay runs briefly each rank that can be the slowest, and then times that one."""

    def time_rank(rank: int | None, brief: bool = False) -> Any:
        with nullcontext() if rank is None else replayed(work.ranks, rank, rates):
            case = RecurrentCase(FUNCTIONS[work.name.split("-")[0]], (1,), 1, work.heads, work.heads, work.dim)
            tokens, function = _prepare(replace(case, dtype=DTYPE), work, name, ulysses, device)
            *names, _ = small = replace(case, dtype=DTYPE, lengths=(min(tokens, 256),)).inputs(device)
            *inputs, dout = (x if key in WEIGHTS else _repeated(x, tokens) for key, x in small.items())

            def call(*tensors: Tensor) -> Tensor:
                return function(**dict(zip(names, tensors, strict=True)))

            return time_calls(call, [x.requires_grad_() for x in inputs], dout, together=rank is None, brief=brief)

    if dist.is_initialized():
        timings: list[Any] = [None] * work.ranks
        dist.all_gather_object(timings, time_rank(None))
        slowest = max(timings, key=lambda timing: timing.total_ms)
    else:
        ranks = range(work.ranks) if len(work.lengths) > 1 and name != BY_HEADS else [work.ranks // 2]
        slowest = time_rank(max(ranks, key=lambda rank: time_rank(rank, True).total_ms) if ranks[1:] else ranks[0])
    return {"method": name, "ulysses": ulysses, **slowest._asdict()}


def rows(work: Workload, device: torch.device, rates: LinkRates | None) -> Iterator[dict[str, Any]]:
    return (measure(work, name, ulysses, device, rates) for name, ulysses in methods(work, device))


def _repeated(x: Tensor, tokens: int) -> Tensor:
    return x[:, torch.arange(tokens, device=x.device) % x.shape[1]]


def _prepare(case: RecurrentCase, work: Workload, name: str, ulysses: int, device: torch.device) -> Method:
    attn, alone = USPAttention(ulysses, work.ranks // ulysses), USPAttention(group=ALONE)
    layout = attn.layout(work.lengths)
    if name == "usp":
        return layout.local_length, lambda **tensors: case.call(layout, **tensors)
    if name == FLOOR:  # each of the rank's pieces as a document of its own
        pieces = balanced_placement(work.lengths, layout.grid).shard(attn.rank)
        local = alone.layout([piece.size for piece in pieces])
        return layout.local_length, lambda **tensors: case.call(local, **tensors)
    if name == FLA:
        bounds = torch.tensor([0, *accumulate(work.lengths)])
        context = import_module("fla.ops.cp").build_cp_context(bounds.to(device), attn.group, cu_seqlens_cpu=bounds)
        rule = getattr(import_module("fla.ops"), case.function)
        return work.tokens // work.ranks, lambda **x: rule(**x, use_qk_l2norm_in_kernel=True, cp_context=context)[0]
    whole, group, ones = alone.layout(work.lengths), attn.group, [1] * work.ranks

    def swap(x: Tensor) -> Tensor:
        return exchange_rows(x, ones, ones, group) if group else x

    def by_heads(**tensors: Tensor) -> Tensor:
        for key, x in tensors.items():
            if key in WEIGHTS:
                tensors[key] = x.chunk(work.ranks)[attn.rank]
            else:
                tensors[key] = swap(x.squeeze(0).unflatten(1, (work.ranks, -1)).transpose(0, 1)).flatten(0, 1)[None]
        out = case.call(whole, **tensors).squeeze(0).unflatten(0, (work.ranks, -1))
        return swap(out).transpose(0, 1).flatten(1, 2)[None]

    return work.tokens // work.ranks, by_heads
