"""The buffers in which rows of K and V, or of their gradients, travel and wait."""

from collections.abc import Sequence
from functools import lru_cache

import torch.distributed as dist
from torch import Tensor

from usp.kernels.moves import Patch, Patches, pack, unpack
from usp.mesh import Groups
from usp.waves import Move, Transfer


class Buffer:
    """K and V lie side by side, so that any run of rows is one message. They are the last two tensors of `like`."""

    def __init__(self, like: Sequence[Tensor], rows: int) -> None:
        k, v = like[-2:]
        self.rows, self.batch, self.heads, self.dims = rows, k.shape[0], k.shape[2], (k.shape[3], v.shape[3])
        self.row_size = self.batch * self.heads * sum(self.dims)
        self.data = k.new_empty(rows * self.row_size)
        self.requests: list[dist.Work] = []

    def kv(self) -> list[Tensor]:
        pairs = zip(self.patches((Move(0, 0, self.rows),)), self.dims, strict=True)
        return [patch.view(self.data, self.batch, dim) for (patch,), dim in pairs]

    def patches(self, moves: tuple[Move, ...]) -> Patches:
        return _patches(moves, self.batch, self.heads, self.dims)

    def fill(self, kv: Sequence[Tensor], moves: tuple[Move, ...]) -> None:
        if moves and self.heads:
            pack(kv, self.data, self.patches(moves))

    def add_to(self, kv: Sequence[Tensor], moves: tuple[Move, ...]) -> None:
        if moves and self.heads:
            unpack(kv, self.data, self.patches(moves), (True, True))

    def transfer(
        self, groups: Groups, receives: Sequence[Transfer], source: "Buffer", sends: Sequence[Transfer]
    ) -> None:
        """Starts receiving into this buffer, and sending from `source`, which it keeps until `wait`."""
        assert source.data.dtype == self.data.dtype
        size, self.source = self.row_size, source.data
        ops = [
            dist.P2POp(op, data[rows.start * size : rows.stop * size], None, groups.ring, 0, peer)
            for op, data, transfers in ((dist.irecv, self.data, receives), (dist.isend, self.source, sends))
            for peer, rows in transfers
            if size
        ]
        self.requests = dist.batch_isend_irecv(ops) if ops else []

    def wait(self) -> None:
        while self.requests:
            self.requests.pop().wait()
        del self.source


@lru_cache(maxsize=1024)
def _patches(moves: tuple[Move, ...], batch: int, heads: int, dims: tuple[int, int]) -> Patches:
    width = heads * sum(dims)
    return tuple(
        tuple(Patch(move.local, move.size, 0, heads, move.staged * batch * width + column, width) for move in moves)
        for column in (0, heads * dims[0])
    )
