"""An exception on only some ranks of a group ends the job: a script that caught it would leave the rest waiting."""

from datetime import timedelta

import torch.distributed as dist

from usp.distributed.groups import agreement_of

PATIENCE = timedelta(seconds=20)


class FailedAlone(BaseException):
    """Not an `Exception`, so that it passes a loop that skips bad batches."""


def end_job_unless_all_failed(group: dist.ProcessGroup, error: Exception) -> None:
    """For a rank on which `error` left a pass that the group began together. Returns if all failed at the same call."""
    agreement = agreement_of(group)
    if agreement.broken:  # `error` says so, and so will every later call
        return
    try:
        agreement.agree({"the place in the script": "an exception in the model"}, patience=PATIENCE)
    except (ValueError, RuntimeError, TimeoutError):
        raise FailedAlone(
            f"rank {dist.get_rank()} raised {type(error).__name__}: {error}\nThe other ranks of its sequence-parallel "
            "group did not raise at the same place, and would wait for it, so the job cannot skip this batch. Mend the "
            "cause, or leave such batches out before calling the model"
        ) from error
