"""The methods of other libraries that usp wraps, but for `trl_hooks`. Each passes other back ends through.

Accelerate has no extension point for a back end. With these hooks, the ranks of a sequence-parallel group read one
batch, and DDP, FSDP2 and ZeRO see dp × sp ordinary data-parallel ranks that average their gradients.
"""

import os
import sys
from functools import partial
from itertools import count
from typing import Any

from usp.hf.config import USPConfig
from usp.hf.patch import Hook, Overlay, hook, require
from usp.hf.patch import install as install

CONFIG, ACCELERATOR = "accelerate.parallelism_config", "accelerate.accelerator"


def is_usp(config: Any) -> bool:
    return getattr(config, "sp_backend", None) == "usp"


def sharding_backend(accelerator: Any) -> Any:
    """The accelerator's `Backend`, if it shards sequences."""
    backend = vars(accelerator).get("usp_backend")
    return backend if backend and backend.size > 1 else None


@hook(CONFIG, "ParallelismConfig.__post_init__")
def _accept_backend(stock: Hook, config: Any) -> None:
    handler = config.sp_handler
    if (config.sp_backend or os.environ.get("PARALLELISM_CONFIG_SP_BACKEND")) != "usp":
        if isinstance(handler, USPConfig):
            raise ValueError('sp_handler is a USPConfig, which only usp reads: pass sp_backend="usp" too')
        return stock(config)
    from usp.hf.training.backend import check_config

    require()
    # Stock code fills in and checks the sizes. It makes a handler only where it finds none.
    config.sp_backend, config.sp_handler = "deepspeed", USPConfig()
    stock(config)
    config.sp_backend, config.sp_handler = "usp", check_config(config, handler)


@hook(CONFIG, "ParallelismConfig.dp_shard_cp_dim_names", "ParallelismConfig.dp_cp_dim_names")
def _shard_and_average_over_sp(stock: Hook, config: Any) -> list[str]:
    return stock(config) + (["sp"] if is_usp(config) and config.sp_enabled else [])


@hook(CONFIG, "ParallelismConfig.build_device_mesh")
def _check_sizes_first(stock: Hook, config: Any, *args: Any, **kwargs: Any) -> Any:
    if is_usp(config):
        from usp.hf.training.backend import check_sizes

        check_sizes(config)
    return stock(config, *args, **kwargs)


@hook(CONFIG, "ParallelismConfig._validate_accelerator")
def _allow_cpu_and_fsdp(stock: Hook, config: Any, accelerator: Any) -> None:
    if is_usp(config) and config.total_size == 1:
        # Nothing is parallel beyond what Accelerate does by itself, for which it needs no mesh.
        config._set_size("dp_shard" if accelerator.is_fsdp2 else "dp_replicate", accelerator.num_processes)
    elif not (is_usp(config) and (config.sp_enabled or accelerator.distributed_type == "MULTI_CPU")):
        stock(config, accelerator)


@hook(ACCELERATOR, "Accelerator.__init__")
def _start_backend(stock: Hook, accelerator: Any, *args: Any, **kwargs: Any) -> None:
    if kwargs.get("parallelism_config") is None and os.environ.get("PARALLELISM_CONFIG_SP_BACKEND") == "usp":
        from accelerate import ParallelismConfig

        kwargs["parallelism_config"] = ParallelismConfig()
    stock(accelerator, *args, **kwargs)
    config = kwargs.get("parallelism_config") or accelerator.parallelism_config
    if processes := current_processes():
        type(processes).current = processes if is_usp(accelerator.parallelism_config) else None
    if is_usp(config) or is_usp(accelerator.parallelism_config):
        from usp.hf.training.backend import Backend, check_running

        check_running(config, accelerator.parallelism_config)
        if is_usp(config):
            accelerator.usp_backend = Backend(accelerator, config)


@hook(ACCELERATOR, "Accelerator.prepare")
def _prepare_models_first(stock: Hook, accelerator: Any, *args: Any, **kwargs: Any) -> Any:
    if backend := vars(accelerator).get("usp_backend"):
        backend.prepare_models([model for model in args if hasattr(model, "named_modules")])
    return stock(accelerator, *args, **kwargs)


@hook(ACCELERATOR, "Accelerator.prepare_model")
def _prepare_model(
    stock: Hook, accelerator: Any, model: Any, device_placement: Any = None, evaluation_mode: bool = False
) -> Any:
    if backend := vars(accelerator).get("usp_backend"):
        backend.prepare_model(model)
        backend.allow_training(model, evaluation_mode)
    return stock(accelerator, model, device_placement, evaluation_mode)


@hook(ACCELERATOR, "Accelerator.backward")
def _around_backward(stock: Hook, accelerator: Any, *args: Any, **kwargs: Any) -> Any:
    if (backend := sharding_backend(accelerator)) is None:
        return stock(accelerator, *args, **kwargs)
    return backend.backward(partial(stock, accelerator, *args, **kwargs))


@hook("torch.autograd", "_engine_run_backward")
def _fail_together_in_backward(stock: Hook, outputs: Any, *args: Any, **kwargs: Any) -> Any:
    """`Tensor.backward`, `torch.autograd.backward` and `torch.autograd.grad` all end here."""
    try:
        return stock(outputs, *args, **kwargs)
    except Exception as error:
        if lone_failure := sys.modules.get("usp.distributed.lone_failure"):  # or no model has been sharded
            lone_failure.end_job_if_backward_failed_alone(outputs, error)
        raise


@hook(ACCELERATOR, "Accelerator._prepare_deepspeed")
def _hide_from_deepspeed(stock: Hook, accelerator: Any, *args: Any) -> Any:
    if (backend := sharding_backend(accelerator)) is None:
        return stock(accelerator, *args)
    with backend.hidden_from_deepspeed(args):
        return stock(accelerator, *args)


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


def current_processes() -> Any:
    module = sys.modules.get("usp.hf.training.processes")
    return module and module.Processes.current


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


@hook("transformers.trainer", "Trainer.__init__")
def _adapt_trainer(stock: Hook, trainer: Any, *args: Any, **kwargs: Any) -> None:
    stock(trainer, *args, **kwargs)
    if backend := sharding_backend(trainer.accelerator):
        from usp.hf.training.trainer import adapt

        adapt(trainer, backend)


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


def _on_sharded_outputs(module: str, function: str, rule: str, *options: Any) -> None:
    """Routes a custom autograd function to its rule in `usp.hf.outputs.fused`, if it is given a sharded output."""

    @hook(module, f"{function}.apply", optional=True)
    def apply(stock: Any, *args: Any, **kwargs: Any) -> Any:
        if not any(type(x).__name__ == "ShardedTensor" for x in args) or kwargs:
            return stock(*args, **kwargs)
        from usp.hf.outputs import fused

        return getattr(fused, rule)(stock.__self__, stock, args, *options)


_on_sharded_outputs("deepspeed.runtime.zero.linear", "LinearFunctionForZeroStage3", "each_token", ("input",))
_on_sharded_outputs("liger_kernel.ops.cross_entropy", "LigerCrossEntropyFunction", "liger_cross_entropy")
_on_sharded_outputs(
    "liger_kernel.ops.fused_linear_cross_entropy", "LigerFusedLinearCrossEntropyFunction", "liger_cross_entropy"
)
_on_sharded_outputs(
    "trl.kernels.chunked_logprob",
    "ChunkedLogProbFunction",
    "each_token",
    ("hidden", "targets", "support_ids", "score_ids"),
)
_on_sharded_outputs(
    "trl.kernels.logprob_entropy", "_LogProbEntropyFunction", "each_token", ("logits", "index", "row_mask")
)
_on_sharded_outputs(
    "trl.kernels.chunked_divergence",
    "ChunkedDivergenceFunction",
    "each_token",
    ("student_hidden", "teacher_hidden"),
    ("teacher_weight", "teacher_bias"),
)
