"""The table that the soaks print: whatever could leak, on the first rank."""

import gc
import os
from pathlib import Path

import torch
import torch.distributed as dist

from usp.cli.job import say

HEADER = "step  host MiB  GPU MiB used  reserved  objects  open files  process groups  store keys"


def report(step: int, steps: int) -> None:
    """Prints eight rows in a run."""
    if step == 1:
        say(HEADER)
    if step % max(1, steps // 8):
        return
    host = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20
    used, reserved = torch.cuda.memory_allocated() / 2**20, torch.cuda.memory_reserved() / 2**20
    files, keys = len(os.listdir("/proc/self/fd")), dist.group.WORLD.get_group_store().num_keys()
    objects, groups = len(gc.get_objects()), dist.get_pg_count()
    say(f"{step:4}{host:10.1f}{used:14.1f}{reserved:10.1f}{objects:9}{files:12}{groups:16}{keys:12}")
