"""Turns the JSON of `usp bench` into the manual's tables and plot.

usp bench --json benchmarks/replay-h200.json
python benchmarks/report.py benchmarks/replay-h200.json docs/benchmarks.svg
"""

import json
import sys
from pathlib import Path
from statistics import geometric_mean

import matplotlib.pyplot as plt

FLASH2 = ("flash2", "torch_flash")
TORCH = ("cudnn", "torch_flash")


def total(row):
    return row["forward_ms"] + row["backward_ms"]


def best(work, *, ours, kernels=None, grid=None, variant=None, library=None):
    """The fastest row that fits, or None. usp has the kernel that it picks itself, which is that of the first row."""
    kernels = kernels or ([work["rows"][0]["kernel"]] if ours else None)
    rows = [
        row
        for row in work["rows"]
        if (row["library"] == "usp") == ours
        and (not ours or row["variant"] == (variant or ""))
        and (kernels is None or row["kernel"] in kernels)
        and grid in (None, row["grid"])
        and library in (None, row["library"])
    ]
    return min(rows, key=total, default=None)


def grids(work):
    return [row["grid"] for row in work["rows"] if row is best(work, ours=True, grid=row["grid"])]


def mesh(grid):
    return f"{grid['ulysses']} × {grid['ring']}"


def summarise(name, pairs, value=total):
    """`pairs` has a label, a row, and the row that it is divided by."""
    ratios = {label: value(a) / value(b) for label, a, b in pairs if a and b}
    if ratios:
        low, high = min(ratios, key=ratios.get), max(ratios, key=ratios.get)
        spread = f"{ratios[low]:.2f} ({low}) | {ratios[high]:.2f} ({high})"
        print(f"| {name} | {geometric_mean(ratios.values()):.2f} | {spread} |")


def table(works):
    print("| Workload | Floor | U × R | usp | Of floor | Torch only | Peer, FA2 | Peer, FA4 | Peak MiB | yunchang's |")
    print("|---|--:|---|--:|--:|--:|--:|--:|--:|--:|")
    for work in works:
        for i, grid in enumerate(grids(work)):
            ours, yunchang = best(work, ours=True, grid=grid), best(work, ours=False, grid=grid, library="yunchang")
            others = [(True, TORCH), (False, FLASH2), (False, ["flash4"])]
            rows = [best(work, ours=mine, kernels=kernels, grid=grid) for mine, kernels in others]
            cells = ["", ""] if i else [work["name"], f"{work['floor_ms']:.1f}"]
            cells += [mesh(grid), f"{total(ours):.1f}", f"{work['floor_ms'] / total(ours):.0%}"]
            cells += [f"{total(row):.1f}" if row else "" for row in rows]
            cells += [f"{row['peak_bytes'] / 2**20:.0f}" if row else "" for row in (ours, yunchang)]
            print(f"| {' | '.join(cells)} |")


def summaries(works):
    def on_each_mesh(keep, theirs, ours=None):
        return [
            (f"{w['name']}, {mesh(g)}", best(w, grid=g, **theirs), best(w, ours=True, grid=g, **ours or {}))
            for w in works
            for g in grids(w)
            if keep(w, g)
        ]

    def at_best(keep, theirs, ours=None):
        return [(w["name"], best(w, **theirs), best(w, ours=True, **ours or {})) for w in works if keep(w)]

    def packed_ring(work, grid):
        return len(work["lengths"]) > 1 and grid["ring"] > 1

    def dense(work):
        return len(work["lengths"]) == 1 and work["window"] < 0

    fa2, fa4 = {"ours": False, "kernels": FLASH2}, {"ours": False, "kernels": ["flash4"]}
    print("\n| Ratio | Geometric mean | Least | Most |\n|---|--:|---|---|")
    summarise("Peer on FA2 over usp, each at its best mesh", at_best(bool, fa2))
    summarise("Peer on FA2 over usp, same mesh with R > 1", on_each_mesh(lambda w, g: g["ring"] > 1, fa2))
    summarise("Peer on FA2 over usp, packed on a ring", on_each_mesh(packed_ring, fa2))
    summarise("Peer on FA4 over usp, each at its best mesh", at_best(bool, fa4))
    summarise("Peer on FA4 over usp, same mesh", on_each_mesh(lambda w, g: True, fa4))
    summarise("Peer on FA4 over usp, packed on a ring", on_each_mesh(packed_ring, fa4))
    summarise("Peer on FA2 over usp on torch's kernels, dense", at_best(dense, fa2, {"kernels": TORCH}))
    contiguous = on_each_mesh(
        lambda w, g: sum(w["lengths"]) >= 8192 * w["ranks"], {"ours": True, "variant": "contiguous"}
    )
    summarise("Contiguous shards over a layout, 8K tokens a rank", contiguous)
    yunchang = {"ours": False, "library": "yunchang"}
    peaks = [(label, b, a) for label, a, b in on_each_mesh(lambda w, g: True, yunchang)]
    summarise("usp's peak memory over yunchang's", peaks, lambda row: row["peak_bytes"])


def plot(works, device, links, path):
    works = [work for work in works if work["ranks"] > 1]
    series = {"usp": (True, None), "best peer, given FA4": (False, ["flash4"]), "best peer on FA2": (False, FLASH2)}
    plt.rcParams["svg.fonttype"] = "none"
    figure, axes = plt.subplots(1, 2, figsize=(10, 5), sharey=True, layout="constrained")
    for axis, ring in zip(axes, (True, False), strict=True):
        for i, (label, (ours, kernels)) in enumerate(series.items()):
            rows = [best(work, ours=ours, kernels=kernels, grid=grids(work)[0] if ring else None) for work in works]
            shares = [100 * work["floor_ms"] / total(row) if row else 0 for work, row in zip(works, rows, strict=True)]
            axis.barh([y + 0.27 * (i - 1) for y in range(len(works))], shares, 0.27, label=label if ring else None)
        axis.axvline(100, color="grey", linewidth=0.8)
        axis.set(title="Pure ring" if ring else "Each at its best mesh", xlabel="% of the kernel's floor")
    axes[0].set_yticks(range(len(works)), [work["name"] for work in works])
    axes[0].invert_yaxis()
    figure.legend(loc="outside lower center", ncols=3)
    figure.suptitle(f"Replay of the slowest rank on one {device}, with {'timed' if links else 'free'} links")
    figure.savefig(path, metadata={"Date": None})


report = json.loads(Path(sys.argv[1]).read_text())
table(report["workloads"])
summaries(report["workloads"])
plot(report["workloads"], report["device"], report["links"], sys.argv[2])
