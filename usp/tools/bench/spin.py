"""A kernel that holds some of a GPU's multiprocessors for a given time."""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import globaltimer


def spin(seconds: float, multiprocessors: int, stream: torch.cuda.Stream) -> None:
    _compiled()[multiprocessors, 1, 1](round(1e9 * seconds), stream=stream.cuda_stream)


@cache
def _compiled() -> Any:
    """With as many threads as NCCL's, so that no attention or matrix kernel fits beside it."""
    return _spin[(1,)](0, num_warps=16)


@triton.jit(do_not_specialize=["nanoseconds"])
def _spin(nanoseconds: tl.int64) -> None:
    now = globaltimer()
    end = now + nanoseconds
    while now < end:
        now = globaltimer()
