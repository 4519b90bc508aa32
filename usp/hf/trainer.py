"""Runs `Trainer` and TRL's `SFTTrainer` with sharded sequences.

The trainer keeps whole batches, and counts each sequence-parallel group as one process. The model shards the batch
and returns the group's loss. So every count, loss and metric goes through the same arithmetic as at `sp_size=1`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from usp.hf.backend import Backend
from usp.hf.model import Whole
from usp.hf.patch import Hook, View, require
from usp.hf.support import check_model, find_model

_KNOWN_LOSSES = ("transformers.trainer", "trl.trainer.sft_trainer")
# The methods that count processes or gather from them, themselves or through those that they call.
_COUNTING = ("get_batch_samples", "training_step", "evaluation_loop", "_track_num_input_tokens", "get_sp_size")
_OTHERS = ("_prepare_inputs", "prediction_step", "_get_dataloader", "get_total_train_batch_size", "floating_point_ops")


def adapt(trainer: Any, backend: Backend) -> None:
    require(trainer, *_COUNTING, *_OTHERS, "compute_loss_func", "label_smoother", "neftune_noise_alpha")
    _check_loss(trainer)
    check_model(*find_model(trainer.model))
    backend.whole_batches = True
    stock = {name: getattr(trainer, name) for name in (*_COUNTING, *_OTHERS)}
    stock["on_epoch_end"] = trainer.callback_handler.on_epoch_end
    wants_logits = False
    positions = getattr(trainer.data_collator, "return_position_ids", None)

    def as_groups(method: Hook, /, *args: Any, **kwargs: Any) -> Any:
        _check_loss(trainer)
        before, trainer.accelerator = trainer.accelerator, backend.data_parallel_view()
        try:
            return method(*args, **kwargs)
        finally:
            trainer.accelerator = before

    def evaluation_loop(loader: Any, description: str, prediction_loss_only: Any = None, *args: Any, **kw: Any) -> Any:
        nonlocal wants_logits
        wants_logits = not (trainer.args.prediction_loss_only if prediction_loss_only is None else prediction_loss_only)
        try:
            output = as_groups(stock["evaluation_loop"], loader, description, prediction_loss_only, *args, **kw)
        finally:
            wants_logits = False
        backend.check_streams(ended=True)
        return output

    def prediction_step(*args: Any, **kwargs: Any) -> Any:
        backend.check_streams(ended=False)
        return stock["prediction_step"](*args, **kwargs)

    def get_batch_samples(epoch_iterator: Iterator[Any], *args: Any, **kwargs: Any) -> Any:
        return as_groups(stock["get_batch_samples"], _in_step(epoch_iterator, backend), *args, **kwargs)

    def on_epoch_end(*args: Any, **kwargs: Any) -> Any:
        """A group may begin its next epoch alone. Anything else needs the others to have ended theirs too."""
        control = stock["on_epoch_end"](*args, **kwargs)
        if control.should_training_stop or control.should_evaluate or control.should_save or control.should_log:
            backend.check_streams(ended=True)
        return control

    def training_step(model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        with _noise_of_whole_rows(trainer, inputs):
            return as_groups(stock["training_step"], model, inputs, *args, **kwargs)

    def prepare_inputs(inputs: Any) -> Any:
        return {**stock["_prepare_inputs"](inputs), "usp_shard": Whole(backend.current_attention(), wants_logits)}

    def get_dataloader(*args: Any, **kwargs: Any) -> Any:
        if positions is not None and hasattr(trainer.data_collator, "return_position_ids"):
            trainer.data_collator.return_position_ids = positions  # TRL turns it on for DeepSpeed's back end
        # A sampler that splits the data by itself takes the processes from the arguments.
        before = trainer.args
        trainer.args = View(before, world_size=backend.dp_size, process_index=backend.dp_rank)
        try:
            return stock["_get_dataloader"](*args, **kwargs)
        finally:
            trainer.args = before

    for name in _COUNTING:
        setattr(trainer, name, partial(as_groups, stock[name]))
    trainer.evaluation_loop = evaluation_loop
    trainer.prediction_step = prediction_step
    trainer.get_batch_samples = get_batch_samples
    trainer.callback_handler.on_epoch_end = on_epoch_end
    trainer.training_step = training_step
    trainer.hyperparameter_search = _refuse_search
    trainer._prepare_inputs = prepare_inputs
    trainer._get_dataloader = get_dataloader
    trainer.get_total_train_batch_size = lambda args: stock["get_total_train_batch_size"](args) // backend.size
    trainer.floating_point_ops = lambda inputs: stock["floating_point_ops"](inputs) / backend.size


def _in_step(batches: Iterator[Any], backend: Backend) -> Iterator[Any]:
    """The batches of one step, each checked before the trainer counts its tokens with the other groups."""
    begun = False
    for batch in batches:
        backend.check_streams(ended=False)
        begun = True
        yield batch
    if begun:  # otherwise the group skips this step, and ends its epoch
        backend.check_streams(ended=True)


@contextmanager
def _noise_of_whole_rows(trainer: Any, inputs: Any) -> Iterator[None]:
    """NEFTune divides its noise by the root of the length that the embedding sees, which is that of a shard."""
    if (alpha := trainer.neftune_noise_alpha) is None:
        yield
        return

    def rescale(embedding: Any, args: tuple[Any, ...]) -> None:
        embedding.neftune_noise_alpha = alpha * (args[0].shape[1] / inputs["input_ids"].shape[1]) ** 0.5

    with find_model(trainer.model)[1].get_input_embeddings().register_forward_pre_hook(rescale):
        yield


def _refuse_search(*args: Any, **kwargs: Any) -> None:
    raise ValueError(
        "hyperparameter_search gives each trial a new Accelerator, which usp has not set up for this trainer: launch "
        "one job for each trial, or search at sp_size=1"
    )


def _check_loss(trainer: Any) -> None:
    name = type(trainer).__name__
    if trainer.compute_loss_func is not None or trainer.label_smoother is not None:
        raise ValueError(
            "compute_loss_func and label_smoothing_factor need the logits of whole rows, and each rank has a shard of "
            "them: leave them out, or train at sp_size=1"
        )
    if trainer.compute_loss.__module__ not in _KNOWN_LOSSES and not getattr(trainer, "usp_uses_model_loss", False):
        raise ValueError(
            f"{name} has its own compute_loss, and each rank has only a shard of the logits. usp supports Trainer and "
            f"SFTTrainer. If it reads nothing but the model's loss, set {name}.usp_uses_model_loss = True"
        )
