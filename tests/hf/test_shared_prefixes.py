"""Rows that begin alike: the layers see each prefix once, and the loss and gradients are the stock model's."""

import copy
import random
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import hf_models
import numpy as np
import pytest
import torch
import torch.distributed as dist
from datasets import Dataset
from hf_jobs import parallelism
from hf_losses import LOSSES
from hf_models import add_lora, compare, documents, gradients, installed, make_model, packed, padded, relative_error
from hf_post_training import Run, assert_equal, on_ranks, text, unsharded
from ranks import run_ranks

import usp
from usp.hf.models import prefix_tree as trees
from usp.hf.models.attention import ForwardPass

PROMPT, TURN, FIRST, SECOND, THIRD, OTHER = documents([40, 33, 5, 9, 2, 21])
ROWS = [PROMPT + TURN + FIRST, OTHER, PROMPT + SECOND, PROMPT + TURN + THIRD, PROMPT]
DISTINCT = 40 + 33 + 5 + 9 + 2 + 21


@contextmanager
def tokens_in_the_layers():
    """Yields a list that gets, for each call of a model, the tokens of all ranks."""
    counts, stock = [], ForwardPass.__init__

    def counting(self, shard, *args):
        counts.append(torch.tensor(shard.count))
        if shard.attention.size > 1:
            dist.all_reduce(counts[-1], group=shard.attention.group)
        stock(self, shard, *args)

    with mock.patch.object(ForwardPass, "__init__", counting):
        yield counts


def test_the_tree_gives_every_document_back(monkeypatch):
    monkeypatch.setattr(trees, "SHORTEST_PREFIX", 2)
    shared = 0
    for seed in range(500):
        rng = random.Random(seed)
        rows = [[rng.randrange(2) for _ in range(rng.randint(1, 9))] for _ in range(rng.randint(2, 12))]
        tokens = np.array([[token] for row in rows for token in row])
        if tree := trees.prefix_tree(tokens, list(map(len, rows))):
            shared, starts = shared + 1, np.cumsum([0, *tree.lengths])
            assert (tokens[tree.computed][tree.sources] == tokens).all()
            for places in np.split(tree.sources, np.cumsum(list(map(len, rows)))[:-1]):
                path, segment = [], int(np.searchsorted(starts, places[-1], "right")) - 1
                while segment is not None:
                    path, segment = [*range(starts[segment], starts[segment + 1]), *path], tree.parents[segment]
                assert places.tolist() == path
    assert shared > 300


def _family(family):
    attention = "eager" if family in ("mamba2", "gpt_oss") else "sdpa"
    right, left = padded(ROWS), padded(ROWS, "left")
    if (
        attention == "eager" or family == "gemma2"
    ):  # sdpa drops Gemma 2's softcap, and eager's left pads see every token
        attention, left["labels"] = "eager", left["labels"].masked_fill(left["attention_mask"].cumsum(1) == 1, -100)
    with tokens_in_the_layers() as counts:
        model = make_model(family, attention)
        compare(model, right, left, packed(ROWS), stock_batches=[right, left, right], ulysses_degree=1, ring_degree=3)
    if not family.startswith("qwen4"):  # whose indexer picks keys by whole documents
        assert counts[0] == counts[2] == DISTINCT and (counts[1] == DISTINCT + 4 or family == "gpt2")


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(name, marks=() if name in ("gemma2", "mixtral", "gpt2", "qwen3_5_text") else pytest.mark.slow)
        for name in installed(hf_models.FAMILIES)
    ],
)
def test_right_padding_left_padding_and_packing(family):
    make_model(family)  # imports its code before the ranks fork
    run_ranks(3, _family, family)


def _losses(degrees):
    reference, teacher, model = (make_model(family, "sdpa") for family in ("llama", "qwen2", "llama"))
    usp.hf.parallelize(model, *degrees)
    for name, loss in LOSSES.items():
        batch, results = padded([PROMPT + FIRST, PROMPT + SECOND, PROMPT + THIRD]), []
        for each in (model, reference):
            torch.manual_seed(1)
            head = torch.nn.Linear(48, 3)
            each.zero_grad()
            with tokens_in_the_layers() as counts:
                output = each(**batch, output_hidden_states=True, use_cache=False)
            assert counts == ([56] if each is model else [])
            value = loss(output, batch, teacher=teacher(**batch).logits.detach(), head=head, model=each)
            value.backward()
            results.append((value.item(), gradients(each, average=each is model) | gradients(head)))
        assert results[0][0] == pytest.approx(results[1][0], rel=1e-4), name
        assert relative_error(results[0][1], results[1][1]) < 1e-4, name


@pytest.mark.parametrize("degrees", [(1, 1), (2, 2)])
def test_losses_as_people_write_them(degrees):
    run_ranks(degrees[0] * degrees[1], _losses, degrees)


def _with_less_memory():
    for family in ("llama", "qwen3_5_text"):
        model = make_model(family)
        reference, batch = copy.deepcopy(model), padded(ROWS)
        reference(**batch, use_cache=False).loss.backward()
        usp.hf.reduce_memory(model, offload=True, tile=16)
        usp.hf.parallelize(model, 1, 2)
        with tokens_in_the_layers() as counts:
            model(**batch).loss.backward()
        assert counts == [DISTINCT] and relative_error(gradients(model, average=True), gradients(reference)) < 1e-4
    model = make_model()
    model.gradient_checkpointing_enable()
    compare(add_lora(model).train(), padded(ROWS), ulysses_degree=2)


def test_under_reduce_memory_checkpointing_and_lora():
    run_ranks(2, _with_less_memory)


def _when_rows_are_not_shared():
    def count(model, batch=None, **options):
        usp.hf.parallelize(model, 1, 2, **options)
        with tokens_in_the_layers() as counts:
            model(**batch or padded(ROWS))
        return counts[0]

    every = sum(map(len, ROWS))
    assert count(make_model()) == DISTINCT and count(make_model(), share_prefixes=False) == every
    assert count(make_model(), padded([PROMPT[:31] + FIRST, PROMPT[:31] + SECOND])) == 76

    dropping, noisy, hooked, jittering = make_model(), make_model(), make_model(), make_model("mixtral")
    dropping.model.layers[1].self_attn.attention_dropout = jittering.model.layers[0].mlp.jitter_noise = 0.1
    noisy.get_input_embeddings().neftune_noise_alpha = 5.0
    if dist.get_rank() == 1:
        hooked.get_input_embeddings().register_forward_hook(lambda module, args, x: x + torch.randn_like(x))
    assert [count(model) for model in (dropping, noisy, hooked, jittering)] == [every] * 4
    assert count(dropping.eval()) == DISTINCT

    types = torch.arange(len(ROWS))[:, None].expand(-1, 78)
    assert count(make_model("gpt2"), padded(ROWS) | {"token_type_ids": types}) == every

    patched = make_model()
    usp.hf.parallelize(patched, 1, 2)
    patched.model.layers[0].mlp.forward = lambda x: x * torch.rand(x.shape)
    patched.model.layers[0].mlp.forward.__module__ = "peft"  # a script's own patch would be refused sooner
    with pytest.raises(ValueError, match="share_prefixes=False"):
        patched(**padded(ROWS))


def test_rows_are_not_shared_where_that_would_change_the_result_or_not_pay():
    run_ranks(2, _when_rows_are_not_shared)


def long_prompts():
    prompts, answers = documents([40 + i % 3 for i in range(16)], seed=1), documents([3, 6, 2, 5] * 8, seed=2)
    rows = [
        {"prompt": text(p), "chosen": text(answers[i]), "rejected": text(answers[-i - 1])}
        for i, p in enumerate(prompts)
    ]
    return {"train_dataset": Dataset.from_list(rows)}


def trained(run, folder):
    """The update and the logs are those of the stock trainer. Returns the share of its tokens that the layers saw."""
    run = run.saved(folder)
    results = on_ranks(run)
    references = on_ranks(Run(**vars(unsharded(run, results, wrapper="ddp"))))
    for result in results:
        assert_equal(result, references[0])
    return sum(result["notes"][0] for result in results) / sum(each["notes"][0] for each in references)


def count_training_tokens(trainer):
    """Of the policy's first layer, in passes that train. A hook would keep rows from being shared."""
    layer, total = trainer.model.model.layers[0].input_layernorm, [0]

    def forward(x, stock=layer.forward):
        total[0] += x.shape[:2].numel() * torch.is_grad_enabled()
        return stock(x)

    layer.forward = forward
    return total


GRPO = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 4}
TRAINERS = {
    "DPO": (Run("DPO", "fsdp"), 0.56),
    "GRPO": (Run("GRPO", arguments=GRPO), 0.42),
    "GRPO in two groups": (Run("GRPO", "zero3", dp=2, arguments=GRPO), 0.42),
    "GRPO over several steps": (
        Run("GRPO", arguments=GRPO | {"steps_per_generation": 6, "num_iterations": 2, "max_steps": 4}),
        0.95,
    ),
    "GRPO after an epoch's short last step": (
        Run("GRPO", arguments=GRPO | {"steps_per_generation": 5, "max_steps": 7}),
        0.95,
    ),
    "GRPO with masked completions": (Run("GRPO", arguments=GRPO | {"mask_truncated_completions": True}), 0.42),
    "GRPO whose loss depends on the batch": (Run("GRPO", arguments=GRPO | {"loss_type": "bnpo"}), 1.0),
    "GRPO with experts": (Run("GRPO", family="mixtral", sizes={"output_router_logits": False}, arguments=GRPO), 1.0),
    "RLOO": (Run("RLOO", arguments=GRPO), 0.42),
    "DPO on a hybrid": (Run("DPO", family="qwen3_5_text"), 0.56),
}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n in ("DPO", "GRPO") else pytest.mark.slow) for n in TRAINERS]
)
def test_trainers_give_the_same_update_from_fewer_tokens(name, tmp_path):
    run, most = TRAINERS[name]
    assert trained(replace(run, keywords=long_prompts, change=count_training_tokens), tmp_path) <= most


class OnOneRank(Run):
    def build(self):
        self.arguments = self.arguments | {"parallelism_config": parallelism("ddp", 1, share_prefixes=True)}
        return super().build()


@pytest.mark.parametrize(("kind", "dp"), [("GRPO", 1), pytest.param("DPO", 2, marks=pytest.mark.slow)])
def test_trainers_share_prefixes_without_sequence_parallelism(kind, dp, tmp_path):
    arguments = GRPO if kind == "GRPO" else {}
    run = OnOneRank(kind, sp=1, dp=dp, arguments=arguments, keywords=long_prompts, change=count_training_tokens)
    assert trained(run, tmp_path) <= TRAINERS[kind][1]
