"""`reduce_memory` without Accelerate: the loss and every gradient against the stock model on one process."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hf_models import add_lora, documents, gradients, make_model, packed, padded, relative_error
from peft import LoraConfig, get_peft_model
from ranks import run_ranks
from test_families import MAIN, PLAIN
from transformers import LlamaForSequenceClassification

import usp
import usp.hf.memory.model
from usp.hf import free_memory
from usp.hf.memory import placement
from usp.hf.memory.footprint import Footprint, slice_heads
from usp.layout import Grid
from usp.runtime.passes import ForwardPass

BATCHES = padded(documents([17, 5, 30])), packed(documents([3, 28, 9]), documents([25, 15]))
ROWS = BATCHES[0], padded(documents([25, 25]))  # not every stock family keeps packed documents apart
SCALED = {"granite": {"logits_scaling": 4.0}, "cohere": {"logit_scale": 0.5}}


def compare(model, batches=BATCHES, degrees=None, **settings):
    """All the forward passes come first, so each backward has to find its own batch."""
    reference = copy.deepcopy(model)
    expected = sum(reference(**batch, use_cache=False).loss for batch in batches)
    (0.3 * expected).backward()
    usp.hf.reduce_memory(model, **{"tile": 7, **settings})
    if degrees:
        attention = usp.hf.parallelize(model, *degrees)
        batches = [batches[0], *(usp.hf.shard_batch(batch, attention) for batch in batches[1:])]
    outputs = [model(**batch) for batch in batches]
    assert all(output.logits is None for output in outputs)
    loss = sum(output.loss for output in outputs)
    (0.3 * loss).backward()
    torch.testing.assert_close(loss, expected, rtol=1e-5, atol=0)
    assert relative_error(gradients(model, average=bool(degrees)), gradients(reference)) < 1e-4


@pytest.mark.parametrize("family", PLAIN)
def test_family_on_one_process(family):
    compare(make_model(family, **SCALED.get(family, {})), ROWS, offload=True, keep=1)


def _families_sharded():
    for index, family in enumerate(MAIN):
        compare(make_model(family), ROWS, (2, 2), offload=index % 2 == 0, keep=1, tile=3 + 4 * dist.get_rank())
    compare(make_model(hidden_size=56, num_attention_heads=14), degrees=(4, 1), offload=True)
    # Some ranks have no token, and most no label. The head dim is one that the core pads.
    compare(make_model(head_dim=12), [padded(documents([2]))], (2, 2), offload=True)
    compare(make_model(attention="sdpa"), [padded(documents([17, 5, 30]), "left")], (1, 4))


def test_families_on_ranks_whose_tile_counts_differ():
    for family in MAIN:
        make_model(family)  # imports its code before the ranks fork
    run_ranks(4, _families_sharded)


@pytest.mark.parametrize(("heads", "kv_heads"), [(32, 8), (28, 4), (40, 10), (64, 8), (12, 12), (8, 1), (6, 2)])
def test_slices_take_each_head_once_and_no_longer_than_one_call(heads, kv_heads):
    for ulysses in range(1, heads + 1):
        table = torch.arange(heads).view(kv_heads, -1)
        head_slices = [
            table[head_slice.kv, head_slice.readers].flatten()
            for head_slice in slice_heads(heads, kv_heads, ulysses, True)
        ]
        assert sorted(torch.cat(head_slices).tolist()) == list(range(heads)) and min(map(len, head_slices)) >= ulysses
        assert sum(-(-len(head_slice) // ulysses) for head_slice in head_slices) == -(-heads // ulysses)


def test_left_padding_and_dynamic_rope():
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    model = make_model(attention="sdpa", rope_parameters=rope, max_position_embeddings=16)
    compare(model, [padded(documents([17, 5, 30]), "left")])


@pytest.mark.parametrize("targets", [{}, {"target_modules": ["lm_head", "up_proj"]}, {"modules_to_save": ["lm_head"]}])
def test_lora(targets):
    config = LoraConfig(**{"target_modules": "all-linear", **targets}, init_lora_weights=False, task_type="CAUSAL_LM")
    compare(get_peft_model(make_model(), config))


def test_lora_added_afterwards_and_a_copy():
    model, reference = make_model(), add_lora(make_model())
    usp.hf.reduce_memory(model, tile=7)
    model = add_lora(copy.deepcopy(model))
    model.load_state_dict(reference.state_dict())
    assert model(**BATCHES[0]).logits is None
    for each in (model, reference):
        each(**BATCHES[0]).loss.backward()
    assert relative_error(gradients(model), gradients(reference)) < 1e-4


def test_compiled():
    model, reference = make_model("gemma2"), make_model("gemma2")
    usp.hf.reduce_memory(model, tile=7)
    for each in (torch.compile(model, backend="aot_eager"), reference):
        each(**BATCHES[0]).loss.backward()
    assert relative_error(gradients(model), gradients(reference)) < 1e-4


def test_hooks_on_weights_see_the_whole_gradient_once():
    model, seen = make_model(tie_word_embeddings=True), []
    for weight in model.parameters():
        weight.register_hook(seen.append)
    compare(model, BATCHES[:1])
    assert len(seen) == len(list(model.parameters()))


def _step_with_hooks(model):
    vector, kept = torch.linspace(-1, 1, 48, requires_grad=True), []
    model.model.layers[0].mlp.register_forward_hook(lambda _, args, out: out + vector)
    model.model.layers[1].mlp.register_forward_hook(lambda _, args, out: kept.append(out))
    loss = model(**BATCHES[1], use_cache=False).loss
    (loss + kept[0].square().mean()).backward()
    return vector


def test_hooks_inside_a_layer_that_add_a_trained_vector_or_keep_an_output():
    grads = []
    for reduced in (True, False):
        model = make_model(num_hidden_layers=3)
        if reduced:
            usp.hf.reduce_memory(model, tile=7)
        vector = _step_with_hooks(model)
        grads.append(gradients(model) | {"vector": vector.grad})
    assert relative_error(*grads) < 1e-4


def test_a_classification_head():
    reference = LlamaForSequenceClassification(make_model().config)
    model = copy.deepcopy(reference)
    usp.hf.reduce_memory(model, tile=7)
    for each in (model, reference):
        each(**BATCHES[0] | {"labels": torch.tensor([0, 1, 1])}).loss.backward()
    assert relative_error(gradients(model), gradients(reference)) < 1e-4


def test_hidden_states_tuples_and_a_second_backward():
    model, reference = make_model("mixtral"), make_model("mixtral")
    usp.hf.reduce_memory(model, offload=True, tile=7)
    for each in (model, reference):
        loss, *_, states, _ = each(**BATCHES[1], output_hidden_states=True, return_dict=False, use_cache=False)
        loss.backward(retain_graph=True)
        (loss + states[1].square().mean()).backward()
    assert relative_error(gradients(model), gradients(reference)) < 1e-4


@pytest.mark.parametrize("keep", [0, 2])
def test_dropout_is_repeated_in_backward(keep):
    """Masks differ from the stock model's, so the gradient is compared with the slope of the loss."""
    model = make_model("phi3").double()
    for layer in model.model.layers:
        layer.self_attn.attention_dropout = layer.resid_attn_dropout.p = layer.resid_mlp_dropout.p = 0.3
    config = LoraConfig(target_modules="all-linear", lora_dropout=0.3, init_lora_weights=False, task_type="CAUSAL_LM")
    model = get_peft_model(model, config)
    usp.hf.reduce_memory(model, tile=16, keep=keep)

    def loss_at(shift):
        with torch.no_grad():
            for name, grad in grads.items():
                model.get_parameter(name).add_(grad, alpha=shift)
        torch.manual_seed(1)
        return model(**BATCHES[1]).loss

    grads = {}
    loss_at(0).backward()
    assert model(**BATCHES[1]).loss != loss_at(0)
    grads, shift = gradients(model), 1e-4
    slope = (loss_at(shift) - loss_at(-2 * shift)) / (2 * shift)
    assert slope.item() == pytest.approx(sum(grad.square().sum() for grad in grads.values()).item(), rel=1e-3)


def test_backward_repeats_the_mode_and_the_adapter_of_its_forward():
    settings = {"target_modules": ["q_proj", "down_proj"], "init_lora_weights": False, "lora_dropout": 0.5}
    model = get_peft_model(make_model(), LoraConfig(**settings))
    model.add_adapter("other", LoraConfig(**settings))
    reference = copy.deepcopy(model)
    usp.hf.reduce_memory(model, tile=8)
    for each in (model, reference):
        loss = 0
        for adapter in ("default", "other"):
            each.eval().set_adapter(adapter)
            for name, weight in each.named_parameters():
                weight.requires_grad_("lora" in name)
            loss = loss + each(**ROWS[0], use_cache=False).loss
        each.train()
        loss.backward()
    assert gradients(model).keys() == gradients(reference).keys()
    assert relative_error(gradients(model), gradients(reference)) < 1e-4


def test_a_model_without_dropout_leaves_the_generator_alone():
    model = make_model()
    usp.hf.reduce_memory(model, tile=7)
    before = torch.get_rng_state()
    model(**BATCHES[0]).loss.backward()
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_rounds_no_worse_than_the_stock_model(dtype):
    exact, stock, model = make_model(), make_model(), make_model()
    usp.hf.reduce_memory(model, tile=16)
    for each in (exact, stock, model):
        with torch.autocast("cpu", dtype, enabled=each is not exact):
            (128 * each(**BATCHES[1], use_cache=False).loss).backward()
    errors = [relative_error(gradients(each), gradients(exact)) for each in (model, stock)]
    assert errors[0] < 2 * errors[1] < 0.5


def test_logits_and_generation_are_the_stock_models():
    model, reference, batch = make_model("gemma2"), make_model("gemma2"), BATCHES[1]
    usp.hf.reduce_memory(model, tile=7)
    expected = reference(**batch, use_cache=False)
    torch.testing.assert_close(model(**batch, skip_logits=False).logits, expected.logits)
    torch.testing.assert_close(model.eval()(**batch).logits, expected.logits)
    with torch.no_grad():
        output = model(**batch, skip_logits=True)
    assert output.logits is None and output.loss.item() == pytest.approx(expected.loss.item(), rel=1e-5)
    prompt = batch["input_ids"][:, :20]
    assert torch.equal(model.generate(prompt, max_new_tokens=4), reference.eval().generate(prompt, max_new_tokens=4))
    assert model.state_dict().keys() == reference.state_dict().keys()


def _share_repeated(model, batch):
    with mock.patch.object(ForwardPass, "run", autospec=True, side_effect=ForwardPass.run) as forward:
        loss = model(**batch).loss
        before = forward.call_count
        loss.backward()
    return (forward.call_count - before) / before


@pytest.mark.parametrize(
    ("settings", "repeated"), [({}, 0), ({"offload": True}, 0), ({"keep": 1}, 2), ({"keep": 0}, 3)]
)
def test_backward_repeats_only_the_attention_that_was_not_kept(settings, repeated):
    model = make_model(num_hidden_layers=3)
    model.gradient_checkpointing_enable()
    usp.hf.reduce_memory(model, tile=16, **settings)
    assert _share_repeated(model, BATCHES[0]) == repeated / 3


def _one_rank_is_tight():
    model, batch = make_model(num_hidden_layers=3), packed(documents([64]))
    footprint = Footprint.of(model.config, 4, Grid(1, 2), 8)
    tight = dist.get_rank() == 1
    host = footprint.host_bytes(32, 1 if tight else 3)
    device = footprint.device_bytes(32, True, 1) + sum(weight.nbytes for weight in model.model.parameters())
    with mock.patch.object(placement, "free_device_bytes", lambda *_: device):
        compare(model, [batch], (1, 2), offload=True, tile=8, host_bytes=host)
    assert model.usp_memory.kept_on == ("host", "device" if tight else "host", None)

    usp.hf.reduce_memory(model, offload=True, host_bytes=1000 if tight else host)
    with pytest.raises(MemoryError, match=r"needs 2.29e-05 GiB of pinned host memory on a rank with 32 tokens"):
        model(**usp.hf.shard_batch(batch, usp.hf.parallelize(model, 1, 2)))


def test_ranks_keep_what_the_tightest_has_room_for():
    run_ranks(2, _one_rank_is_tight)


def test_a_containers_limit_counts(tmp_path, monkeypatch):
    (tmp_path / "job/step").mkdir(parents=True)
    files = {"cgroup": "0::/job/step\n", "job/step/memory.max": "max\n", "job/memory.max": "9000\n"}
    files |= {"job/memory.current": "5000\n", "job/memory.stat": "anon 4700\nactive_file 100\ninactive_file 200\n"}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(free_memory, "CGROUPS", tmp_path)
    monkeypatch.setattr(free_memory, "MEMBERSHIP", tmp_path / "cgroup")
    assert free_memory.free_host_bytes() == 4300


def test_refusals():
    model, batch = make_model(), BATCHES[0]
    with pytest.raises(ValueError, match=r"only models that usp can shard.*its own attention"):
        usp.hf.reduce_memory(make_model("bloom"))
    with pytest.raises(ValueError, match="tile must be"):
        usp.hf.reduce_memory(model, tile=0)
    with pytest.raises(ValueError, match="pass offload=True too"):
        usp.hf.reduce_memory(model, host_bytes=1)
    usp.hf.reduce_memory(model)
    for changes, message in [
        ({"use_cache": True}, "cannot train with a cache"),
        ({"output_attentions": True}, "cannot train with output_attentions"),
        ({"labels": batch["input_ids"]}, "labels on its right padding"),
        ({"labels": batch["labels"].masked_fill(batch["labels"] > 0, 64)}, "below the vocabulary size"),
        ({"logits_to_keep": 3}, "the head got"),
    ]:
        with pytest.raises(ValueError, match=message):
            model(**batch | changes)
    with model.lm_head.register_forward_hook(lambda *call: call[2] / 2), pytest.raises(ValueError, match="its logits"):
        model(**batch)
    kept = []
    with (
        model.lm_head.register_forward_hook(lambda *call: kept.append(call[2])),
        pytest.raises(ValueError, match="uses logits"),
    ):
        (model(**batch).loss + kept[0].square().mean()).backward()
    mlp, vector = model.model.layers[0].mlp, torch.ones(48, requires_grad=True)
    mlp.forward = lambda x: type(mlp).forward(mlp, x) + vector
    with pytest.raises(ValueError, match="not one of its parameters"):
        model(**batch).loss.backward()
    model.model.layers[0].mlp.gain = torch.ones(1, requires_grad=True)
    with pytest.raises(ValueError, match="mlp of LlamaDecoderLayer trains a tensor that is no parameter"):
        model(**batch)
    model.loss_function = lambda *args, **kwargs: 0
    with pytest.raises(ValueError, match="custom loss_function"):
        model(**batch)
