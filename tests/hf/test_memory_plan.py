"""What `usp plan` predicts for `reduce_memory`, against counted bytes; and the manual's recipe, on a small model."""

import json
import os
import string
import weakref
from unittest import mock

import pytest
import torch
import yaml
from hf_jobs import use
from hf_models import documents, make_model, packed
from manual import blocks
from ranks import run_ranks
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, LlamaConfig, Qwen2Tokenizer

import usp
from usp.cli.plan import main
from usp.hf.memory.footprint import Footprint
from usp.hf.memory.host import PinnedBytes
from usp.hf.outputs.tensor import ShardedTensor
from usp.layout import Grid
from usp.tools.bench.replay import replayed

LLAMA = {"intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}


class LiveBytes(TorchDispatchMode):
    """The peak size of the activations made inside, apart from the host's copies. Indices are the host's too."""

    def __init__(self):
        super().__init__()
        self.sizes, self.live, self.peak = {}, 0, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        tensors = (x for x in tree_leaves(result) if isinstance(x, torch.Tensor) and x.is_floating_point())
        for storage in (x.untyped_storage() for x in tensors if not (x.is_meta or isinstance(x, ShardedTensor))):
            if id(storage) not in self.sizes:
                self.sizes[id(storage)] = storage.nbytes()
                self.live += storage.nbytes()
                weakref.finalize(storage, self.freed, id(storage))
        if func is not torch.ops.aten.empty.memory_format:  # a copy is counted as the host's once it is made
            self.peak = max(self.peak, self.live - PinnedBytes.live)
        return result

    def freed(self, key):
        self.live -= self.sizes.pop(key)


def _hidden_states_a_token(layers, offload, grid):
    """How the peak grows, for attention in Llama-3.1-8B's proportions, whose hidden state is 8 KiB."""
    model, peaks = make_model(num_hidden_layers=layers, hidden_size=64, num_attention_heads=8), []
    usp.hf.reduce_memory(model, offload=offload, tile=64)
    attention = usp.hf.parallelize(model, grid.ulysses, grid.ring)
    footprint = Footprint.of(model.config, 4, grid, 64)
    for tokens in (64, 512, 1024):  # the first call makes lasting buffers
        model.zero_grad()
        batch, PinnedBytes.peak = usp.hf.shard_batch(packed(documents([tokens * grid.size])), attention), 0
        with LiveBytes() as count:
            model(**batch).loss.backward()
        peaks.append(count.peak)
        assert PinnedBytes.live == 0 and PinnedBytes.peak == (footprint.host_bytes(tokens, layers) if offload else 0)
    planned = footprint.device_bytes(1, offload, 0 if offload else layers) - footprint.fixed
    assert 0.6 * planned < (peaks[2] - peaks[1]) / 512 <= planned
    return (peaks[2] - peaks[1]) / 512 / footprint.hidden


def _replayed(grid):
    with replayed(grid.size, 0):
        return [_hidden_states_a_token(layers, True, grid) for layers in (2, 3)]


@pytest.mark.parametrize("grid", [Grid(1, 1), Grid(2, 1), Grid(1, 2)], ids=str)
def test_memory_a_token_is_as_planned_and_with_offload_the_same_at_any_depth(grid):
    ((shallow, deep),) = run_ranks(1, _replayed, grid, init=False)
    assert deep == pytest.approx(shallow, rel=0.02) and 8 * shallow < 90


def test_memory_a_token_without_offload():
    assert _hidden_states_a_token(3, False, Grid(1, 1)) > 8


@pytest.fixture
def longest(capsys, tmp_path):
    LlamaConfig(**LLAMA).save_pretrained(tmp_path)

    def run(flags):
        main(["--model", str(tmp_path), *flags.split(), "--json"])
        rows = json.loads(capsys.readouterr().out)["longest"]
        main(["--model", str(tmp_path), *flags.split()])
        text = capsys.readouterr().out
        assert all(f"{row['tokens']:,}" in text for row in rows)
        return rows, text

    return run


def test_plan_fills_the_memory_that_limits_it(longest):
    rows, _ = longest("--world-size 8")
    assert [row["tokens"] for row in rows] == sorted({row["tokens"] for row in rows})
    for row in rows:
        used = {"GPU": row["device_bytes"] / 72e9, "host": row["host_bytes"] / 225e9}
        assert max(used.values()) <= 1 and used[row["limit"]] > 0.98
    small_host = longest("--world-size 8 --host-gb 500")[0][3]
    assert small_host["limit"] == "host" and small_host["tokens"] / 8 * 32 * 8192 == pytest.approx(450e9 / 8, rel=0.02)


def test_plan_counts_the_weights(longest):
    rows, text = longest("--world-size 1")
    assert not any(row["tokens"] for row in rows) and "Nothing fits" in text
    fixed = Footprint.of(LlamaConfig(**LLAMA), 2, Grid(1, 1)).fixed
    assert rows[0]["device_bytes"] - fixed == pytest.approx(16 * 8.03e9, rel=1e-3)
    assert longest("--world-size 1 --weight-bytes 2")[0][-1]["tokens"] > 1e6
    assert longest("--world-size 1 --shards 8")[0][-1]["tokens"] > 5e5
    assert longest("--world-size 8 --forward-only")[0] == []


def test_plan_counts_a_hybrids_layers_by_their_kind(capsys, tmp_path):
    config = AutoConfig.for_model("qwen3_5_text")
    config.save_pretrained(tmp_path)
    main(["--model", str(tmp_path), "--world-size", "8"])
    text = capsys.readouterr().out
    assert "8 layers attend" in text and "24 are recurrent" in text and "The longest batch" in text
    footprint = Footprint.of(config, 2, Grid(1, 1))
    with torch.device("meta"):
        weights = sum(weight.numel() for weight in AutoModel.from_config(config).layers.parameters())
    assert footprint.attention_layers == 8 and 32 * footprint.layer_weights == pytest.approx(weights, rel=0.03)


def _recipe(settings, script, folder):
    os.chdir(folder)
    use("fsdp", ACCELERATE_USE_PARALLELISM_CONFIG="true", **{key.upper(): str(x) for key, x in settings.items()})
    exec(script, scope := {})
    trainer = scope["trainer"]
    assert trainer.model.config.rope_parameters["rope_type"] == "yarn" and len(trainer.model.usp_memory.kept_on) == 2
    return [log["loss"] for log in trainer.state.log_history if "loss" in log]


def test_the_recipe_trains_and_its_weights_load_without_usp(tmp_path):
    config, script = (blocks("docs/long-sequences.md", language)[-1] for language in ("yaml", "python"))
    config = yaml.safe_load(config)
    settings = config["parallelism_config"] | {"parallelism_config_sp_size": 2}
    settings |= {key: value for key, value in config["fsdp_config"].items() if isinstance(value, str)}
    words = ["<|endoftext|>", *string.ascii_letters, *string.digits, "_"]
    for part in (make_model("qwen2"), Qwen2Tokenizer({word: index for index, word in enumerate(words)}, merges=[])):
        part.save_pretrained(tmp_path / "small")
    texts = ({"text": "".join(words[token] for token in row)} for row in documents([40, 9, 30, 12]))
    (tmp_path / "documents.jsonl").write_text("\n".join(map(json.dumps, texts)))
    changes = {"Qwen/Qwen2.5-7B": "small", "262144": "48", "32768": "6", "bf16=True": "bf16=False"}
    changes |= {'"documents.jsonl"': '"documents.jsonl", cache_dir="cache"', "learning_rate=1e-5": "learning_rate=1e-2"}
    for before, after in changes.items():
        assert before in script
        script = script.replace(before, after)
    first, second = run_ranks(2, _recipe, settings, script, tmp_path, init=False)
    assert first == second and 0 < first[-1] < first[0]
    trained = AutoModelForCausalLM.from_pretrained(tmp_path / "qwen-256k")
    assert not torch.equal(trained.lm_head.weight, make_model("qwen2").lm_head.weight)


def test_nccl_takes_its_buffers_before_free_memory_is_read():
    model, order = make_model().train(), mock.Mock()
    usp.hf.reduce_memory(model)
    order.free.return_value, ids = 1 << 30, torch.tensor([[3, 4, 5]])
    with (
        mock.patch("usp.hf.memory.model.connect_peers", order.connect),
        mock.patch("usp.hf.memory.placement.free_device_bytes", order.free),
    ):
        model(input_ids=ids, labels=ids)
    assert [name for name, *_ in order.mock_calls] == ["connect", "free"]
