"""`USPAttention`, the public module."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from usp import checks
from usp.degrees import arrange
from usp.function import Kept
from usp.kernels import KERNELS
from usp.layout import contiguous, even_ranges
from usp.mesh import ALONE, Groups, channel
from usp.request import Request
from usp.schedule import place_shards
from usp.sharding import Layout, Tie, gather_rows
from usp.waves import Pattern

LayoutArgument = Layout | Literal["contiguous"] | None
Counts = tuple[int, ...]


class USPAttention(nn.Module):
    """Exact attention over tokens that are sharded across `ulysses_degree` × `ring_degree` ranks.

    Given one degree it derives the other, and given neither it asks the planner, which needs `num_heads`.
    Every rank has to build it. Tensors are [batch, tokens, heads, dim], and options mean what they do in flash-attn.
    """

    def __init__(
        self,
        ulysses_degree: int | None = None,
        ring_degree: int | None = None,
        *,
        ring_inner: bool = False,
        num_heads: int | None = None,
        num_kv_heads: int | None = None,
        head_dim: int | None = None,
        seq_len: int | None = None,
        cluster: Any = None,
        group: ProcessGroup | Groups | None = None,
        mesh: DeviceMesh | None = None,
        kernel: str = "auto",
    ) -> None:
        super().__init__()
        if kernel != "auto" and kernel not in KERNELS:
            raise ValueError(f'kernel must be "auto" or one of {", ".join(KERNELS)}, not {kernel!r}.')
        model = {"num_heads": num_heads, "num_kv_heads": num_kv_heads, "head_dim": head_dim, "seq_len": seq_len}
        self._groups, self.plan = arrange(ulysses_degree, ring_degree, ring_inner, model, cluster, group, mesh)
        self.ulysses_degree, self.ring_degree = self._groups.grid.ulysses, self._groups.grid.ring
        self.rank, self.size = self._groups.rank, self._groups.grid.size
        self.kernel = kernel
        self.kernel_name: str | None = None  # the kernel that the last call ran
        self._expects_layout = False

    @property
    def mesh(self) -> DeviceMesh | None:
        return self._groups.mesh

    @property
    def group(self) -> ProcessGroup | None:
        """All the ranks that share a sequence."""
        return self._groups.whole

    def extra_repr(self) -> str:
        return f"ulysses_degree={self.ulysses_degree}, ring_degree={self.ring_degree}, kernel={self.kernel!r}"

    @torch.compiler.disable
    def layout(self, lengths: int | Sequence[int] | Tensor) -> Layout:
        """Balances the work on one sequence, or on the documents packed in a row. It does not communicate."""
        name = self.group.group_name if self.group and self.size > 1 else None
        documents = checks.lengths_of("the document lengths", lengths)
        self._expects_layout = True
        return Layout(documents, self._groups.grid, self.rank, name, count_keys=True)

    @torch.compiler.disable
    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        layout: LayoutArgument = None,
        key_layout: Layout | None = None,
        causal: bool = False,
        window_size: tuple[int, int] = (-1, -1),
        softmax_scale: float | None = None,
        softcap: float = 0.0,
        sinks: Tensor | None = None,
        alibi_slopes: Tensor | None = None,
        dropout_p: float = 0.0,
        keep: Kept | None = None,
    ) -> Tensor:
        """With no layout, ranks hold contiguous shards in rank order. `key_layout` is for keys of other tokens."""
        with self._failing_together():
            request = Request(
                q,
                k,
                v,
                self.kernel,
                packed=isinstance(layout, Layout) and len(layout.lengths) > 1,
                causal=causal,
                window_size=window_size,
                softmax_scale=softmax_scale,
                softcap=softcap,
                sinks=sinks,
                alibi_slopes=alibi_slopes,
                dropout_p=dropout_p,
                keep=keep,
            )
            layouts = self._check_layouts(request, layout, key_layout)
        counts = self._agree(request, layouts)
        if layouts:
            return self._run(request, self._groups, request.pattern(layouts[0].placement, layouts[1].placement))
        return self._run_shards(request, *counts)

    @torch.compiler.disable
    def cross(
        self, q: Tensor, k: Tensor, v: Tensor, *, lengths: Sequence[int] | Tensor | None = None, **options: Any
    ) -> Tensor:
        """Attends from this rank's queries to keys that every rank has, the first `lengths[i]` in sample i.

        It does not communicate, so the ranks' gradients of `k` and `v` sum to the true ones.
        """
        q, k, v = checks.tensors(q, k, v)
        outs = []
        for samples, length in checks.samples(lengths, k, options):
            request = Request(q[samples], k[samples, :length], v[samples, :length], self.kernel, **options)
            placements = contiguous((q.shape[1],), ALONE.grid), contiguous((length,), ALONE.grid)
            outs.append(self._run(request, ALONE, request.pattern(*placements)))
        return torch.cat(outs) if len(outs) > 1 else outs[0]

    @torch.compiler.disable
    def joint(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        text_q: Tensor,
        text_k: Tensor,
        text_v: Tensor,
        *,
        lengths: Sequence[int] | Tensor | None = None,
        layout: LayoutArgument = None,
        **options: Any,
    ) -> tuple[Tensor, Tensor]:
        """Unmasked attention over the sharded tokens and the text, which every rank has. Returns both outputs.

        Sample i has `lengths[i]` text tokens, and the output of its padding is zero.
        """
        with self._failing_together():
            text = checks.tensors(text_q, text_k, text_v)
            runs = checks.samples(lengths, text_k, options)
            whole = Request(q, k, v, self.kernel, **options)
            layouts = self._check_layouts(whole, layout, None)
            checks.joinable((whole.q, whole.k, whole.v), text, layouts)
        counts, _ = self._agree(whole, layouts, {"text lengths": [text_k.shape[1], *((s.stop, n) for s, n in runs)]})
        outs, text_outs = [], []
        for samples, length in runs:
            # With no mask the order is free, so each rank adds a part of the text to its shard.
            parts = even_ranges(length, self.size)
            shares, mine = tuple(map(len, parts)), slice(parts[self.rank].start, parts[self.rank].stop)
            pairs = zip((whole.q, whole.k, whole.v), text, strict=True)
            joined = [torch.cat([x[samples], words[samples, mine]], dim=1) for x, words in pairs]
            sizes = tuple(map(sum, zip(counts, shares, strict=True)))
            out = self._run_shards(Request(joined[0], joined[1], joined[2], self.kernel, **options), sizes, sizes)
            out, words = out[:, : q.shape[1]], out[:, q.shape[1] :]
            if self.group:
                out, words = Tie.apply(out, gather_rows(words, 1, shares, self.group))
            outs.append(out)
            text_outs.append(nn.functional.pad(words, (0, 0, 0, 0, 0, text_q.shape[1] - length)))
        return torch.cat(outs), torch.cat(text_outs)

    @torch.compiler.disable
    def agree(self, **fields: Any) -> None:
        """Raises ValueError on every rank unless all pass equal values. It waits on the host, not for the GPU."""
        if self.group and self.size > 1:
            channel(self.group).agree(fields)

    def _run(self, request: Request, groups: Groups, pattern: Pattern) -> Tensor:
        out, kernel = request.run(groups, pattern)
        if kernel.name != self.kernel_name:  # a module's attributes are slow to set
            self.kernel_name = kernel.name
        return out

    def _run_shards(self, request: Request, counts: Counts, key_counts: Counts) -> Tensor:
        mask = request.mask(max(sum(counts), sum(key_counts)))
        return self._run(request, self._groups, place_shards(counts, key_counts, self._groups.grid, mask))

    @contextmanager
    def _failing_together(self) -> Iterator[None]:
        """Tells the other ranks of this one's bad arguments, so that they raise and do not wait."""
        try:
            yield
        except (ValueError, TypeError) as error:
            try:
                self.agree(error=str(error))
            except ValueError as shared:
                raise type(error)(shared if str(error) in str(shared) else error) from None
            raise

    def _check_layouts(self, request: Request, layout: LayoutArgument, key_layout: Layout | None) -> list[Layout]:
        """Returns the layouts of the queries and of the keys, or none for contiguous shards."""
        if self.ulysses_degree > request.q.shape[2]:
            raise ValueError(
                f"ulysses_degree={self.ulysses_degree} is more than the {request.q.shape[2]} query heads. Lower it "
                "and raise ring_degree, or pass num_heads for the planner to choose."
            )
        if layout is None and self._expects_layout:
            raise ValueError(
                'This module has made or used a layout, but the call has none. Pass layout=, or layout="contiguous" '
                "if the ranks do hold contiguous shards."
            )
        if layout in (None, "contiguous") and key_layout is None:
            return []
        layouts: list[Any] = [layout, key_layout or layout]
        for name, x, given in zip("qk", (request.q, request.k), layouts, strict=True):
            if not isinstance(given, Layout):
                raise TypeError(f'layout must come from attn.layout(...) or be "contiguous", not {given!r}.')
            if (given.grid, given.rank) != (self._groups.grid, self.rank):
                raise ValueError(f"{given} was made for another mesh or rank. Make it with this module's layout().")
            if x.shape[1] != given.local_length:
                raise ValueError(
                    f"The shard length of {name} is {x.shape[1]}, but the layout gives this rank {given.local_length} "
                    f"of the {given.total} tokens of its documents. Cut it with layout.shard(x, dim=1)."
                )
        if len(layouts[0].lengths) != len(layouts[1].lengths):
            raise ValueError("layout and key_layout must have the same number of documents.")
        if not self._expects_layout:
            self._expects_layout = True
        return layouts

    def _agree(self, request: Request, layouts: list[Layout], more: dict | None = None) -> tuple[Counts, Counts]:
        """Checks that the ranks make the same call, and returns their numbers of queries and of keys."""
        mine = request.q.shape[1], request.k.shape[1]
        if not self.group or self.size == 1:
            return mine[:1], mine[1:]
        documents = [layout.summary for layout in layouts]
        fields = {**request.fields(), "the layout's documents": documents, "the mesh": str(self._groups.grid)}
        known = bool(layouts) and all(layout.agreed for layout in layouts)
        counts = channel(self.group).agree(fields | (more or {}), mine, predictable=known)
        if not layouts:
            return tuple(n for n, _ in counts), tuple(n for _, n in counts)
        layouts[0].agreed = layouts[1].agreed = True
        return layouts[0].placement.counts, layouts[1].placement.counts
