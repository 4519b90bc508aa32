"""Turns what a backbone returns for one rank's tokens into what it would return for the whole batch."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from usp.hf.models import media
from usp.hf.models.batch import Shard
from usp.hf.outputs.rows import TokenRows
from usp.hf.outputs.tensor import ShardedTensor, wrap
from usp.hf.outputs.token_map import TokenMap

CACHE_NAMES = ("cache", "past_key_values", "cache_params")  # Transformers has renamed it
NO_CACHE = (
    "a sequence-parallel call keeps no K/V cache. To decode, pass use_cache=True under torch.no_grad(), which runs "
    "the model unsharded, or call generate"
)


class NoCache:
    """Stands where the model would return its cache, so that decoding cannot silently go on without one."""

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"{name}: {NO_CACHE}")


def whole_outputs(backbone: Any, output: Any, shard: Shard, token_map: TokenMap, kwargs: dict[str, Any]) -> Any:
    fields = _tower_outputs(output, shard)
    if "rope_deltas" in output:  # one for each row of the whole batch
        fields["rope_deltas"] = output["rope_deltas"]
    if is_pooled := "pooler_output" in output and getattr(backbone, "pooler", None) is not None:
        fields["pooler_output"] = None
    fields |= _per_token({name: x for name, x in output.items() if name not in fields}, shard, token_map)
    if is_pooled:
        fields["pooler_output"] = _pool(backbone, fields["last_hidden_state"])
    if not (backbone.usp_sharding.shard_batch_call or shard.is_bidirectional):
        fields |= _empty_cache(backbone, output, kwargs)
    output, return_dict = type(output)(**fields), kwargs.get("return_dict")
    return output if (backbone.config.return_dict if return_dict is None else return_dict) else output.to_tuple()


def _tower_outputs(output: Any, shard: Shard) -> dict[str, Any]:
    """A tower that ran on blank images alone has none."""
    return {
        name: media.TowerOutput() if media.media_in(shard.whole) else None
        for name in media.TOWER_OUTPUTS
        if name in output
    }


def _per_token(fields: dict[str, Any], shard: Shard, token_map: TokenMap) -> dict[str, Any]:
    wrapped: dict[int, ShardedTensor] = {}  # the last of the hidden states is `last_hidden_state` itself

    def whole(name: str, x: Tensor) -> Tensor:
        if id(x) not in wrapped:
            is_flat = x.ndim == 2  # as router logits are
            local = x[None] if is_flat else x
            if local.shape[:2] != (1, shard.width):
                raise ValueError(f"usp does not know how {name} of shape {list(x.shape)} is sharded: turn it off")
            token_shape = (shard.shape.numel(),) if is_flat else shard.shape
            wrapped[id(x)] = wrap(TokenRows.tokens_first(shard.output_rows(local, token_map), token_map, token_shape))
            wrapped[id(x)].is_side_branch = x is not fields.get("last_hidden_state")
        return wrapped[id(x)]

    return {name: tree_map_only(Tensor, partial(whole, name), x) for name, x in fields.items()}


def _pool(backbone: Any, hidden_states: Tensor) -> Tensor:
    """ALBERT's pooler is given the first token, where BERT's picks it."""
    if hasattr(backbone, "pooler_activation"):
        return backbone.pooler_activation(backbone.pooler(hidden_states[:, 0]))
    return backbone.pooler(hidden_states)


def _empty_cache(backbone: Any, output: Any, kwargs: dict[str, Any]) -> dict[str, NoCache]:
    """Where the stock model would return a cache."""
    use_cache = kwargs.get("use_cache")
    use_cache = getattr(backbone.config.get_text_config(), "use_cache", False) if use_cache is None else use_cache
    checkpoints = backbone.training and torch.is_grad_enabled() and getattr(backbone, "gradient_checkpointing", False)
    names = [name for name in CACHE_NAMES if name in output.__dataclass_fields__]
    return {names[0]: NoCache()} if names and use_cache and not checkpoints else {}
