"""Does a batch's host work before its step, in the way that the models did it for the last batch.

A result is found again by the content of the tensors that it was made from, so an edited batch just misses. Nothing
here communicates, so the ranks need not hit or miss together.
"""

import copy
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

from torch import Tensor

from usp.attention import USPAttention
from usp.attention.between_steps import schedule_ahead
from usp.distributed.meter import Meter
from usp.hf.models.batch import Shard, inputs_of
from usp.hf.models.fingerprint import fingerprint
from usp.profiling import phase

S = TypeVar("S", bound=Shard)


class Request(NamedTuple):
    """How a model has made a shard."""

    kind: type[Shard]
    option: bool  # the last argument of `kind`
    names: tuple[str, ...]  # of the tensors that it read


_requests: WeakKeyDictionary[USPAttention, set[Request]] = WeakKeyDictionary()
_ready: dict[tuple[USPAttention, Request], tuple[str, Any]] = {}  # with the fingerprint of its tensors


def shard_for(kind: type[S], batch: Mapping[str, Any], attention: USPAttention, option: bool) -> S:
    """`kind(batch, attention, option)`, which may be there already."""
    inputs = inputs_of(batch)
    if attention.size == 1 or not all(isinstance(x, Tensor) and not x.is_floating_point() for x in inputs.values()):
        return kind(batch, attention, option)
    request = Request(kind, option, tuple(inputs))
    _requests.setdefault(attention, set()).add(request)
    content, ready = _ready.get((attention, request), (None, None))
    if ready is None or content != fingerprint(*inputs.values()):
        return kind(batch, attention, option)
    shard = copy.copy(ready)
    shard.whole = dict(batch)
    if meter := Meter.running:
        meter.placement = shard.layout.placement
    return shard


def has_requests() -> bool:
    """Whether a model has run since `work_ahead` last did."""
    return bool(_requests)


@phase("ahead")
def work_ahead(batch: Mapping[str, Any]) -> None:
    """For a batch that the models are about to get. It replaces what was made for the last one."""
    requests = [(attention, request) for attention, own in _requests.items() for request in own]
    _requests.clear()
    _ready.clear()
    for attention, request in requests:
        with suppress(Exception):  # if the loop does not mend the batch, its own step will say what is wrong
            inputs = {name: batch[name] for name in request.names}
            shard = request.kind(inputs, attention, request.option)
            shard.fill_caches()
            schedule_ahead(attention, shard.layout)
            shard.whole = {}
            _ready[attention, request] = fingerprint(*inputs.values()), shard
