"""Deals a stream's batches out to the groups as Accelerate's dispatcher does, though every rank reads all of them.

The dispatcher joins a round of batches, one for each process, and cuts the rows into equal parts. Batches that it could
not join or cut are dealt whole.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple

import torch
from accelerate.utils import concatenate, recursively_apply, send_to_device, slice_tensors
from torch import Tensor

from usp.hf.training.processes import Processes


class Parts(NamedTuple):
    """Under `split_batches`, a batch that was collated again for each group, since its rows cannot be cut."""

    batches: list[Any]
    rows: int  # that it had


class Share(NamedTuple):
    """One group's part of a round."""

    batch: Any
    real_rows: int  # of all the groups together, which `gather_for_metrics` keeps in the last round; 0 keeps all
    is_uneven: bool = False  # the groups may have different numbers of real rows
    is_repeat: bool = False  # the stream had no batch left for this group
    # For Trainer's evaluation loss, in a last round that was dealt whole:
    last_rows: int = 0  # of the stream's last batch, if this is it or a part of it
    needs_own_mean: bool = False  # a mean over all groups' tokens would span batches, or count repeats


def collate_to_split(collate: Callable[[Any], Any], groups: int, samples: list[Any]) -> Any:
    batch = collate([sample.copy() if type(sample) is dict else sample for sample in samples])  # it may pop keys
    if _can_join([batch]) and _rows(batch) >= min(groups, len(samples)):
        return batch
    each = math.ceil(len(samples) / groups)
    return Parts([collate(samples[start : start + each]) for start in range(0, len(samples), each)], _rows(batch))


class Dealer:
    """One epoch of `loader`, a `DataLoaderDispatcher`."""

    def __init__(self, loader: Any, processes: Processes) -> None:
        self.loader, self.processes, self.groups, self.index = loader, processes, processes.count, processes.index
        self.has_own_slicing = loader.slice_fn is not slice_tensors
        self.first_round: list[Any] = []  # it fills the last
        self.deals_whole = False  # for good, once the dispatcher would have failed: a collator's rows may be in pairs

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        """This group's batches, each with the one that is likely to follow it, which is still on the host."""
        loader = self.loader
        loader.begin()
        loader.set_epoch(loader.iteration)
        loader.adjust_state_dict_for_prefetch = lambda: None  # the state is noted between rounds
        source, dealt = iter(loader.base_dataloader), 0
        batches = self._read_round(source)
        self.first_round = recursively_apply(torch.clone, batches)  # the script may edit a batch in place
        share = self._share(batches, is_last=False)
        while batches:
            following = self._read_round(source)
            if not following:
                share = self._share(batches, is_last=True)
                loader.end_of_dataloader, loader.remainder = True, share.real_rows
                loader._update_state_dict()
            coming = self._share(following, is_last=False)
            if dealt >= loader.skip_batches:
                self.processes.has_uneven_rows |= share.is_uneven
                loader.usp_share = share._replace(batch=None)
                yield send_to_device(share.batch, loader.state.device, loader._non_blocking), coming.batch
            batches, share, dealt = following, coming, dealt + 1
        loader.iteration += 1
        loader.end()

    def _read_round(self, source: Iterator[Any]) -> list[Any]:
        self.loader._update_state_dict()
        wanted = 1 if self.loader.split_batches else self.groups
        batches = list(islice(source, wanted))
        return [] if self.loader.drop_last and len(batches) < wanted else batches

    def _share(self, batches: list[Any], *, is_last: bool) -> Share:
        if not batches:
            return Share(None, 0)
        if isinstance(batches[0], Parts):
            return self._whole(batches[0].batches, is_last, batches[0].rows)
        if self.groups == 1 and not self.has_own_slicing:
            return Share(batches[0], _rows(batches[0]))
        if not (self.loader.split_batches or self.deals_whole):
            self.deals_whole = not _can_join(batches, any_rows=self.has_own_slicing)
        if self.deals_whole:
            return self._whole(batches, is_last)
        counts = [_rows(batch) for batch in batches]
        if counts == counts[:1] * self.groups and not self.has_own_slicing:
            return Share(batches[self.index], sum(counts))
        return self._equal_part(batches, sum(counts), is_last)

    def _equal_part(self, batches: list[Any], rows: int, is_last: bool) -> Share:
        joined, each = concatenate(batches) if len(batches) > 1 else batches[0], rows // self.groups
        is_short, most = is_last and not self.loader.drop_last and rows % self.groups, math.ceil(rows / self.groups)
        if each and not is_short:
            return Share(self._cut(joined, self.index * each, each), rows)
        if is_short and _can_join([joined, *self.first_round], any_rows=self.has_own_slicing):
            filling = self._cut(concatenate(self.first_round), 0, self.groups)
            joined = concatenate([joined, *[filling] * math.ceil(self.groups / _rows(filling))])
            return Share(self._cut(joined, self.index * most, most), rows)
        if self.loader.split_batches:
            batches = [self._cut(joined, start, most) for start in range(0, rows, most)]
        return self._whole(batches, is_last, rows if self.loader.split_batches else 0)

    def _cut(self, batch: Any, start: int, rows: int) -> Any:
        taken = slice(start, start + rows)
        return self.loader.slice_fn(batch, taken, process_index=self.index, num_processes=self.groups)

    def _whole(self, batches: list[Any], is_last: bool, split_rows: int = 0) -> Share:
        """With `split_rows`, they are the parts of one batch of so many."""
        counts, batch = [_rows(batch) for batch in batches], batches[self.index % len(batches)]
        share = Share(batch, 0, is_uneven=counts != counts[:1] * self.groups, is_repeat=self.index >= len(batches))
        if not is_last:
            return share
        last_rows = split_rows or (counts[-1] if self.index == len(batches) - 1 else 0)
        needs_own_mean = not split_rows or len(batches) < self.groups
        return share._replace(is_uneven=True, last_rows=last_rows, needs_own_mean=needs_own_mean)


def _leaves(batch: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    if isinstance(batch, (Mapping, list, tuple)):
        for key, value in batch.items() if isinstance(batch, Mapping) else enumerate(batch):
            yield from _leaves(value, (*path, key))
    else:
        yield path, batch


def _rows(batch: Any) -> int:
    return next((x.shape[0] for _, x in _leaves(batch) if isinstance(x, Tensor) and x.ndim), 0)


def _can_join(batches: list[Any], any_rows: bool = False) -> bool:
    """Whether they hold only tensors, of the same widths, and each batch's have the same number of rows."""
    widths = []
    for batch in batches:
        widths.append(own := dict[Any, torch.Size]())
        rows = _rows(batch)
        for path, x in _leaves(batch):
            if not (isinstance(x, Tensor) and x.ndim and rows and (any_rows or x.shape[0] == rows)):
                return False
            own[path] = x.shape[1:]
    return all(own and own == widths[0] for own in widths)
