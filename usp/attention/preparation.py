"""From a call's arguments to its `AttentionContext`. Arguments are checked once, and later layers find the context."""

import math
from contextlib import AbstractContextManager
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from usp.attention import arguments
from usp.attention.history import CallHistory
from usp.attention.layout_guard import LayoutGuard
from usp.attention.warm_up import warm_up
from usp.distributed.agreement import CallDescription, failing_together
from usp.distributed.groups import MeshGroups
from usp.distributed.layout import RankPlacement
from usp.kernels import capable_kernels, choose_kernel
from usp.kernels.base import Feature, Kernel, KernelRequirements, ScoreOptions
from usp.layout.placement import Placement
from usp.runtime.autograd import Kept
from usp.runtime.context import AttentionContext
from usp.schedule.attention import PIPELINE_LIMITS, AttentionShape, place_shards
from usp.schedule.mask import CAUSAL, OPEN, Mask
from usp.schedule.structure import Structure
from usp.schedule.waves import AttentionPattern

Options = tuple[Any, Any, Any, Any, Any]  # causal, window_size, softmax_scale, softcap and dropout_p, as given
Counts = tuple[int, ...]  # the tokens of each rank
REMEMBERED_CONTEXTS = 64
WARM_UP_AT_BATCH = 3

_contexts: dict[Any, tuple[AttentionContext, CallDescription]] = {}


class CheckedCall(NamedTuple):
    """A call's arguments once they are checked, without its tensors and its tokens."""

    shape: AttentionShape
    dims: tuple[int, int]
    dtype: torch.dtype
    device: torch.device
    window: tuple[int, int]
    scores: ScoreOptions
    has_sinks: bool
    has_slopes: bool
    kernels: tuple[Kernel, ...]  # those that can serve it, fastest first

    def fields(self, keep: Kept | None) -> dict[str, Any]:
        """What the ranks have to agree on."""
        return {
            "batch size": self.shape.batch,
            "query heads": self.shape.heads,
            "K/V heads": self.shape.kv_heads,
            "head dim": self.dims[0],
            "value head dim": self.dims[1],
            "dtype": str(self.dtype),
            "device": self.device.type,
            "the mask's causal": self.window[1] == 0,
            "the mask's window_size": self.window,
            "softmax_scale": self.scores.scale,
            "softcap": self.scores.softcap,
            "dropout_p": self.scores.dropout_p,
            "sinks": self.has_sinks,
            "alibi_slopes": self.has_slopes,
            "keep": keep and ("empty" if keep.out is None else "filled"),
        }

    def mask(self, longest: int) -> Mask:
        # Kernels add a window to positions in 32 bits, and one that hides nothing may be far larger.
        left, right = (side if side < max(1, longest) else -1 for side in self.window)
        return Mask(left, right, positional=self.has_slopes)


Use = tuple[CheckedCall, bool, bool]  # a call, whether its layout is packed, and whether it is differentiable


def check_call(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: Options,
    sinks: Tensor | None,
    slopes: Tensor | None,
    kernel: str,
    packed: bool = False,
    has_spans: bool = False,
) -> CheckedCall:
    arguments.check_tensors(q, k, v)
    arguments.check_per_head("sinks", sinks, q)
    arguments.check_per_head("alibi_slopes", slopes, q, per_sample=True)
    causal, window_size, softmax_scale, softcap, dropout_p = options
    window = arguments.window(causal, window_size)
    scores = ScoreOptions(
        scale=arguments.scale(softmax_scale, q.shape[-1]),
        softcap=arguments.number("softcap", 0.0 if softcap is None else softcap, 0, math.inf),
        dropout_p=arguments.number("dropout_p", dropout_p, 0, 1),
    )
    used = {
        Feature.PACKING: packed,
        Feature.WINDOW: window not in (OPEN, CAUSAL) or (has_spans and window != OPEN),
        Feature.SOFTCAP: scores.softcap,
        Feature.ALIBI: slopes is not None,
        Feature.DROPOUT: scores.dropout_p,
        Feature.DETERMINISM: torch.are_deterministic_algorithms_enabled(),
    }
    (batch, _, heads, dim), (_, _, kv_heads, value_dim) = q.shape, v.shape
    padded = dim + -dim % 8, value_dim + -value_dim % 8  # kernels take multiples of 8
    shape = AttentionShape(batch, heads, kv_heads, *padded, q.itemsize, scores.dropout_p > 0)
    features = frozenset(feature for feature, present in used.items() if present)
    kernels = capable_kernels(kernel, KernelRequirements(q.device, q.dtype, max(padded), features))
    given = sinks is not None, slopes is not None
    return CheckedCall(shape, (dim, value_dim), q.dtype, q.device, window, scores, *given, kernels)


def context_for(groups: MeshGroups, call: CheckedCall, pattern: AttentionPattern) -> AttentionContext:
    kernel = choose_kernel(call.kernels, pattern.longest)
    return _make_context(groups, pattern, call, kernel, *PIPELINE_LIMITS.values())


@lru_cache(maxsize=REMEMBERED_CONTEXTS)
def _make_context(
    groups: MeshGroups, pattern: AttentionPattern, call: CheckedCall, kernel: Kernel, *limits: Any
) -> AttentionContext:
    return AttentionContext(groups, pattern, call.shape, call.dims, call.scores, kernel, call.device)


def pattern_of(
    call: CheckedCall, queries: Placement, keys: Placement, structure: Structure | None = None
) -> AttentionPattern:
    longest = structure.longest if structure else max(queries.longest, keys.longest)
    return AttentionPattern(queries, keys, call.mask(longest), structure)


def _is_packed(layout: RankPlacement) -> bool:
    return bool(layout.structure or len(layout.placement.lengths) > 1)


class CallPreparer:
    """What a `USPAttention` does before each call: it finds the context, and checks the call with the other ranks."""

    def __init__(self, groups: MeshGroups, kernel: str) -> None:
        self.groups, self.kernel = groups, kernel
        self.last_kernel: str | None = None
        self.layout_guard = LayoutGuard.of(groups)

    @cached_property
    def history(self) -> CallHistory[Use]:
        return CallHistory(WARM_UP_AT_BATCH)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "history"}

    def enter(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        layout: RankPlacement | None,
        key_layout: RankPlacement | None,
        options: Options,
        sinks: Tensor | None,
        slopes: Tensor | None,
        keep: Kept | None,
        differentiable: bool,
    ) -> tuple[AttentionContext, int]:
        """Returns the context, and the call's number in the group's agreement. No layout means contiguous shards.

        It may wait on the host for the other ranks to make the same call.
        """
        if layout is None:
            with self.failing_together():
                call = self.check(q, k, v, [], options, sinks, slopes)
            number, counts, key_counts = self.exchange_lengths(call, keep, differentiable, q.shape[1], k.shape[1])
            context = self.context_for_shards(call, counts, key_counts)
        else:
            context, description = self.prepare(
                q, k, v, layout, key_layout, options, sinks, slopes, keep, differentiable
            )
            agreement = self.groups.agreement
            number = agreement.enter_call(description) if agreement else 0
        self.last_kernel = context.kernel.name
        return context, number

    def prepare(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        layout: RankPlacement,
        key_layout: RankPlacement | None,
        options: Options,
        sinks: Tensor | None,
        slopes: Tensor | None,
        keep: Kept | None,
        differentiable: bool,
    ) -> tuple[AttentionContext, CallDescription]:
        """All that the checks read is in the key, so only the first layer makes them."""
        try:
            key: Any = (
                *(self.groups, self.kernel, layout, key_layout, options, differentiable, keep and keep.out is None),
                *(q.shape, k.shape, v.shape, q.dtype, k.dtype, v.dtype, q.device, k.device, v.device),
                *(None if x is None else (x.shape, x.dtype, x.device) for x in (sinks, slopes)),
                *(torch.are_deterministic_algorithms_enabled(), *PIPELINE_LIMITS.values()),
            )
            return _contexts[key]
        except KeyError:
            pass
        except (AttributeError, TypeError):  # the checks will say what is wrong
            key = None
        layouts, self.layout_guard.has_met_a_layout = [layout, key_layout or layout], True
        with self.failing_together():
            call = self.check(q, k, v, layouts, options, sinks, slopes)
        queries, keys = layouts
        documents = queries.summary if keys.summary == queries.summary else f"{queries.summary} to {keys.summary}"
        fields = call.fields(keep) | {"the mesh": str(self.groups.grid)}
        prepared = context_for(self.groups, call, pattern_of(call, queries.placement, keys.placement, layout.structure))
        if key_layout is None:
            self._note(call, layout, differentiable)
        found = prepared, CallDescription.of(fields, documents, differentiable)
        if key is not None:
            if len(_contexts) >= REMEMBERED_CONTEXTS:
                del _contexts[next(iter(_contexts))]
            _contexts[key] = found
        return found

    def repeat_for(self, layout: RankPlacement) -> None:
        """Makes the contexts that the latest batch's calls would need under `layout`."""
        for call, packed, differentiable in self.history.latest:
            if packed == _is_packed(layout):
                pattern = pattern_of(call, layout.placement, layout.placement, layout.structure)
                context = context_for(self.groups, call, pattern)
                _ = differentiable and context.backward_pass

    def _note(self, call: CheckedCall, layout: RankPlacement, differentiable: bool) -> None:
        """A call that keeps getting new documents has its kernels compiled for all that may come."""
        use, kind = (call, _is_packed(layout), differentiable), (call._replace(kernels=()), differentiable)
        grid, placement = self.groups.grid, layout.placement
        for recurring, packed, _ in self.history.note(placement.summary, use, kind):
            if call.device.type == "cuda":
                kernel = choose_kernel(recurring.kernels, (layout.structure or placement).longest)
                with torch.cuda.device(call.device):
                    warm_up(recurring, kernel, grid, grid.coordinates(self.groups.rank)[1], packed, differentiable)

    def check(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        layouts: list[RankPlacement],
        options: Options,
        sinks: Tensor | None,
        slopes: Tensor | None,
    ) -> CheckedCall:
        """`layouts` are those of the queries and of the keys, or none for contiguous shards."""
        structure = next((each.structure for each in layouts if each.structure), None)
        if structure and layouts[0].summary != layouts[1].summary:
            raise ValueError(
                "A layout with parents, spans, chunks or blocks is for self-attention: leave out key_layout."
            )
        packed = bool(layouts and _is_packed(layouts[0]))
        call = check_call(q, k, v, options, sinks, slopes, self.kernel, packed, bool(structure and structure.spans))
        grid = self.groups.grid
        if grid.ulysses > call.shape.heads:
            raise ValueError(
                f"ulysses_degree={grid.ulysses} is more than the {call.shape.heads} query heads. Lower it "
                "and raise ring_degree, or pass num_heads for the planner to choose."
            )
        for name, x, (placement, rank, _) in zip("qk", (q, k), layouts, strict=False):
            if (placement.grid, rank) != (grid, self.groups.rank):
                raise ValueError(
                    f"The layout of {placement.summary} was made for another mesh or rank. Make it with this "
                    "module's layout()."
                )
            if x.shape[1] != placement.counts[rank]:
                raise ValueError(
                    f"The shard length of {name} is {x.shape[1]}, but the layout gives this rank "
                    f"{placement.counts[rank]} of the {sum(placement.lengths)} tokens of its documents. Cut it with "
                    "layout.shard(x, dim=1)."
                )
        if len({len(each.placement.lengths) for each in layouts}) > 1:
            raise ValueError("layout and key_layout must have the same number of documents.")
        return call

    def exchange_lengths(
        self, call: CheckedCall, keep: Kept | None, differentiable: bool, queries: int, keys: int, **more: Any
    ) -> tuple[int, Counts, Counts]:
        """Agrees on a call with contiguous shards. Returns its number, and each rank's queries and keys."""
        if not (agreement := self.groups.agreement):
            return 0, (queries,), (keys,)
        fields = call.fields(keep) | {"the mesh": str(self.groups.grid), "requires_grad": differentiable} | more
        number, counts = agreement.enter_unpredictable_call(fields, (queries, keys))
        return number, tuple(count for count, _ in counts), tuple(count for _, count in counts)

    def context_for_shards(self, call: CheckedCall, counts: Counts, key_counts: Counts) -> AttentionContext:
        mask = call.mask(max(sum(counts), sum(key_counts)))
        return context_for(self.groups, call, place_shards(counts, key_counts, self.groups.grid, mask))

    def failing_together(self) -> AbstractContextManager[None]:
        return failing_together(self.groups.agreement)
