"""Checksums of a batch's tensors, which are equal on every device."""

from functools import cache
from hashlib import blake2b

import numpy as np
import torch
from torch import Tensor

RUN = 4096  # elements


def fingerprint(*tensors: Tensor | None) -> str:
    """Shape and checksum, for comparing tensors without sending or keeping them."""
    checksum, shape = blake2b(digest_size=16), []
    for tensor in tensors:
        if tensor is not None:
            shape = list(tensor.shape)
            checksum.update(repr(shape).encode())
            checksum.update(_condensed(tensor.detach().flatten()).cpu().contiguous().view(torch.uint8).numpy().data)
    return f"shape {shape}, checksum {checksum.hexdigest()}"


def _condensed(x: Tensor) -> Tensor:
    """Each run of integers as one sum with random weights, modulo 2**64, so that little has to leave the device."""
    if x.is_floating_point() or len(x) < RUN:
        return x
    x, weights = x.long(), _weights(x.device)
    runs = x[: len(x) // RUN * RUN].reshape(-1, RUN)
    sums = runs @ weights if x.is_cpu else (runs * weights).sum(1)  # only the CPU multiplies integer matrices
    return torch.cat([sums, x[runs.numel() :]])


@cache
def _weights(device: torch.device) -> Tensor:
    return torch.from_numpy(np.random.PCG64(0).random_raw(RUN).view(np.int64) | 1).to(device)
