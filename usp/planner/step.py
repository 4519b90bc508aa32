"""The predicted time of a training step's forward and backward, on one group."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from usp.layout import Grid
from usp.layout.placement import Piece
from usp.planner.cluster import Cluster
from usp.planner.costs import pair_flops
from usp.planner.hardware import Device
from usp.planner.price import Pricing
from usp.planner.workload import Workload
from usp.schedule.mask import Mask

# What every rank's host does for a batch, in seconds. From benchmarks/wide_host.py.
WAITED_TOKEN = 5e-9
AHEAD_TOKEN, AHEAD_DOCUMENT, AHEAD_RING_RANK = 15e-9, 14e-6, 400e-6
QUEUED_SHARE = 0.25  # of a step, which the GPU is assumed to have before it when the host begins the next batch


class StepTime(NamedTuple):
    """Seconds, on the slowest rank."""

    attention: float
    matmuls: float
    host: float
    device_bytes: int  # of one layer's attention, and NCCL's buffers

    @property
    def total(self) -> float:
        return self.attention + self.matmuls + self.host


@dataclass(frozen=True)
class Model:
    layers: tuple[tuple[Mask, int], ...]  # each mask, and the number of layers that attend under it
    heads: Workload  # whose lengths and mask are those of no batch
    num_weights: int  # that each token is multiplied by
    checkpointing: bool

    def token_seconds(self, device: Device) -> float:
        """A cluster has no rate for matrix products, so they run at that of dense attention's forward."""
        return 2 * self.num_weights * (3 + self.checkpointing) / device.dense.forward_tflops / 1e12

    def work(self, lengths: tuple[int, ...], device: Device) -> float:
        """The seconds of a batch's arithmetic on one device, by which a step's slowest group is found."""
        shape, speed = self.heads.shape(device), device.packed
        pair = (1 + self.checkpointing) * pair_flops(shape, False) / speed.forward_tflops
        pair += pair_flops(shape, True) / speed.backward_tflops
        pairs = sum(count * mask.area(Piece(0, 0, n), 0, n) for mask, count in self.layers for n in lengths)
        return pairs * shape.heads * pair / 1e12 + sum(lengths) * self.token_seconds(device)

    def step(self, lengths: tuple[int, ...], cluster: Cluster, grids: list[Grid]) -> list[StepTime]:
        """On each of `grids`, which have the same degrees."""
        ulysses, ring = grids[0].ulysses, grids[0].ring
        attention, memory = [0.0] * len(grids), [0] * len(grids)
        for mask, count in self.layers:
            hides = 0 <= mask.left < max(lengths)
            work = replace(self.heads, lengths=lengths, mask=mask if hides else replace(mask, left=-1))
            pricing = Pricing(work, cluster, ulysses, ring)
            for i, candidate in enumerate(map(pricing.price, grids)):
                attention[i] += count * (candidate.time + self.checkpointing * candidate.forward_time)
                memory[i] = max(memory[i], candidate.device_bytes)
        matmuls = max(pricing.pattern.queries.counts) * self.token_seconds(cluster.device)
        ahead = AHEAD_TOKEN * sum(lengths) + AHEAD_DOCUMENT * len(lengths) + AHEAD_RING_RANK * (ring - 1)
        host = WAITED_TOKEN * sum(lengths) + max(0, ahead - QUEUED_SHARE * (min(attention) + matmuls))
        return [StepTime(seconds, matmuls, host, size) for seconds, size in zip(attention, memory, strict=True)]
