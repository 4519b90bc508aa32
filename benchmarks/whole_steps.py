"""Simulated training steps of Llama-3.1-8B's shape on one GPU, with timed links, Liger and new batches.

    python benchmarks/whole_steps.py wide     # one group of 64, against eight groups of 8 on DeepSpeed's Ulysses
    python benchmarks/whole_steps.py node     # one document of 128K on 8 ranks, against the same peer
    python benchmarks/whole_steps.py short    # 4K tokens a rank in short documents, against one GPU with no usp
    python benchmarks/whole_steps.py host     # how long a GPU waits for its host, in a group of 512 with 8M tokens

The model has `--layers` of the 32, and the same share of the vocabulary. Each result is a line of JSON. `predicted_ms`
is the planner's, for the same batches.
"""

import argparse
import json
import math
import random
import statistics
import time
from functools import partial
from typing import Any

import torch
from torch.profiler import DeviceType, ProfilerActivity
from transformers import AttentionInterface, LlamaConfig

from usp.attention import preparation
from usp.layout import Grid
from usp.planner.choice import checked_request
from usp.planner.job import facts, nearest_preset
from usp.planner.step import Model
from usp.schedule.mask import CAUSAL, Mask
from usp.tools.bench import blocks, step_methods, steps
from usp.tools.bench.links import NODE, LinkRates
from usp.tools.bench.methods import whole_input
from usp.tools.bench.replay import replayed
from usp.tools.bench.run import kernels
from usp.tools.bench.workloads import K, Workload

CUDA = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if CUDA else torch.device("cpu")
SAMPLE = 100_000


def mixes(pack: int) -> dict[str, list[int]]:
    """Samples of long-tailed lengths."""
    draw = random.Random(0).lognormvariate
    return {
        "(6.4, 1.9)": [1 + int(draw(6.4, 1.9)) for _ in range(SAMPLE)],
        "(7.5, 1.9)": [1 + int(draw(7.5, 1.9)) for _ in range(SAMPLE)],
        "0.1% full": [pack if i % 1000 == 0 else min(8 * K, 1 + int(draw(6.4, 1.2))) for i in range(SAMPLE)],
    }


def make_job(lengths: list[int], pack: int, ranks: int, options: argparse.Namespace) -> steps.Job:
    widths = {"hidden_size": 4096 // options.smaller, "intermediate_size": 14336 // options.smaller}
    widths |= {"vocab_size": 4008 * options.layers // options.smaller, "num_key_value_heads": 8}
    config = LlamaConfig(num_hidden_layers=options.layers, max_position_embeddings=pack, **widths)
    lengths = [max(1, length // options.smaller**2) for length in lengths]
    drawn = steps.draw_steps(lengths, options.steps, ranks // NODE, pack // options.smaller**2, options.seed)
    kernel = kernels(Workload("", NODE, (pack, 1)), DEVICE)[0]
    return steps.Job(config, ranks, NODE, drawn, DEVICE, CUDA, kernel, LinkRates())


def predicted_ms(job: steps.Job, method: steps.Method) -> float:
    preset = nearest_preset(facts(None)["device"] if CUDA else "CPU")
    heads, cluster, _ = checked_request(job.ranks, 32, 8, job.config.head_dim, 1, 1, True, (-1, -1), True, preset)
    model = Model(((Mask(*CAUSAL), job.config.num_hidden_layers),), heads, job.flops_a_token // 8, True)
    batches, cluster = steps.busiest_batches(job, method)[steps.WARM_UP :], cluster.among(range(method.grid.size))
    return 1000 * statistics.mean(model.step(tuple(each), cluster, [method.grid])[0].total for each in batches)


def report(job: steps.Job, methods: list[steps.Method], **case: Any) -> None:
    for method in methods:
        found = steps.measure(job, method)
        row = {"method": str(method), "mesh": method.grid.label, "peak_gib": round(found["peak_bytes"] / 2**30, 2)}
        row |= {name: round(found[name], 1) for name in ("mean_ms", "median_ms")}
        if str(method) == "usp":
            row["predicted_ms"] = round(predicted_ms(job, method), 1)
        print(json.dumps(case | row), flush=True)


def wide(options: argparse.Namespace) -> None:
    for pack in options.packs:
        for name, lengths in mixes(pack * K).items():
            job = make_job(lengths, pack * K, 64, options)
            peers = [steps.Method("deepspeed", Grid(NODE, 1), variant) for variant in ("", steps.DEALT)]
            grid = steps.planned(job, 64)
            report(job, peers + [steps.Method("usp", grid, each) for each in options.variants], pack=pack, mix=name)


def node(options: argparse.Namespace) -> None:
    job = make_job([128 * K], 128 * K, NODE, options)
    own = [steps.Method("usp", steps.planned(job, NODE), each) for each in options.variants]
    report(job, [steps.Method("deepspeed", Grid(NODE, 1)), *own], document=128)


def short(options: argparse.Namespace) -> None:
    """Documents of up to 1K tokens, so that attention's arithmetic is the same with usp and without."""
    job = full_rows(4 * K, options)
    model, times = step_methods.build(job.config, DEVICE, torch.bfloat16, CUDA), []
    blocks.serving.kernel, model.config._attn_implementation = job.peer_kernel, step_methods.PEER
    for (row,) in job.steps:
        pack = step_methods.Pack.of([torch.randint(job.config.vocab_size, (n,)) for n in row])
        model.zero_grad()
        torch.get_device_module().synchronize()
        start, attend = time.perf_counter(), whole_input(Workload("", 1, pack.lengths), DEVICE)
        AttentionInterface.register(step_methods.PEER, partial(step_methods.attend_with, attend))
        ids, positions, labels = (x.to(DEVICE) for x in pack[1:])
        model(input_ids=ids, position_ids=positions, labels=labels, use_cache=False).loss.backward()
        torch.get_device_module().synchronize()
        times.append(1000 * (time.perf_counter() - start))
    times, model = times[steps.WARM_UP :], None
    print(json.dumps({"method": "no usp", "mean_ms": statistics.mean(times), "median_ms": statistics.median(times)}))
    job = full_rows(4 * K * NODE, options)
    grids = dict.fromkeys([steps.planned(job, NODE), Grid(NODE, 1), Grid(1, NODE)])
    report(job, [*(steps.Method("usp", grid) for grid in grids), steps.Method("deepspeed", Grid(NODE, 1))])


def full_rows(pack: int, options: argparse.Namespace) -> steps.Job:
    """Without the row that takes what is left over from packing, which may be nearly empty."""
    job = make_job(list(range(64, K)), pack, NODE, argparse.Namespace(**vars(options) | {"steps": options.steps + 1}))
    job.steps.remove(min(job.steps, key=lambda rows: sum(rows[0])))
    return job


def host(options: argparse.Namespace) -> None:
    """Links are all but free, so that the GPU is idle only for the host's work and the ranks' meetings."""
    job, grid = make_job(mixes(128 * K)["(6.4, 1.9)"], 128 * K, 512, options), Grid(NODE, 512 // NODE)
    with replayed(grid.size, grid.size // 2, LinkRates(1e6, 1e6)):
        model = step_methods.build(job.config, DEVICE, torch.bfloat16, CUDA)
        batches = steps.busiest_batches(job, steps.Method("usp", grid))
        times = steps.step_times(job, model, step_methods.with_usp(model, grid), batches, False)
        for _ in range(steps.WARM_UP):
            next(times)
        with torch.profiler.profile(activities=[ProfilerActivity.CUDA if CUDA else ProfilerActivity.CPU]) as profile:
            step_ms = [round(each, 1) for each in times]
    ms = statistics.mean(step_ms)
    kernels_us = sum(event.time_range.elapsed_us() for event in profile.events() if on_gpu(event))
    idle = ms - kernels_us / 1e3 / options.steps
    for_host = idle - idle_with_work_queued_us(profile.events()) / 1e3 / options.steps
    share = round(for_host / ms, 4)
    figures = {"mean_ms": ms, "gpu_idle_ms": idle, "waiting_for_host_ms": for_host}
    print(json.dumps({name: round(x, 1) for name, x in figures.items()} | {"share": share, "step_ms": step_ms}))


def idle_with_work_queued_us(events: list[Any]) -> float:
    """The gaps before kernels that the host had already launched: those between any two kernels, and links' latency."""
    launched = {event.id: event.time_range.end for event in events if "Launch" in event.name and not on_gpu(event)}
    total, busy_until = 0.0, 0.0
    for event in sorted(filter(on_gpu, events), key=lambda event: event.time_range.start):
        if launched.get(event.id, math.inf) <= busy_until:
            total += max(0, event.time_range.start - busy_until)
        busy_until = max(busy_until, event.time_range.end)
    return total


def on_gpu(event: Any) -> bool:
    """A kernel or a copy of the step's own, and not one that stands for a link."""
    return event.device_type == DeviceType.CUDA and not event.is_user_annotation and event.name != "_spin"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("case", choices=["wide", "node", "short", "host"])
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--warm-up", type=int, default=steps.WARM_UP)
    parser.add_argument("--packs", type=int, nargs="+", default=[128, 256, 512], help="in K tokens")
    parser.add_argument("--variants", nargs="+", default=["", "offload"], choices=["", *steps.MEMORY_SETTINGS])
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--smaller", type=int, default=1, help="divides the widths, and its square the lengths")
    arguments = parser.parse_args()
    steps.WARM_UP = preparation.WARM_UP_AT_BATCH = arguments.warm_up
    globals()[arguments.case](arguments)
