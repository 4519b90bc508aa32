"""Makes usp a back end of Accelerate, which has no extension point for one, and so of Trainer.

DDP, FSDP2 and ZeRO see dp × sp ordinary data-parallel ranks that average their gradients.
"""

import os
from typing import Any

from usp.hf.config import USPConfig
from usp.hf.hooks.active_backend import ACCELERATOR, CONFIG, current_processes, is_usp, sharding_backend
from usp.hf.patch import Hook, hook, require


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


@hook(ACCELERATOR, "Accelerator._prepare_deepspeed")
def _hide_from_deepspeed(stock: Hook, accelerator: Any, *args: Any) -> Any:
    if (backend := sharding_backend(accelerator)) is None:
        return stock(accelerator, *args)
    with backend.hidden_from_deepspeed(args):
        return stock(accelerator, *args)


@hook("transformers.trainer", "Trainer.__init__")
def _adapt_trainer(stock: Hook, trainer: Any, *args: Any, **kwargs: Any) -> None:
    stock(trainer, *args, **kwargs)
    if backend := sharding_backend(trainer.accelerator):
        from usp.hf.training.trainer import adapt

        adapt(trainer, backend)
