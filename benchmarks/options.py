"""Forward and backward of attention with each of its options, as the first rank of 2 × 4 in a replay with free links.

    python benchmarks/options.py [--tokens 65536]

It has one causal document and 32/8 heads of dim 128. Each result is a line of JSON.
"""

import argparse
import json
from functools import partial

import torch

import usp
from usp.tools.bench.measure import DTYPE, time_calls
from usp.tools.bench.replay import replayed

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--tokens", type=int, default=64 << 10)
tokens, device = parser.parse_args().tokens, "cuda" if torch.cuda.is_available() else "cpu"
per_head = 2 ** -torch.linspace(0.25, 8, 32, device=device)
CASES = [
    ("auto", {}),
    ("auto", {"sinks": per_head}),
    ("auto", {"alibi_slopes": per_head}),
    ("auto", {"softcap": 50.0}),
    ("auto", {"dropout_p": 0.1}),
    ("tiled", {"alibi_slopes": per_head}),
]

with replayed(8, 0):
    for kernel, options in CASES:
        attention = usp.USPAttention(2, 4, kernel=kernel)
        layout = attention.layout([tokens])
        shapes = [(1, layout.local_length, heads, 128) for heads in (32, 8, 8)]
        qkv = [torch.randn(shape, device=device, dtype=DTYPE, requires_grad=True) for shape in shapes]
        attend = partial(attention, layout=layout, causal=True, **options)
        forward, backward, *_ = time_calls(attend, qkv, torch.randn_like(qkv[0]), together=False, brief=False)
        print(json.dumps({"options": list(options), "kernel": attention.kernel_name, "ms": forward + backward}))
