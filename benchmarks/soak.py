"""Runs many steps with new document lengths at each, and prints what could leak.

torchrun --nproc-per-node 4 benchmarks/soak.py
"""

import argparse
import random
from contextlib import nullcontext

import torch
from soak_report import report

import usp
from usp.cli.job import joined
from usp.tools.bench.replay import replayed
from usp.tools.bench.workloads import long_tailed

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=2000)
parser.add_argument("--tokens", type=int, default=512, help="at most")
parser.add_argument("--ring-degree", type=int, default=2)
parser.add_argument("--kernel", default="auto")
parser.add_argument("--replay", type=int, metavar="RANKS", help="with no torchrun: replay the first of these")
args = parser.parse_args()

with replayed(args.replay, 0) if args.replay else nullcontext(), joined() as device:
    cuda, rng = device.type == "cuda", random.Random(0)
    for step in range(1, args.steps + 1):
        attn = usp.USPAttention(ring_degree=args.ring_degree, kernel=args.kernel)
        layout = attn.layout(long_tailed(rng.randint(args.tokens // 2, args.tokens), rng, args.tokens // 3))
        shapes = [(1, layout.local_length, heads, 64) for heads in (8, 2, 2)]
        dtype = torch.bfloat16 if cuda else torch.float32
        qkv = [torch.randn(shape, device=device, dtype=dtype, requires_grad=True) for shape in shapes]
        attn(*qkv, layout=layout, causal=True, window_size=(100 if step % 2 else -1, 0)).sum().backward()
        report(step, args.steps)
