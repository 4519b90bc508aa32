"""The `Shard` of a model's call."""

from collections.abc import Mapping
from typing import Any

from usp.hf.models.ahead import shard_for
from usp.hf.models.batch import Shard
from usp.hf.models.families import has_relative_positions
from usp.hf.models.first_batch import plan_if_first
from usp.hf.models.liger import compile_once_for_all_lengths
from usp.hf.models.shared_prefixes import PrefixSharingShard


def choose_shard(backbone: Any, batch: Mapping[str, Any], may_share_prefixes: bool, is_bidirectional: bool) -> Shard:
    """Collective. Prefixes are shared only where that changes no result."""
    attention = backbone.usp_sharding.attention
    compile_once_for_all_lengths()
    plan_if_first(backbone, batch, attention, is_bidirectional)
    if may_share_prefixes:
        shard = shard_for(PrefixSharingShard, batch, attention, has_relative_positions(backbone))
        if shard.tree is None or shard.is_exact(backbone):
            return shard
    return shard_for(Shard, batch, attention, is_bidirectional)
