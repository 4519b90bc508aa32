"""Runs the launchers and the examples as a user does."""

import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from importlib.metadata import version

import pytest
from manual import ROOT
from ranks import free_port as free_port

MODULES = {"usp": "usp", "torchrun": "torch.distributed.run", "accelerate": "accelerate.commands.accelerate_cli"}


@contextmanager
def started(command, prefix=(), cwd=ROOT, **variables):
    program, *arguments = command.split()
    module = [] if program == "python" else ["-m", MODULES[program]]
    process = subprocess.Popen(
        [*prefix, sys.executable, *module, *arguments],
        cwd=cwd,
        env=os.environ | variables,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGTERM)  # torchrun passes it on to its ranks
        process.wait()


def run(command, fails=False, **variables):
    with started(command, **variables) as process:
        output = process.communicate(timeout=550)[0]
    assert bool(process.returncode) == fails, output
    return output


def losses(output):
    return [float(loss) for loss in re.findall(r"(?:  loss |'loss': '?)([\d.]+)", output)]


resumes_on_cpu = pytest.mark.skipif(
    version("accelerate").startswith("1.15."),
    reason='with or without usp, accelerate 1.15 names the device "cpu:0", to which Trainer cannot load an optimizer',
)
