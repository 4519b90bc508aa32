"""A step of Qwen3-VL-8B's shape on one clip, tower included: each replayed rank of 8 beside the unsharded model.

    python benchmarks/video_step.py

Steps have checkpointing and no head, on a few layers of each part. "Saved" counts the tensors that autograd keeps,
apart from weights and pixels. "Peak" is a GPU's memory above what it held before the step. Each result is a line of
JSON, and the last gives the largest rank's figures over an eighth of the unsharded model's.
"""

import argparse
import json
import statistics
import time
from typing import Any

import torch
from transformers import AutoConfig, AutoModel

import usp
from usp.distributed.groups import ALONE
from usp.tools.bench.replay import replayed

RANKS, GRID = 8, 28  # a frame has GRID × GRID patches, and a quarter as many tokens


def make_model(options: argparse.Namespace, device: torch.device) -> Any:
    width, tower_width = 4096 // options.narrower, 1152 // options.narrower
    text = {
        "hidden_size": width,
        "intermediate_size": 3 * width,
        "num_hidden_layers": options.layers,
        "vocab_size": 1024,
    }
    text |= {"num_attention_heads": max(8, width // 128), "num_key_value_heads": 8}
    tower = {"hidden_size": tower_width, "intermediate_size": 4304 // options.narrower, "out_hidden_size": width}
    tower |= {
        "depth": max(2, options.layers * 3 // 4),
        "num_heads": max(1, tower_width // 72),
        "deepstack_visual_indexes": [1],
    }
    config = AutoConfig.for_model("qwen3_vl", text_config=text, vision_config=tower, video_token_id=1)
    with device:
        model = AutoModel.from_config(config, dtype=torch.bfloat16 if device.type == "cuda" else torch.float32)
    model.gradient_checkpointing_enable()
    return model.train()


def make_batch(model: Any, frames: int) -> dict[str, Any]:
    """Two frames make one step of the grid, which follows a timestamp of a few tokens."""
    ids = torch.tensor([([2] * 6 + [1] * (GRID**2 // 4)) * (frames // 2) + [3] * 100], device=model.device)
    pixels = torch.randn(frames // 2 * GRID**2, 3 * 2 * 16**2, device=model.device, dtype=model.dtype)
    grid = torch.tensor([[frames // 2, GRID, GRID]], device=model.device)
    return {
        "input_ids": ids,
        "mm_token_type_ids": 2 * (ids == 1),
        "pixel_values_videos": pixels,
        "video_grid_thw": grid,
    }


def measure(model: Any, options: argparse.Namespace) -> dict[str, float]:
    times, sizes, on_gpu = [], {}, model.device.type == "cuda"

    def note(x: torch.Tensor) -> torch.Tensor:
        sizes[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    for _ in range(1 + options.steps):
        batch = make_batch(model, options.frames)
        model.zero_grad(set_to_none=False)
        sizes.clear()
        torch.get_device_module().synchronize()
        if on_gpu:
            torch.cuda.reset_peak_memory_stats()
        before, start = torch.cuda.memory_allocated(), time.perf_counter()
        with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
            hidden = model(**batch).last_hidden_state
        hidden.sum().backward()
        torch.get_device_module().synchronize()
        times.append(1000 * (time.perf_counter() - start))
    inputs = {x.untyped_storage().data_ptr() for x in (*model.parameters(), *batch.values())}
    result = {"ms": statistics.mean(times[1:]), "saved_mib": sum(sizes[key] for key in sizes.keys() - inputs) / 2**20}
    return result | ({"peak_mib": (torch.cuda.max_memory_allocated() - before) / 2**20} if on_gpu else {})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--frames", type=int, default=256, help="a multiple of 16")
    parser.add_argument("--layers", type=int, default=4, help="of the 36; the tower has 3 for each 4")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--narrower", type=int, default=1, help="divides the widths")
    parser.add_argument("--ulysses-degree", type=int, default=RANKS)
    options = parser.parse_args()
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    model = make_model(options, device)
    usp.hf.parallelize(model, group=ALONE)  # for the same attention kernel
    print(json.dumps({"unsharded": (whole := measure(model, options))}), flush=True)
    ranks = []
    for rank in range(RANKS):
        with replayed(RANKS, rank):
            usp.hf.parallelize(model, options.ulysses_degree)
            ranks.append(measure(model, options))
        print(json.dumps({f"rank {rank}": ranks[-1]}), flush=True)
    print(json.dumps({name: round(RANKS * max(each[name] for each in ranks) / whole[name], 2) for name in whole}))


if __name__ == "__main__":
    main()
