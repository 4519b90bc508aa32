import os

# Ranks are forked from this process, and a fork does not survive a thread pool.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["TOKENIZERS_PARALLELISM"] = "false"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # or each of TRL's trainers would report to the Hub

import pytest
import torch
import torch._dynamo
import torch._inductor.config  # imported here once, and not by each forked rank
from filelock import FileLock

torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


def pytest_collection_modifyitems(config, items):
    for item in items:
        if "one_at_a_time" in item.fixturenames:  # the wait for its turn does not count towards its limit
            item.add_marker(pytest.mark.timeout(float(config.getini("timeout")), func_only=True))


@pytest.fixture
def one_at_a_time(tmp_path_factory):
    """For jobs on a pretrained model, two of which can exhaust the memory of a small machine."""
    with FileLock(tmp_path_factory.getbasetemp().parent / "pretrained.lock"):
        yield
