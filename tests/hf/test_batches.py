"""`parallelize` and `shard_batch`, with no Accelerate: every kind of batch against the stock model."""

import copy

import pytest
import torch
from hf_models import add_lora, compare, documents, gradients, make_model, packed, padded
from ranks import run_ranks

import usp

DEGREES = [{"ulysses_degree": 2, "ring_degree": 2}, {"ulysses_degree": 4}, {"ring_degree": 3}]


def masked(batch, keep):
    labels = torch.full_like(batch["labels"], -100)
    labels[keep] = batch["labels"][keep]
    return {**batch, "labels": labels}


def _every_batch(degrees):
    one = padded(documents([40]))
    left = padded(documents([17, 5, 30]), "left")
    batches = {
        "no mask": {"input_ids": one["input_ids"], "labels": one["labels"]},
        "right padding": padded(documents([17, 5, 30])),
        "left padding": left,
        "left padding with labels": {**left, "labels": left["input_ids"]},
        "left padding with positions": {**left, "position_ids": (left["attention_mask"].cumsum(1) - 1).clamp(min=0)},
        "rows packed differently": packed(documents([1, 3, 5, 9, 22]), documents([30, 10], seed=1)),
        "fewer tokens than ranks": padded(documents([2])),
        "positions that skip": {**one, "position_ids": torch.cat([torch.arange(20), 100 + torch.arange(20)])[None]},
        "a gap in the mask": masked(
            {**one, "attention_mask": (torch.arange(40)[None] // 4 != 2).long()}, (0, slice(13, None))
        ),
        "one label": masked(one, (0, 7)),
        "first three quarters masked": masked(one, (0, slice(30, None))),
    }
    for name, batch in batches.items():
        try:
            compare(make_model(attention="sdpa"), batch, **degrees)
            compare(make_model(attention="sdpa"), batch, explicit=True, **degrees)
        except AssertionError as error:
            raise AssertionError(name) from error


@pytest.mark.parametrize("degrees", DEGREES, ids=str)
def test_padded_packed_and_tiny_batches(degrees):
    run_ranks(degrees.get("ulysses_degree", 1) * degrees.get("ring_degree", 1), _every_batch, degrees)


def _no_labels_at_all():
    model = make_model()
    batch = padded(documents([12]))
    batch["labels"][:] = -100
    loss = model(**usp.hf.shard_batch(batch, usp.hf.parallelize(model))).loss
    loss.backward()
    assert loss == 0
    assert all((grad == 0).all() for grad in gradients(model).values())


def test_a_batch_with_no_labels_has_zero_loss():
    run_ranks(2, _no_labels_at_all)


def _model_features():
    two = packed(documents([9, 31])), packed(documents([20, 3, 10], seed=1))
    for reentrant in (False, True):
        model = make_model()
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        compare(model, *two, ring_degree=2)
    compare(add_lora(make_model()), *two)

    # Only one rank holds a position past the threshold, and the longest row is padded beyond its tokens.
    batch = padded(documents([26, 9]))
    dynamic = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    compare(make_model(rope_parameters=dynamic, max_position_embeddings=16), batch, ring_degree=2)
    long = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "rope_theta": 100.0}
    compare(make_model("phi3", rope_parameters=long, original_max_position_embeddings=24), batch, ring_degree=2)

    compare(make_model("mixtral", "sdpa"), padded(documents([17, 5]), "left"))
    compare(make_model("mixtral"), padded(documents([2])))
    compare(make_model("mixtral"), batch, explicit=True)

    compare(make_model(num_attention_heads=6, num_key_value_heads=3), batch)
    compare(make_model(num_attention_heads=12, num_key_value_heads=12), batch)


def test_checkpointing_lora_dynamic_rope_auxiliary_loss_and_models_in_turn():
    run_ranks(4, _model_features)


def _outputs():
    model = make_model(attention="sdpa").eval()
    twin = type(model)(model.config).eval()  # shares the config object, and must stay as it is
    twin.load_state_dict(model.state_dict())
    attention = usp.hf.parallelize(model, ring_degree=2)
    whole = padded(documents([17, 5, 30]), "left")
    real = whole["attention_mask"].bool()
    batch = usp.hf.shard_batch(whole, attention)
    shard = batch["usp_shard"]
    assert shard.layout.total == 17 + 5 + 30 + 2  # the two pads that predict a label

    expected = twin(**whole)
    loss, logits = model(**{key: value.to("cpu") for key, value in batch.items()}, return_dict=False)
    torch.testing.assert_close(loss, expected.loss)
    torch.testing.assert_close(shard.unshard(logits)[real], expected.logits[real], rtol=1e-4, atol=1e-4)
    embedded = {**whole, "input_ids": None, "inputs_embeds": twin.get_input_embeddings()(whole["input_ids"])}
    torch.testing.assert_close(model(**usp.hf.shard_batch(embedded, attention)).loss, expected.loss)
    torch.testing.assert_close(copy.deepcopy(model)(**batch).loss, expected.loss)
    torch.testing.assert_close(torch.compile(model, backend="eager")(**batch).loss, expected.loss)
    model.lm_head = torch.compile(model.lm_head, backend="eager")  # as Accelerate's regional compilation does
    torch.testing.assert_close(model(**batch).loss, expected.loss)
    torch.testing.assert_close(model(**whole).logits[real], expected.logits[real], rtol=1e-4, atol=1e-4)
    with usp.hf.unsharded(model):
        torch.testing.assert_close(model(**whole).logits, expected.logits)

    prompt = {key: whole[key] for key in ("input_ids", "attention_mask")}
    tokens = twin.generate(**prompt, max_new_tokens=4)
    assert torch.equal(model.generate(**usp.hf.shard_batch(prompt, attention), max_new_tokens=4), tokens)
    if attention.rank == 0:  # needs no other rank
        assert torch.equal(model.generate(**prompt, max_new_tokens=4), tokens)


def test_logits_generate_and_compile():
    run_ranks(2, _outputs)


@pytest.mark.parametrize(
    "flat",
    [lambda x: x.view(-1), lambda x: x.reshape(-1), lambda x: x.flatten(), lambda x: x.squeeze(0), lambda x: x[0]],
)
def test_shifting_flattened_labels_raises(flat):
    tokens = torch.arange(8)[None]
    labels = flat(usp.hf.shard_batch({"input_ids": tokens, "labels": tokens}, usp.USPAttention())["labels"])
    assert labels.tolist() == list(range(8))
    with pytest.raises(ValueError, match="shift tokens inside"):
        labels[1:]
