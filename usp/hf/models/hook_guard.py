"""A script's forward hooks inside the backbone see one rank's tokens. This keeps that from training wrongly.

Hooks get their tensors as `LocalActivation`s. Looking at one works, and so does changing each token alike.
"""

from collections.abc import Callable, Collection
from itertools import islice
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from usp.attention import USPAttention
from usp.distributed.collectives import mean_in_backward
from usp.hf.models import token_axis
from usp.hf.models.script_code import is_from_script

REMEDY = "Train without usp; or in a Transformers model, pass output_hidden_states=True, which gives whole ones"
_VIEWS = ("data", "T", "mT", "H", "mH", "real")  # the attributes of a tensor that hold its values
_IN_PLACE = ("__setitem__", "__ior__", "__iand__", "__ixor__")  # beside the names that end in one underscore
_READING_OUT = (
    *("item", "tolist", "numpy", "equal", "allclose", "is_nonzero", "tensor", "asarray"),
    *("__array__", "__float__", "__int__", "__bool__", "__contains__", "__dlpack__", "__deepcopy__"),
)


class LocalActivation(Tensor):
    """This rank's tokens, or anything that a hook computed from them."""

    in_hook: ClassVar[list[USPAttention]] = []  # for each hook that is running, what lays out its batch
    # The script has taken some out as numbers, NumPy arrays or plain tensors. Any hook may use those from then on.
    has_been_read_out: ClassVar[bool] = False
    in_model: Tensor  # the plain tensor, on which every operation runs
    meta_tensor: Tensor | None  # shows the token axis, if that is known
    is_hidden_state: bool  # or was computed from one; hooks loop over a router's choices, and may pick from those
    mixes_tokens: bool  # then it may be looked at, but not go back into the model

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            _note_reading_out(name, args, kwargs)
            is_plain_attribute = name == "__get__" and getattr(func.__self__, "__name__", "") not in _VIEWS
            if is_plain_attribute or name in ("register_hook", "retain_grad", "__set__", "__deepcopy__"):
                return func(_plain(args[0]), *args[1:], **kwargs)
            operands = args, kwargs
            if cls.in_hook and torch.is_grad_enabled():
                operands = tree_map_only(Tensor, _with_whole_gradient, operands)
            operands = tree_map_only(LocalActivation, _plain, operands)
            result = func(*operands[0], **operands[1])
            trains = name == "backward" or any(torch.is_tensor(x) and x.requires_grad for x in tree_leaves(result))
            is_loss = name == "backward" or any(_is_trained_and_whole(x) for x in tree_leaves((args, kwargs)))
            if not cls.in_hook and trains and is_loss:
                raise ValueError(
                    f"the loss uses what a hook inside the model kept, which is one rank's tokens. {REMEDY}"
                )
            if cls.in_hook and isinstance(result, np.ndarray) and _is_of_tokens(args[0]):
                result.flags.writeable = False  # it shares the model's memory
            return _marked_results(name, func, args, kwargs, result)


class _SeeingCopies(TorchFunctionMode):
    """`torch.tensor(x)` does not ask the class of `x`."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.tensor or func is torch.asarray:
            _note_reading_out(func.__name__, args, kwargs or {})
        return func(*args, **kwargs or {})


class GuardedHook:
    """Stands in the place of the hook `func`."""

    def __init__(self, func: Callable[..., Any], guard: "HookGuard") -> None:
        self.func, self.guard = func, guard

    @torch.compiler.disable
    def __call__(self, module: nn.Module, *args: Any) -> Any:
        attention = self.guard.attention()
        if attention is None:
            return self.func(module, *args)
        given = tree_map_only(Tensor, lambda x: _marked(x, self.guard.meta_tensor(module, x), x.ndim > 2), args)
        LocalActivation.in_hook.append(attention)
        before = _identities(given)
        try:
            with _SeeingCopies():
                result = self.func(module, *given)
        finally:
            LocalActivation.in_hook.pop()
        returned = [x for x in tree_leaves((given, result)) if isinstance(x, Tensor)]
        is_replaced = result is not None and _identities(result) not in (before, _identities(given[-1]))
        is_changed = is_replaced or _identities(given) != before or _any_mixes_tokens(returned)
        if is_changed and LocalActivation.has_been_read_out:
            raise ValueError(
                "a hook inside the model changes its tensors, and the script has read what a hook saw, which is one "
                "rank's tokens, as numbers or in NumPy, or copied it into another tensor. So usp cannot tell whether "
                "the change treats each token alike. Compute it in torch, with torch.where in place of an `if`, and "
                "take values to check or log from output_hidden_states=True"
            )
        if _any_mixes_tokens(returned):
            raise ValueError(
                "a hook inside the model changes tokens by their position or by other tokens, as a mean over the "
                "sequence does, but sees one rank's only. Change each token alike, draw noise with randn_like, and "
                "take a mean from an earlier pass with output_hidden_states=True; or train without usp"
            )
        given, result = tree_map_only(LocalActivation, _plain, (given, result))
        for own, copy in zip(args, given, strict=True):
            _take_edits(own, copy)
        return result


class HookGuard:
    def __init__(
        self, backbone: nn.Module, attention: Callable[[], USPAttention | None], whole: Collection[nn.Module] = ()
    ) -> None:
        """`attention` gives what lays out the present batch, or None if hooks see what the script expects.

        The modules in `whole` run on all of their input if they have a hook, as a vision tower does.
        """
        self.backbone, self.attention, self.whole = backbone, attention, whole
        self.tokens: int | None = None

    def meta_tensor(self, module: nn.Module, x: Tensor) -> Tensor | None:
        return None if module in self.whole else token_axis.first_meta_tensor(x, self.tokens)

    def guard_new_hooks(self, tokens: int | None = None) -> None:
        """Before a pass in which this rank has so many `tokens`, if one number holds for all layers."""
        self.tokens = tokens
        inside = islice(self.backbone.modules(), 1, None)
        for hooks in (hooks for m in inside for hooks in (m._forward_pre_hooks, m._forward_hooks) if hooks):
            for key, hook in hooks.items():
                if not isinstance(hook, GuardedHook) and is_from_script(hook):
                    hooks[key] = GuardedHook(hook, self)


def _marked(x: Tensor, meta_tensor: Tensor | None, is_hidden_state: bool, mixes_tokens: bool = False) -> Tensor:
    if type(x) is not Tensor or x.layout != torch.strided:
        return x
    marked = x.as_subclass(LocalActivation)
    marked.in_model, marked.meta_tensor = x, meta_tensor
    marked.is_hidden_state, marked.mixes_tokens = is_hidden_state, mixes_tokens
    return marked


def _plain(x: Tensor) -> Tensor:
    return getattr(x, "in_model", x)


def _identities(tree: Any) -> list[tuple[int, list[Any]]]:
    """Of its tensors and their memory, which setting `.data` replaces."""
    return [(id(_plain(x)), _storages(x)) for x in tree_leaves(tree) if isinstance(x, Tensor)]


def _note_reading_out(name: str, args: Any, kwargs: dict[str, Any]) -> None:
    is_into_plain = any(type(x) in (Tensor, nn.Parameter) for x in tree_leaves(_written(name, args, kwargs)))
    if (name in _READING_OUT or is_into_plain) and any(map(_is_of_tokens, tree_leaves((args, kwargs)))):
        LocalActivation.has_been_read_out = True


def _written(name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    is_in_place = name in _IN_PLACE or (name.endswith("_") and not name.endswith(("__", "requires_grad_")))
    return args[:1] if is_in_place or kwargs.get("inplace") else kwargs.get("out")


def _take_edits(own: Any, copy: Any) -> None:
    """A hook may edit the keywords or the output that it is given, and return nothing."""
    if isinstance(own, list):
        own[:] = copy
    elif isinstance(own, dict):
        for key in own.keys() - copy.keys():
            del own[key]
        for key, value in copy.items():
            own[key] = value


def _marked_results(name: str, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> Any:
    found = _follow_tokens(func, args, kwargs, result)
    if name.startswith("new_") and not found and not any(isinstance(x, LocalActivation) for x in args[1:]):
        return result  # as if torch.zeros had made it
    keeps_values = name in (*token_axis.MOVING, "requires_grad_")
    may_hold_values = LocalActivation.has_been_read_out and bool(LocalActivation.in_hook) and not keeps_values
    if mixes_tokens := found is None or may_hold_values or _any_mixes_tokens((args, kwargs)):
        _mark_written_memory(name, args, kwargs, result)
    metas, is_hidden_state = iter(found or []), _any_is_hidden_state((args, kwargs))
    return tree_map_only(Tensor, lambda x: _marked(x, next(metas, None), is_hidden_state, mixes_tokens), result)


def _follow_tokens(func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> list[Tensor | None] | None:
    """Returns meta tensors for the results, or None if the operation mixes tokens."""
    try:
        return token_axis.meta_results(func, args, kwargs, result)
    except token_axis.PicksTokens:
        if _any_is_hidden_state((args, kwargs)):
            raise ValueError(
                f"a hook inside the model picks tokens by position, but sees one rank's only. {REMEDY}"
            ) from None
        if any(isinstance(x, LocalActivation) and x.meta_tensor is None for x in tree_leaves(args[1:])):
            is_read = func.__name__ == "__getitem__" and result.ndim  # by indices that `torch.where` found
            return [token_axis.of_found_tokens(result)] if is_read else []
    except token_axis.MixesTokens:
        pass
    return None


def _mark_written_memory(name: str, args: Any, kwargs: dict[str, Any], result: Any) -> None:
    """As mixing tokens, so that this holds for every view of it. A view alone leaves its memory as it was."""
    read = _storages((args, kwargs))
    new = [storage for storage in _storages(result) if not any(storage is each for each in read)]
    for storage in new + _storages(_written(name, args, kwargs)):
        storage.usp_mixes_tokens = True


def _is_of_tokens(x: Tensor) -> bool:
    """As opposed to a vision tower's whole input, or a tensor that a hook has only made alike."""
    return getattr(x, "meta_tensor", None) is not None or _any_mixes_tokens(x)


def _any_is_hidden_state(tree: Any) -> bool:
    return any(getattr(x, "is_hidden_state", False) for x in tree_leaves(tree))


def _any_mixes_tokens(tree: Any) -> bool:
    is_marked = any(getattr(x, "mixes_tokens", False) for x in tree_leaves(tree))
    return is_marked or any(hasattr(storage, "usp_mixes_tokens") for storage in _storages(tree))


def _storages(tree: Any) -> list[Any]:
    plain = (_plain(x) for x in tree_leaves(tree) if isinstance(x, Tensor))
    return [x.untyped_storage() for x in plain if type(x) is Tensor and x.layout == torch.strided]


def _is_trained_and_whole(x: Any) -> bool:
    return isinstance(x, Tensor) and not isinstance(x, LocalActivation) and x.requires_grad


def _with_whole_gradient(x: Tensor) -> Tensor:
    """A trainable tensor that a hook brings in, such as a steering vector, meets only this rank's tokens."""
    attention = LocalActivation.in_hook[-1]
    if attention.group is None or attention.size == 1 or not _is_trained_and_whole(x):
        return x
    return mean_in_backward(x, attention.group)
