"""`USPAttention`, the public module."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from usp.attention import arguments
from usp.attention.degrees import arrange
from usp.attention.preparation import CallPreparer, Options, check_call, context_for, pattern_of
from usp.attention.tensor_parallel import attend_with_local_heads
from usp.distributed.collectives import gather_rows, in_backward, tie_gradients
from usp.distributed.groups import ALONE, MeshGroups
from usp.distributed.handle import Handle
from usp.distributed.layout import Layout
from usp.distributed.mask_arguments import structure_of
from usp.kernels import KERNELS
from usp.layout.placement import balanced_placement, contiguous_placement, even_ranges
from usp.runtime import custom_op
from usp.runtime.autograd import Kept, attend, draw_seed
from usp.schedule.mask import OPEN

LayoutArgument = Layout | Literal["contiguous"] | None


class USPAttention(nn.Module):
    """Exact attention over tokens that are sharded across `ulysses_degree` × `ring_degree` ranks.

    Given one degree it derives the other, and given neither it asks the planner, which needs `num_heads`.
    Every rank has to build it. Tensors are [batch, tokens, heads, dim], and options mean what they do in flash-attn.
    In a hybrid model, `attention_share` is the share of the layers that attend, by which layouts are balanced.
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
        group: ProcessGroup | MeshGroups | None = None,
        mesh: DeviceMesh | None = None,
        kernel: str = "auto",
        attention_share: float = 1.0,
    ) -> None:
        super().__init__()
        if not 0 <= attention_share <= 1:
            raise ValueError(f"attention_share is a share of the layers, from 0 to 1, not {attention_share!r}.")
        self.attention_share = attention_share
        if kernel != "auto" and kernel not in KERNELS:
            raise ValueError(f'kernel must be "auto" or one of {", ".join(KERNELS)}, not {kernel!r}.')
        model = {"num_heads": num_heads, "num_kv_heads": num_kv_heads, "head_dim": head_dim, "seq_len": seq_len}
        groups, self.plan = arrange(ulysses_degree, ring_degree, ring_inner, model, cluster, group, mesh)
        self._use(groups, kernel)

    def _use(self, groups: MeshGroups, kernel: str) -> None:
        self._groups = groups
        self.ulysses_degree, self.ring_degree = self._groups.grid.ulysses, self._groups.grid.ring
        self.rank, self.size = self._groups.rank, self._groups.grid.size
        self._preparer = Handle(CallPreparer(self._groups, kernel))

    @property
    def kernel(self) -> str:
        return self._preparer.value.kernel

    @kernel.setter
    def kernel(self, name: str) -> None:
        self._preparer.value.kernel = name

    @property
    def kernel_name(self) -> str | None:
        """The kernel that the last call ran."""
        return self._preparer.value.last_kernel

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
    def layout(
        self,
        lengths: int | Sequence[int] | Tensor,
        *,
        parents: Sequence[int | None] | None = None,
        spans: Sequence[tuple[int, int]] | None = None,
        chunk_size: int | None = None,
        blocks: Sequence[Sequence[int]] | None = None,
        equal_shards: bool = False,
    ) -> Layout:
        """Balances the work on one sequence, or on the documents packed in a row. It does not communicate.

        A call's `causal` and `window_size` apply on top of the layout's mask. Ranges count the tokens of the whole row.

        Args:
            parents: For each document, the index of the one that it goes on from, or None. It sees all its ancestors.
            spans: `(start, stop)` ranges whose tokens also see the later ones of their range.
            chunk_size: Tokens see only those whose position is in the same chunk.
            blocks: The whole mask, as `usp.Block`s that do not overlap.
            equal_shards: Shards of a pack differ in length by a few percent, so that short documents can stay whole.
                With this they differ by one token at most, and not at all where the ranks divide the total.
        """
        name = self.group.group_name if self.group and self.size > 1 else None
        documents = arguments.lengths_of("the document lengths", lengths)
        structure = structure_of(documents, parents, spans, chunk_size, blocks)
        self._preparer.value.layout_guard.has_met_a_layout = True
        balance = bool(equal_shards), self.attention_share, structure.parts if structure else None
        return Layout(balanced_placement(documents, self._groups.grid, *balance), self.rank, name, structure)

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
        """Attends from this rank's queries to the keys of all ranks. Every rank has to call it.

        Args:
            q: `[batch, this rank's tokens, heads, dim]`. Under tensor parallelism, a DTensor sharded over heads.
            k: `[batch, this rank's tokens, kv_heads, dim]`, where `kv_heads` divides `heads`.
            v: `[batch, this rank's tokens, kv_heads, value_dim]`.
            layout: Which tokens this rank holds. With none, ranks hold contiguous shards in rank order.
            key_layout: For keys that are other tokens than the queries.
            sinks: `[heads]`.
            alibi_slopes: `[heads]` or `[batch, heads]`.
            keep: Holds the results, so that this call does no work when a checkpoint recomputes it.

        Returns:
            `[batch, this rank's tokens, heads, value_dim]`.
        """
        if isinstance(q, DTensor):
            named: dict[str, Any] = {"layout": layout, "key_layout": key_layout, "causal": causal, "keep": keep}
            named |= {"softmax_scale": softmax_scale, "softcap": softcap, "dropout_p": dropout_p}
            named |= {"window_size": window_size}
            return attend_with_local_heads(self.forward, q, k, v, sinks=sinks, alibi_slopes=alibi_slopes, **named)
        q, k, v = arguments.autocast(q, k, v)
        options = causal, window_size, softmax_scale, softcap, dropout_p
        if torch.compiler.is_compiling() and isinstance(layout, Layout) and keep is None:
            return self._call_op(q, k, v, layout, key_layout, options, sinks, alibi_slopes)
        return self._call_eagerly(q, k, v, layout, key_layout, options, sinks, alibi_slopes, keep)

    @torch.compiler.disable
    def cross(
        self, q: Tensor, k: Tensor, v: Tensor, *, lengths: Sequence[int] | Tensor | None = None, **options: Any
    ) -> Tensor:
        """Attends from this rank's queries to keys that every rank has, the first `lengths[i]` in sample i.

        `q` is `[batch, this rank's tokens, heads, dim]`, and `k` and `v` are `[batch, keys, kv_heads, dim]`. It does
        not communicate, so the ranks' gradients of `k` and `v` sum to the true ones.
        """
        q, k, v = arguments.autocast(q, k, v)
        arguments.check_tensors(q, k, v)
        outs, sinks = [], options.get("sinks")
        for samples, length in arguments.runs_of_samples(lengths, k, options):
            qkv = q[samples], k[samples, :length], v[samples, :length]
            call = check_call(*qkv, _unmasked(options), sinks, None, self.kernel)
            queries, keys = (contiguous_placement((tokens,), ALONE.grid) for tokens in (q.shape[1], length))
            context = context_for(ALONE, call, pattern_of(call, queries, keys))
            self._preparer.value.last_kernel = context.kernel.name
            outs.append(attend(context, 0, *qkv, sinks, None, None))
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

        The text's tensors are `[batch, text tokens, heads, dim]`. Sample i has `lengths[i]` text tokens, and the
        output of its padding is zero.
        """
        preparer, sinks = self._preparer.value, options.get("sinks")
        sharded, text = arguments.autocast(q, k, v), arguments.autocast(text_q, text_k, text_v)
        with preparer.failing_together():
            arguments.check_tensors(*text)
            runs = arguments.runs_of_samples(lengths, text_k, options)
            self._check_layouts(q, layout, None)
            layouts = [layout.handle.value] * 2 if isinstance(layout, Layout) else []
            call = preparer.check(*sharded, layouts, _unmasked(options), sinks, None)
            arguments.check_joinable(sharded, text, layouts)
        differentiable = _is_differentiable(*sharded, sinks) or _is_differentiable(*text, None)
        described = {"text lengths": [text_k.shape[1], *((samples.stop, length) for samples, length in runs)]}
        number, counts, _ = preparer.exchange_lengths(call, None, differentiable, q.shape[1], k.shape[1], **described)
        outs, text_outs, agreement = [], [], self._groups.agreement
        for samples, length in runs:
            # With no mask the order is free, so each rank adds a part of the text to its shard.
            parts = even_ranges(length, self.size)
            shares, mine = tuple(map(len, parts)), slice(parts[self.rank].start, parts[self.rank].stop)
            pairs = zip(sharded, text, strict=True)
            joined_q, joined_k, joined_v = (torch.cat([x[samples], words[samples, mine]], dim=1) for x, words in pairs)
            sizes = tuple(map(sum, zip(counts, shares, strict=True)))
            context = preparer.context_for_shards(
                call._replace(shape=call.shape._replace(batch=len(joined_q))), sizes, sizes
            )
            preparer.last_kernel = context.kernel.name
            out = attend(context, number, joined_q, joined_k, joined_v, sinks, None, None)
            out, words = out[:, : q.shape[1]], out[:, q.shape[1] :]
            if self.group and agreement:
                words = in_backward(
                    gather_rows(words, 1, shares, self.group), lambda _: agreement.enter_backward(number)
                )
                out, words = tie_gradients(out, words)
            outs.append(out)
            text_outs.append(nn.functional.pad(words, (0, 0, 0, 0, 0, text_q.shape[1] - length)))
        return torch.cat(outs), torch.cat(text_outs)

    @torch.compiler.disable
    def agree(self, **fields: Any) -> None:
        """Raises ValueError on every rank unless all pass equal values. It waits on the host, not for the GPU."""
        if self._groups.agreement:
            self._groups.agreement.agree(fields)

    @torch.compiler.disable
    def _call_eagerly(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        layout: LayoutArgument,
        key_layout: Layout | None,
        options: Options,
        sinks: Tensor | None,
        slopes: Tensor | None,
        keep: Kept | None,
    ) -> Tensor:
        preparer = self._preparer.value
        if isinstance(layout, Layout) and key_layout is None and slopes is None and keep is None:
            preparer.layout_guard.note_use(layout)
        else:
            with preparer.failing_together():
                self._check_layouts(q, layout, key_layout)
                _check_slopes(slopes)
                arguments.check_keep(keep, q)
        layout = layout if isinstance(layout, Layout) else None
        queries, keys = layout.handle.value if layout else None, key_layout.handle.value if key_layout else None
        # Selective checkpointing is a dispatch mode, and can keep only what an op returns.
        if keep is None and torch._C._len_torch_dispatch_stack():
            with preparer.failing_together():
                preparer.check(q, k, v, [queries, keys or queries] if queries else [], options, sinks, slopes)
            return self._call_op(q, k, v, layout, key_layout, options, sinks, slopes)
        differentiable = _is_differentiable(q, k, v, sinks)
        context, number = preparer.enter(q, k, v, queries, keys, options, sinks, slopes, keep, differentiable)
        return attend(context, number, q, k, v, sinks, slopes, keep)

    def _call_op(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        layout: Layout | None,
        key_layout: Layout | None,
        options: Options,
        sinks: Tensor | None,
        slopes: Tensor | None,
    ) -> Tensor:
        """All that `torch.compile` traces. The op checks its arguments when it runs."""
        _check_slopes(slopes)
        causal, (left, right), softmax_scale, softcap, dropout_p = options
        seed = draw_seed() if dropout_p else None
        handles = [None if each is None else each.handle.tensor for each in (layout, key_layout)]
        mask_and_scores = causal, [left, right], softmax_scale, softcap or 0.0, dropout_p
        tensors = q, k, v, sinks, slopes, seed, self._preparer.tensor, *handles
        return custom_op.attention_op(
            *tensors, self.ulysses_degree, *mask_and_scores, _is_differentiable(q, k, v, sinks)
        )[0]

    def _check_layouts(self, q: Any, layout: LayoutArgument, key_layout: Layout | None) -> None:
        guard = self._preparer.value.layout_guard
        if layout is None and isinstance(q, Tensor) and q.ndim == 4:
            guard.check_call_without_layout(q.shape[1])
        if key_layout is None and (layout is None or (isinstance(layout, str) and layout == "contiguous")):
            return
        for given in (layout, layout if key_layout is None else key_layout):
            if not isinstance(given, Layout):
                raise TypeError(f'layout must come from attn.layout(...) or be "contiguous", not {given!r}.')
            guard.note_use(given)


def _is_differentiable(q: Any, k: Any, v: Any, sinks: Any) -> bool:
    if not torch.is_grad_enabled():
        return False
    return any(getattr(x, "requires_grad", False) for x in (q, k, v, sinks))


def _check_slopes(slopes: Any) -> None:
    if getattr(slopes, "requires_grad", False) and torch.is_grad_enabled():
        raise ValueError("alibi_slopes gets no gradient. Pass alibi_slopes.detach().")


def _unmasked(options: dict[str, Any]) -> Options:
    return False, OPEN, options.get("softmax_scale"), options.get("softcap"), options.get("dropout_p", 0.0)
