"""`ShardedTensor`: a tensor of the whole shape that stores one rank's rows.

It has an autograd node of its own, and its gradient is a `ShardedTensor` too. So hooks on it, and the identity
functions through which DDP, FSDP2 and ZeRO pass a model's outputs, work as they do on any tensor.

Rows are never changed in place. An edit gives the tensor new rows and a new node, and then its base and its views.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple
from weakref import ref

import torch
from torch import Tensor

from usp.distributed.autograd_graph import refuse_create_graph
from usp.distributed.lone_failure import mark_as_shared
from usp.hf.outputs import collectives
from usp.hf.outputs.rows import TokenRows


class ViewOf(NamedTuple):
    """How a tensor follows from its base, and how an edit of it reaches that base."""

    base: "ShardedTensor"
    derive: Callable[[TokenRows], TokenRows]
    write_back: Callable[[TokenRows, TokenRows], TokenRows]  # from the old base and the new view to the new base
    differentiable: bool


class GatheredView(NamedTuple):
    """A view with no local form, such as a diagonal. It is a view of a gathered copy, which no edit can reach."""

    operation: str
    storage: ref[torch.UntypedStorage]
    edit_counter: Tensor  # has no data, and shares the copy's count of edits
    edits: int


class ShardedTensor(Tensor):
    local: TokenRows
    is_gradient = False  # as autograd made it: zero at padding, with rows that are the value times the number of ranks
    is_side_branch = False  # the model went on from the local tensor that this one wraps
    view_of: ViewOf | None = None
    views: list[ref["ShardedTensor"]]
    gathered_views: list[GatheredView]  # one list for a base and all its views
    # `usp.hf.outputs.dispatch` sets these.
    handle_function: ClassVar[Callable[..., Any]]
    handle_operator: ClassVar[Callable[..., Any]]

    @staticmethod
    def __new__(cls: type, local: TokenRows, strides: tuple[int, ...] | None = None) -> "ShardedTensor":
        rows = local.rows.detach()
        self: Any = Tensor._make_wrapper_subclass(cls, local.shape, strides, dtype=rows.dtype, device=rows.device)
        self.local, self.views, self.gathered_views = replace(local, rows=rows), [], []
        return self

    def __init__(self, *args: Any) -> None:
        pass

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            return cls.handle_function(func, args, kwargs or {})

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass(), torch.no_grad():
            return cls.handle_operator(func, args, kwargs or {})


def wrap(local: TokenRows, strides: tuple[int, ...] | None = None) -> ShardedTensor:
    """Differentiable."""
    mark_as_shared(local.rows, local.token_map.group)
    return _Wrap.apply(local.rows, local, strides) if local.rows.requires_grad else ShardedTensor(local, strides)


def wrap_result(
    local: TokenRows, operation: str, strides: tuple[int, ...] | None = None, may_be_compiling: bool = False
) -> Tensor:
    """A new tensor as a script gets it. One number for each position is small, so every rank gets all of those."""
    if local.rows.shape[1:].numel() == 1:
        local = local.replicated(operation, may_be_compiling)
    if local.token_map.group is None and not local.token_map.has_padding:
        return local.whole(operation).clone()  # FSDP2 loses its hook on an output that is an edited view
    return wrap(local, strides)


def unwrap(x: ShardedTensor) -> TokenRows:
    """Differentiable."""
    for gathered in x.gathered_views:
        if gathered.edit_counter._version != gathered.edits:
            raise ValueError(_EDIT_IS_LOST.format(gathered.operation))
    local = replace(x.local, rows=_Unwrap.apply(x)) if torch.is_grad_enabled() and x.requires_grad else x.local
    if x.is_gradient:
        local = replace(local, rows=local.rows / local.token_map.size).with_zeros_at_padding()
    return local


def make_view(view: ViewOf, strides: tuple[int, ...]) -> ShardedTensor:
    with torch.set_grad_enabled(view.differentiable):
        result = wrap(view.derive(unwrap(view.base)), strides)
    result.view_of, result.gathered_views = view, view.base.gathered_views
    view.base.views.append(ref(result))
    return result


def watch_gathered_view(x: ShardedTensor, view: Tensor, operation: str) -> None:
    if not view.is_inference():
        edit_counter = view.detach()
        edit_counter.data = view.new_empty(0)
        x.gathered_views.append(
            GatheredView(operation, ref(view.untyped_storage()), edit_counter, edit_counter._version)
        )


def overwrite(x: ShardedTensor, value: TokenRows) -> None:
    """Gives `x` a new value, as an operation in place does."""
    for gathered in x.gathered_views:
        if gathered.storage() is not None:
            raise ValueError(_EDIT_IS_LOST.format(gathered.operation))
    if view := x.view_of:
        with torch.set_grad_enabled(torch.is_grad_enabled() and view.differentiable):
            overwrite(view.base, view.write_back(unwrap(view.base), value))
    if not (view and view.differentiable):
        _rebind(x, value)


_EDIT_IS_LOST = (
    "A sharded output and its view from {0} were both in use when one was edited in place, and that view is a "
    "gathered copy. Write the edit out of place, or clone the result of {0}"
)


def _rebind(x: ShardedTensor, value: TokenRows) -> None:
    if torch.is_grad_enabled() and (x.requires_grad or value.rows.requires_grad):
        _Overwrite.apply(x, value.rows, value)
    elif not x.is_inference():
        torch.autograd.graph.increment_version(x)
    x.local, x.is_gradient = replace(value, rows=value.rows.detach()), False
    x.views = [alive for alive in x.views if alive() is not None]
    for each in (alive() for alive in x.views):
        if each is not None and each.view_of:
            with torch.set_grad_enabled(torch.is_grad_enabled() and each.view_of.differentiable):
                _rebind(each, each.view_of.derive(unwrap(x)))


def as_gradient(local: TokenRows, strides: tuple[int, ...]) -> ShardedTensor:
    gradient = ShardedTensor(local, strides)
    gradient.is_gradient = True
    return gradient


def _without_data(local: TokenRows) -> TokenRows:
    return replace(local, rows=local.rows.new_empty(0, *local.rows.shape[1:]))


def _rows_of_gradient(grad: Tensor | None, like: TokenRows) -> Tensor | None:
    """Takes the gradient of a whole tensor from autograd, from a hook or from a custom function."""
    if grad is None:
        return None
    refuse_create_graph()
    token_map, name = like.token_map, "a hook or a custom autograd function"
    token_map.sharing.begin_backward()  # each gradient passes here on its way into the model whose output this is
    with torch._C.DisableTorchFunctionSubclass():
        if isinstance(grad, ShardedTensor):
            if grad.is_gradient and grad.local.lines_up_with(like) and grad.local.token_map.same_as(token_map):
                return grad.local.rows
            local = unwrap(grad).with_zeros_at_padding()
            if local.lines_up_with(like):
                if token_map.has_padding:
                    is_padding = token_map.is_padding[local.token_map.positions].to(local.rows.device)
                    collectives.require_no_gradient(local.rows[is_padding], token_map, name)
                return local.moved(token_map, name).rows * token_map.size
            grad = local.whole(name)
        if token_map.has_padding:
            collectives.require_no_gradient(like.at_padding(grad), token_map, name)
        return like.rows_from(grad).expand(len(token_map.positions), *like.rows.shape[1:]) * token_map.size


class _Wrap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, local: TokenRows, strides: tuple[int, ...] | None) -> Tensor:
        ctx.like = _without_data(local)
        ctx.set_materialize_grads(False)
        return ShardedTensor(local, strides)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None, None]:
        return _rows_of_gradient(grad, ctx.like), None, None


class _Overwrite(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: ShardedTensor, rows: Tensor, value: TokenRows) -> Tensor:
        ctx.like = _without_data(value)
        ctx.set_materialize_grads(False)
        ctx.mark_dirty(x)
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[None, Tensor | None, None]:
        return None, _rows_of_gradient(grad, ctx.like), None


class _Unwrap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: ShardedTensor) -> Tensor:
        ctx.like, ctx.strides = _without_data(x.local), x.stride()
        ctx.set_materialize_grads(False)
        return x.local.rows.detach()

    @staticmethod
    def backward(ctx: Any, rows: Tensor | None) -> Tensor | None:
        return None if rows is None else as_gradient(replace(ctx.like, rows=rows), ctx.strides)
