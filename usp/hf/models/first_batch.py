"""A job that left its degrees open has them planned again, for the documents of its first training batch."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch.distributed import ProcessGroup

from usp.attention import USPAttention
from usp.attention.between_steps import change_mesh, has_made_a_layout
from usp.distributed.groups import agreement_of, once_per_job
from usp.hf.log import log
from usp.hf.models.batch import Shard, explaining_different_batches, tokens_of
from usp.hf.models.shared_prefixes import may_be_random
from usp.planner import plan

LEAST_GAIN = 1.1  # one batch is a small sample

Vote = tuple[bool, list[int]]  # whether the mesh has to stay, and the documents' lengths


def _open_modules() -> dict[USPAttention, ProcessGroup | None]:
    """Not held weakly, because the ranks have to have the same ones whenever each collects its garbage."""
    return once_per_job("open degrees", dict)


def leave_open(attention: USPAttention, across: ProcessGroup | None) -> None:
    """`across` has one rank of each of the job's groups, if there are several."""
    _open_modules()[attention] = across


def plan_if_first(backbone: Any, batch: Mapping[str, Any], attention: USPAttention, is_bidirectional: bool) -> None:
    """Collective over the job, the first time that a model whose degrees are open is called to train.

    A mesh that has run stays, since NCCL would keep its buffers. So does that of a job with dropout or deterministic
    algorithms, which has to resume exactly although it then begins with another batch.
    """
    waiting = _open_modules()
    if not (attention in waiting and attention.group and backbone.training and torch.is_grad_enabled()):
        return
    stays = has_made_a_layout(attention) or torch.are_deterministic_algorithms_enabled()
    stays = stays or any(map(may_be_random, backbone.modules()))
    shard = Shard(batch, attention, is_bidirectional)
    with explaining_different_batches():
        stays = agreement_of(attention.group).agree({"batch": shard.digest, "planning": True}, stays, combine=any)
    lengths = list(shard.layout.lengths)
    if across := waiting[attention]:
        stays, lengths = agreement_of(across).agree({"planning": True}, (stays, lengths), combine=_heaviest)
    modules = list(waiting)
    waiting.clear()
    for module in () if stays else modules:
        _plan_again(module, lengths, tokens_of(batch).device)


def _heaviest(votes: list[Vote]) -> Vote:
    """A step waits for the group with the most query-key pairs."""
    return any(stays for stays, _ in votes), max((own for _, own in votes), key=lambda own: sum(n * n for n in own))


def _plan_again(attention: USPAttention, lengths: list[int], device: torch.device) -> None:
    assert attention.plan is not None
    work, cluster = attention.plan.workload, attention.plan.cluster
    heads: dict[str, Any] = {"num_heads": work.num_heads, "num_kv_heads": work.num_kv_heads, "head_dim": work.head_dim}
    new = plan(world_size=attention.size, seq_len=lengths, cluster=cluster, **heads)
    kept = replace(new, chosen=next(each for each in new.candidates if each.grid == attention.plan.grid))
    if kept.fits >= new.fits and kept.chosen.time <= LEAST_GAIN * new.chosen.time:
        attention.plan = kept
        return
    if device.type == "cuda":
        torch.cuda.synchronize(device)  # NCCL may deadlock if it splits a communicator that has calls under way
    change_mesh(attention, new)
    log(f"planned again for the first batch: {new}")
