"""A cluster's parts: its devices, their kernels' speeds, and its links."""

import math
from dataclasses import dataclass, fields
from typing import get_args

from usp.schedule.attention import PIPELINE_LIMITS
from usp.schedule.kernel_calls import KernelCapabilities

# Those of `usp.kernels`, which cannot be imported without torch.
CAPABILITIES = {
    "flash4": KernelCapabilities(),
    "cudnn": KernelCapabilities(packed=False, squares=True, align=128),
    "flash2": KernelCapabilities(),
    "torch_flash": KernelCapabilities(),
    "matmul": KernelCapabilities(),
    "cpu_flash": KernelCapabilities(packed=False, squares=True),
    "tiled": KernelCapabilities(packed=False),
}


@dataclass(frozen=True)
class Figures:
    """Checks its fields against their types. Numbers are positive."""

    def __post_init__(self) -> None:
        for field in fields(self):
            value, kind = getattr(self, field.name), field.type
            if kind in (int, float):
                if isinstance(value, bool) or not isinstance(value, int | kind) or not 0 < value < math.inf:
                    raise ValueError(f"{field.name} must be a positive {'whole ' * (kind is int)}number, not {value!r}")
            elif isinstance(kind, type) and not get_args(kind) and not isinstance(value, kind):
                raise ValueError(f"{field.name} must be a {kind.__name__}, not {value!r}")


@dataclass(frozen=True)
class Speed(Figures):
    """An attention kernel. Backward counts as 2.5 times the forward's operations."""

    kernel: str
    forward_tflops: float  # on long rows
    backward_tflops: float
    edge_keys: float  # a row's fixed cost, as the number of keys that take as long

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.kernel not in CAPABILITIES:
            raise ValueError(f"kernel must be one of {', '.join(CAPABILITIES)}, not {self.kernel!r}")


@dataclass(frozen=True)
class Device(Figures):
    """What one rank computes on."""

    name: str
    type: str
    itemsize: int  # of the dtype that the speeds are for
    processors: int  # the tiles that it works on at once
    memory_gb: float
    memory_gb_per_s: float  # read and written
    launch_us: float  # the host's time to start a kernel
    dense: Speed
    packed: Speed
    windowed: Speed

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.type not in PIPELINE_LIMITS:
            raise ValueError(f"type must be one of {', '.join(PIPELINE_LIMITS)}, not {self.type!r}")


@dataclass(frozen=True)
class Link(Figures):
    """The way in and out of each block of `ranks` consecutive ranks, which they share."""

    name: str
    ranks: int
    gb_per_s: float  # each way
    latency_us: float
