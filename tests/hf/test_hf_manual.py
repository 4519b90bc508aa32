"""The manual's snippets for Accelerate and long sequences, against the same steps with neither usp nor Accelerate."""

from hf_jobs import update, use, weights
from hf_loops import ROWS
from hf_models import gradients, make_model, padded, relative_error
from manual import blocks
from ranks import run_ranks
from torch.optim import SGD
from torch.utils.data import DataLoader

import usp


def _accelerate_page():
    use("fsdp")
    model = make_model()
    before = weights(model)
    names = {"model": model, "optimizer": SGD(model.parameters(), 0.1)}
    names["loader"] = DataLoader(ROWS[:8], 2, collate_fn=padded)
    exec("\n".join(blocks("docs/accelerate.md")), names)
    return update(weights(names["model"]), before)


def test_the_accelerate_page():
    model = make_model()
    before, optimizer = weights(model), SGD(model.parameters(), 0.1)
    for first in (0, 4):  # each of the two groups takes two rows in a step
        sum(model(**padded(ROWS[i : i + 2])).loss / 2 for i in (first, first + 2)).backward()
        optimizer.step()
        optimizer.zero_grad()
    for actual in run_ranks(8, _accelerate_page, init=False):
        assert relative_error(actual, update(weights(model), before)) < 1e-4


def test_the_long_sequences_page():
    model, plain, batch = make_model(), make_model(), padded(ROWS[:2])
    exec(blocks("docs/long-sequences.md")[0], {"usp": usp, "model": model, "batch": batch})
    plain(**batch).loss.backward()
    assert model.usp_memory and relative_error(gradients(model), gradients(plain)) < 1e-4
