"""Keeps Liger's kernels from compiling again when a rank has a new number of tokens."""

import os
import sys
from typing import Any

import torch

# Triton compiles a variant for each of these that is 1, or a multiple of 16, or neither. They count rows, or point into
# a vector with one number for each row.
CHANGING_ARGUMENTS = {
    "liger_kernel.ops.rms_norm": ("n_rows", "rows_per_program"),
    "liger_kernel.ops.rope": ("sl", "dim1"),
    "liger_kernel.ops.cross_entropy": (
        *("n_non_ignore", "sum_non_ignore_weight"),
        *("Y_ptr", "loss_ptr", "z_loss_ptr", "token_accuracy_ptr", "predicted_tokens_ptr"),
    ),
}
_done: set[str] = set()


def choose_triton_rope() -> None:
    """Beside FlashAttention-4's CuTe DSL, Liger picks a RoPE kernel that compiles anew for each number of tokens.

    A rank has a new number in most steps. Liger's Triton kernel compiles once, and is about as fast on Hopper.
    """
    if torch.version.cuda and not any(name.startswith("LIGER_KERNEL_") for name in os.environ):
        os.environ["LIGER_KERNEL_IMPL_ROPE"] = "nvidia-triton"


def compile_once_for_all_lengths() -> None:
    """For the modules that have been imported by now, which a script may do after it has prepared its model."""
    for name in CHANGING_ARGUMENTS.keys() - _done:
        if module := sys.modules.get(name):
            _done.add(name)
            for kernel in vars(module).values():
                if type(kernel).__name__ == "JITFunction" and hasattr(kernel, "device_caches"):
                    _leave_unspecialized(kernel, CHANGING_ARGUMENTS[name])


def _leave_unspecialized(kernel: Any, names: tuple[str, ...]) -> None:
    for parameter in kernel.params:
        if parameter.name in names and not (parameter.is_constexpr or parameter.do_not_specialize):
            parameter.do_not_specialize = True
            kernel.device_caches.clear()  # which hold the function that reads a launch's arguments
