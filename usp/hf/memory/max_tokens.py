"""The longest sequence that a model trains on under `reduce_memory`, for `usp plan`."""

from typing import Any, NamedTuple

from usp.hf.memory.footprint import USABLE, Footprint
from usp.hf.model_config import layer_kinds
from usp.layout import Grid
from usp.planner import Cluster, Plan
from usp.planner.nccl import buffer_bytes


class MaxTokens(NamedTuple):
    ulysses_degree: int
    ring_degree: int
    offload: bool
    keep_all: bool  # every layer keeps attention's output
    tokens: int  # of one batch, over all its ranks
    limit: str
    device_bytes: int  # of one rank
    host_bytes: int


def max_tokens(config: Any, plan: Plan, host_gb: float, shards: int, weight_bytes: float) -> list[MaxTokens]:
    """On the chosen mesh and then, if another takes more tokens, on the fastest of those that take the most."""
    model = config, plan.cluster, host_gb, shards, weight_bytes
    found = _on_mesh(plan.grid, *model)
    others = (_on_mesh(candidate.grid, *model)[-1] for candidate in sorted(plan.candidates, key=lambda c: c.time))
    best = max(others, key=lambda each: each.tokens)
    return [*found, best] if best.tokens > found[-1].tokens else found


def _on_mesh(
    grid: Grid, config: Any, cluster: Cluster, host_gb: float, shards: int, weight_bytes: float
) -> list[MaxTokens]:
    """`shards` ranks share out the `weight_bytes` that each weight takes with its gradient and optimizer state."""
    text, itemsize = config.get_text_config(), cluster.device.itemsize
    footprint = Footprint.of(text, itemsize, grid)
    embeddings = text.vocab_size * text.hidden_size * (1 if getattr(config, "tie_word_embeddings", False) else 2)
    state = int(weight_bytes * (footprint.layers * footprint.layer_weights + embeddings) / shards)
    if shards > 1:  # two layers and the embeddings are whole at once, with their gradients
        state += 2 * itemsize * (2 * footprint.layer_weights + embeddings)
    state += buffer_bytes(grid, cluster)
    if min(grid.ulysses, grid.ring) > 1 and any(kind.recurs for kind in layer_kinds(config)):
        state += buffer_bytes(Grid(grid.size, 1), cluster)  # recurrent layers send between any two ranks
    device = int(USABLE * cluster.device.memory_gb * 1e9) - state
    host = int(USABLE * host_gb * 1e9) // min(cluster.node_size, max(shards, grid.size))

    def longest(offload: bool, keep_all: bool) -> MaxTokens:
        host_bytes = host if offload else None
        tokens = footprint.longest(device, host_bytes, keep_all)
        on_host, on_device = footprint.kept(tokens, device, host_bytes) if keep_all else (0, 0)
        limit = "host" if offload and footprint.device_bytes(tokens + 1024, offload) <= device else "GPU"
        sizes = (
            state + footprint.device_bytes(tokens, offload, on_device),
            offload * footprint.host_bytes(tokens, on_host),
        )
        return MaxTokens(grid.ulysses, grid.ring, offload, keep_all, tokens * grid.size, limit, *sizes)

    return [longest(offload, keep_all) for offload in (False, True) for keep_all in (True, False)]


def as_text(found: list[MaxTokens]) -> str:
    lines = [
        "The longest batch under usp.hf.reduce_memory, predicted:",
        f"  {'U × R':<10}{'offload':<9}{'attention':<12}{'tokens':>14}{'GPU, GB':>10}{'host, GB':>10}  limit",
    ]
    for each in found:
        mesh = f"{each.ulysses_degree} × {each.ring_degree}"
        row = f"  {mesh:<10}{'on' if each.offload else 'off':<9}{'kept' if each.keep_all else 'recomputed':<12}"
        row += f"{each.tokens:14,}{each.device_bytes / 1e9:10.1f}{each.host_bytes / 1e9:10.1f}  {each.limit}"
        lines.append(row)
    if not found[-1].tokens:
        lines.append(
            "Nothing fits: share the weights among more GPUs (--shards), or train adapters (--weight-bytes 2)."
        )
    return "\n".join(lines)
