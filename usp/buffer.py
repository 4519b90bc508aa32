"""The buffers in which rows of K and V, or of their gradients, travel and wait."""

from bisect import bisect_left
from collections.abc import Sequence
from functools import lru_cache

import torch.distributed as dist
from torch import Tensor

from usp.kernels.moves import Patch, Patches, pack, unpack
from usp.mesh import Groups
from usp.waves import Move, Transfer


class Pool:
    """Memory for the buffers of one pass.

    torch does not reuse what NCCL has sent or received until the GPU has caught up with the host, so new buffers
    for each wave would pile up. Once its transfer has been waited for, a buffer can be used again at once.
    """

    def __init__(self) -> None:
        self.free: list[Tensor] = []

    def take(self, like: Tensor, size: int) -> Tensor:
        if size:
            self.free.sort(key=Tensor.numel)
            best = bisect_left(self.free, size, key=Tensor.numel)
            if best < len(self.free):
                return self.free.pop(best)
            del self.free[-1:]  # a larger one takes its place
        return like.new_empty(size)


class Buffer:
    """Rows like those of `kv`, with K and V side by side so that any run of rows is one message."""

    def __init__(self, kv: Sequence[Tensor], rows: int, pool: Pool) -> None:
        k, v = kv
        self.rows, self.batch, self.heads, self.dims = rows, k.shape[0], k.shape[2], (k.shape[3], v.shape[3])
        self.row_size = self.batch * self.heads * sum(self.dims)
        self.pool, self.data = pool, pool.take(k, rows * self.row_size)
        self.requests: list[dist.Work] = []
        self.source: Buffer | None = None

    def __del__(self) -> None:
        if hasattr(self, "data") and self.data.numel():  # it has none if memory ran out
            self.pool.free.append(self.data)

    def kv(self) -> list[Tensor]:
        """Views, which must not outlive the buffer."""
        pairs = zip(self._patches((Move(0, 0, self.rows),)), self.dims, strict=True)
        return [patch.view(self.data, self.batch, dim) for (patch,), dim in pairs]

    def fill(self, kv: Sequence[Tensor], moves: tuple[Move, ...]) -> None:
        if moves and self.heads:
            pack(kv, self.data, self._patches(moves))

    def add_to(self, kv: Sequence[Tensor], moves: tuple[Move, ...]) -> None:
        if moves and self.heads:
            unpack(kv, self.data, self._patches(moves), (True, True))

    def transfer(
        self, groups: Groups, receives: Sequence[Transfer], source: "Buffer", sends: Sequence[Transfer]
    ) -> None:
        """Starts receiving into this buffer, and sending from `source`, which it keeps until `wait`."""
        size, self.source = self.row_size, None if source is self else source
        ops = [
            dist.P2POp(op, data[rows.start * size : rows.stop * size], None, groups.ring, 0, peer)
            for op, data, transfers in ((dist.irecv, self.data, receives), (dist.isend, source.data, sends))
            for peer, rows in transfers
            if size
        ]
        self.requests = dist.batch_isend_irecv(ops) if ops else []

    def wait(self) -> None:
        while self.requests:
            self.requests.pop().wait()
        self.source = None

    def _patches(self, moves: tuple[Move, ...]) -> Patches:
        return _patches(moves, self.batch, self.heads, self.dims)


@lru_cache(maxsize=1024)
def _patches(moves: tuple[Move, ...], batch: int, heads: int, dims: tuple[int, int]) -> Patches:
    width = heads * sum(dims)
    return tuple(
        tuple(Patch(move.local, move.size, 0, heads, move.staged * batch * width + column, width) for move in moves)
        for column in (0, heads * dims[0])
    )
