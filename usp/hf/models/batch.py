"""Splits a language-model batch over the ranks: its rows become one packed row, without the padding."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, is_tensor

from usp.hf.models.fingerprint import fingerprint
from usp.hf.outputs.collectives import DEPENDS_ON_PADDING
from usp.hf.outputs.token_map import PADDING, SharingRanks, TokenMap, counting_to, inverse, to_device

if TYPE_CHECKING:
    from usp.attention import USPAttention

IGNORE = -100

# What collators add for flash-attn. It describes the whole row; the layout takes its place.
ROW_KEYS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")
PIXELS = {"image": "pixel_values", "video": "pixel_values_videos"}
_DESCRIBE_ROWS = ("attention_mask", "position_ids", "labels", "shift_labels")


class Shard:
    """Which tokens of a `[rows, length]` batch this rank holds. `shard_batch` puts one in its result as `usp_shard`.

    Local tensors are `[1, width, ...]`. `width` is `count`, except on a rank that the layout leaves empty: models
    cannot run on no tokens, so that rank holds one filler, which has no label and takes no part in attention.
    """

    def __init__(self, batch: Mapping[str, Any], attention: USPAttention, is_bidirectional: bool = False) -> None:
        self.attention, self.whole, self.is_bidirectional = attention, dict(batch), is_bidirectional
        self.shape = rows, length = tokens_of(batch).shape[:2]
        real = _real_tokens(batch, self.shape)
        is_full = bool(real.numpy().all())  # a wide group's packs have millions of tokens, and no padding to look for
        self.has_gaps = not is_full and bool((F.pad(real.int(), (1, 0)).diff() == 1).sum(1).max() > 1)
        self.has_left_padding = not is_full and bool((~real[:, 0] & real.any(1)).any())
        positions, on_several_axes = _positions(batch, rows, length)
        self.max_position = int((positions if on_several_axes is None else on_several_axes).max())

        if is_full:
            self.kept = counting_to(rows * length)
            self.begins_document = _document_starts(batch, real, positions).flatten()
        else:
            kept = real if is_bidirectional else real | _pads_to_compute(real, targets_of(batch))
            self.kept = (kept if kept.any() else torch.ones_like(kept)).flatten().nonzero().flatten()
            self.begins_document = _document_starts(batch, real, positions).flatten()[self.kept]
        starts = torch.from_numpy(np.flatnonzero(self.begins_document.numpy()))
        self.layout, computed, positions = self.lay_out(
            starts.diff(append=torch.tensor([len(self.kept)])).tolist(), positions
        )

        self.indices = computed[self.layout.indices]
        self.count = len(self.indices)
        self.width = max(self.count, 1)
        self.real = self.take(real)
        self.holds_padding = not self.real[:, : self.count].all()
        self.position_ids = self.take(positions)
        if on_several_axes is not None:
            self.position_ids = self.take(on_several_axes.movedim(0, 2)).movedim(2, 0)

    def lay_out(self, lengths: list[int], positions: Tensor) -> tuple[Any, Tensor, Tensor]:
        """The layout of the kept tokens' documents, where in the batch its row's tokens are, and the positions."""
        return self.attention.layout(lengths), self.kept, positions

    def is_per_token(self, value: Any) -> bool:
        return isinstance(value, Tensor) and value.shape[:2] == self.shape

    @cached_property
    def digest(self) -> str:
        """The batch in a few words, for the ranks to compare. Of embeddings, a few features are enough."""
        tokens = tokens_of(self.whole)
        others = map(self.whole.get, _DESCRIBE_ROWS)
        pixels = (x.flatten()[:: x.numel() // 1024 + 1] for x in map(self.whole.get, PIXELS.values()) if is_tensor(x))
        return fingerprint(*pixels, *others, tokens[..., :8] if tokens.ndim > 2 else tokens)

    @cached_property
    def owners(self) -> Tensor:
        """The rank that holds each of the `rows × length` positions."""
        if len(self.kept) == self.shape.numel():
            return self.layout.owners()
        return torch.full((self.shape.numel(),), PADDING).index_copy_(0, self.kept, self.layout.owners())

    def token_map(self, sharing: SharingRanks) -> TokenMap:
        """Of the outputs. `sharing` has the attention's group."""
        token_map = copy.copy(self._token_map)
        token_map.sharing, token_map._device_positions = sharing, {}
        return token_map

    def fill_caches(self) -> None:
        """Works out now what a step would ask for, of the things that grow with the whole batch."""
        _ = self.digest, self._sorting, self._token_map.positions, self._token_map.counts

    @cached_property
    def _token_map(self) -> TokenMap:
        token_map = TokenMap(self.owners, SharingRanks(self.attention.group if self.attention.size > 1 else None))
        if self.layout.total == len(self.kept):  # no token stands for another, so it need not search all the owners
            token_map.positions = self.indices if self._sorting is None else self.indices[self._sorting]
            token_map.counts = self.layout.placement.counts
        return token_map

    @cached_property
    def _sorting(self) -> Tensor | None:
        return None if (self.indices.diff() > 0).all() else self.indices.argsort()

    def output_rows(self, x: Tensor, token_map: TokenMap) -> Tensor:
        """A local `[1, width, ...]` tensor as `[rows, ...]`: this rank's positions under `owners`, in order."""
        rows = x.squeeze(0) if self.count else x[0, :0]
        return rows if self._sorting is None else rows.index_select(0, to_device(self._sorting, x.device))

    def in_layout_order(self, rows: Tensor) -> Tensor:
        """The reverse of `output_rows`."""
        if self._sorting is not None:
            rows = rows.index_select(0, to_device(inverse(self._sorting), rows.device))
        return (rows if self.count else torch.cat([rows, rows.new_zeros(1, *rows.shape[1:])])).unsqueeze(0)

    def take(self, x: Tensor, fill: float = 0) -> Tensor:
        """This rank's `[1, width, ...]` part of a `[rows, length, ...]` tensor."""
        if not self.count:
            # Cut from x, so that whatever computed x gets a gradient on this rank too.
            return torch.cat([x[:1, :0], x.new_full((1, 1, *x.shape[2:]), fill)], dim=1)
        return x.flatten(0, 1)[to_device(self.indices, x.device)].unsqueeze(0)

    def unshard(self, x: Tensor, fill: float = 0) -> Tensor:
        """The `[rows, length, ...]` tensor whose parts the ranks hold, with `fill` on padding. Collective."""
        row = self.layout.unshard(x[:, : self.count], dim=1)[0]
        whole = row.new_full((self.shape.numel(), *row.shape[1:]), fill)
        return whole.index_copy(0, self.kept.to(x.device), row).unflatten(0, self.shape)

    def split(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """This rank's part of every per-token tensor of `batch`, and its positions."""
        local = {
            key: self.take(value) if self.is_per_token(value) else value
            for key, value in batch.items()
            if key not in ROW_KEYS
        }
        return local | {"position_ids": self.position_ids.to(tokens_of(self.whole).device, copy=True)}

    def to(self, *args: Any, **kwargs: Any) -> Shard:
        """Lets `{key: value.to(device) ...}` pass over a sharded batch."""
        return self

    cuda = cpu = to


@contextmanager
def explaining_different_batches() -> Iterator[None]:
    """Around a meeting in which the ranks compare their `digest`."""
    try:
        yield
    except ValueError as error:
        raise ValueError(
            "the ranks of one sequence-parallel group hold different batches, or do not all call the model alike "
            f"({error}) Give them the same dataset and sampler (no DistributedSampler over all ranks), and seed any "
            "generator that the data pipeline owns. On one rank alone, use usp.hf.unsharded"
        ) from None


def inputs_of(batch: Mapping[str, Any]) -> dict[str, Any]:
    """All that a `Shard` is made from, in the order of the names."""
    shape = tokens_of(batch).shape[:2]
    read = {name for name, x in batch.items() if is_tensor(x) and x.shape[:2] == shape} - {"usp_targets", "seq_idx"}
    read |= {*_DESCRIBE_ROWS, "cu_seq_lens_q", *PIXELS.values()}
    return {name: batch[name] for name in sorted(read) if batch.get(name) is not None}


def tokens_of(batch: Mapping[str, Any]) -> Tensor:
    tokens = batch["input_ids"] if batch.get("input_ids") is not None else batch.get("inputs_embeds")
    if not isinstance(tokens, Tensor) or tokens.ndim < 2 or not tokens.numel():
        raise ValueError(
            f"usp needs input_ids (or inputs_embeds) of shape [rows, length], and the batch has {list(batch)}: "
            "tokenize in the dataset or the collator"
        )
    return tokens


def targets_of(batch: Mapping[str, Any]) -> Tensor | None:
    """What each position predicts."""
    if batch.get("shift_labels") is not None or batch.get("labels") is None:
        return batch.get("shift_labels")
    return F.pad(batch["labels"][:, 1:], (0, 1), value=IGNORE)


def _positions(batch: Mapping[str, Any], rows: int, length: int) -> tuple[Tensor, Tensor | None]:
    """`[rows, length]` in the text and, for multimodal RoPE, `[axes, rows, length]`. Of four, the first is text."""
    given = batch.get("position_ids")
    if given is not None and given.ndim <= 2:
        return given.cpu().expand(rows, length), None
    if given is not None and given.ndim > 3:
        raise ValueError(f"usp takes position_ids of [rows, length] or [axes, rows, length], not {list(given.shape)}")
    axes = None if given is None else given.cpu().expand(-1, rows, length)
    return axes[0] if axes is not None and len(axes) == 4 else torch.arange(length).expand(rows, length), axes


def _real_tokens(batch: Mapping[str, Any], shape: torch.Size) -> Tensor:
    mask = batch.get("attention_mask")
    if mask is None:
        return torch.ones(shape, dtype=torch.bool)
    if not isinstance(mask, Tensor) or mask.shape != shape:
        raise ValueError(
            f"usp takes an attention_mask of shape {list(shape)} that marks padding, and no custom mask: "
            "describe packed documents with position_ids that restart at 0"
        )
    return mask.cpu() != 0


def _pads_to_compute(real: Tensor, targets: Tensor | None) -> Tensor:
    """The last pad of a left-padded row predicts the row's first token. It stays, as a document of one token, and so
    does any other left pad that has a target."""
    left = real.cumsum(1) == 0
    labelled = torch.zeros_like(real) if targets is None else targets.cpu() != IGNORE
    if (labelled & ~real & ~left).any():
        if (labelled & ~real & ~left & (real.flip(1).cumsum(1).flip(1) > 0)).any():
            raise ValueError(
                "this attention_mask hides a token between real ones, and that token predicts the next one's label, "
                "which usp does not compute. Mask only the ends of rows, as by length and not by `!= pad_token_id`, "
                "or set the label after each gap to -100"
            )
        raise ValueError(f"This batch has labels on its right padding, so its loss {DEPENDS_ON_PADDING}")
    return left & (labelled | F.pad(real[:, 1:], (0, 1)))


def _document_starts(batch: Mapping[str, Any], is_real: Tensor, position_ids: Tensor) -> Tensor:
    """In NumPy, which is several times as fast on a wide group's millions of booleans."""
    real, positions = is_real.numpy(), position_ids.numpy()
    continues_row = real.copy() if real.all() else real & (real.cumsum(1) > 1)
    continues_row[:, 0], jumps = False, np.zeros(real.shape, dtype=bool)
    for row, own in zip(jumps, positions, strict=True):  # one at a time, so that the differences stay in the cache
        row[1:] = np.diff(own) != 1
    jumps[:, 1:] &= real[:, 1:] & real[:, :-1]
    restarts = positions[jumps] == 0
    if batch.get("attention_mask") is not None:
        if restarts.any():
            raise ValueError(
                "this batch has both an attention_mask and position_ids that restart, which Transformers treats as "
                "packed with some kernels and not with others: leave out attention_mask to keep the documents apart"
            )
        jumps[:] = False
    elif not restarts.all() and batch.get("cu_seq_lens_q") is None:
        raise ValueError(
            "these position_ids jump without restarting at 0, where some of Transformers' kernels begin a document "
            "and others do not: pass an attention_mask to keep each row one document, or restart each document at 0"
        )
    starts = jumps | ~continues_row
    if (bounds := batch.get("cu_seq_lens_q")) is not None:
        expected = {*np.flatnonzero(starts).tolist(), starts.size}
        if set(bounds.tolist()) != expected:
            raise ValueError(
                "cu_seq_lens_q disagrees with position_ids: pass position_ids that restart at each document"
            )
    return torch.from_numpy(starts)
