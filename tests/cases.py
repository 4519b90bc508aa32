"""Drawing and checking cases, for the CPU and GPU tests alike."""

import random
from itertools import accumulate, pairwise

import torch
import torch.distributed as dist

from usp.schedule.attention import PipelineLimits, cut_by
from usp.tools.verify import Case, compare

# Small inputs make one head group and one wave. These limits cut them as large inputs are cut.
CUTS = {
    "whole": PipelineLimits(unit_flops=1e30, stage_tiles=1, stage_bytes=1 << 40, wave_bytes=1 << 40),
    "head groups": PipelineLimits(unit_flops=1, stage_tiles=1, stage_bytes=1 << 40, wave_bytes=1 << 40, max_units=3),
    "finest": PipelineLimits(unit_flops=1, stage_tiles=2, stage_bytes=1 << 40, wave_bytes=0),
    "finer in backward": PipelineLimits(
        unit_flops=1, stage_tiles=1 << 40, stage_bytes=1 << 40, wave_bytes=1 << 40, max_units=3
    ),
    "waves": PipelineLimits(unit_flops=1, stage_tiles=1 << 40, stage_bytes=1 << 40, wave_bytes=1 << 40, max_units=64),
}
HEADS = [(8, 8), (8, 2), (8, 1), (9, 3), (14, 2), (12, 4), (10, 5), (21, 7)]


def device():
    return torch.device("cuda" if dist.is_initialized() and dist.get_backend() == "nccl" else "cpu")


def cut(name):
    return cut_by(CUTS[name])


def factorisations(ranks):
    return [(u, ranks // u) for u in range(1, ranks + 1) if ranks % u == 0]


def check(attn, case, inputs=None):
    errors = compare(attn, case, inputs or case.inputs(device()))
    assert attn.rank or errors
    for name, (error, limit) in errors.items():
        assert error <= limit, f"{name} is off by {error:.2e}, above {limit:.2e}: {attn}, {attn.kernel_name}, {case}"


def random_lengths(rng, count, longest):
    return tuple(rng.choice([0, 1, rng.randint(1, 9), rng.randint(1, longest), longest]) for _ in range(count))


def random_parents(rng, count):
    """A forest in which a parent may come after its child."""
    order = rng.sample(range(count), count)
    parents = {doc: rng.choice([None, *order[:i], *order[i - 1 : i] * 2]) for i, doc in enumerate(order)}
    return tuple(parents[doc] for doc in range(count))


def random_ranges(rng, start, stop):
    """They do not overlap, and some are empty."""
    return list(pairwise(sorted([start, stop, *(rng.randint(start, stop) for _ in range(rng.randint(0, 4)))])))


def random_mask(rng, lengths):
    """Keywords of `attn.layout`: blocks, or any mix of a tree, spans and chunks."""
    documents = list(pairwise([0, *accumulate(lengths)]))
    if rng.random() < 0.3:
        rows = [(each, document) for document in documents for each in random_ranges(rng, *document)]
        blocks = [(*queries, *keys, rng.random() < 0.4) for queries, doc in rows for keys in random_ranges(rng, *doc)]
        return {"blocks": [block for block in blocks if rng.random() < 0.7]}
    spans = [span for document in documents for span in random_ranges(rng, *document) if rng.random() < 0.5]
    every = {"parents": random_parents(rng, len(lengths)), "spans": spans, "chunk_size": rng.randint(1, 30)}
    return {name: every[name] for name in rng.choice([["parents"], ["spans"], ["parents", "spans"], list(every)])}


def random_case(seed, ranks, longest=48):
    rng = random.Random(seed)
    contiguous = rng.random() < 0.35
    count = ranks if contiguous else rng.choice([1, 1, 2, 5, 12])
    longest = longest if contiguous or count > 2 else 3 * longest
    heads, kv_heads = rng.choice(HEADS)
    side = [-1, 0, 1, rng.randint(2, longest), 2**40]
    return Case(
        random_lengths(rng, count, longest),
        key_lengths=random_lengths(rng, count, longest) if rng.random() < 0.2 else None,
        contiguous=contiguous,
        batch=rng.choice([1, 1, 2, 3]),
        heads=heads,
        kv_heads=kv_heads,
        dim=rng.choice([8, 16, 12]),
        value_dim=rng.choice([None, None, 8, 20]),
        causal=rng.random() < 0.6,
        window_size=(rng.choice(side), rng.choice(side)) if rng.random() < 0.4 else (-1, -1),
        softmax_scale=rng.choice([None, 0.2]),
        softcap=rng.choice([0.0, 0.0, 0.0, 2.0]),
        sinks=rng.random() < 0.3,
        alibi=rng.random() < 0.2,
        seed=seed,
    )
