"""Attention on one device: one file for each back end, and the choice among them."""

from functools import lru_cache

from usp.kernels.base import Kernel, KernelRequirements
from usp.kernels.cpu import CpuFlash
from usp.kernels.cudnn import Cudnn
from usp.kernels.flash2 import Flash2
from usp.kernels.flash4 import Flash4
from usp.kernels.matmul import Matmul
from usp.kernels.tiled import Tiled
from usp.kernels.torch_flash import TorchFlash

# Fastest first. The last takes everything.
KERNELS: dict[str, Kernel] = {
    kernel.name: kernel for kernel in (Flash4(), Cudnn(), Flash2(), TorchFlash(), Matmul(), CpuFlash(), Tiled())
}


@lru_cache(maxsize=256)
def capable_kernels(name: str, requirements: KernelRequirements) -> tuple[Kernel, ...]:
    """The kernel that the user named or, for "auto", all that can serve the call."""
    if name == "auto":
        return tuple(kernel for kernel in KERNELS.values() if not kernel.unsupported_reason(requirements))
    if reason := KERNELS[name].unsupported_reason(requirements):
        capable = capable_kernels("auto", requirements)[0].name
        raise ValueError(f'kernel="{name}" cannot run this call: {reason}. Use kernel="auto", which takes "{capable}".')
    return (KERNELS[name],)


def choose_kernel(capable: tuple[Kernel, ...], tokens: int) -> Kernel:
    best = capable[0]
    return capable[1] if len(capable) > 1 and isinstance(best, Cudnn) and not best.worth_planning(tokens) else best
