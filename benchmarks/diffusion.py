"""A training step of Wan as one replayed rank, against the unsharded step and diffusers' own context parallelism.

    python benchmarks/diffusion.py                  # on one GPU: 1.3B and 14B, 75,600 tokens, 8 ranks
    python benchmarks/diffusion.py --models tiny --latent 2 8 8 --ranks 2

A step is forward and backward with checkpointing, in bf16 on a GPU, without the optimizer or the averaging of
gradients. All run cuDNN's attention on a GPU and torch's flash kernel on a CPU. Each transfer takes its bytes over
`--gbytes-per-second` on one link, beside the compute, as in `usp bench`. Each result is a line of
JSON, where `over_floor` is the time over that of the unsharded step divided by the ranks.
"""

import argparse
import json
import math
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from diffusers import ContextParallelConfig, ParallelConfig, WanTransformer3DModel
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh

import usp
from usp.tools.bench.links import LinkRates
from usp.tools.bench.replay import counted, replayed

MODELS = {
    "1.3B": {"num_attention_heads": 12, "ffn_dim": 8960},
    "14B": {"num_attention_heads": 40, "ffn_dim": 13824},
    "tiny": {"num_attention_heads": 4, "attention_head_dim": 16, "ffn_dim": 32, "text_dim": 16},
}
CUDA = torch.cuda.is_available()
DEVICE, DTYPE = torch.device("cuda" if CUDA else "cpu"), torch.bfloat16 if CUDA else torch.float32
KERNEL, BACKEND = ("cudnn", "_native_cudnn") if CUDA else ("cpu_flash", "native")  # usp's name, and diffusers'


@contextmanager
def diffusers_transfers_replayed() -> Iterator[None]:
    """Inside a replay, sends diffusers' other collectives as those that the replay times."""

    def all_to_all(x: Tensor, received: list[int] | None, sent: list[int] | None, group: Any) -> Tensor:
        out = x.new_empty(sum(received) if received else len(x), *x.shape[1:])
        dist.all_to_all_single(out, x, received, sent, group)
        return out

    def all_gather(x: Tensor, gather_dim: int, group: Any) -> Tensor:
        out = x.new_empty(group.size() * len(x), *x.shape[1:])
        dist.all_gather_into_tensor(out, x, group)
        return torch.cat(out.chunk(group.size()), gather_dim) if gather_dim else out

    def all_gather_list(parts: list[Tensor], x: Tensor, group: Any = None) -> None:
        if x.is_floating_point():
            all_gather(x, 0, group or dist.group.WORLD)
        torch._foreach_copy_(parts, [x] * len(parts))

    def permute(x: Tensor, destinations: list[int], group: Any) -> Tensor:
        out, peer = torch.empty_like(x), destinations[group.rank()]
        ops = [dist.P2POp(op, own, None, group, 0, peer) for op, own in ((dist.isend, x), (dist.irecv, out))]
        dist.batch_isend_irecv(ops)[0].wait()
        return out

    def all_reduce(x: Tensor, op: Any = None, group: Any = None) -> None:
        for _ in range(2):
            dist.reduce_scatter_tensor(x.new_empty(x.numel() // dist.get_world_size(group)), x, group=group)

    with (
        mock.patch.multiple(dist, all_gather=all_gather_list, all_reduce=all_reduce),
        mock.patch.multiple(funcol, all_to_all_single=all_to_all, all_gather_tensor=all_gather, permute_tensor=permute),
    ):
        yield


def seconds(work: Callable[[], Any]) -> float:
    torch.get_device_module(DEVICE).synchronize()
    start = time.perf_counter()
    work()
    torch.get_device_module(DEVICE).synchronize()
    return time.perf_counter() - start


def with_diffusers(model: Any, ulysses: int, ring: int, **mode: bool) -> None:
    """What `enable_parallelism` does, which itself needs an accelerator."""
    config = ParallelConfig(ContextParallelConfig(ring_degree=ring, ulysses_degree=ulysses, **mode))
    mesh = init_device_mesh(DEVICE.type, (ring, ulysses), mesh_dim_names=("ring", "ulysses"))
    config.setup(dist.get_rank(), dist.get_world_size(), DEVICE, mesh=mesh)
    model._apply_context_parallel(config)


def settings(ranks: int, heads: int) -> Iterator[tuple[str, Callable[[Any], Any]]]:
    """Each way to shard a model."""
    meshes = [(ulysses, ranks // ulysses) for ulysses in range(ranks, 0, -1) if ranks % ulysses == 0]
    yield "usp, the planner's mesh", partial(usp.hf.parallelize, kernel=KERNEL)
    for ulysses, ring in meshes:
        if ulysses <= heads:
            degrees = {"ulysses_degree": ulysses, "ring_degree": ring}
            yield f"usp, {ulysses} x {ring}", partial(usp.hf.parallelize, **degrees, kernel=KERNEL)
    for ulysses, ring in meshes:
        yield f"diffusers, {ulysses} x {ring}", partial(with_diffusers, ulysses=ulysses, ring=ring)
    yield "diffusers, ulysses_anything", partial(with_diffusers, ulysses=ranks, ring=1, ulysses_anything=True)
    yield "diffusers, ring_anything", partial(with_diffusers, ulysses=1, ring=ranks, ring_anything=True)


def measure(name: str, shard: Callable[[Any], Any] | None, options: argparse.Namespace) -> dict[str, Any]:
    """The median step, after one that warms up."""
    with DEVICE:
        model = WanTransformer3DModel(**MODELS[name], num_layers=options.layers)
        latent = torch.randn(1, model.config.in_channels, *options.latent, dtype=DTYPE)
        inputs = latent, torch.tensor([500]), torch.randn(1, 512, model.config.text_dim, dtype=DTYPE)
    torch.nn.Module.to(model, DTYPE).set_attention_backend(BACKEND)
    model.enable_gradient_checkpointing()

    def step() -> None:
        model.zero_grad()
        with torch.set_grad_enabled(not options.sampling):
            loss = model(*inputs, return_dict=False)[0].float().square().mean()  # diffusers' hooks need a tuple
        if not options.sampling:
            loss.backward()

    rates = LinkRates(node=options.gbytes_per_second)
    with replayed(options.ranks, options.ranks // 2, rates), diffusers_transfers_replayed():
        attention = shard and shard(model)
        step()
        with counted() as sent:
            result = {"ms": round(1000 * statistics.median(seconds(step) for _ in range(options.steps)), 2)}
    mesh = {"mesh": [attention.ulysses_degree, attention.ring_degree]} if attention else {}
    return result | {"sent_bytes": round(sum(sent) / options.steps)} | mesh


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["1.3B", "14B"])
    parser.add_argument("--latent", type=int, nargs=3, default=(21, 90, 160), metavar=("FRAMES", "HEIGHT", "WIDTH"))
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--layers", type=int, default=4, help="the 1.3B has 30, and the 14B has 40")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--gbytes-per-second", type=float, default=300)
    parser.add_argument("--sampling", action="store_true", help="time the forward pass alone")
    options = parser.parse_args()
    for name in options.models:
        row = {"model": name, "tokens": math.prod(options.latent) // 4, "layers": options.layers}
        whole = measure(name, None, options)
        print(json.dumps(row | {"method": "unsharded"} | whole), flush=True)
        for method, shard in settings(options.ranks, MODELS[name]["num_attention_heads"]):
            try:
                result = measure(name, shard, options)
                result["over_floor"] = round(result["ms"] * options.ranks / whole["ms"], 3)
            except (ValueError, RuntimeError, AssertionError) as error:
                if method.startswith("usp"):
                    raise
                result = {"does not run": f"{type(error).__name__}: {str(error)[:120]}"}
            print(json.dumps(row | {"method": method} | result), flush=True)


if __name__ == "__main__":
    main()
