"""Deals a stream's samples out to the groups as Accelerate's dispatcher does, though every rank reads all of it."""

import math
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, NamedTuple

from accelerate.data_loader import IterableDatasetShard
from accelerate.utils import find_batch_size


class ShortRound(NamedTuple):
    samples: int  # that the stream had left
    each: int  # that a group gets, some of which may come from the stream's start


class LastOfRound(NamedTuple):
    """A short round's last sample or batch, on its way from the dataset through the collator to the loop."""

    item: Any
    round: ShortRound


class DealtStream(IterableDatasetShard):
    """Accelerate's own would fill a short round up to whole batches."""

    @classmethod
    def like(cls, shard: IterableDatasetShard) -> "DealtStream":
        stream: Any = cls(shard.dataset)
        vars(stream).update(vars(shard))
        return stream

    def __iter__(self) -> Iterator[Any]:
        groups, first = self.num_processes, None
        whole_round, samples = self.batch_size * (1 if self.split_batches else groups), iter(self.dataset)
        while dealt := list(islice(samples, whole_round)):
            first, each = first or dealt[:groups], math.ceil(len(dealt) / groups)
            if self.drop_last and len(dealt) < whole_round:
                return
            *others, last = (dealt + first * groups)[self.process_index * each :][:each]
            yield from others
            yield LastOfRound(last, ShortRound(len(dealt), each)) if len(dealt) < whole_round else last


def collated(collate: Callable[[Any], Any], samples: Any) -> Any:
    """`samples` is a list, or one item if the stream yields whole batches."""
    if isinstance(samples, LastOfRound):
        return LastOfRound(collate(samples.item), samples.round)
    if isinstance(samples, list) and samples and isinstance(last := samples[-1], LastOfRound):
        return LastOfRound(collate([*samples[:-1], last.item]), last.round)
    return collate(samples)


def real_rows(batch: Any, short_round: ShortRound | None, groups: int, is_one_item: bool) -> int:
    """How many gathered rows of the last round `gather_for_metrics` keeps, or 0 for all of them."""
    try:
        rows = find_batch_size(batch)
    except (TypeError, IndexError):  # it holds something other than tensors of rows
        rows = None
    if short_round is None:
        return rows if groups == 1 and rows else 0
    if is_one_item:
        return short_round.samples * (rows or 1)
    return short_round.samples if rows in (None, 1, short_round.each) else 0
