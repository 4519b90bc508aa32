"""To a script, each sequence-parallel group is one process. The value of a group is that of its first rank."""

import io
import pickle
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from accelerate.state import GradientState
from accelerate.utils import gather_object, recursively_apply
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.utils._pytree import tree_leaves, tree_map_only

from usp.distributed.groups import agreement_of
from usp.hf.models.fingerprint import fingerprint
from usp.hf.outputs.dispatch import gather
from usp.hf.outputs.tensor import ShardedTensor
from usp.hf.patch import Overlay


class _ByValue(pickle.Pickler):
    """Equal objects give equal bytes on every rank, which tensors and sets otherwise do not."""

    def persistent_id(self, x: Any) -> Any:
        if isinstance(x, Tensor):
            return fingerprint(gather(x))
        return repr(sorted(map(repr, x))) if isinstance(x, (set, frozenset)) else None


def _whole(objects: Any) -> Any:
    """Before one rank pickles them."""
    is_sharded = any(isinstance(x, ShardedTensor) for x in tree_leaves(objects))
    return tree_map_only(ShardedTensor, gather, objects) if is_sharded else objects


def _without_rows(x: Tensor) -> Tensor:
    return torch.atleast_1d(gather(x))[:0]


def current_share() -> Any:
    """The `streams.Share` of the batch in hand, if that came from a stream which usp deals out."""
    return getattr(GradientState().active_dataloader, "usp_share", None)


class Processes:
    """There are `count` groups, and this rank is in number `index`."""

    current: ClassVar["Processes | None"] = None  # all accelerators of a process have the same groups
    first_rank_is_alone: ClassVar[bool] = False  # this is it, and the group's other ranks are waiting for it

    def __init__(self, mesh: DeviceMesh, data_parallel_axes: tuple[str, ...]) -> None:
        self.group = mesh["sp"].get_group()
        self.count, self.index = (number // self.group.size() for number in (dist.get_world_size(), dist.get_rank()))
        # One rank of each group: those that have this rank's place in theirs.
        self.across = mesh[data_parallel_axes]._flatten("dp").get_group() if self.count > 1 else None
        self.has_split_work = False  # among groups, by a loader or the accelerator, and not since among ranks
        self.has_uneven_rows = False  # a stream has given the groups batches of different sizes
        Processes.current = self

    @contextmanager
    def in_arguments_of(self, trainer: Any) -> Iterator[None]:
        """Inside, `trainer.args` counts and numbers groups."""
        before = trainer.args
        trainer.args = Overlay(before, world_size=self.count, process_index=self.index)
        try:
            yield
        finally:
            trainer.args = before

    def gather(self, data: Any) -> Any:
        """Joins the groups' tensors along their first axis."""

        def gather_one(x: Tensor) -> Tensor:
            x = torch.atleast_1d(self._of_first_rank(x))
            if self.across is None:
                return x
            counts = agreement_of(self.across).agree({"gathering": "rows"}, len(x)) if self.has_uneven_rows else []
            if is_uneven := len(set(counts)) > 1:
                x = torch.cat([x, x.new_zeros(max(counts) - len(x), *x.shape[1:])])
            parts = x.new_empty(self.count, *x.shape)
            dist.all_gather(list(parts), x.detach(), group=self.across)
            return torch.cat([parts[i, :count] for i, count in enumerate(counts)]) if is_uneven else parts.flatten(0, 1)

        return recursively_apply(gather_one, data, error_on_other_type=True)

    def reduce(self, data: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        """As Accelerate's own does it, which applies `scale` on XLA alone."""

        def reduce_one(x: Tensor) -> Tensor:
            own = gather(x)
            x, own = self._of_first_rank(own), own.detach()
            if reduction == "max" and not self.first_rank_is_alone:
                dist.all_reduce(x.detach().copy_(own), dist.ReduceOp.MAX, self.group)
            elif x.is_floating_point() and not self.first_rank_is_alone:
                # The group's mean, since a script may average gradients this way. Equal values stay as they are.
                difference = torch.where(own == x, 0, own - x.detach()).contiguous()
                dist.all_reduce(difference, group=self.group)
                x.detach().add_(difference / self.group.size())
            if self.across is None:
                return x
            dist.all_reduce(x.detach(), dist.ReduceOp.MAX if reduction == "max" else dist.ReduceOp.SUM, self.across)
            return x / self.count if reduction == "mean" else x

        return recursively_apply(reduce_one, data, error_on_other_type=True)

    def gather_for_metrics(self, stock: Callable[..., Any], input_data: Any, use_gather_object: bool = False) -> Any:
        """`stock` gathers tensors through `gather`, and other objects from every rank."""
        try:
            recursively_apply(lambda x: x, input_data, error_on_other_type=True)
        except TypeError:
            use_gather_object = True
        is_repeat = (share := current_share()) and share.is_repeat
        if not use_gather_object:
            return stock(recursively_apply(_without_rows, input_data) if is_repeat else input_data)
        input_data = _whole(input_data)
        return stock(input_data if self.group.rank() == 0 and not is_repeat else [], True)

    def gather_object(self, items: list[Any]) -> list[Any]:
        """Joins the groups' lists."""
        if not self.first_rank_is_alone:
            self.meet("a gather of objects")
            return gather_object(items if self.group.rank() == 0 else [])
        lists = [items] * self.count
        if self.across is not None:
            dist.all_gather_object(lists, items, group=self.across)
        return [item for each in lists for item in each]

    def once_for_each_group(self, items: Any) -> Any:
        """`items` on a group's first rank, and none on the others, which must have the same."""
        if self.first_rank_is_alone:
            return items
        items = _whole(items)
        _ByValue(comparable := io.BytesIO()).dump(items)
        place = {"the place in the script": "gather_object"}
        if len(set(agreement_of(self.group).agree(place, zlib.crc32(comparable.getvalue())))) > 1:
            raise ValueError(
                "gather_object takes one value from each sequence-parallel group, since the script split its work with "
                "a prepared loader or accelerator.split_between_processes, but this group's ranks have different ones. "
                "To take its first rank's, call accelerator.gather_for_metrics(items, use_gather_object=True); to take "
                "every rank's, torch.distributed.all_gather_object"
            )
        return [] if self.group.rank() else items

    def meet(self, place: str) -> None:
        """Before a wait for other ranks. One that is reading an output alone learns here that these are not."""
        if self.first_rank_is_alone:
            return
        try:
            agreement_of(self.group).agree({"the place in the script": place})
        except ValueError as error:
            raise ValueError(
                f"some ranks of a sequence-parallel group reached {place}, while others call the model or read its "
                f"outputs, which all have to do together ({error})"
            ) from None

    def _of_first_rank(self, x: Tensor) -> Tensor:
        """With its graph, which Accelerate's `reduce` keeps too, and its `gather` in one process."""
        x = gather(x).clone(memory_format=torch.contiguous_format)
        if not self.first_rank_is_alone:
            self.meet("a gather or reduce of the accelerator")
            dist.broadcast(x.detach(), group=self.group, group_src=0)
        return x
