"""A Transformers model's forward and backward on packed documents: with usp, with DeepSpeed's Ulysses, or alone."""

import copy
import gc
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface, AutoModelForCausalLM

from usp.distributed.groups import split_group
from usp.hf.memory.model import reduce_memory
from usp.hf.model_config import heads_of, layer_kinds
from usp.hf.models.ahead import work_ahead
from usp.hf.models.batch import IGNORE
from usp.hf.models.liger import choose_triton_rope, compile_once_for_all_lengths
from usp.hf.models.parallelize import parallelize
from usp.layout import Grid
from usp.tools.bench import blocks
from usp.tools.bench.methods import deepspeed_ulysses
from usp.tools.bench.workloads import Workload

PEER = "usp_bench_ulysses"  # in Transformers' registry


class Pack(NamedTuple):
    """A group's documents in one row, as a padding-free collator gives them."""

    lengths: tuple[int, ...]
    ids: Tensor
    positions: Tensor
    labels: Tensor

    @classmethod
    def of(cls, documents: list[Tensor]) -> "Pack":
        ids, positions = torch.cat(documents)[None], torch.cat([torch.arange(len(each)) for each in documents])[None]
        return cls(tuple(map(len, documents)), ids, positions, ids.masked_fill(positions == 0, IGNORE))


Step = Callable[[Pack, int], None]  # also takes the labels of all groups. The ranks' gradients sum to the true ones


def first_layers(config: Any, count: int) -> Any:
    config = copy.deepcopy(config)
    for name in ("layer_types", "mlp_layer_types"):
        if vars(config).get(name):
            setattr(config, name, getattr(config, name)[:count])
    config.num_hidden_layers = min(count, config.num_hidden_layers)
    return config


def build(config: Any, device: torch.device, dtype: torch.dtype, liger: bool) -> Any:
    """With random weights that are the same on every rank, and with checkpointing."""
    gc.collect()  # the last model refers to itself, and this one needs its memory
    torch.manual_seed(0)
    with device:
        model = AutoModelForCausalLM.from_config(copy.deepcopy(config), dtype=dtype, trust_remote_code=False).train()
    if liger:
        from liger_kernel.transformers import _apply_liger_kernel_to_instance

        choose_triton_rope()  # for a peer too, which would otherwise compile in the timed steps
        _apply_liger_kernel_to_instance(model=model)
        compile_once_for_all_lengths()
    model.gradient_checkpointing_enable()
    return model


def peer_refusal(config: Any, size: int) -> str | None:
    """Why the peer cannot run this model on groups of `size`, if it cannot."""
    extras = (getattr(config, name, None) for name in ("sliding_window", "attn_logit_softcapping", "qk_rope_head_dim"))
    if any(extras) or any(kind.name not in ("attention", "full_attention") for kind in layer_kinds(config)):
        return "it is timed only on models whose layers all have plain causal attention"
    if (heads := heads_of(config)["num_heads"]) % size or size == 1:
        return f"it needs an --sp-size over 1 that divides the {heads} heads"
    return None


def unsharded(model: Any, documents: list[Tensor], labels: int) -> None:
    for ids in (each[None].to(model.device) for each in documents):
        model(input_ids=ids, labels=ids, num_items_in_batch=labels, use_cache=False).loss.backward()


def with_usp(model: Any, grid: Grid, memory_settings: dict[str, Any] | None = None) -> Step:
    if memory_settings is not None:
        reduce_memory(model, **memory_settings)
    parallelize(model, grid.ulysses, grid.ring, ring_inner=grid.ring_inner)

    def step(pack: Pack, labels: int) -> None:
        ids, positions, targets = (x.to(model.device) for x in pack[1:])
        output = model(
            input_ids=ids, position_ids=positions, labels=targets, num_items_in_batch=labels, use_cache=False
        )
        (output.loss / grid.size).backward()

    return step


def do_host_work(pack: Pack) -> None:
    """For the next step, as a prepared loader has it done. It does nothing for a peer."""
    work_ahead({"input_ids": pack.ids, "position_ids": pack.positions, "labels": pack.labels})


def with_deepspeed(model: Any, grid: Grid, kernel: str) -> Step:
    group, heads = split_group(dist.distributed_c10d._get_default_group(), grid).whole, heads_of(model.config)
    assert group is not None
    blocks.serving.kernel, model.config._attn_implementation = kernel, PEER

    def step(pack: Pack, labels: int) -> None:
        padding = -sum(pack.lengths) % grid.size  # it needs equal shards
        lengths = (*pack.lengths, padding) if padding else pack.lengths
        work = Workload("", grid.size, lengths, heads["num_heads"], heads["num_kv_heads"], heads["head_dim"])
        AttentionInterface.register(PEER, partial(attend_with, deepspeed_ulysses(work, model.device, group)))
        shifted = F.pad(pack.labels, (-1, 1 + padding), value=IGNORE)
        rows = F.pad(pack.ids, (0, padding)), F.pad(pack.positions, (0, padding)), shifted
        ids, positions, targets = (x.chunk(grid.size, 1)[group.rank()].to(model.device) for x in rows)
        scored = {"labels": targets, "shift_labels": targets, "num_items_in_batch": labels}
        model(input_ids=ids, position_ids=positions, use_cache=False, **scored).loss.backward()

    return step


def attend_with(attend: Callable[..., Tensor], _: Any, q: Tensor, k: Tensor, v: Tensor, *__: Any, **named: Any) -> Any:
    """The kernel scales by the root of the head dim, so a model's own scale goes into the queries."""
    scale = (named.get("scaling") or q.shape[-1] ** -0.5) * q.shape[-1] ** 0.5
    return attend(*(x.transpose(1, 2) for x in (q if abs(scale - 1) < 1e-6 else q * scale, k, v))), None
