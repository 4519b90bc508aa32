"""A checkpoint's files of random state are named for groups, as at `sp_size=1`, so that a job resumes at any size.

Nothing here communicates, since scripts often save on the main process alone.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from transformers.training_args import ParallelMode

from usp.hf.patch import Overlay
from usp.hf.training.processes import Processes

ACCELERATES_FILE, TRAINERS_FILE = "random_states_{}.pkl", "rng_state_{}.pth"


def save_for_accelerate(save: Callable[[Any], Any], folder: Any, processes: Processes) -> Any:
    """`save` takes the number in the file's name. A group's other ranks write copies, for nodes that share no disk."""
    _before_saving(Path(folder), ACCELERATES_FILE, processes)
    return save(_copy_name(processes) if processes.group.rank() else processes.index)


def load_for_accelerate(load: Callable[[Any], Any], folder: Any, processes: Processes) -> Any:
    if _is_named_for_ranks(Path(folder), ACCELERATES_FILE, processes):
        return load(dist.get_rank())
    has_groups_file = Path(folder, ACCELERATES_FILE.format(processes.index)).exists()
    result = load(processes.index if has_groups_file else _copy_name(processes))
    _take_cuda_state_of(processes.index, has_groups_file)
    return result


def adapt_trainer(trainer: Any, processes: Processes) -> None:
    save, load = trainer._save_rng_state, trainer._load_rng_state

    def as_one_process(method: Callable[[str], None], folder: str) -> None:
        mode = ParallelMode.DISTRIBUTED if processes.count > 1 else ParallelMode.NOT_PARALLEL
        with processes.in_arguments_of(trainer):
            trainer.args = Overlay(trainer.args, parallel_mode=mode)  # undone with the rest
            method(folder)

    def save_for_group(folder: str) -> None:
        _before_saving(Path(folder), TRAINERS_FILE, processes)
        if processes.group.rank() == 0:
            as_one_process(save, folder)

    def load_for_group(folder: str | None) -> None:
        if folder is None or _is_named_for_ranks(Path(folder), TRAINERS_FILE, processes):
            return load(folder)
        as_one_process(load, folder)
        _take_cuda_state_of(processes.index, Path(folder, TRAINERS_FILE.format(processes.index)).exists())

    trainer._save_rng_state, trainer._load_rng_state = save_for_group, load_for_group


def _copy_name(processes: Processes) -> str:
    return f"{processes.index}_{processes.group.rank()}"


def _is_named_for_ranks(folder: Path, name: str, processes: Processes) -> bool:
    """As it is in a checkpoint of usp 0.2, and in one of as many processes at `sp_size=1`."""
    return (folder / name.format(max(processes.count, dist.get_rank()))).exists()


def _before_saving(folder: Path, name: str, processes: Processes) -> None:
    """The file lists every GPU's generator, and the rank that loads it may have any of them."""
    if dist.get_rank() >= processes.count:  # it would be left from the checkpoint that this one overwrites
        (folder / name.format(dist.get_rank())).unlink(missing_ok=True)
    if torch.cuda.is_initialized():
        torch.cuda.set_rng_state_all([torch.cuda.get_rng_state()] * torch.cuda.device_count())


def _take_cuda_state_of(process: int, was_loaded: bool) -> None:
    """From the GPU on which that process ran, if it saved at `sp_size=1`."""
    if was_loaded and torch.cuda.is_initialized():
        torch.cuda.set_rng_state(torch.cuda.get_rng_state(process % torch.cuda.device_count()))
