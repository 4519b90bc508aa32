"""Compares the planner's time, bytes and memory with a replay on one GPU. It needs no GPU itself.

    usp bench --libraries usp --json replay.json
    python benchmarks/planner_replay.py replay.json

It takes the preset for the replay's GPU with each row's kernel, or the file that `usp calibrate` wrote on that GPU.
"""

import argparse
import json
import statistics
from dataclasses import replace
from pathlib import Path

import usp
from usp.layout import Grid
from usp.planner.job import nearest_preset
from usp.planner.presets import HOPPER

LIMIT = 0.15


def predict(work, row, preset, measured):
    """The candidate for a row of the replay, or None if there are no figures for its kernel."""
    device = measured or preset.device
    if not measured and device.dense in HOPPER.values() and (speed := HOPPER.get(row["kernel"])):
        device = replace(device, dense=speed, packed=speed, windowed=speed)
    plan = usp.plan(
        world_size=work["ranks"],
        num_heads=work["heads"],
        num_kv_heads=work["kv_heads"],
        head_dim=work["dim"],
        seq_len=work["lengths"],
        causal=work["causal"],
        window_size=(work["window"], -1),
        training=work["backward"],
        cluster=replace(preset, device=device),
    )
    if plan.workload.speed(device).kernel != row["kernel"]:
        return None
    return next(candidate for candidate in plan.candidates if candidate.grid == Grid(**row["grid"]))


def input_bytes(work):
    """Of Q, K, V and the output's gradient on one rank, which the replay's peak leaves out."""
    heads = work["heads"] * (1 + work["backward"]) + 2 * work["kv_heads"]
    return sum(work["lengths"]) / work["ranks"] * heads * work["dim"] * 2


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("replay", type=Path)
    parser.add_argument("--cluster")
    args = parser.parse_args()
    report = json.loads(args.replay.read_bytes())
    preset = usp.Cluster.of(nearest_preset(report["device"]))
    measured = args.cluster and usp.Cluster.of(args.cluster).device
    print(f"{report['device']}, {report['mode']}. Each pair is predicted / replayed.")
    print(
        f"{'':<22}{'U × R':<8}{'kernel':<12}{'forward ms':>19}{'backward ms':>19}{'error':>7}{'bytes':>7}{'memory':>7}"
    )
    errors = {}
    for work in report["workloads"]:
        for row in (row for row in work["rows"] if (row["library"], row["variant"]) == ("usp", "")):
            if (c := predict(work, row, preset, measured)) is None:
                print(f"{work['name']:<30}{row['kernel']:<12}no figures for this kernel")
                continue
            predicted = (
                (c.forward_time, c.backward_time) if report.get("links") else (c.forward_compute, c.backward_compute)
            )
            error = sum(predicted) * 1e3 / (row["forward_ms"] + row["backward_ms"]) - 1
            errors.setdefault(row["kernel"], []).append(abs(error))
            pairs = zip(predicted, (row["forward_ms"], row["backward_ms"]), strict=True)
            times = "".join(f"{f'{seconds * 1e3:.2f} / {ms:.2f}':>19}" for seconds, ms in pairs)
            sent = c.sent_bytes / c.grid.size / row["sent_bytes"] if row["sent_bytes"] else 1
            memory = (c.memory_bytes - input_bytes(work)) / row["peak_bytes"] if row["peak_bytes"] else float("nan")
            print(f"{work['name']:<22}{c.label:<8}{row['kernel']:<12}{times}{error:+7.0%}{sent:7.2f}{memory:7.2f}")
    for kernel, found in errors.items():
        within = sum(error <= LIMIT for error in found)
        spread = f"median {statistics.median(found):.1%}, worst {max(found):.1%}"
        print(f"{kernel}: {within} of {len(found)} within {LIMIT:.0%}, {spread}")


if __name__ == "__main__":
    main()
