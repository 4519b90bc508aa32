"""Every type of the installed Transformers is exact or refused, and one that usp does not know is compared first."""

import copy
import inspect
import subprocess
import sys
from functools import wraps
from importlib.metadata import version
from types import SimpleNamespace

import pytest
import sweep
import torch
import torch.nn.functional as F
from hf_models import compare, documents, gradients, make_model, padded, relative_error
from ranks import run_ranks
from tiny_models import KINDS, tiny_config, tiny_model
from transformers import AutoModel, AutoModelForSequenceClassification, LlamaConfig, LlamaForCausalLM, masking_utils
from transformers.integrations import hub_kernels
from transformers.models.qwen3_5 import modeling_qwen3_5

import usp
from usp.cli import check, plan
from usp.hf.models import comparison, tested
from usp.hf.outputs.dispatch import gather

QUICK = [("causal", "llama4_text"), ("causal", "gemma4_text"), ("image-text", "llava"), ("encoder", "modernbert")]
TYPES = [(kind, name) for kind, (_, names) in KINDS.items() for name in names]


@pytest.mark.parametrize(
    ("kind", "name"), [pytest.param(*each, marks=() if each in QUICK else pytest.mark.slow) for each in TYPES]
)
def test_a_type_is_exact_or_refused(kind, name):
    verdicts = sweep.results_of(kind, name)
    assert not verdicts["text"].startswith(("wrong", "crashed")), verdicts
    lists = {"text": tested.TEXT, "reduce_memory": tested.REDUCE_MEMORY, **tested.MEDIA}
    for column, verdict in verdicts.items():
        if name in lists[column] and version("transformers").startswith("5.27."):  # from which the lists come
            assert verdict == sweep.EXACT, column
        elif name in lists[column]:
            assert not verdict.startswith(("wrong", "crashed")), (column, verdict)


def test_how_many_types_are_exact():
    assert len(tested.TEXT & KINDS["causal"][1].keys()) >= (120 if len(KINDS["causal"][1]) > 200 else 100)
    assert len(tested.MEDIA["image"]) >= 30
    assert {"gemma4", "llama4", "glm4_moe_lite", "minimax_m2", "modernbert"} <= tested.TEXT


class UnknownConfig(LlamaConfig):
    model_type = "unknown"


def unknown_model(fault=None, **sizes):
    settings = {key: x for key, x in make_model(**sizes).config.to_dict().items() if key != "model_type"}
    model = LlamaForCausalLM(UnknownConfig(**settings))
    if fault:
        model.model.layers[1].mlp = torch.nn.Sequential(Fault(fault), model.model.layers[1].mlp)
    return model


class Fault(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.gate = function, torch.nn.Parameter(torch.zeros(1))  # as made, it hides the fault

    def forward(self, x):
        return x + self.gate * self.function(x) if self.training else x


def convolution(x):
    return F.conv1d(F.pad(x.mT, (1, 0)), x.new_full((x.shape[2], 1, 2), 0.5), groups=x.shape[2]).mT


FAULTS = {
    "a convolution": (convolution, "differs from its stock self"),
    "positions from arange": (lambda x: torch.arange(x.shape[1])[:, None].sin(), "torch.arange"),
    "late positions from arange": (lambda x: x * (torch.arange(x.shape[1])[:, None] // 8192), "torch.arange"),
    "positions from cumsum": (lambda x: torch.ones_like(x).cumsum(1).sin(), "differs from its stock self"),
    "a mean over the sequence": (lambda x: x.mean(1, keepdim=True), "differs from its stock self"),
    "a mean over the batch": (lambda x: x.mean((0, 1)), "differs from its stock self"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_planted_faults_are_refused(name):
    function, reason = FAULTS[name]
    with pytest.raises(ValueError, match=reason):
        usp.hf.parallelize(unknown_model(function))


def test_the_comparison_takes_no_fused_kernel(monkeypatch):
    """flash-linear-attention's rounds to TF32, which is over the tolerance."""
    torch_rule = inspect.unwrap(modeling_qwen3_5.torch_chunk_gated_delta_rule)

    def rounding(query, key, value, g, beta, use_qk_l2norm_in_kernel):
        out, state = torch_rule(query, key, value, g, beta, use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel)
        return out.bfloat16().float(), state

    monkeypatch.setitem(sys.modules, "fused", SimpleNamespace(rule=rounding))
    routed = hub_kernels.use_kernel_func_from_hub_with_fallback("rule", "fused")(torch_rule)
    monkeypatch.setattr(modeling_qwen3_5, "torch_chunk_gated_delta_rule", routed)
    assert comparison.compare_with_stock(tiny_model("causal", "qwen3_5_text")) < 1e-5


def test_a_tested_name_does_not_vouch_for_what_is_inside():
    model = make_model()
    model.model.layers[1].mlp = Fault(convolution)
    with pytest.raises(ValueError, match="differs from its stock self"):
        usp.hf.parallelize(model)
    for place in ("mlp", "input_layernorm"):  # a norm's class asks for a kernel from the Hub
        model = make_model()
        model.model.layers[1].get_submodule(place).forward = convolution
        with pytest.raises(ValueError, match="differs from its stock self"):
            usp.hf.parallelize(model)
    config = tiny_config("image-text", "llava")
    config.text_config = tiny_config("causal", "minimax")
    with pytest.raises(ValueError, match="differs from its stock self"):
        usp.hf.parallelize(KINDS["image-text"][0].from_config(config))
    with pytest.raises(ValueError, match="each rank would skip other layers"):
        usp.hf.parallelize(make_model("opt", ffn_dim=8, layerdrop=0.3))


@pytest.mark.parametrize("disguised", [False, True])
def test_a_patch_after_parallelize_is_refused_until_it_has_been_compared(disguised):
    model, batch = make_model(), {"input_ids": torch.arange(3, 23)[None]}
    usp.hf.parallelize(model)
    mlp, expected = model.model.layers[1].mlp, gather(model(**batch).logits)
    stock = mlp.forward
    disguise = wraps(stock) if disguised else lambda function: function
    mlp.forward = disguise(lambda x: stock(x))
    with pytest.raises(ValueError, match=r"test_every_type.py, line \d+\) after the model was prepared"):
        model(**batch)
    usp.hf.parallelize(model)
    torch.testing.assert_close(gather(model(**batch).logits), expected)
    mlp.forward = disguise(lambda x: convolution(x))
    with pytest.raises(ValueError, match="after the model was prepared"):
        model(**batch)
    with pytest.raises(ValueError, match="differs from its stock self"):
        usp.hf.parallelize(model)


def test_an_unknown_mask_is_refused(monkeypatch):
    def dilated(**kwargs):
        return masking_utils.create_causal_mask(**kwargs, and_mask_function=lambda b, h, q, k: (q - k) % 4096 != 4095)

    monkeypatch.setattr(sys.modules[LlamaForCausalLM.__module__], "create_causal_mask", dilated)
    with pytest.raises(ValueError, match="mask that usp does not implement"):
        usp.hf.parallelize(unknown_model())


def _an_unknown_type():
    model = unknown_model()
    before, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    comparison.check_and_compare(model, model)
    assert torch.equal(state, torch.get_rng_state())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    compare(unknown_model(), padded(documents([17, 5, 30])), ring_degree=2)
    with pytest.raises(ValueError, match="reduce_memory has not been found exact"):
        usp.hf.reduce_memory(unknown_model())

    large = unknown_model(hidden_size=1536, intermediate_size=1024, vocab_size=2000).bfloat16()
    assert comparison.compare_with_stock(large) < 1e-5
    with torch.device("meta"):
        unloaded = LlamaForCausalLM(large.config)
    assert comparison.compare_with_stock(unloaded) < 1e-5

    usp.hf.FAMILIES.add("unknown")
    usp.hf.parallelize(unknown_model(convolution))


def test_an_unknown_type_that_matches_is_sharded_and_a_script_may_vouch_for_one():
    run_ranks(2, _an_unknown_type)


REMOTE = """
from transformers import LlamaConfig, LlamaForCausalLM, LlamaModel

class Body(LlamaModel):
    def __init__(self, config):
        super().__init__(config)
        self.norm.forward = lambda x: x - x.mean(1, keepdim=True)
        self.norm.forward.__module__ = "torch"  # so that only the model's home gives it away

class Model(LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        self.model = Body(config)
"""


def test_the_commands_agree_with_parallelize(tmp_path, capsys):
    for kind, name in [("image-text", "qwen3_vl"), ("causal", "gemma4_text"), ("causal", "bloom"), ("encoder", "esm")]:
        tiny_config(kind, name).save_pretrained(tmp_path / name)
    for main, command in ((check.main, []), (plan.main, ["--world-size", "2", "--seq-len", "4096"])):
        for name in ("qwen3_vl", "gemma4_text"):
            main([*command, "--model", str(tmp_path / name)])
        for name, reason in (("bloom", "its own attention"), ("esm", "differs from its stock self")):
            with pytest.raises(ValueError, match=reason):
                main([*command, "--model", str(tmp_path / name)])
    assert "also tested with: images, video" in capsys.readouterr().out


@pytest.mark.slow
def test_remote_code_is_compared_whatever_it_calls_itself(tmp_path, monkeypatch):
    config = make_model().config
    config.auto_map = {"AutoModelForCausalLM": "modelling.Model"}
    config.save_pretrained(tmp_path)
    (tmp_path / "modelling.py").write_text(REMOTE)
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    program = (
        "import sys, transformers as t, usp; config = t.AutoConfig.from_pretrained(sys.argv[1]); "
        "usp.hf.parallelize(t.AutoModelForCausalLM.from_config(config, trust_remote_code=True))"
    )
    for command in (["-c", program], ["-m", "usp", "check", "--trust-remote-code", "--model"]):
        result = subprocess.run([sys.executable, *command, str(tmp_path)], capture_output=True, text=True)
        assert result.returncode and "differs from its stock self" in result.stderr


def _embedding_and_classification(name):
    config, (prefix, *rows) = tiny_config("encoder", name), documents([33, 17, 5, 9])
    for side in ("right", "left"):
        batch = padded([prefix + row for row in rows], side)
        del batch["labels"]
        if name == "xmod":
            config.languages, batch["lang_ids"] = ["en_XX", "de_DE"], torch.tensor([1, 0, 1])
        if name != "modernbert":
            batch["token_type_ids"] = (torch.arange(50)[None] > 20).long()

        def pooled(model, batch=batch):
            mask, output = batch["attention_mask"][..., None], model(**batch)
            embeddings = F.normalize((output.last_hidden_state * mask).sum(1) / mask.sum(1))
            return F.cross_entropy(5 * embeddings @ embeddings.roll(1, 1).T, torch.arange(3))

        def classified(model, batch=batch):
            return model(**batch, labels=torch.tensor([0, 1, 1])).loss

        for auto, loss_of in [(AutoModel, pooled), (AutoModelForSequenceClassification, classified)][
            : 1 + (side == "right")
        ]:
            torch.manual_seed(0)
            model = auto.from_config(copy.deepcopy(config)).eval()
            reference = copy.deepcopy(model)
            usp.hf.parallelize(model, 2, 2)
            losses = [loss_of(each) for each in (model, reference)]
            torch.testing.assert_close(*losses)
            torch.autograd.backward(losses)
            assert relative_error(gradients(model, average=True), gradients(reference)) < 1e-4


@pytest.mark.parametrize(
    "name",
    [
        "modernbert",
        "albert",
        pytest.param("bert", marks=pytest.mark.slow),
        pytest.param("xlm-roberta", marks=pytest.mark.slow),
        pytest.param("xmod", marks=pytest.mark.slow),
    ],
)
def test_encoders_embed_and_classify(name):
    tiny_model("encoder", name)
    run_ranks(4, _embedding_and_classification, name)


def _turned_bidirectional():
    prefix, *rows = documents([33, 17, 5])
    batch = padded([prefix + row for row in rows])
    if not version("transformers").startswith("5.17."):  # where it has a mask rule of its own, and is refused
        compare(make_model("gemma3_text", use_bidirectional_attention=True), batch, ring_degree=2)
    compare(make_model(), batch | {"is_causal": False}, ring_degree=2)


def test_a_decoder_that_is_told_to_look_both_ways_shares_no_prefix():
    run_ranks(2, _turned_bidirectional)
