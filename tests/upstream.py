"""The private names of other libraries that usp uses, and their methods that it replaces on an instance or in a module.

The methods that `usp.hf.patch.hook` wraps are read from its registry, and need no entry.
"""

# By `module:object`, its attributes.
ATTRIBUTES = {
    "torch": "_C _assert_async _foreach_copy_ _foreach_norm _foreach_zero_",
    "torch:Tensor": "_backward_hooks _is_view _make_wrapper_subclass _post_accumulate_grad_hooks _version",
    "torch:_C": """_AutoDispatchBelowADInplaceOrView _current_graph_task_id _is_alias_of _is_any_autocast_enabled
        _len_torch_dispatch_stack DisableTorchFunctionSubclass _are_functorch_transforms_active _nn""",
    "torch:ops.aten": """_flash_attention_backward _flash_attention_forward _scaled_dot_product_cudnn_attention
        _scaled_dot_product_cudnn_attention_backward _scaled_dot_product_flash_attention_for_cpu
        _scaled_dot_product_flash_attention_for_cpu_backward _to_copy""",
    "torch.autograd": "_is_checkpoint_valid",
    "torch.autograd:Variable": "_execution_engine",
    "torch.autograd.forward_ad": "_current_level",
    "torch.autograd.profiler": "_is_profiler_enabled",
    "torch.distributed": "_broadcast_coalesced",
    "torch.distributed:ProcessGroup": "_device_types _get_backend",
    "torch.distributed:_Backend.Options": "_timeout",
    "torch.distributed.device_mesh:DeviceMesh": "_flatten",
    "torch.distributed.distributed_c10d": "_get_default_group _process_group_name _world",
    "torch.distributed.distributed_c10d:_world": "pg_names",
    "torch.distributed.fsdp:FSDPModule": "_get_fsdp_state",
    "torch.nn.modules.batchnorm": "_BatchNorm",
    "torch.nn.parallel:DistributedDataParallel": "_active_ddp_module",
    "torch.nn.modules.dropout": "_DropoutNd",
    "torch.testing._internal.distributed": "fake_pg",
    "torch.utils": "_pytree",
    "accelerate:Accelerator": "_prepare_device_mesh is_main_process num_processes parallelism_config process_index",
    "accelerate:ParallelismConfig": "_set_size",
    "accelerate.commands.launch": "_validate_launch_command",
    "accelerate.state:AcceleratorState": "_shared_state",
    "transformers:AutoModelForCausalLM": "_model_mapping",
    "transformers:PreTrainedConfig": "_attn_implementation _experts_implementation",
    "transformers:PreTrainedModel": "_can_set_attn_implementation",
    "transformers:Trainer": """_get_dataloader _get_num_items_in_batch _load_rng_state _save_rng_state
        evaluation_loop floating_point_ops get_batch_samples get_sp_size get_total_train_batch_size
        hyperparameter_search log prediction_step training_step""",
    "transformers:TrainingArguments": "average_tokens_across_devices parallel_mode world_size",
    "transformers.integrations.hub_kernels": "is_torchdynamo_exporting",
    "transformers.trainer_callback:CallbackHandler": "on_epoch_end",
    "transformers.utils.output_capturing": "_active_collector",
    "trl:DPOTrainer": "_precompute_ref_logps",
    "trl:KTOTrainer": "_precompute_ref_logps",
    "trl:DistillationTrainer": "_generate _generate_single_turn",
    "trl:GRPOTrainer": "_tool_call_loop",
    **dict.fromkeys(
        ["trl.trainer.grpo_trainer:GRPOTrainer", "trl.trainer.rloo_trainer:RLOOTrainer"],
        """_calculate_rewards _compute_loss _generate _generate_single_turn _get_per_token_logps_and_entropies
        _prepare_inputs""",
    ),
    "trl.trainer.grpo_trainer": "permute_sequence_dict",
    "trl.trainer.rloo_trainer": "permute_sequence_dict",
    "trl.generation.vllm_generation:VLLMGeneration": "generate sleep sync_weights",
    "peft": "PeftMixedModel PeftModel",
    "diffusers:ModelMixin": "_cp_plan _parallel_config",
    "diffusers.models.attention_dispatch": "_AttentionBackendRegistry",
    "diffusers.models.attention_dispatch:_AttentionBackendRegistry": "_backends",
}

_ONLINE = "_dist _metrics eos_token_ids generation_config use_vllm"
_GROUPED = f"{_ONLINE} _buffered_inputs _last_loaded_step _step reward_funcs"
_SEAMS = {
    "chunk_fwd": "chunk_gated_delta_rule_fwd_h_pre_process compress_h0",
    "chunk_bwd": "chunk_gated_delta_rule_bwd_dhu_pre_process expand_h0",
}
# By module, names in its code: those of instances, and those of modules that need a GPU to import.
IN_CODE = {
    "torch._C": "_cuda_getCurrentRawStream",
    "torch._dynamo.eval_frame": "_orig_mod",
    "torch.distributed.algorithms._checkpoint.checkpoint_wrapper": "_checkpoint_wrapped_module",
    "torch.distributed.fsdp._fully_shard._fsdp_state": "_fsdp_param_group _mp_policy",
    "torch.distributed.tensor._api": "_local_tensor",
    "torch.nn.modules.module": """_forward_hooks _forward_hooks_with_kwargs _forward_pre_hooks
        _forward_pre_hooks_with_kwargs _modules _parameters""",
    "accelerate.accelerator": "_is_accelerate_prepared _original_forward",
    "torch.utils.data.dataloader": "_iterator",
    "accelerate.data_loader": "_non_blocking _update_state_dict adjust_state_dict_for_prefetch state",
    "accelerate.scheduler": "scheduler step",
    "transformers.modeling_utils": "_loss_function",
    "transformers.models.kimi_linear.modeling_kimi_linear": "chunk_kimi_delta_attention",
    "transformers.models.llama4.modeling_llama4": "attn_temperature_tuning",
    "transformers.models.mamba2.modeling_mamba2": "mamba2_chunk_scan mamba2_split_conv1d_scan_combined",
    "transformers.models.mixtral.modeling_mixtral": "load_balancing_loss_func",
    "transformers.models.qwen3_5.modeling_qwen3_5": """apply_mask_to_padding_states causal_conv1d_fn
        torch_chunk_gated_delta_rule""",
    "transformers.trainer": "accelerator args",
    "trl.trainer.distillation_trainer": _ONLINE,
    "trl.trainer.grpo_trainer": f"{_GROUPED} _entropy_bonus_enabled _environment_pool environment_factories",
    "trl.trainer.rloo_trainer": _GROUPED,
    "peft.tuners.tuners_utils": "_active_adapter _disable_adapters",
    "peft.tuners.lora.config": "alora_invocation_tokens velora_config",
    "deepspeed.runtime.zero.partition_parameters": "ds_id ds_shape",
    "deepspeed.utils.z3_leaf_module": "_z3_leaf",
    "diffusers.hooks.hooks": "_diffusers_hook",
    "flash_attn.cute.interface": "_flash_attn_bwd _flash_attn_fwd",
    "flash_attn.flash_attn_interface": """_flash_attn_backward _flash_attn_forward _flash_attn_varlen_backward
        _flash_attn_varlen_forward _wrapped_flash_attn_forward""",
    "liger_kernel.ops.fused_linear_cross_entropy": "_input",
    "liger_kernel.transformers": "_apply_liger_kernel_to_instance",
    **{f"fla.ops.{rule}.{file}": names for rule in ("gated_delta_rule", "kda") for file, names in _SEAMS.items()},
}

# For the modules of libraries that the tests do not need, the distribution that holds them.
OPTIONAL = {
    "flash_attn.cute": "flash-attn-4",
    "flash_attn.flash_attn_interface": "flash-attn",
    "liger_kernel": "liger-kernel",
    "fla": "fla-core",
}

# What looks like the above in usp's source, and is Python's or usp's own.
NOT_UPSTREAM = """_asdict _fields _getframe _option_string_actions _replace first_rank_is_alone media_pass position_ids
    script_runs_between_batches usp_statistics"""
