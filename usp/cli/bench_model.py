"""`usp bench --model`: whole training steps, on narrow groups, on one wide group, and with DeepSpeed's Ulysses."""

import argparse
import random
from collections.abc import Iterator
from dataclasses import asdict
from importlib.util import find_spec
from typing import Any

import torch
import torch.distributed as dist

from usp.attention import arguments
from usp.cli.job import say, world_size
from usp.hf.config import count
from usp.hf.model_config import heads_of, load_config
from usp.layout import Grid
from usp.planner.documents import document_lengths, read_lengths
from usp.tools.bench.links import NODE, LinkRates
from usp.tools.bench.run import kernels
from usp.tools.bench.workloads import Workload, long_tailed

FLAGS = ("layers", "sp_size", "steps", "lengths", "column", "liger", "reduce_memory", "offload")
LIBRARIES = ("usp", "deepspeed")
TOKENS_PER_RANK, STEPS, SAMPLED_TOKENS = 16384, 16, 1 << 25


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group(
        "whole training steps", "--tokens is then a pack's; default: 16K a rank"
    ).add_argument
    add("--model", help="a Transformers model's name, folder or config.json. Its weights are random")
    add("--layers", type=count, help="keep only this many")
    add("--sp-size", type=count, help=f"the ranks of a narrow group, which has one pack a step; default: up to {NODE}")
    add("--steps", type=count, help=f"to time, each on new packs; default: {STEPS}")
    add("--lengths", metavar="FILE", help="a sample of documents' lengths, as for `usp plan`; default: long-tailed")
    add("--column", help="of a CSV file of lengths")
    add("--liger", action="store_true", default=None, help="apply Liger's kernels, for usp and its peer")
    add("--reduce-memory", action="store_true", default=None, help="usp takes `reduce_memory` for checkpointing")
    add("--offload", action="store_true", default=None, help="the same, with its offload")


def check_arguments(parser: argparse.ArgumentParser, args: argparse.Namespace) -> None:
    for name in (name for name in FLAGS if getattr(args, name) is not None and args.model is None):
        parser.error(f"--{name.replace('_', '-')} goes with --model")
    if args.column is not None and args.lengths is None:
        parser.error("--column goes with --lengths")
    if args.model is None:
        return
    if args.workloads is not parser.get_default("workloads") or args.no_floor:
        parser.error("--workloads and --no-floor are for attention alone: leave them out, or --model")
    if set(args.libraries or ()) - set(LIBRARIES):
        parser.error(f"--model times {' and '.join(LIBRARIES)}: give --libraries no others")
    if args.liger and find_spec("liger_kernel") is None:
        raise ImportError("--liger needs Liger, which is not installed: pip install liger-kernel")


def run(
    args: argparse.Namespace, libraries: list[str], device: torch.device, seed: int, rates: LinkRates | None
) -> Iterator[dict[str, Any]]:
    """Yields a row for each method. One with wrong gradients has no times."""
    config = load_config(args.model).get_text_config()
    from usp.tools.bench import step_methods, steps  # which import Transformers

    if args.layers is not None:
        if args.layers > config.num_hidden_layers:
            raise ValueError(f"--layers is {args.layers}, and the model has {config.num_hidden_layers}. Give no more.")
        config = step_methods.first_layers(config, args.layers)
    if dist.is_initialized() and args.ranks not in (None, world_size()):
        raise ValueError(f"--ranks is for a replay, and this job has {world_size()}. Leave it out.")
    ranks = world_size() if dist.is_initialized() else arguments.integer("--ranks", args.ranks or NODE, 1)
    size = args.sp_size or min(NODE, ranks)
    if ranks % size:
        raise ValueError(f"groups of {size} do not divide the {ranks} ranks. Give another --sp-size.")
    tokens = arguments.integer("--tokens", args.tokens or TOKENS_PER_RANK * size, 2)
    sample = read_lengths(args.lengths, args.column) if args.lengths else long_tailed(SAMPLED_TOKENS, random.Random(0))
    drawn = steps.draw_steps(document_lengths(sample), args.steps or STEPS, ranks // size, tokens, seed)
    heads = heads_of(config)
    kernel = kernels(Workload("", size, (tokens, 1), dim=heads["head_dim"]), device)[0]
    job = steps.Job(config, ranks, size, drawn, device, bool(args.liger), kernel, rates)

    methods = []
    if "deepspeed" in libraries and (refusal := step_methods.peer_refusal(config, size)):
        if args.libraries:
            raise ValueError(f"DeepSpeed's Ulysses cannot be timed: {refusal}. Leave it out of --libraries.")
        say(f"Skipped DeepSpeed's Ulysses, as {refusal}.")
    elif "deepspeed" in libraries:
        methods += [steps.Method("deepspeed", Grid(size, 1), each) for each in ("", steps.DEALT)[: ranks // size]]
    memory = "offload" if args.offload else "reduce_memory" if args.reduce_memory else ""
    for each in sorted({size, ranks}) if "usp" in libraries else ():
        degrees = [arguments.integer("--ulysses-degrees", u, 1) for u in args.ulysses_degrees or ()]
        grids = [Grid(u, each // u) for u in degrees if each % u == 0 and u <= heads["num_heads"]]
        if degrees and not grids:
            raise ValueError(f"none of --ulysses-degrees fits {each} ranks and {heads['num_heads']} heads")
        methods += [steps.Method("usp", grid, memory) for grid in grids or [steps.planned(job, each)]]

    say(f"\n{config.model_type}, {config.num_hidden_layers} layers: {ranks // size} × {tokens} tokens a step")
    say(f"  {'method':<24}{'groups':>6}  {'U × R':<20}{'mean ms':>10}{'median':>10}{'worst':>10}{'speed':>8}  peak MiB")
    first = None
    for method in methods:
        library, grid, variant = method
        right = args.no_check or not dist.is_initialized() or steps.is_right(job, method)
        found = steps.measure(job, method) if right else None
        row = {"library": library, "variant": variant, "grid": asdict(grid), "groups": ranks // grid.size}
        label = f"  {method!s:<24}{row['groups']:6}  {grid.label:<20}"
        if found is None:
            say(f"{label}wrong gradients, not timed")
        else:
            first = first or found["mean_ms"]
            times = "".join(f"{ms:10.1f}" for ms in (found["mean_ms"], found["median_ms"], max(found["step_ms"])))
            say(f"{label}{times}{first / found['mean_ms']:8.2f}{found['peak_bytes'] / 2**20:10.0f}")
        yield row | {"pack_tokens": tokens, "wrong": found is None} | (found or {})
