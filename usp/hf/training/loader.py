"""Data loaders that give every rank of a sequence-parallel group the same whole batch."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import islice
from typing import Any

import torch
from accelerate.data_loader import IterableDatasetShard
from torch.utils.data import BatchSampler, IterableDataset

from usp.hf import randomness
from usp.hf.models.loader_labels import add_shift_labels
from usp.hf.patch import Hook, Overlay
from usp.hf.training.backend import Backend
from usp.hf.training.streams import DealtStream, LastOfRound, collated, real_rows


class _Collator:
    """Marks a loader as a group's. Accelerate rebuilds a loader to skip batches, and the collator survives that."""

    def __init__(self, collate: Callable[[Any], Any], feed: Callable[..., Iterator[Any]] | None) -> None:
        self.collate, self.usp_feed = collate, feed
        self.usp_stream: Any = None  # the script's dataset, where several groups share it out
        self.usp_groups_share: DealtStream | None = None  # what the loader reads in its place

    def __call__(self, samples: Any) -> Any:
        return collated(self.collate, samples)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.collate, name)

    def __reduce__(self) -> Any:
        return _Collator, (self.collate, None)  # workers only collate


def prepare_loader(stock: Hook, backend: Backend, data_loader: Any, *args: Any, **kwargs: Any) -> Any:
    accelerator, processes = backend.accelerator, backend.processes
    if accelerator.dispatch_batches:
        raise ValueError('sp_backend="usp" reads batches on every rank: leave dispatch_batches unset')
    groups = {"num_processes": processes.count, "process_index": processes.index}
    view = Overlay(accelerator, **groups, dispatch_batches=False, _prepare_device_mesh=lambda: None)
    # By default Accelerate has one process read a stream and deal it out. Here every rank reads it as that one would.
    dealt = accelerator.dispatch_batches is None and isinstance(data_loader.dataset, IterableDataset)
    stream = data_loader.dataset
    if dealt and hasattr(data_loader.dataset, "n_shards") and not isinstance(data_loader.collate_fn, _Collator):
        # Accelerate would split a stream of `datasets` by its files, and one group could run out before another.
        data_loader = copy.copy(data_loader)
        vars(data_loader)["dataset"] = IterableDatasetShard(data_loader.dataset)
    prepared = stock(view, data_loader, *args, **kwargs)
    if not isinstance(prepared.collate_fn, _Collator):
        loader = prepared.base_dataloader
        loader.collate_fn = _Collator(loader.collate_fn, partial(_feed, backend, dealt))
        if dealt and processes.count > 1:
            share = DealtStream.like(loader.dataset)
            loader.collate_fn.usp_stream, loader.collate_fn.usp_groups_share = stream, share
            loader.__dict__["dataset"], prepared.__dict__["dataset"] = share, stream
        if isinstance(loader.batch_sampler, BatchSampler):  # `join_uneven_inputs` takes every sampler to have it
            vars(loader.batch_sampler).setdefault("even_batches", accelerator.even_batches)
        if isinstance(loader.dataset, IterableDatasetShard) and loader.batch_size is None:  # it yields whole batches
            loader.dataset.batch_size = 1
        if "rank" in getattr(loader.worker_init_fn, "keywords", ()):  # Trainer seeds its workers by rank
            loader.worker_init_fn = partial(loader.worker_init_fn, rank=0 if dealt else processes.index)
    return prepared


def _feed(backend: Backend, dealt: bool, batches: Iterator[Any], loader: Any) -> Iterator[Any]:
    """A trainer checks its streams itself, and has no use for `shift_labels`."""
    started, groups = False, backend.processes.count
    while True:
        backend.share_generators("a data loader")
        # Workers draw their seeds, and a sampler its order, when the first batch is fetched.
        draws_for_all = dealt and groups > 1 and not (started and loader.num_workers)
        with _random_state_of_rank_zero(backend) if draws_for_all else nullcontext():
            fetched, started = list(islice(batches, 1)), True
        if not backend.in_trainer and isinstance(loader.dataset, IterableDataset):
            backend.check_streams(ended=not fetched)
        if not fetched:
            return
        backend.coming.append(_batch_after(batches))
        short_round = fetched[0].round if isinstance(fetched[0], LastOfRound) else None
        if short_round:
            fetched[0] = fetched[0].item
        if dealt and loader.end_of_dataloader:
            loader.remainder = real_rows(fetched[0], short_round, groups, loader.batch_size is None)
        yield fetched.pop() if backend.in_trainer else add_shift_labels(fetched.pop())


def _batch_after(batches: Any) -> dict[str, Any]:
    """Accelerate has read one batch more than it has yielded, to know the last. Looking at it changes no order."""
    frame = getattr(batches, "gi_frame", None)
    names = dict(frame.f_locals) if frame else {}
    batch = names.get("next_batch")
    return dict(batch) if isinstance(batch, Mapping) and not names["self"].end_of_dataloader else {}


@contextmanager
def _random_state_of_rank_zero(backend: Backend) -> Iterator[None]:
    """Lends it to the other groups, so that all shuffle and augment one stream alike."""
    host = torch.device("cpu")
    own = randomness.get_state(host)
    randomness.set_state(randomness.state_of_first_rank(own, None), host)
    try:
        yield
    finally:
        if backend.processes.index > 0:
            randomness.set_state(own, host)
