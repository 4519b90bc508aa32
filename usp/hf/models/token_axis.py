"""Follows the token axis through what a hook computes, to tell whether it treats each token alike.

An axis cannot be told by its size, since a rank may have as many tokens as the model has features. So each operation is
repeated on meta tensors, which hold no data, and whose token axis has a size that no other axis has.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

TOKENS = 10007  # a prime
_PICKING = ("__getitem__", "narrow", "select", "index_select", "split", "chunk", "unbind")
MOVING = ("to", "cpu", "cuda", "pin_memory", "type", "type_as")
_FINDING = ("nonzero", "argwhere", "where")
_RESHAPING = ("view", "reshape", "view_as", "reshape_as")
# Those whose results' shapes do not tell. Each has the place of its axis among the arguments, and the default.
_ALONG_AN_AXIS: dict[str, tuple[int, int | None]] = {
    **dict.fromkeys(("cumsum", "cumprod", "cummax", "cummin", "logcumsumexp", "softmax", "log_softmax"), (1, -1)),
    **dict.fromkeys(("index_add", "index_copy", "index_fill", "scatter", "scatter_add", "scatter_reduce"), (1, -1)),
    **{"flip": (1, None), "sort": (1, -1), "argsort": (1, -1), "roll": (2, None), "normalize": (2, 1)},
    **{"split": (2, 0), "chunk": (2, 0), "unbind": (1, 0)},
}


class PicksTokens(Exception):
    """The operation takes some tokens by their position."""


class MixesTokens(Exception):
    """A token's result depends on other tokens, or on its place among them."""


def first_meta_tensor(x: Tensor, tokens: int | None) -> Tensor | None:
    """Of a tensor that a hook is given, on a rank with so many `tokens`.

    Hidden states are `[rows, tokens, features]`, a router's `[tokens, experts]` and ids `[1, tokens]`. An expert
    has `[some tokens, features]`. With four axes, the heads come before or after the tokens.
    """
    are_ids = x.shape[:1] == (1,) and not x.is_floating_point()
    possible = {2: [1 if are_ids else 0], 4: [1, 2]}.get(x.ndim, [])
    axes = [1] if x.ndim == 3 else [axis for axis in possible if x.shape[axis] == tokens]
    if x.ndim == 2 and x.is_floating_point() and tokens is not None:
        axes = [0]
    return _meta_like(x, (*x.shape[: axes[0]], TOKENS, *x.shape[axes[0] + 1 :])) if len(axes) == 1 else None


def meta_results(func: Callable[..., Any], args: Any, kwargs: dict[str, Any], result: Any) -> list[Tensor | None]:
    """One for each tensor in `result`, or none if they are not known. Operands have theirs as `meta_tensor`."""
    name = getattr(func, "__name__", "")
    name = name if name.startswith("__") else name.removesuffix("_")
    if name in ("__setitem__", "index_put"):  # only the place counts
        func, name, args, kwargs, result = Tensor.__getitem__, "__getitem__", args[:2], {}, args[0]
    operands, results = _tensors((args, kwargs)), _tensors(result)
    if not results or all(getattr(x, "meta_tensor", None) is None for x in operands):
        return []
    if name.startswith("new_"):
        is_alike = results[0].shape == operands[0].shape and name != "new_tensor"
        return [_meta_like(results[0], _as_meta_tensor(operands[0]).shape)] if is_alike else []
    if name in _RESHAPING or (name in MOVING and len(results) == 1):
        if (meta_tensor := getattr(operands[0], "meta_tensor", None)) is None:
            return []
        if name in MOVING or (meta_tensor := _reshaped(meta_tensor, operands[0], results[0])) is not None:
            return [_meta_like(results[0], meta_tensor.shape)]
    args, kwargs = tree_map_only(Tensor, _as_meta_tensor, (args, kwargs))
    if name == "masked_select":
        return [of_found_tokens(results[0])]
    if name == "__getitem__" and results[0] is not operands[0]:
        args = args[0], _masks_as_indices(args[1])
    kwargs.pop("device", None)
    refusal = PicksTokens if name in _PICKING else MixesTokens
    if name in _ALONG_AN_AXIS and _is_along_tokens(name, args, kwargs):
        raise refusal
    try:
        with torch.no_grad():
            found = _tensors(func(*args, **kwargs))
    except Exception:
        # It needs data or the real number of tokens, as does an operand that was made with an entry for each position.
        if name in _RESHAPING:
            return [_merged_or_split(operands[0], results[0])]
        if name in (*_PICKING, *_FINDING) and all(hasattr(x, "meta_tensor") for x in operands if x.ndim):
            return []
        raise refusal from None
    if any(len(_token_axes(x)) != 1 for x in found):
        raise refusal
    return list(found)


def of_found_tokens(x: Tensor) -> Tensor:
    """The meta tensor of one whose first axis has what a mask picked."""
    return _meta_like(x, (TOKENS, *x.shape[1:]))


def _masks_as_indices(key: Any) -> tuple[Any, ...]:
    """A mask over tokens picks some of them, which a meta tensor cannot count."""
    parts = []
    for part in key if isinstance(key, tuple) else (key,):
        is_mask = isinstance(part, Tensor) and part.dtype == torch.bool and _token_axes(part)
        parts += [torch.empty(TOKENS, dtype=torch.long, device="meta")] * part.ndim if is_mask else [part]
    return tuple(parts)


def _token_axes(meta_tensor: Tensor) -> list[int]:
    return [axis for axis, size in enumerate(meta_tensor.shape) if size and size % TOKENS == 0]


def _reshaped(meta_tensor: Tensor, before: Tensor, after: Tensor) -> Tensor | None:
    """The new meta tensor, if the token axis is still one of its own. The arguments may name its real size."""
    (axis,) = _token_axes(meta_tensor)
    for new, size in enumerate(after.shape):
        if (size, after.shape[:new].numel()) == (before.shape[axis], before.shape[:axis].numel()):
            return _meta_like(after, (*after.shape[:new], TOKENS, *after.shape[new + 1 :]))
    return None


def _merged_or_split(before: Tensor, after: Tensor) -> Tensor | None:
    """After a reshape that leaves the tokens no axis of their own, the one in which they begin stands for them."""
    outer = before.shape[: _token_axes(_as_meta_tensor(before))[0]].numel()
    axis = next((axis for axis in range(after.ndim) if after.shape[: axis + 1].numel() > outer), None)
    return None if axis is None else _meta_like(after, (*after.shape[:axis], TOKENS, *after.shape[axis + 1 :]))


def _is_along_tokens(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    (place, default), x = _ALONG_AN_AXIS[name], args[0] if args else kwargs["input"]
    axes = kwargs.get("dim", kwargs.get("dims", args[place] if len(args) > place else default))
    axes = range(x.ndim) if axes is None else [axes] if isinstance(axes, int) else axes
    return any(axis % x.ndim in _token_axes(x) for axis in axes)


def _as_meta_tensor(x: Tensor) -> Tensor:
    meta_tensor = getattr(x, "meta_tensor", None)
    return _meta_like(x, x.shape if meta_tensor is None else meta_tensor.shape)


def _meta_like(x: Tensor, shape: Any) -> Tensor:
    """Autocast does not reach these, so they have one floating-point dtype."""
    return torch.empty(shape, dtype=torch.float32 if x.is_floating_point() else x.dtype, device="meta")


def _tensors(tree: Any) -> list[Tensor]:
    return [x for x in tree_leaves(tree) if isinstance(x, Tensor)]
