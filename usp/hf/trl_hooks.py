"""The functions of TRL's post-training trainers that usp wraps. Each calls straight through for other back ends."""

import os
import sys
from functools import partial
from typing import Any

from usp.hf.hooks import current_processes, is_usp, sharding_backend
from usp.hf.patch import Hook, Overlay, hook, replaced


def _sp_size(arguments: Any) -> int:
    """Of the accelerator that a trainer will make from these arguments, if its back end is usp."""
    config = arguments.parallelism_config
    if config is None and os.environ.get("PARALLELISM_CONFIG_SP_BACKEND") == "usp":
        return int(os.environ.get("PARALLELISM_CONFIG_SP_SIZE", "1"))
    return config.sp_size if is_usp(config) else 1


def _lift_refusal(stock: Hook, arguments: Any) -> None:
    """TRL refuses sequence parallelism, and sizes a generation batch by `world_size`."""
    if (size := _sp_size(arguments)) == 1:
        return stock(arguments)
    arguments.usp_sp_size = size
    try:
        with replaced(arguments, parallelism_config=None):
            stock(arguments)
    finally:
        del arguments.usp_sp_size


def _count_groups_for_trl(stock: Hook, arguments: Any) -> int:
    """Transformers' own part of `__post_init__` sizes DeepSpeed, for real ranks."""
    size = vars(arguments).get("usp_sp_size")
    is_trl = size and sys._getframe(2).f_globals.get("__name__", "").startswith("trl.")
    return max(1, stock(arguments) // size) if is_trl else stock(arguments)


def _share_rollouts(stock: Hook, trainer: Any, *args: Any, **kwargs: Any) -> None:
    stock(trainer, *args, **kwargs)
    if backend := sharding_backend(trainer.accelerator):
        from usp.hf.training.rollouts import share_rollouts

        share_rollouts(trainer, backend)
    if getattr(vars(trainer.accelerator).get("usp_backend"), "shares_prefixes", False):
        from usp.hf.training.prompt_groups import keep_prompts_together

        keep_prompts_together(trainer)


def _shard_frozen_model(stock: Hook, model: Any, accelerator: Any, *args: Any, **kwargs: Any) -> Any:
    """TRL wraps a reference, teacher or reward model for FSDP2 and DeepSpeed without the accelerator's `prepare`."""
    if backend := vars(accelerator).get("usp_backend"):
        backend.prepare_model(model)
    return stock(model, accelerator, *args, **kwargs)


def _from_groups(method: str, stock: Hook, data: Any) -> Any:
    """For the gathers that TRL makes without an accelerator."""
    processes = current_processes()
    return getattr(processes, method)(data) if processes else stock(data)


for _name in ("GRPO", "RLOO", "Distillation"):
    _module = f"trl.trainer.{_name.lower()}"
    hook(f"{_module}_config", f"{_name}Config.__post_init__")(_lift_refusal)
    hook(f"{_module}_config", f"{_name}Config.world_size")(_count_groups_for_trl)
    hook(f"{_module}_trainer", f"{_name}Trainer.__init__")(_share_rollouts)
for _name in ("dpo", "kto", "grpo", "rloo", "distillation"):
    _fsdp = "prepare_fsdp_teacher" if _name == "distillation" else "prepare_fsdp"
    hook(f"trl.trainer.{_name}_trainer", "prepare_deepspeed", _fsdp, optional=True)(_shard_frozen_model)
for _name in ("grpo_trainer", "rloo_trainer"):
    hook(f"trl.trainer.{_name}", "gather")(partial(_from_groups, "gather"))
for _name in ("grpo_trainer", "rloo_trainer", "distillation_trainer", "callbacks"):
    hook(f"trl.trainer.{_name}", "gather_object")(partial(_from_groups, "gather_object"))


@hook("trl.generation.vllm_generation", "VLLMGeneration.__init__")
def _count_ranks_for_vllm(stock: Hook, vllm: Any, model: Any, accelerator: Any, *args: Any, **kwargs: Any) -> None:
    if sharding_backend(accelerator):
        state = accelerator.state
        accelerator = Overlay(accelerator, num_processes=state.num_processes, process_index=state.process_index)
    stock(vllm, model, accelerator, *args, **kwargs)
