"""Data loaders that give every rank of a sequence-parallel group the same whole batch."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from accelerate.data_loader import DataLoaderDispatcher, IterableDatasetShard
from torch.utils.data import BatchSampler, IterableDataset

from usp.hf import randomness
from usp.hf.models.loader_labels import add_shift_labels
from usp.hf.patch import Hook, Overlay
from usp.hf.training.backend import Backend
from usp.hf.training.streams import Dealer, collate_to_split


class _Collator:
    """Marks a loader as a group's. Accelerate rebuilds a loader to skip batches, and the collator survives that."""

    def __init__(self, collate: Callable[[Any], Any], parts: int, backend: Backend | None) -> None:
        """Each batch will be split into `parts`."""
        self.collate, self.usp_parts, self.usp_backend = collate, parts, backend

    def __call__(self, samples: Any) -> Any:
        return self.collate(samples) if self.usp_parts == 1 else collate_to_split(self.collate, self.usp_parts, samples)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.collate, name)

    def __reduce__(self) -> Any:
        return _Collator, (self.collate, self.usp_parts, None)  # workers only collate


def prepare_loader(
    stock: Hook, backend: Backend, data_loader: Any, device_placement: Any = None, slice_fn_for_dispatch: Any = None
) -> Any:
    accelerator, processes = backend.accelerator, backend.processes
    if accelerator.dispatch_batches:
        raise ValueError('sp_backend="usp" reads batches on every rank: leave dispatch_batches unset')
    if getattr(data_loader, "_is_accelerate_prepared", False):
        if isinstance(data_loader.collate_fn, _Collator):
            data_loader.collate_fn.usp_backend = backend
        return stock(accelerator, data_loader)
    is_stream = isinstance(data_loader.dataset, IterableDataset)
    is_placed = accelerator.device_placement if device_placement is None else device_placement
    is_dealt = is_stream and is_placed and accelerator.dispatch_batches is None
    backend.streams_may_end_apart |= is_stream and not is_dealt

    # A stateful loader starts its workers and its stream while it is being prepared, so all this comes first.
    data_loader, collate = copy.copy(data_loader), data_loader.collate_fn
    parts = processes.count if is_dealt and accelerator.split_batches and slice_fn_for_dispatch is None else 1
    data_loader.collate_fn = _Collator(collate.collate if isinstance(collate, _Collator) else collate, parts, backend)
    if "rank" in getattr(data_loader.worker_init_fn, "keywords", ()):  # Trainer seeds its workers by rank
        data_loader.worker_init_fn = partial(data_loader.worker_init_fn, rank=0 if is_dealt else processes.index)
    groups = {"num_processes": processes.count, "process_index": processes.index, "_prepare_device_mesh": lambda: None}
    draws_for_all = is_dealt and processes.count > 1 and accelerator.use_stateful_dataloader
    with _random_state_of_rank_zero(backend, draws_a_seed=True) if draws_for_all else nullcontext():
        prepared = stock(Overlay(accelerator, **groups), data_loader, device_placement, slice_fn_for_dispatch)

    loader = prepared.base_dataloader
    if isinstance(loader.batch_sampler, BatchSampler):  # `join_uneven_inputs` takes every sampler to have it
        vars(loader.batch_sampler).setdefault("even_batches", accelerator.even_batches)
    if isinstance(loader.dataset, IterableDatasetShard) and loader.batch_size is None:  # it yields whole batches
        loader.dataset.batch_size = 1
    return prepared


def feed(stock: Hook, backend: Backend, loader: Any) -> Iterator[Any]:
    """A trainer checks its streams itself, and has no use for `shift_labels`."""
    is_dealt, started = isinstance(loader, DataLoaderDispatcher), False
    batches = iter(Dealer(loader, backend.processes)) if is_dealt else _each_with_the_next(stock(loader))
    while True:
        backend.share_generators("a data loader")
        # Workers draw their seeds, and a sampler its order, when the first batch is fetched.
        draws_for_all = is_dealt and backend.processes.count > 1 and not (started and loader.num_workers)
        draws_a_seed = not started and loader._iterator is None  # persistent workers keep theirs
        with _random_state_of_rank_zero(backend, draws_a_seed) if draws_for_all else nullcontext():
            fetched, started = list(next(batches, ())), True
        if not backend.in_trainer and isinstance(loader.dataset, IterableDataset):
            backend.check_streams(ended=not fetched)
        if not fetched:
            return
        coming, backend.processes.has_split_work = fetched.pop(), True
        backend.coming.append(dict(coming) if isinstance(coming, Mapping) else {})
        yield fetched.pop() if backend.in_trainer else add_shift_labels(fetched.pop())


def _each_with_the_next(batches: Any) -> Iterator[tuple[Any, Any]]:
    """Accelerate has read one batch more than it has yielded, to know the last. Looking at it changes no order."""
    for batch in batches:
        names = dict(batches.gi_frame.f_locals) if getattr(batches, "gi_frame", None) else {}
        yield batch, names["next_batch"] if "next_batch" in names and not names["self"].end_of_dataloader else None


@contextmanager
def _random_state_of_rank_zero(backend: Backend, draws_a_seed: bool) -> Iterator[None]:
    """Lends it to the other groups, so that all shuffle and augment one stream alike."""
    host = torch.device("cpu")
    own = randomness.get_state(host)
    randomness.set_state(randomness.state_of_first_rank(own, None), host)
    try:
        yield
    finally:
        if backend.processes.index > 0:
            randomness.set_state(own, host)
            if draws_a_seed:  # as every process does when it starts a loader, though only the first reads it
                torch.empty((), dtype=torch.int64).random_()
