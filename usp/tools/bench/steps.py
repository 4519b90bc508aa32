"""Times whole training steps on new batches, on the job's ranks or as a replay of one."""

import heapq
import random
import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain, pairwise
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from usp.distributed.groups import split_group
from usp.hf.model_config import attention_of, heads_of, weights_of
from usp.hf.models.layers import decoder_layers
from usp.layout import Grid
from usp.planner import plan, plan_for_group
from usp.planner.batches import Row, draw_rows
from usp.planner.job import facts, nearest_preset
from usp.tools.bench import step_methods
from usp.tools.bench.links import LinkRates
from usp.tools.bench.measure import DTYPE
from usp.tools.bench.replay import replayed
from usp.tools.bench.step_methods import Pack, Step

WARM_UP = 3
DEALT = "dealt by cost"  # a step's documents go to the groups anew, each to the one with the least work so far
MEMORY_SETTINGS = {"reduce_memory": {"offload": False}, "offload": {"offload": True}}
CHECKED_LAYERS = 4
WRONG_ABOVE = 0.01  # of a layer's gradient, in float32


@dataclass(frozen=True)
class Job:
    """Each step has one row for every `sp_size` of the `ranks`, whatever groups then share them out."""

    config: Any
    ranks: int
    sp_size: int
    steps: list[list[Row]]
    device: torch.device
    liger: bool
    peer_kernel: str
    rates: LinkRates | None  # of a replay

    @cached_property
    def flops_a_token(self) -> int:
        return 8 * weights_of(self.config)

    @cached_property
    def flops_a_pair(self) -> int:
        """Of a query and a key: two products in forward and again in its recompute, and five in backward."""
        heads = heads_of(self.config)
        return 18 * self.config.num_hidden_layers * heads["num_heads"] * heads["head_dim"]


class Method(NamedTuple):
    """A way to run a step, on groups with this mesh."""

    library: str
    grid: Grid
    variant: str = ""  # `DEALT`, or one of `MEMORY_SETTINGS`

    def __str__(self) -> str:
        return f"{self.library} {self.variant}".strip()


def draw_steps(lengths: Sequence[int], steps: int, rows: int, tokens: int, seed: int) -> list[list[Row]]:
    drawn = draw_rows(lengths, (WARM_UP + steps) * rows, tokens, True, random.Random(seed))
    return [drawn[i : i + rows] for i in range(0, len(drawn), rows)]


def planned(job: Job, size: int) -> Grid:
    """The planner's mesh for the first batch."""
    work: dict[str, Any] = attention_of(job.config) | {"seq_len": _shares(job, job.steps[0], size)[0]}
    if not dist.is_initialized():
        device = "CPU" if job.device.type == "cpu" else facts(None)["device"]
        return plan(world_size=size, cluster=nearest_preset(device), **work).grid
    return plan_for_group(split_group(dist.distributed_c10d._get_default_group(), Grid(1, size)).whole, **work).grid


def is_right(job: Job, method: Method) -> bool:
    """On real ranks: whether a small step gives the gradient of the unsharded model.

    It runs the first layers in float32, because in bfloat16 rounding alone changes a gradient by some percent.
    """
    config = step_methods.first_layers(job.config, CHECKED_LAYERS)
    config.output_router_logits = False  # a router's loss depends on which documents share a batch
    model = step_methods.build(config, job.device, torch.float32, job.liger)
    lengths = [[9 * job.sp_size + i, 5, 3 * job.sp_size] for i in range(job.ranks // job.sp_size)]
    rows, labels = [_documents(job, row, seed) for seed, row in enumerate(lengths)], _labels(lengths)
    step_methods.unsharded(model, list(chain.from_iterable(rows)), labels)
    expected = _first_layers_gradient(model)
    model.zero_grad()
    pack = Pack.of(_shares(job, rows, method.grid.size)[dist.get_rank() // method.grid.size])
    _step(model, method, "tiled")(pack, labels)
    dist.all_reduce(found := _first_layers_gradient(model))
    dist.all_reduce(error := (found - expected).norm() / expected.norm())
    return bool(error / job.ranks < WRONG_ABOVE)


def measure(job: Job, method: Method) -> dict[str, Any]:
    """A step lasts as long as on its slowest rank. A replay takes the first and the last rank of a ring."""
    grid = method.grid
    if dist.is_initialized():
        figures = _measure_rank(job, method, True).to(job.device)
        dist.all_reduce(figures, dist.ReduceOp.MAX)
    else:
        figures = torch.zeros(1, dtype=torch.float64)
        for r in {0, grid.ring - 1}:
            with replayed(grid.size, grid.rank(r, 0), job.rates):
                figures = figures.maximum(_measure_rank(job, method, False))
    *ms, peak = figures.tolist()
    return {"mean_ms": statistics.mean(ms), "median_ms": statistics.median(ms), "step_ms": ms, "peak_bytes": int(peak)}


def busiest_batches(job: Job, method: Method) -> list[list[int]]:
    """For each step, the documents of the group with the most work, which a replay runs."""
    return [max(shares, key=partial(_flops, job)) for shares in _all_shares(job, method)]


def _measure_rank(job: Job, method: Method, on_real_ranks: bool) -> Tensor:
    """Each step's ms, and then the peak bytes."""
    size, model = method.grid.size, step_methods.build(job.config, job.device, DTYPE, job.liger)
    own = [shares[dist.get_rank() // size] for shares in _all_shares(job, method)] if on_real_ranks else None
    step = _step(model, method, job.peer_kernel)
    times = list(step_times(job, model, step, own or busiest_batches(job, method), on_real_ranks))[WARM_UP:]
    peak = torch.cuda.max_memory_allocated() if job.device.type == "cuda" else 0
    return torch.tensor([*times, peak], dtype=torch.float64)


def _step(model: Any, method: Method, peer_kernel: str) -> Step:
    if method.library == "usp":
        return step_methods.with_usp(model, method.grid, MEMORY_SETTINGS.get(method.variant))
    return step_methods.with_deepspeed(model, method.grid, peer_kernel)


def _all_shares(job: Job, method: Method) -> Iterator[list[list[int]]]:
    for rows in job.steps:
        shares = _shares(job, rows, method.grid.size)
        yield _dealt(job, shares) if method.variant == DEALT else shares


def _dealt(job: Job, shares: list[list[int]]) -> list[list[int]]:
    groups: list[tuple[float, list[int]]] = [(0.0, []) for _ in shares]
    for length in sorted(chain.from_iterable(shares), reverse=True):
        work, own = groups[0]
        own.append(length)
        heapq.heapreplace(groups, (work + _flops(job, [length]), own))
    return [own for _, own in groups]


def _flops(job: Job, lengths: list[int]) -> float:
    """The arithmetic of a step with checkpointing."""
    return sum(job.flops_a_token * n + job.flops_a_pair * n * n / 2 for n in lengths)


def step_times(job: Job, model: Any, step: Step, batches: list[list[int]], on_real_ranks: bool) -> Iterator[float]:
    """Runs a step on each batch of lengths, and yields its ms."""
    cuda = job.device.type == "cuda"
    packs = (Pack.of(_documents(job, lengths, number)) for number, lengths in enumerate([*batches, batches[0]]))
    for number, (pack, following) in enumerate(pairwise(packs)):
        labels = _labels(job.steps[number])
        model.zero_grad()
        if on_real_ranks:
            dist.all_reduce(torch.zeros(1, device=job.device))  # so that the ranks start together
        if cuda:
            torch.cuda.synchronize()
        if cuda and number == WARM_UP:
            torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()
        step(pack, labels)
        step_methods.do_host_work(following)
        if cuda:
            torch.cuda.synchronize()
        yield 1e3 * (time.perf_counter() - start)


def _shares(job: Job, rows: list[Any], size: int) -> list[list[Any]]:
    """The documents of each group of `size` ranks."""
    each = size // job.sp_size
    return [list(chain.from_iterable(rows[i : i + each])) for i in range(0, len(rows), each)]


def _documents(job: Job, lengths: list[int], seed: int) -> list[Tensor]:
    generator = torch.Generator().manual_seed(seed)
    return list(torch.randint(job.config.vocab_size, (sum(lengths),), generator=generator).split(lengths))


def _labels(rows: list[Row]) -> int:
    return max(1, sum(sum(row) - len(row) for row in rows))


def _first_layers_gradient(model: Any) -> Tensor:
    """It has come back through every layer."""
    weights = decoder_layers(model.base_model)[0].parameters()
    return torch.cat([(torch.zeros_like(w) if w.grad is None else w.grad).flatten() for w in weights])
