"""Has Accelerate's loaders, counts, gathers, schedules and random states treat a group as one process."""

import sys
from functools import partial
from itertools import count
from typing import Any

from usp.hf.hooks.active_backend import ACCELERATOR, current_processes, is_usp, sharding_backend
from usp.hf.patch import Hook, Overlay, hook


@hook(ACCELERATOR, "Accelerator.prepare_data_loader")
def _one_batch_a_group(stock: Hook, accelerator: Any, *args: Any, **kwargs: Any) -> Any:
    if (backend := sharding_backend(accelerator)) is None:
        return stock(accelerator, *args, **kwargs)
    from usp.hf.training.loader import prepare_loader

    return prepare_loader(stock, backend, *args, **kwargs)


@hook("accelerate.data_loader", "DataLoaderShard.__iter__", "DataLoaderDispatcher.__iter__")
def _feed_the_group(stock: Hook, loader: Any) -> Any:
    if (backend := getattr(loader.collate_fn, "usp_backend", None)) is None:
        return stock(loader)
    from usp.hf.training.loader import feed

    return feed(stock, backend, loader)


@hook("accelerate.data_loader", "DataLoaderDispatcher.__len__")
def _count_rounds_of_groups(stock: Hook, loader: Any) -> int:
    if (backend := getattr(loader.collate_fn, "usp_backend", None)) is None:
        return stock(loader)
    return stock(Overlay(loader, state=Overlay(loader.state, num_processes=backend.processes.count)))


def _groups_as_processes(accelerator: Any) -> Any:
    """The accelerator's `Processes`, unless Accelerate's own code called the hook that asks.

    That code sizes DeepSpeed, names each rank's files and spreads a trigger, from many places and for real ranks.
    """
    backend = sharding_backend(accelerator)
    caller = backend and sys._getframe(3).f_globals.get("__name__", "")  # above this: the hook, and `patch._through`
    return backend.processes if backend and not caller.startswith("accelerate.") else None


@hook(ACCELERATOR, "Accelerator.num_processes")
def _count_groups(stock: Hook, accelerator: Any) -> int:
    processes = _groups_as_processes(accelerator)
    return processes.count if processes else stock(accelerator)


@hook(ACCELERATOR, "Accelerator.process_index")
def _number_groups(stock: Hook, accelerator: Any) -> int:
    processes = _groups_as_processes(accelerator)
    return processes.index if processes else stock(accelerator)


@hook(ACCELERATOR, "Accelerator.reduce")
def _reduce_over_groups(stock: Hook, accelerator: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    processes = _groups_as_processes(accelerator)
    return processes.reduce(tensor, *args, **kwargs) if processes else stock(accelerator, tensor, *args, **kwargs)


@hook(ACCELERATOR, "Accelerator.gather")
def _gather_from_groups(stock: Hook, accelerator: Any, tensor: Any) -> Any:
    backend = sharding_backend(accelerator)
    return backend.processes.gather(tensor) if backend else stock(accelerator, tensor)


@hook(ACCELERATOR, "Accelerator.gather_for_metrics")
def _count_samples_once(stock: Hook, accelerator: Any, *args: Any, **kwargs: Any) -> Any:
    if (backend := sharding_backend(accelerator)) is None:
        return stock(accelerator, *args, **kwargs)
    return backend.processes.gather_for_metrics(partial(stock, accelerator), *args, **kwargs)


@hook(ACCELERATOR, "Accelerator.split_between_processes")
def _split_between_groups(stock: Hook, accelerator: Any, *args: Any, **kwargs: Any) -> Any:
    if (backend := sharding_backend(accelerator)) is None:
        return stock(accelerator, *args, **kwargs)
    from accelerate import PartialState

    groups = Overlay(PartialState(), num_processes=backend.processes.count, process_index=backend.processes.index)
    return PartialState.split_between_processes(groups, *args, **kwargs)


@hook("accelerate.state", "PartialState.split_between_processes")
def _note_who_splits(stock: Hook, state: Any, *args: Any, **kwargs: Any) -> Any:
    if processes := current_processes():
        processes.has_split_work = isinstance(state, Overlay)
    return stock(state, *args, **kwargs)


@hook("accelerate.utils.operations", "_gpu_gather_object")
def _gather_what_groups_split(stock: Hook, items: Any) -> Any:
    """A script's `gather_object` has no accelerator to ask whether it means groups, so it follows the last split."""
    if (processes := current_processes()) and processes.has_split_work:
        from usp.hf.models.script_code import is_library

        caller = sys._getframe(3).f_globals.get("__name__", "")  # above this: `patch._through` and `gather_object`
        items = items if is_library(caller) else processes.once_for_each_group(items)
    return stock(items)


def _with_groups_random_state(method: str, stock: Hook, folder: Any, *args: Any, **kwargs: Any) -> Any:
    """Accelerate's two functions take the process's number, their sixth argument, only to name that file."""
    if not (processes := current_processes()):
        return stock(folder, *args, **kwargs)
    from usp.hf.training import random_states

    def with_number(number: Any) -> Any:
        return stock(folder, *args[:4], number, *args[5:], **kwargs)

    return getattr(random_states, method)(with_number, folder, processes)


hook(ACCELERATOR, "save_accelerator_state")(partial(_with_groups_random_state, "save_for_accelerate"))
hook(ACCELERATOR, "load_accelerator_state")(partial(_with_groups_random_state, "load_for_accelerate"))


@hook(ACCELERATOR, "Accelerator.wait_for_everyone")
def _meet_before_waiting(stock: Hook, accelerator: Any) -> None:
    if backend := sharding_backend(accelerator):
        backend.processes.meet("wait_for_everyone")
    stock(accelerator)


@hook("accelerate.scheduler", "AcceleratedScheduler.step")
def _step_once_a_group(stock: Hook, wrapper: Any, *args: Any, **kwargs: Any) -> None:
    """Accelerate steps the schedule once for each process, since it takes each to have read a batch of its own."""
    from accelerate.state import AcceleratorState

    config = AcceleratorState._shared_state.get("parallelism_config")
    if not is_usp(config) or wrapper.split_batches or not wrapper.step_with_optimizer:
        return stock(wrapper, *args, **kwargs)
    calls = count()

    def step(*args: Any, **kwargs: Any) -> None:
        if next(calls) % config.sp_size == 0:
            wrapper.scheduler.step(*args, **kwargs)

    stock(Overlay(wrapper, scheduler=Overlay(wrapper.scheduler, step=step)), *args, **kwargs)
