"""The manual's snippets that need a model around them, against the same steps with neither usp nor Accelerate."""

import torch
from hf_jobs import update, use, weights
from hf_loops import ROWS
from hf_models import gradients, make_model, padded, relative_error
from manual import blocks
from ranks import run_ranks
from torch.optim import SGD
from torch.utils.data import DataLoader

import usp


def _accelerate_loop():
    use("fsdp")
    model = make_model()
    before = weights(model)
    names = {"model": model, "optimizer": SGD(model.parameters(), 0.1)}
    names["loader"] = DataLoader(ROWS[:8], 2, collate_fn=padded)
    exec(blocks("docs/loops.md")[-1], names)
    return update(weights(names["model"]), before)


def test_the_accelerate_loop():
    model = make_model()
    before, optimizer = weights(model), SGD(model.parameters(), 0.1)
    for first in (0, 4):  # each of the two groups takes two rows in a step
        sum(model(**padded(ROWS[i : i + 2])).loss / 2 for i in (first, first + 2)).backward()
        optimizer.step()
        optimizer.zero_grad()
    for actual in run_ranks(8, _accelerate_loop, init=False):
        assert relative_error(actual, update(weights(model), before)) < 1e-4


def _explicit_shards():
    tokens = torch.arange(40).view(2, 20)
    exec(blocks("docs/transformers.md")[0], names := {"usp": usp, "model": make_model(), "tokens": tokens})
    torch.testing.assert_close(names["logits"], make_model()(tokens).logits, atol=1e-4, rtol=1e-4)


def test_explicit_shards():
    run_ranks(2, _explicit_shards)


def test_the_long_sequences_page():
    model, plain, batch = make_model(), make_model(), padded(ROWS[:2])
    exec(blocks("docs/long-sequences.md")[0], {"usp": usp, "model": model, "batch": batch})
    plain(**batch).loss.backward()
    assert model.usp_memory and relative_error(gradients(model), gradients(plain)) < 1e-4
