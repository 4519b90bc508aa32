"""What would train to a wrong result raises on every rank, with the cause, before the first step."""

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator, DataLoaderConfiguration, ParallelismConfig
from hf_jobs import parallelism, use
from hf_models import documents, make_model, packed, padded
from hf_trainers import ROWS
from peft import PromptTuningConfig, get_peft_model
from ranks import run_ranks
from torch.utils.data import DataLoader
from transformers import AutoModelForSequenceClassification, BertConfig, BertModel, DynamicCache

import usp


def refused(reason, function, *args, **kwargs):
    with pytest.raises(ValueError, match=reason):
        function(*args, **kwargs)


def _models():
    parallelize = usp.hf.parallelize
    refused("such as Mamba-1", parallelize, make_model("jamba"))
    refused("its own attention", parallelize, make_model("bloom"))
    refused("holds no Transformers model", parallelize, torch.nn.Linear(2, 2))
    prompt = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    refused("plain LoRA", parallelize, get_peft_model(make_model(), prompt))
    model = make_model()
    model.model.layers[0].mlp.mixer = torch.nn.Conv1d(2, 2, 3)
    refused("Conv1d", parallelize, model)
    bert = BertConfig(hidden_size=8, num_attention_heads=2, num_hidden_layers=1, chunk_size_feed_forward=4)
    refused("chunk_size_feed_forward", parallelize, BertModel(bert))

    def forward(model, **more):
        parallelize(model)
        return model(**padded(documents([20])) | more)

    model = make_model()
    model.model.layers[0].self_attn.is_causal = False
    refused("disagrees with is_causal=False", forward, model)
    gap = (torch.arange(20)[None] != 4).long()
    refused("padding between real tokens", forward, make_model("mistral"), attention_mask=gap, labels=None)
    classifier = AutoModelForSequenceClassification.from_config(make_model().config)
    refused("the whole batch", classifier, **usp.hf.shard_batch(padded(documents([20])), parallelize(classifier)))
    model = make_model()
    model.model.layers[1].self_attn.forward = lambda hidden_states, **_: (hidden_states, None)
    refused("only 1 of 2 layers", forward, model)
    model = make_model()
    add = lambda _, args, kwargs: (args, {**kwargs, "block_table": torch.ones(1)})  # noqa: E731
    model.model.layers[0].self_attn.register_forward_pre_hook(add, with_kwargs=True)
    refused("passes 'block_table'", forward, model)

    model = make_model(rope_parameters={"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0})
    parallelize(model)
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config)
    refused("RoPE was computed from one shard", forward, model)


def test_models_that_mix_tokens_elsewhere_or_mask_differently():
    run_ranks(2, _models)


def _batches():
    model = make_model()
    attention = usp.hf.parallelize(model)
    whole = padded(documents([20, 9]))

    def shard(**changes):
        return usp.hf.shard_batch({**whole, **changes}, attention)

    refused("labels on its right padding", shard, labels=whole["input_ids"])
    refused("no custom mask", shard, attention_mask=torch.ones(2, 1, 20, 20))
    skipping = torch.arange(20)[None] + 100 * (torch.arange(20) > 7)
    refused("pass an attention_mask.*or restart each", model, whole["input_ids"], position_ids=skipping)
    refused("position_ids that restart", model, **whole, position_ids=torch.arange(20)[None] % 8)
    refused("labels on its right padding", model, **whole | {"labels": whole["input_ids"]})
    refused("a cache does not work", model, **whole, past_key_values=DynamicCache())
    refused(
        "called on its own", model.model.layers[0].self_attn, torch.ones(1, 1, 48), (torch.ones(1, 1, 8),) * 2, None
    )
    refused("position_ids that restart", shard, position_ids=torch.arange(20)[None] % 8)
    refused("for each token", shard, labels=torch.zeros(2))
    refused("text only", shard, pixel_values=torch.zeros(1))
    refused("needs input_ids", shard, input_ids=[[1, 2]])
    refused(
        "cu_seq_lens_q", usp.hf.shard_batch, packed([[3] * 8]) | {"cu_seq_lens_q": torch.tensor([0, 4, 8])}, attention
    )
    refused("not a tuple", usp.hf.shard_batch, (whole["input_ids"],), attention)
    refused("already sharded", usp.hf.shard_batch, shard(), attention)

    batch = shard()
    for training in (True, False):
        model.train(training)
        refused("with its usp_shard", model, input_ids=batch["input_ids"], position_ids=batch["position_ids"])
        refused("reached the backbone directly", model.forward, **batch)
    refused("lost shift_labels", model, **{**batch, "shift_labels": None})
    refused("after sharding", model, **{**batch, "labels": batch["labels"] + 1})
    refused("after sharding", model, **{**shard(labels=None), "labels": batch["input_ids"]})
    refused("attention_mask was set or changed", model, **{**batch, "attention_mask": batch["input_ids"] < 0})
    refused("position_ids was set or changed", model, **{**batch, "position_ids": batch["position_ids"] + 1})
    refused("shift_labels", lambda: batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)[:, 1:])
    refused("shift_labels", lambda: torch.where(batch["attention_mask"] == 1, batch["input_ids"], -100)[:, 1:])
    assert batch["usp_shard"].cuda() is batch["usp_shard"]
    refused("change batches before shard_batch", model, **{**batch, "input_ids": batch["input_ids"][:, :3]})
    for argument in ("logits_to_keep", "use_cache", "output_attentions"):
        refused(argument, model, **batch, **{argument: 1})
    refused("shift_labels", lambda: batch["labels"].to("cpu", copy=True)[..., 1:])
    refused("running unsharded", model.generate, batch["input_ids"], max_new_tokens=1)
    refused("different batches", model, **shard(input_ids=whole["input_ids"] + dist.get_rank()))
    assert model(**batch).loss.isfinite()  # the ranks are still in step
    model.set_attn_implementation("sdpa")
    refused("attention implementation of a prepared model", model, **batch)


def test_batches_that_are_ambiguous_differ_or_lost_their_layout():
    run_ranks(2, _batches)


def test_settings_that_contradict_each_other(monkeypatch):
    refused("cp_size", ParallelismConfig, sp_backend="usp", sp_size=2, cp_size=2)
    refused("tp_size", ParallelismConfig, sp_backend="usp", sp_size=2, tp_size=2)
    refused('pass sp_backend="usp"', ParallelismConfig, sp_size=2, sp_handler=usp.USPConfig())
    refused(
        "must be sp_size=4", ParallelismConfig, sp_backend="usp", sp_size=4, sp_handler=usp.USPConfig(ring_degree=3)
    )
    refused("must be sp_size=4", ParallelismConfig, sp_backend="usp", sp_size=4, sp_handler=usp.USPConfig(1, 2))
    refused("positive whole number", usp.USPConfig, ring_degree=0)
    refused("part of reduce_memory", usp.USPConfig, offload=True, reduce_memory=False)
    monkeypatch.setenv("PARALLELISM_CONFIG_SP_OFFLOAD", "maybe")
    refused("PARALLELISM_CONFIG_SP_OFFLOAD must be true or false", usp.USPConfig)


def _accelerator(case):
    config = parallelism("ddp", 2)
    if case == "sizes":
        config = ParallelismConfig(sp_backend="usp", sp_size=2, dp_replicate_size=3)
        return refused("start 6 processes.*dp_shard_size equal 1", Accelerator, cpu=True, parallelism_config=config)
    if case == "second":
        Accelerator(cpu=True)
        return refused("first Accelerator", Accelerator, cpu=True, parallelism_config=config)
    if case == "fsdp1":
        use("fsdp", FSDP_RESHARD_AFTER_FORWARD="FULL_SHARD")
        use("ddp", FSDP_VERSION="1")
        return refused("fsdp_version", Accelerator, parallelism_config=config)
    accelerator = Accelerator(cpu=True, parallelism_config=config)
    refused("nothing to shard", accelerator.backward, accelerator.prepare(torch.nn.Linear(2, 2))(torch.ones(2)).sum())
    for other in (ParallelismConfig(dp_replicate_size=2), parallelism("ddp", 1)):
        refused("first Accelerator", Accelerator, cpu=True, parallelism_config=other)
    model, loader = accelerator.prepare(make_model(), DataLoader(ROWS[dist.get_rank() :], 2, collate_fn=padded))
    batch = next(iter(loader))
    refused("different batches", model, **batch)
    accelerator.dataloader_config = DataLoaderConfiguration(dispatch_batches=True)
    return refused("dispatch_batches", accelerator.prepare, DataLoader(ROWS))


@pytest.mark.parametrize("case", ["sizes", "second", "fsdp1", "data"])
def test_accelerators_and_loaders(case):
    run_ranks(2, _accelerator, case, init=False)
