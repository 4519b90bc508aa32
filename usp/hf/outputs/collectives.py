"""The collectives behind a sharded output. Ranks first compare, on the host, what they are about to do."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
from torch import Tensor

from usp.distributed.collectives import exchange_rows, gather_rows, in_backward, mean_in_backward, sum_over_group
from usp.distributed.groups import agreement_of
from usp.hf.free_memory import free_device_bytes
from usp.hf.outputs.token_map import TokenMap, inverse, to_device

# Scripts give extra work to their first rank, so that is the one that reads alone, and the others are seldom late.
FIRST_RANK_WAITS = timedelta(seconds=30)
CHECK_MEMORY_ABOVE = 1 << 26  # bytes

READ_BY_SOME_RANKS = (
    "The ranks of a sequence-parallel group did not read the model's outputs alike. Each rank stores a part of "
    "them, so all have to run the same operations with the same indices. Compute the value on every rank, and "
    "only then print or save it on one; and draw random indices from torch's, NumPy's or Python's global generator."
)
DEPENDS_ON_PADDING = (
    "depends on the model's outputs at padding, which usp does not compute and on which attention kernels disagree. "
    "Mask it: multiply by attention_mask before reducing, and set labels to -100 where attention_mask is 0"
)


def agree_on_read(
    operation: str, token_map: TokenMap, problem: Exception | None = None, may_be_compiling: bool = False
) -> None:
    """Raises on every rank unless all make the same read, and none has a `problem`.

    With `may_be_compiling`, the first rank waits for as long as the process group would.
    """
    if token_map.group is None:
        if problem:
            raise problem
        return
    patience = FIRST_RANK_WAITS if token_map.rank == 0 and not may_be_compiling else None
    with _explaining_different_reads():
        problems = agreement_of(token_map.group).agree(
            _describe_read(operation, token_map), problem and (type(problem).__name__, str(problem)), patience=patience
        )
    for kind, message in filter(None, problems):
        raise (MemoryError if kind == "MemoryError" else ValueError)(message)


def gather(rows: Tensor, token_map: TokenMap, operation: str, may_be_compiling: bool = False) -> Tensor:
    """All ranks' rows, in the order of their positions. `[rows, ...]` becomes `[positions but padding, ...]`."""
    assert token_map.group
    row_bytes = rows.shape[1:].numel() * rows.itemsize
    needed, problem = row_bytes * (len(token_map.owners) + token_map.size * max(token_map.counts)), None
    if needed > CHECK_MEMORY_ABOVE and needed > free_device_bytes(rows.device):
        problem = does_not_fit(operation, [len(token_map.owners), *rows.shape[1:]], needed)
    agree_on_read(operation, token_map, problem, may_be_compiling)
    joined = _agreeing_in_backward(gather_rows(rows, 0, token_map.counts, token_map.group), token_map, operation)
    return joined.index_select(0, to_device(token_map.gather_order, rows.device))


def sum_over_ranks(part: Tensor, token_map: TokenMap, operation: str, may_be_compiling: bool = False) -> Tensor:
    if token_map.group is None:
        return part
    agree_on_read(operation, token_map, may_be_compiling=may_be_compiling)
    return _agreeing_in_backward(sum_over_group(part, token_map.group), token_map, operation)


def move(rows: Tensor, source: TokenMap, target: TokenMap, operation: str) -> Tensor:
    """The rows that `target` gives this rank. Each of its positions has to have a row under `source`."""
    if source.same_as(target):
        return rows
    destinations, origins = target.owners[source.positions], source.owners[target.positions]
    leaving = (destinations >= 0).nonzero().flatten()
    leaving = leaving[destinations[leaving].argsort(stable=True)]
    rows = rows.index_select(0, to_device(leaving, rows.device))
    if target.group is None or ((source.owners == target.owners) | target.is_padding).all():
        return rows
    agree_on_read(operation, source)
    sizes = [torch.bincount(ranks, minlength=target.size).tolist() for ranks in (destinations[leaving], origins)]
    rows = _agreeing_in_backward(exchange_rows(rows, sizes[0], sizes[1], target.group), source, operation)
    return rows.index_select(0, to_device(inverse(origins.argsort(stable=True)), rows.device))


def with_whole_gradient(operand_from: Tensor, token_map: TokenMap, device: torch.device) -> Tensor:
    """For a plain operand of an operation on sharded rows, to which each rank's rows give a part of the gradient."""
    if not (token_map.group and operand_from.requires_grad and torch.is_grad_enabled()):
        return operand_from
    if token_map.sharing.is_averaged(operand_from):
        return operand_from
    return mean_in_backward(operand_from.to(device), token_map.group)


def require_no_gradient(at_padding: Tensor, token_map: TokenMap, operation: str) -> None:
    """Takes the gradient at padding. Under loss scaling an overflow leaves NaN even where there is a mask."""
    depends = bool(at_padding.nan_to_num(0, 0, 0).any())
    problem = ValueError(f"The loss, through {operation}, {DEPENDS_ON_PADDING}") if depends else None
    agree_on_read(f"the backward of {operation}", token_map, problem, may_be_compiling=True)


def does_not_fit(operation: str, shape: list[int], size: int) -> MemoryError:
    return MemoryError(
        f"{operation} needs a sharded output of shape {shape} whole on every rank, and its {size / 2**30:.3g} GiB do "
        "not fit. Reduce the vocabulary axis first, as cross_entropy, gather, logsumexp and argmax do, or select "
        "fewer tokens: those operations run on each rank's own share"
    )


def _agreeing_in_backward(x: Tensor, token_map: TokenMap, operation: str) -> Tensor:
    """A rank that went on to read an output alone learns here that the others did not."""

    def hook(_: Tensor) -> None:
        read = f"the backward of {operation}"
        with _explaining_different_reads():
            have_agreed = token_map.sharing.begin_backward(**_describe_read(read, token_map))
        if not have_agreed:
            agree_on_read(read, token_map, may_be_compiling=True)

    return in_backward(x, hook)


def _describe_read(operation: str, token_map: TokenMap) -> dict[str, str]:
    read = f"{operation} of {len(token_map.owners)} positions with checksum {token_map.checksum:08x}"
    return {"the output being read": read}


@contextmanager
def _explaining_different_reads() -> Iterator[None]:
    try:
        yield
    except (ValueError, TimeoutError) as error:
        raise ValueError(f"{READ_BY_SOME_RANKS} ({error})") from None
