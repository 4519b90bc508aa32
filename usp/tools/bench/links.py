"""Links that take time, for a replay: one to the other GPUs of a node, and one to the network."""

import time
from collections.abc import Mapping
from importlib import import_module
from typing import Any, NamedTuple

import torch

NODE = 8
LATENCY = {False: 10e-6, True: 25e-6}  # seconds, by whether the link leaves the node
MULTIPROCESSORS = {False: 16, True: 8}  # that a transfer holds, as NCCL's kernels do
# A meeting of the ranks on the host: the requests' round trips, and the store's work by benchmarks/agreement.py.
MEETING_SECONDS, MEETING_SECONDS_A_RANK = 300e-6, 60e-6


class LinkRates(NamedTuple):
    """GB/s in each direction, for one GPU."""

    node: float = 300
    network: float = 45


class Transfer:
    """Stands in for what torch returns for a transfer that has begun."""

    def __init__(self, *ends: Any) -> None:
        self.ends = ends  # CUDA events, or times on the clock

    def wait(self) -> None:
        for end in self.ends:
            if isinstance(end, float):
                time.sleep(max(0, end - time.perf_counter()))
            else:
                end.wait()


class Links:
    """Each carries one transfer at a time. On a GPU it is a stream whose kernel spins, and otherwise the clock."""

    def __init__(self, rates: LinkRates, rank: int) -> None:
        self.rates, self.rank = rates, rank
        self.free_at = {False: 0.0, True: 0.0}
        self.streams: dict[bool, torch.cuda.Stream] = {}

    def start(self, sent: Mapping[int, float], received: Mapping[int, float], cuda: bool) -> Transfer:
        """Takes the bytes to and from each other rank. On a GPU it begins after the work that is now queued."""
        ends = []
        for leaves_node, rate in zip((False, True), self.rates, strict=True):
            size = max(
                sum(size for peer, size in way.items() if (peer // NODE != self.rank // NODE) == leaves_node)
                for way in (sent, received)
            )
            if size:
                ends.append(self._occupy(leaves_node, LATENCY[leaves_node] + size / rate / 1e9, cuda))
        return Transfer(*ends)

    def _occupy(self, link: bool, seconds: float, cuda: bool) -> Any:
        if not cuda:
            self.free_at[link] = max(self.free_at[link], time.perf_counter()) + seconds
            return self.free_at[link]
        if link not in self.streams:
            self.streams[link] = torch.cuda.Stream(priority=-1)
        stream = self.streams[link]
        stream.wait_stream(torch.cuda.current_stream())
        import_module("usp.tools.bench.spin").spin(seconds, MULTIPROCESSORS[link], stream)
        return stream.record_event()


def meet(ranks: int) -> None:
    time.sleep(MEETING_SECONDS + ranks * MEETING_SECONDS_A_RANK)
