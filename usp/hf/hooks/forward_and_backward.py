"""What happens around a forward or backward pass that a script or trainer starts."""

import sys
from functools import partial
from typing import Any

from usp.hf.hooks.active_backend import ACCELERATOR, sharding_backend
from usp.hf.patch import Hook, hook


@hook(ACCELERATOR, "Accelerator.backward")
def _around_backward(stock: Hook, accelerator: Any, *args: Any, **kwargs: Any) -> Any:
    if (backend := sharding_backend(accelerator)) is None:
        return stock(accelerator, *args, **kwargs)
    return backend.backward(partial(stock, accelerator, *args, **kwargs))


@hook("torch.autograd", "_engine_run_backward")
def _watch_backward(stock: Hook, outputs: Any, *args: Any, **kwargs: Any) -> Any:
    """`Tensor.backward`, `torch.autograd.backward` and `torch.autograd.grad` all end here."""
    if step_check := sys.modules.get("usp.hf.models.step_check"):
        step_check.note_recomputed_tensors(outputs)
    try:
        return stock(outputs, *args, **kwargs)
    except Exception as error:
        if lone_failure := sys.modules.get("usp.distributed.lone_failure"):  # or no model has been sharded
            lone_failure.end_job_if_backward_failed_alone(outputs, error)
        raise


@hook("transformers.trainer", "Trainer.prediction_step")
def _skip_logits(
    stock: Hook, trainer: Any, model: Any, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any
) -> Any:
    """A model under `reduce_memory` builds its logits in evaluation only if the trainer is going to read them."""
    settings = next((vars(part)["usp_memory"] for part in model.modules() if "usp_memory" in vars(part)), None)
    if settings is None:
        return stock(trainer, model, inputs, prediction_loss_only, *args, **kwargs)
    settings.loss_only = prediction_loss_only
    try:
        return stock(trainer, model, inputs, prediction_loss_only, *args, **kwargs)
    finally:
        settings.loss_only = False


@hook("transformers.modeling_utils", "PreTrainedModel.loss_function")
def _ignore_loaders_labels(stock: Hook, model: Any) -> Any:
    """For a model that was not prepared, such as a teacher, or whose hooks a call of `forward` has gone round."""
    loss_function, labels = stock(model), sys.modules.get("usp.hf.models.loader_labels")
    if labels is None or not labels.LoaderShiftLabels.in_use:
        return loss_function
    return partial(labels.loss_without_loaders_labels, loss_function)
