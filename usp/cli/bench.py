"""`usp bench`: times usp beside its peers. Under torchrun it uses the job's ranks; alone, it replays each rank."""

import argparse
import json
import random
import sys
from collections.abc import Iterator
from dataclasses import asdict, replace
from itertools import chain
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from usp.attention import arguments
from usp.cli import bench_model
from usp.cli.job import joined, say, world_size
from usp.layout import Grid
from usp.tools.bench import recurrent
from usp.tools.bench.blocks import TORCHSCRIPT
from usp.tools.bench.links import LinkRates
from usp.tools.bench.measure import DTYPE
from usp.tools.bench.methods import PACKAGES, missing
from usp.tools.bench.run import check, floor_ms, measure, trials
from usp.tools.bench.workloads import MILLION, Workload, suite

HEADER = f"  {'U × R':<8}{'method':<32}{'kernel':<13}   fwd ms   bwd ms of floor  sent MiB  peak MiB"


def main(argv: list[str]) -> None:
    names = [work.name for work in suite(0)]
    parser = argparse.ArgumentParser(prog="usp bench", description=__doc__)
    add = parser.add_argument
    choices = [*names, MILLION.name, *(work.name for work in recurrent.suite(0))]
    add("--workloads", nargs="+", choices=choices, default=names, metavar="NAME", help="of %(choices)s")
    add("--libraries", nargs="+", choices=PACKAGES, help="default: all that are installed")
    add("--ulysses-degrees", nargs="+", type=int, metavar="U", help="default: pure ring, a hybrid, and pure Ulysses")
    add("--ranks", type=int, help="for a replay; default: the workload's")
    links = parser.add_mutually_exclusive_group().add_argument
    links("--links", nargs=2, type=float, metavar=("NODE", "NETWORK"), help="a replay's GB/s; default: 300 45")
    links("--free-links", action="store_true", help="a replay's transfers take no time")
    add("--tokens", type=int, help="scale each workload to this many; default: keep its tokens a rank")
    add("--seed", type=int, help="of the packed documents; default: a new one")
    add("--json", type=Path, metavar="FILE", help="also write the results here")
    add("--no-check", action="store_true", help="time without checking values first")
    add("--no-floor", action="store_true", help="do not time the kernel on the whole input")
    add("--cpu", action="store_true", help="use the CPU even if there are GPUs")
    bench_model.add_arguments(parser)
    args = parser.parse_args(argv)
    bench_model.check_arguments(parser, args)
    wanted = args.libraries or (PACKAGES if args.model is None else bench_model.LIBRARIES)
    absent = [library for library in wanted if missing(library)]
    advice = f'not installed: {", ".join(absent)}. Install the peers with `pip install "usp-attention[bench]"`.'
    if absent and args.libraries:
        raise ImportError(advice)
    libraries = [library for library in wanted if library not in absent]

    with joined(args.cpu) as device:
        if device.type == "cpu" and not args.tokens:
            raise ValueError("the suite's sizes would take hours on a CPU. Pass a small size, such as --tokens 2048.")
        rates = _link_rates(args)
        seed = [random.randrange(10**6) if args.seed is None else args.seed]
        if dist.is_initialized():
            dist.broadcast_object_list(seed)
        report: dict[str, Any] = {
            "mode": f"{world_size()} ranks over {dist.get_backend()}" if dist.is_initialized() else "replay",
            "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU",
            "torch": torch.__version__,
            "dtype": str(DTYPE),
            "seed": seed[0],
            "links": rates and rates._asdict(),
            "checked": not args.no_check and (args.model is None or dist.is_initialized()),
        }
        say(", ".join(f"{name}: {value}" for name, value in report.items()))
        if not dist.is_initialized():
            timed = "take the time of their bytes over those GB/s" if rates else "take no more time"
            say(f"A replay is a simulation. It runs one rank at a time, whose transfers are local copies that {timed}.")
        if absent:
            say(f"Skipped, as {advice}")
        if not TORCHSCRIPT and {"yunchang", "ring-flash-attn"} & set(libraries):
            say("This torch has no TorchScript, so the ring peers merge unfused, which may make them slower.")
        if args.model is None:
            works = [_sized(work, args) for work in (*suite(seed[0]), MILLION) if work.name in args.workloads]
            scans = [_sized(work, args) for work in recurrent.suite(seed[0]) if work.name in args.workloads]
            results: Iterator[dict] = chain(
                _run(works, libraries, args, device, rates), _run_recurrent(scans, device, rates)
            )
        else:
            report |= {"model": args.model, "layers": args.layers, "liger": bool(args.liger)}
            results = bench_model.run(args, libraries, device, seed[0], rates)
        done = report.setdefault("workloads" if args.model is None else "methods", [])
        for result in results:
            done.append(result)
            if args.json and (not dist.is_initialized() or dist.get_rank() == 0):
                args.json.write_text(json.dumps(report) + "\n")
    wrong = [row for work in report.get("workloads", ()) for row in work.get("wrong", ())]
    wrong += [row for row in report.get("methods", ()) if row["wrong"]]
    if any(row["library"] == "usp" for row in wrong):
        sys.exit("usp gave wrong values. Run `usp check`, and report what it prints.")


def _link_rates(args: argparse.Namespace) -> LinkRates | None:
    if dist.is_initialized() and (args.links or args.free_links):
        raise ValueError("--links and --free-links are for a replay, and this job has real links. Leave them out.")
    if not all(rate > 0 for rate in args.links or ()):
        raise ValueError(f"--links takes two rates above 0, in GB/s, not {args.links}.")
    return None if dist.is_initialized() or args.free_links else LinkRates(*args.links or ())


def _sized(work: Workload, args: argparse.Namespace) -> Workload:
    if dist.is_initialized() and args.ranks not in (None, world_size()):
        raise ValueError(f"--ranks is for a replay, and this job has {world_size()}. Leave it out.")
    ranks = world_size() if dist.is_initialized() else arguments.integer("--ranks", args.ranks or work.ranks, 1)
    tokens = arguments.integer("--tokens", args.tokens or work.tokens // work.ranks * ranks, 1)
    if (ranks, tokens) == (work.ranks, work.tokens):
        return work
    return work.on(ranks, tokens) if args.tokens else replace(work.on(ranks, tokens), window=work.window)


def _run(
    works: list[Workload], libraries: list[str], args: argparse.Namespace, device: torch.device, rates: LinkRates | None
) -> Iterator[dict]:
    planned = {}
    for work in works:
        degrees = [arguments.integer("--ulysses-degrees", u, 1) for u in args.ulysses_degrees or ()]
        grids = [Grid(u, work.ranks // u) for u in degrees if work.ranks % u == 0 and u <= work.heads]
        if degrees and not grids:
            raise ValueError(
                f"none of --ulysses-degrees fits the {work.ranks} ranks and {work.heads} heads of {work.name}"
            )
        planned[work] = trials(work, grids or work.grids, libraries, device)
    right = {} if args.no_check or not works else check([trial for each in planned.values() for trial in each], device)
    for work, each in planned.items():
        floor = None if args.no_floor else floor_ms(work, device)
        say(f"\n{work.name}: {work.tokens} tokens in {len(work.lengths)} documents, {work.heads}/{work.kv_heads} heads")
        say(HEADER + (f"   floor {floor:.2f} ms" if floor else ""))
        result = {**asdict(work), "floor_ms": floor, "rows": (rows := []), "wrong": (wrong := [])}
        for _, setting in each:
            label = f"  {f'{setting.grid.ulysses} × {setting.grid.ring}':<8}{setting!s:<32}{setting.kernel:<13}"
            if not right.get((work, setting), True):
                wrong.append(asdict(setting))
                say(f"{label}wrong values, not timed")
                continue
            rows.append(row := measure(work, setting, device, rates))
            share = f"{floor / (row['forward_ms'] + row['backward_ms']):.0%}" if floor else "-"
            sizes = f"{row['sent_bytes'] / 2**20:10.0f}{row['peak_bytes'] / 2**20:10.0f}"
            say(f"{label}{row['forward_ms']:9.2f}{row['backward_ms']:9.2f}{share:>9}{sizes}")
        yield result


def _run_recurrent(works: list[Workload], device: torch.device, rates: LinkRates | None) -> Iterator[dict]:
    for work in works:
        say(f"\n{work.name}: {work.tokens} tokens in {len(work.lengths)} documents, {work.heads} heads of {work.dim}")
        say("Values are not checked here: `usp check --recurrent` does that.")
        say(f"  {'U × R':<8}{'method':<32}   fwd ms   bwd ms of floor  sent MiB  peak MiB")
        rows, floor = [], 0.0
        for row in recurrent.rows(work, device, rates):
            rows.append(row)
            total, mesh = row["forward_ms"] + row["backward_ms"], f"{row['ulysses']} × {work.ranks // row['ulysses']}"
            floor = total if row["method"] == recurrent.FLOOR else floor
            sizes = f"{row['sent_bytes'] / 2**20:10.0f}{row['peak_bytes'] / 2**20:10.0f}"
            times = f"{row['forward_ms']:9.2f}{row['backward_ms']:9.2f}{floor / total:9.0%}"
            say(f"  {mesh:<8}{row['method']:<32}{times}{sizes}")
        yield {**asdict(work), "rows": rows}
