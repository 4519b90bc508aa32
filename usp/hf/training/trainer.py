"""Runs `Trainer`, and those built on it, with sharded sequences.

The accelerator counts each sequence-parallel group as one process, and the model's outputs are whole. What is left is
the trainer's own arithmetic with ranks, and streams that end for one group before another.
"""

from collections import deque
from collections.abc import Iterator
from typing import Any

from usp.hf.models.averaging import VisibleGradients
from usp.hf.models.script_code import is_from_script
from usp.hf.models.support import check_model, require_models
from usp.hf.patch import Hook, Overlay, replaced, require
from usp.hf.training import random_states
from usp.hf.training.backend import Backend
from usp.hf.training.processes import current_share
from usp.hf.training.streams import Share
from usp.hf.training.trl_trainers import adapt_trl

_WRAPPED = (
    *("get_batch_samples", "training_step", "evaluation_loop", "prediction_step", "_get_dataloader"),
    *("get_total_train_batch_size", "floating_point_ops", "get_sp_size", "_get_num_items_in_batch"),
)


def adapt(trainer: Any, backend: Backend) -> None:
    require(trainer, *_WRAPPED, "_save_rng_state", "_load_rng_state")
    adapt_trl(trainer, backend)
    random_states.adapt_trainer(trainer, backend.processes)
    for entry, inner in require_models(trainer.model):
        check_model(entry, inner)
    backend.in_trainer, backend.coming = True, deque(maxlen=trainer.args.gradient_accumulation_steps)
    stock = {name: getattr(trainer, name) for name in _WRAPPED}
    stock["on_epoch_end"] = trainer.callback_handler.on_epoch_end
    positions = getattr(trainer.data_collator, "return_position_ids", None)

    def evaluation_loop(*args: Any, **kwargs: Any) -> Any:
        output = stock["evaluation_loop"](*args, **kwargs)
        backend.check_streams(ended=True)
        return output

    def prediction_step(*args: Any, **kwargs: Any) -> Any:
        backend.check_streams(ended=False)
        if (share := current_share()) and (share.last_rows or share.needs_own_mean):
            return among_groups(_predict_as_one_process, trainer, stock["prediction_step"], share, *args, **kwargs)
        return among_groups(stock["prediction_step"], *args, **kwargs)

    def training_step(*args: Any, **kwargs: Any) -> Any:
        with replaced(VisibleGradients, script_runs_between_batches=is_from_script(type(trainer).training_step)):
            return among_groups(stock["training_step"], *args, **kwargs)

    def get_batch_samples(epoch_iterator: Iterator[Any], *args: Any, **kwargs: Any) -> Any:
        return stock["get_batch_samples"](_in_step(epoch_iterator, backend), *args, **kwargs)

    def count_labels(*args: Any, **kwargs: Any) -> Any:
        """Transformers 5.17 would divide the count by the config's sp_size."""
        before, trainer.accelerator = trainer.accelerator, Overlay(trainer.accelerator, parallelism_config=None)
        try:
            return stock["_get_num_items_in_batch"](*args, **kwargs)
        finally:
            trainer.accelerator = before

    def on_epoch_end(*args: Any, **kwargs: Any) -> Any:
        """A group may begin its next epoch alone. Anything else needs the others to have ended theirs too."""
        control = stock["on_epoch_end"](*args, **kwargs)
        if control.should_training_stop or control.should_evaluate or control.should_save or control.should_log:
            backend.check_streams(ended=True)
        return control

    def get_dataloader(*args: Any, **kwargs: Any) -> Any:
        if positions is not None and hasattr(trainer.data_collator, "return_position_ids"):
            trainer.data_collator.return_position_ids = positions  # TRL turns it on for DeepSpeed's back end
        return among_groups(stock["_get_dataloader"], *args, **kwargs)

    def among_groups(method: Any, /, *args: Any, **kwargs: Any) -> Any:
        """For samplers and losses that take the processes from the trainer's arguments."""
        with backend.processes.in_arguments_of(trainer):
            return method(*args, **kwargs)

    trainer.training_step = training_step
    trainer.get_sp_size = lambda: 1  # it stands for DeepSpeed's back end, whose ranks each read a batch
    trainer.evaluation_loop = evaluation_loop
    trainer._get_num_items_in_batch = count_labels
    trainer.prediction_step = prediction_step
    trainer.get_batch_samples = get_batch_samples
    trainer.callback_handler.on_epoch_end = on_epoch_end
    trainer.hyperparameter_search = _refuse_search
    trainer._get_dataloader = get_dataloader
    trainer.get_total_train_batch_size = lambda args: stock["get_total_train_batch_size"](args) // backend.size
    trainer.floating_point_ops = lambda inputs: stock["floating_point_ops"](inputs) / backend.size


def _predict_as_one_process(trainer: Any, step: Hook, share: Share, /, *args: Any, **kwargs: Any) -> Any:
    """In a stream's last round.

    Trainer weighs the loss that it gets by calling `loss.repeat(batch_size)`, and counts on Accelerate to drop the
    copies for rows that the last batch lacks. That cannot be done where groups have different numbers of rows.
    """
    averages = trainer.args.average_tokens_across_devices and not share.needs_own_mean
    with replaced(trainer, args=Overlay(trainer.args, average_tokens_across_devices=averages)):
        loss, *outputs = step(*args, **kwargs)
    if loss is not None and share.last_rows:
        repeat, loss = loss.repeat, loss.detach()
        loss.repeat = lambda rows: repeat(min(rows, share.last_rows))
    return loss, *outputs


def _in_step(batches: Iterator[Any], backend: Backend) -> Iterator[Any]:
    """The batches of one step, each checked before the trainer counts its tokens with the other groups."""
    begun = False
    for batch in batches:
        backend.check_streams(ended=False)
        begun = True
        yield batch
    if begun:  # otherwise the group skips this step, and ends its epoch
        backend.check_streams(ended=True)


def _refuse_search(*args: Any, **kwargs: Any) -> None:
    raise ValueError(
        "hyperparameter_search gives each trial a new Accelerator, which usp has not set up for this trainer: launch "
        "one job for each trial, or search at sp_size=1"
    )
