"""Names the kernels that a rank compiles after its third step, in replayed steps of new packs. It needs a GPU.

    python benchmarks/compilations.py [--steps 200] [--ranks 0 7] [--meshes 8x1 1x8] [--no-liger]

The model has one layer with Llama-3.1-8B's heads, and is narrow. All replays share one process and its kernels, so a
kernel counts as compiled in the step in which that replay first asks for it. It exits with 1 if any was late.
"""

import argparse
import random
import sys
import time
from contextlib import ExitStack, contextmanager
from importlib import import_module
from importlib.util import find_spec
from unittest import mock

import torch
from transformers import LlamaConfig

from usp.layout import Grid
from usp.tools.bench import step_methods
from usp.tools.bench.replay import replayed

WARM_UP = 3


class FirstUses(dict):
    """From each compiled kernel's name and key, to the step that first used it."""

    step = 0

    def note(self, name, key):
        self.setdefault((name, key), self.step)


class WatchedCache:
    """Stands for one of FlashAttention-4's caches."""

    def __init__(self, name, cache, uses):
        self.name, self.cache, self.uses = name, cache, uses

    def __contains__(self, key):
        self.uses.note(self.name, key)
        return key in self.cache

    def get(self, key, *default):
        self.uses.note(self.name, key)
        return self.cache.get(key, *default)

    def __getitem__(self, key):
        return self.cache[key]

    def __setitem__(self, key, value):
        self.cache[key] = value

    def __getattr__(self, name):
        return getattr(self.cache, name)


@contextmanager
def watching(uses):
    """Triton's launches, FlashAttention-4's caches, and whatever else the CuTe DSL compiles, as for Liger."""
    with ExitStack() as stack:
        if find_spec("triton"):
            jit = import_module("triton.runtime.jit").JITFunction

            def run(function, *args, real=jit.run, **named):
                kernel = real(function, *args, **named)
                uses.note(f"Triton {function.fn.__module__}.{function.fn.__name__}", getattr(kernel, "hash", None))
                return kernel

            stack.enter_context(mock.patch.object(jit, "run", run))
            import_module("usp.kernels.copies_triton").CopyLaunch.compiled.clear()  # which would go round `run`
        if find_spec("cutlass") and find_spec("flash_attn"):
            for name, function in vars(import_module("flash_attn.cute.interface")).items():
                if hasattr(function, "compile_cache"):
                    watched = WatchedCache(f"FlashAttention-4 {name}", function.compile_cache, uses)
                    stack.enter_context(mock.patch.object(function, "compile_cache", watched))
            compiler_type = type(import_module("cutlass.cute").compile)

            def compile_and_note(compiler, *args, real=compiler_type.__call__, **named):
                uses.note(f"CuTe {getattr(args[0], '__name__', type(args[0]).__name__)}", len(uses))
                return real(compiler, *args, **named)

            stack.enter_context(mock.patch.object(compiler_type, "__call__", compile_and_note))
        yield


def draw_pack(rng, tokens, vocabulary):
    """Long-tailed documents, from a mix that changes with each pack. Nine packs in ten nearly fill a row."""
    room, mean, lengths = tokens - rng.randrange(tokens // 64), rng.choice([5.0, 6.4, 7.5]), []
    if rng.random() < 0.1:
        room = int(room ** rng.uniform(0.4, 1))
    while room:
        lengths.append(min(room, 1 + int(rng.lognormvariate(mean, 1.9))))
        room -= lengths[-1]
    return step_methods.Pack.of(list(torch.randint(vocabulary, (sum(lengths),)).split(lengths)))


def replay(grid, rank, options):
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "vocab_size": 4096, "max_position_embeddings": 1 << 20}
    config = LlamaConfig(num_hidden_layers=1, num_attention_heads=32, num_key_value_heads=8, head_dim=128, **sizes)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    uses, rng = FirstUses(), random.Random(rank)
    with replayed(grid.size, rank), watching(uses):
        model = step_methods.build(config, device, torch.bfloat16, not options.no_liger)
        step = step_methods.with_usp(model, grid, None)
        for uses.step in range(1, options.steps + 1):
            pack = draw_pack(rng, options.tokens, config.vocab_size)
            step(pack, sum(pack.lengths))
            model.zero_grad()
    return uses


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--tokens", type=int, default=128 << 10, help="the most in a pack")
    parser.add_argument("--ranks", type=int, nargs="+", default=[0, 7])
    parser.add_argument("--meshes", nargs="+", default=["8x1", "1x8"], help="each as UxR")
    parser.add_argument("--no-liger", action="store_true")
    options, total = parser.parse_args(), 0
    for mesh in options.meshes:
        for rank in options.ranks:
            start = time.perf_counter()
            uses = replay(Grid(*map(int, mesh.split("x"))), rank, options)
            late = {kernel: step for kernel, step in uses.items() if step > WARM_UP}
            total += len(late)
            counts = f"{len(uses) - len(late)} kernels in the first {WARM_UP} steps, {len(late)} later"
            print(f"{mesh} rank {rank}: {counts}, {time.perf_counter() - start:.0f} s", flush=True)
            for (name, key), step in late.items():
                print(f"  step {step}: {name} {key}", flush=True)
    sys.exit(bool(total))


if __name__ == "__main__":
    main()
