"""Runs workloads, on a job's ranks or as a replay of its ranks in turn."""

import math
import os
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

import torch
import torch.distributed as dist

from usp.kernels import capable_kernels
from usp.kernels.base import Feature, KernelRequirements
from usp.layout import Grid
from usp.layout.heads import split_heads
from usp.mesh import share_gpu
from usp.tools.bench.links import LinkRates
from usp.tools.bench.measure import DTYPE, Timing, is_right, small, time_floor, time_setting
from usp.tools.bench.methods import Setting, settings
from usp.tools.bench.replay import replayed
from usp.tools.bench.workloads import Workload

CHECK_RANKS = 4
Trial = tuple[Workload, Setting]


def kernels(work: Workload, device: torch.device) -> list[str]:
    """Those that can take the workload, fastest first. On the CPU only the tiled kernel can serve the peers."""
    used = {Feature.PACKING: len(work.lengths) > 1, Feature.WINDOW: work.window >= 0}
    requirements = KernelRequirements(device, DTYPE, work.dim, frozenset(name for name in used if used[name]))
    return ["tiled"] if device.type == "cpu" else [kernel.name for kernel in capable_kernels("auto", requirements)]


def trials(work: Workload, grids: Sequence[Grid], libraries: Sequence[str], device: torch.device) -> list[Trial]:
    capable = kernels(work, device)
    built_in = next(name for name in capable if name not in ("flash4", "flash2"))
    flash2 = next(name for name in capable if name in ("flash2", "torch_flash", "tiled"))
    found = (setting for grid in grids for setting in settings(work, grid, capable[0], built_in, flash2))
    chosen = (s for s in found if s.library in libraries)
    # With one ring rank yunchang sends to itself, which gloo cannot do.
    return [(work, s) for s in chosen if (s.library, s.grid.ring, device.type) != ("yunchang", 1, "cpu")]


def check(all_trials: Sequence[Trial], device: torch.device) -> dict[Trial, bool]:
    """Runs a small workload of each trial's kind on real ranks.

    With no job, a few ranks are started that share the device, and larger meshes are scaled down to them.
    """
    ranks = dist.get_world_size() if dist.is_initialized() else CHECK_RANKS

    def scaled(work: Workload, setting: Setting) -> Trial:
        grid = setting.grid
        if grid.size not in (1, ranks):
            ulysses = math.gcd(grid.ulysses, ranks if grid.ring == 1 else ranks // 2)
            grid = Grid(ulysses, ranks // ulysses)
        return small(work, grid.size, device), replace(setting, grid=grid)

    distinct = list(dict.fromkeys(scaled(*trial) for trial in all_trials))
    if dist.is_initialized():
        verdicts = [is_right(setting, work, device) for work, setting in distinct]
    else:
        results = torch.multiprocessing.get_context("spawn").Queue()
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(_check_rank, (ranks, folder, distinct, device, results), nprocs=ranks)
        verdicts = results.get()
    return {trial: verdicts[distinct.index(scaled(*trial))] for trial in all_trials}


def _check_rank(rank: int, ranks: int, folder: str, distinct: list[Trial], device: torch.device, results: Any) -> None:
    share_gpu(rank)
    torch.set_num_threads(1)
    if device.type == "cuda":
        torch.cuda.set_device(device)
        os.environ["LOCAL_RANK"] = str(device.index)  # from 2.15, torch binds NCCL to that GPU
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, init_method=f"file://{folder}/store", rank=rank, world_size=ranks)
    verdicts = [is_right(setting, work, device) for work, setting in distinct]
    if rank == 0:
        results.put(verdicts)
    dist.destroy_process_group()


def floor_ms(work: Workload, device: torch.device) -> float:
    capable = kernels(work, device)
    return min(time_floor(name, work, device) for name in capable if name in (capable[0], "cudnn"))


def measure(work: Workload, setting: Setting, device: torch.device, rates: LinkRates | None) -> dict[str, Any]:
    """The slowest rank's times, the mean of the bytes sent, and the largest peak."""
    if dist.is_initialized():
        timings: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(timings, time_setting(setting, work, device, together=True))
        slowest = max(timings, key=lambda timing: timing.total_ms)
    else:
        ranks = _contenders(work, setting)
        timings = [_replay(work, setting, device, rank, rates, brief=len(ranks) > 1) for rank in ranks]
        slowest = timings[0]
        if len(ranks) > 1:  # timed anew, since the largest of noisy times is too large
            rank, _ = max(zip(ranks, timings, strict=True), key=lambda pair: pair[1].total_ms)
            slowest = _replay(work, setting, device, rank, rates, brief=False)
    return {
        **asdict(setting),
        "forward_ms": slowest.forward_ms,
        "backward_ms": slowest.backward_ms,
        "sent_bytes": sum(timing.sent_bytes for timing in timings) / len(timings),
        "peak_bytes": max(timing.peak_bytes for timing in timings),
    }


def _replay(
    work: Workload, setting: Setting, device: torch.device, rank: int, rates: LinkRates | None, brief: bool
) -> Timing:
    with replayed(setting.grid.size, rank, rates):
        return time_setting(setting, work, device, brief=brief)


def _contenders(work: Workload, setting: Setting) -> list[int]:
    """Each ring rank that can be the slowest, at the Ulysses rank with the most heads.

    With one document and no window, work and bytes change steadily along the ring, so the first and the last stand
    for all. Zigzag peers give every rank the same part of every document.
    """
    grid, ratio = setting.grid, work.heads // work.kv_heads
    loads = [(len(mine), mine[-1] // ratio - mine[0] // ratio) for mine in split_heads(work.heads, grid.ulysses)]
    u = loads.index(max(loads)) if setting.library == "usp" else 0
    varied = (len(work.lengths) > 1 or work.window >= 0) and setting.variant != "zigzag"
    return [grid.rank(r, u) for r in (range(grid.ring) if varied else sorted({0, grid.ring - 1}))]
