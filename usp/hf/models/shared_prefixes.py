"""Rows that begin with the same tokens pass the layers with that prefix once. Outputs still have every position."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from usp.attention import USPAttention
from usp.distributed.groups import agreement_of
from usp.hf.models import qwen4
from usp.hf.models.batch import ROW_KEYS, Shard, explaining_different_batches
from usp.hf.models.prefix_tree import PrefixTree, any_begin_alike, prefix_tree
from usp.hf.models.script_code import has_script_hook
from usp.hf.outputs.collectives import move
from usp.hf.outputs.token_map import PADDING, TokenMap, to_device

DEALT_TOGETHER = 16  # positions of the outputs
_NOT_READ_BY_LAYERS = ("labels", "shift_labels", "attention_mask", "position_ids", "usp_targets", *ROW_KEYS)
_RANDOM_SETTINGS = ("dropout", "pdrop", "layerdrop", "drop_path", "jitter", "noise")


class PrefixSharingShard(Shard):
    """Where nothing is worth sharing it has no `tree`, and is a plain `Shard`."""

    tree: PrefixTree | None = None

    def __init__(self, batch: Mapping[str, Any], attention: USPAttention, has_relative_positions: bool) -> None:
        self.has_relative_positions = has_relative_positions
        super().__init__(batch, attention)

    def lay_out(self, lengths: list[int], positions: Tensor) -> tuple[Any, Tensor, Tensor]:
        ids = self.whole.get("input_ids") if len(lengths) > 1 else None
        if ids is None or not any_begin_alike(self._kept_of(ids).numpy(), lengths):
            return super().lay_out(lengths, positions)
        own = self._kept_of(positions)
        if self.has_relative_positions:  # so a prefix is the same after any amount of left padding
            sizes = torch.tensor(lengths)
            own = own - own[sizes.cumsum(0) - sizes].repeat_interleave(sizes)
        inputs = [x for key, x in self.whole.items() if key not in _NOT_READ_BY_LAYERS and self.is_per_token(x)]
        if any(x.ndim > 2 or x.is_floating_point() for x in inputs):
            return super().lay_out(lengths, positions)
        tokens = torch.stack([own, *(self._kept_of(x).long() for x in inputs)], dim=1)
        tree = prefix_tree(tokens.numpy(), lengths)
        if tree is None:
            return super().lay_out(lengths, positions)
        self.tree, positions = tree, positions.flatten().index_copy(0, self.kept, own).view(self.shape)
        return self.attention.layout(tree.lengths, parents=tree.parents), self.kept[tree.computed], positions

    @cached_property
    def owners(self) -> Tensor:
        """The copies of a prefix would crowd the rank that computed it, so the outputs are dealt out evenly."""
        if self.tree is None:
            return super().owners
        return self._at_positions(torch.arange(len(self.kept)) // DEALT_TOGETHER % self.attention.size)

    def fill_caches(self) -> None:
        super().fill_caches()
        _ = self.tree and self._copies

    def output_rows(self, x: Tensor, token_map: TokenMap) -> Tensor:
        if self.tree is None:
            return super().output_rows(x, token_map)
        computed_on, rows = self._copies
        # As index_select, but its backward sums the copies' gradients in float32.
        copies = F.embedding(to_device(rows, x.device), x[0].flatten(1)).unflatten(1, x.shape[2:])
        return move(copies, TokenMap(computed_on, token_map.sharing), token_map, "the copies of shared prefixes")

    @cached_property
    def _copies(self) -> tuple[Tensor, Tensor]:
        """The rank that computes each position, and for those that this rank does, the row."""
        assert self.tree is not None
        sources, rows = torch.from_numpy(self.tree.sources), torch.full((self.layout.total,), -1)
        rows = rows.index_copy_(0, self.layout.indices, torch.arange(self.count))[sources]
        return self._at_positions(self.layout.owners()[sources]), rows[rows >= 0]

    def _kept_of(self, x: Tensor) -> Tensor:
        x = x.cpu().flatten()
        return x if len(self.kept) == len(x) else x[self.kept]

    def _at_positions(self, ranks: Tensor) -> Tensor:
        return torch.full((self.shape.numel(),), PADDING).index_copy_(0, self.kept, ranks)

    def is_exact(self, backbone: Any) -> bool:
        """Whether sharing changes no result. Collective, since a script may hook the model on one rank alone."""
        exact = not (qwen4.is_home_of(backbone.get_decoder()) or any(map(may_be_random, backbone.modules())))
        if self.attention.group is None or self.attention.size == 1:
            return exact
        with explaining_different_batches():
            return agreement_of(self.attention.group).agree({"batch": self.digest}, exact, combine=all)


def may_be_random(module: nn.Module) -> bool:
    """Each copy of a prefix would get its own dropout or noise. A script's hook may add some, too."""
    if not module.training:
        return False
    if has_script_hook(module) or random_settings(module):
        return True
    return hasattr(module, "module_dropout") or hasattr(module, "layerdrop")  # these draw a number even where it is 0


def random_settings(owner: Any) -> list[str]:
    """The attributes of a module or config that turn dropout or noise on."""
    is_dropout = isinstance(owner, nn.modules.dropout._DropoutNd)
    names = (name for name, value in vars(owner).items() if type(value) in (int, float) and value > 0)
    return [name for name in names if (is_dropout and name == "p") or any(word in name for word in _RANDOM_SETTINGS)]
