"""Times the host's work for each new batch of one wide group, in this process's CPU time. It needs no GPU.

    python benchmarks/wide_host.py [--ranks 64 512] [--ulysses-degrees 1 8]

A batch is 8M tokens in packs of 128K, from three mixes of lengths. One replayed rank does all that a Transformers
model's step does once for a batch: it finds the documents and any shared prefixes, balances them, makes both schedules
of a Llama-3.1-8B layer, cuts its shard, and maps the outputs. `alone` is that with nothing done before. With a prepared
loader, `ahead` is done behind the last step's backward, and the step waits for `waited`. Of that, `checksum` is the
GPU's work in a real job, whose batch is there.
"""

import argparse
import random
import statistics
import time
from collections import defaultdict
from contextlib import contextmanager
from unittest import mock

import torch

from usp import USPAttention
from usp.hf.models.ahead import shard_for, work_ahead
from usp.hf.models.fingerprint import fingerprint
from usp.hf.models.shared_prefixes import PrefixSharingShard
from usp.hf.outputs.token_map import SharingRanks
from usp.kernels import KERNELS
from usp.layout import Grid
from usp.schedule.attention import PIPELINE_LIMITS
from usp.schedule.kernel_calls import KernelCapabilities
from usp.tools.bench.replay import replayed

PACK, PACKS = 128 << 10, 64
MIXES = {
    "short": lambda rng: rng.lognormvariate(6.4, 1.9),
    "long": lambda rng: rng.lognormvariate(7.5, 1.9),
    "rare-full": lambda rng: PACK if rng.random() < 0.001 else min(8191, rng.lognormvariate(6.4, 1.2)),
}


def documents(mix, seed):
    rng, lengths = random.Random(seed), []
    for _ in range(PACKS):
        room = PACK
        while room:
            lengths.append(min(room, 1 + int(MIXES[mix](rng))))
            room -= lengths[-1]
    return tuple(lengths)


@contextmanager
def timed(times):
    start = time.process_time()
    yield
    times.append(1e3 * (time.process_time() - start))


def make_batch(mix, seed):
    positions = torch.cat([torch.arange(length) for length in documents(mix, seed)]).view(PACKS, PACK)
    ids = torch.randint(128256, positions.shape, generator=torch.Generator().manual_seed(seed))
    return {"input_ids": ids, "position_ids": positions, "labels": ids.masked_fill(positions == 0, -100)}


def set_up_step(attention, batch):
    shard = shard_for(PrefixSharingShard, batch, attention, True)
    token_map = shard.token_map(SharingRanks(attention.group))
    _ = shard.digest, shard.split(batch), token_map.positions, token_map.counts, token_map.numbered
    shard.output_rows(torch.empty(1, shard.width, 1), token_map)
    q, k = (torch.empty(1, 1, heads, 128, dtype=torch.bfloat16).expand(1, shard.count, -1, -1) for heads in (32, 8))
    options = True, (-1, -1), None, 0.0, 0.0
    preparer = attention._preparer.value
    context, _ = preparer.prepare(q, k, k, shard.layout.handle.value, None, options, None, None, None, True)
    _ = context.backward_pass.inward
    return shard


def measure(grid, mix, batches):
    times, counts = defaultdict(list), []
    for seed in range(batches):
        with replayed(grid.size, seed * grid.size // batches):
            attention = USPAttention(grid.ulysses, grid.ring, kernel="tiled")
            first, second = (make_batch(mix, 2 * (seed + grid.size * batches * grid.ulysses) + i) for i in range(2))
            with timed(times["alone"]):
                shard = set_up_step(attention, first)
            counts.append(len(shard.layout.lengths))
            del shard
            with timed(times["ahead"]):
                work_ahead(second)
            with timed(times["waited"]):
                set_up_step(attention, second)
            with timed(times["checksum"]):
                fingerprint(*second.values())
            work_ahead({})  # so that this module's requests are not repeated for the next
    phases = "".join(f"  {name} {statistics.median(each):6.1f}" for name, each in times.items())
    label = f"{grid.ulysses} × {grid.ring}"
    print(f"{label:<8}{mix:<10}{statistics.median(counts):6.0f} documents{phases}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, nargs="+", default=[64, 512])
    parser.add_argument("--ulysses-degrees", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--batches", type=int, default=5)
    args = parser.parse_args()
    torch.set_num_threads(1)
    print("Medians, in ms of CPU time")
    with (  # the schedules of a GPU
        mock.patch.dict(PIPELINE_LIMITS, cpu=PIPELINE_LIMITS["cuda"]),
        mock.patch.object(KERNELS["tiled"], "capabilities", KernelCapabilities()),
    ):
        for grid in (Grid(u, ranks // u) for ranks in args.ranks for u in args.ulysses_degrees):
            for mix in MIXES:
                measure(grid, mix, args.batches)


if __name__ == "__main__":
    main()
