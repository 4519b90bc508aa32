"""Deals a stream's samples out to the groups as Accelerate's dispatcher does, though every rank reads all of it."""

import math
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, NamedTuple

from accelerate.data_loader import IterableDatasetShard


class Filled(NamedTuple):
    """The last sample or batch of a short round, from the dataset through the collator to the loop."""

    item: Any
    repeats: int  # how many of the round's samples come from the stream's start, so that the groups have equally many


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
            repeats = each * groups - len(dealt)
            *others, last = (dealt + first * repeats)[self.process_index * each :][:each]
            yield from others
            yield Filled(last, repeats) if repeats else last


def collated(collate: Callable[[Any], Any], samples: Any) -> Any:
    """`samples` is a list, or one item if the stream yields whole batches."""
    if isinstance(samples, Filled):
        return Filled(collate(samples.item), samples.repeats)
    if isinstance(samples, list) and samples and isinstance(last := samples[-1], Filled):
        return Filled(collate([*samples[:-1], last.item]), last.repeats)
    return collate(samples)
