"""To a script, a group is one process: with only the config changed, it does what it does at sp_size=1."""

import json
import math
import runpy
import sys
from dataclasses import dataclass

import datasets
import pytest
import torch
import trl.scripts.sft  # noqa: F401  imported here once, and not again in every forked rank
from accelerate import Accelerator, DataLoaderConfiguration, ParallelismConfig
from accelerate.utils import gather_object
from hf_jobs import WRAPPERS, parallelism, update, use, weights
from hf_loops import ROWS, Job, check, start
from hf_losses import LOSSES
from hf_models import gradients, make_model, padded, relative_error
from hf_trainers import completions, tokenizer
from ranks import run_ranks
from test_losses import ValueModel
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, BatchEncoding, get_scheduler


@dataclass
class Distilling(Job):
    """The loop edits the labels, and reads the logits and the loss of a teacher that was not prepared."""

    def loss_of(self, model, batch):
        batch = {key: value[:, :24].to(value.device) for key, value in batch.items()}
        batch["labels"] = batch["labels"].masked_fill(batch["input_ids"] % 3 == 0, -100)
        batch["labels"][:, 1] = batch["input_ids"][:, 1]
        output = model(**batch)
        with torch.no_grad():
            teacher = TEACHER.to(output.logits.device)(**batch)
        return output.loss * teacher.loss / 4 + LOSSES["forward_kl"](output, batch, teacher.logits)


TEACHER = make_model("qwen2", "sdpa")


@dataclass
class Valuing(Job):
    def model(self):
        torch.manual_seed(0)
        return ValueModel(**self.sizes)

    def loss_of(self, model, batch):
        return model(**batch)["loss"]


@dataclass
class WithoutLabels(Job):
    def loss_of(self, model, batch):
        labels = batch.pop("labels")
        return LOSSES["summed_log_probabilities"](model(**batch), {"labels": labels})


def each_wrapper(*quick):
    cases = [name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in WRAPPERS]
    return pytest.mark.parametrize("wrapper", cases)


@each_wrapper("ddp", "zero3")
def test_edited_labels_and_an_unprepared_teacher(wrapper):
    check(Distilling(wrapper, lora=wrapper == "zero2"))


@each_wrapper("fsdp", "zero3")
def test_a_wrapper_with_a_value_head(wrapper):
    check(Valuing(wrapper, dp=2))


@each_wrapper("zero3")
def test_logits_under_reduce_memory_and_from_weights_loaded_in_shards(wrapper, tmp_path):
    make_model().save_pretrained(tmp_path)
    check(WithoutLabels(wrapper, load=str(tmp_path), settings={"reduce_memory": True}))


def _no_trainer(sp):
    """As Transformers' run_clm_no_trainer.py arranges its schedule, accumulation and evaluation."""
    accelerator, model = start(Job(sp=sp)), make_model()
    train, evaluation = (DataLoader(rows, 2, collate_fn=padded) for rows in (ROWS, ROWS[:7]))
    optimizer, before = torch.optim.SGD(model.parameters(), 0.1), weights(model)
    steps = 2 * math.ceil(len(train) / accelerator.gradient_accumulation_steps)
    schedule = get_scheduler("linear", optimizer, accelerator.num_processes, steps * accelerator.num_processes)
    model, optimizer, train, evaluation, schedule = accelerator.prepare(model, optimizer, train, evaluation, schedule)
    rates, perplexities = [], []
    for _ in range(2):
        for batch in train:
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch).loss)
                optimizer.step()
                schedule.step()
                optimizer.zero_grad()
            rates += schedule.get_last_lr()
        with torch.no_grad():
            losses = [accelerator.gather_for_metrics(model(**batch).loss.repeat(2)) for batch in evaluation]
        perplexities.append(math.exp(torch.cat(losses).mean()))
        accelerator.wait_for_everyone()
    return update(weights(model), before), rates, perplexities


@pytest.mark.parametrize("dp", [1, 2])
def test_the_pattern_of_run_clm_no_trainer(dp):
    expected, rates, perplexities = run_ranks(dp, _no_trainer, 1, init=False)[0]
    for actual in run_ranks(2 * dp, _no_trainer, 2, init=False):
        assert relative_error(actual[0], expected) < 1e-4
        assert actual[1] == rates and actual[2] == pytest.approx(perplexities, rel=1e-4)


def _sft_script(folder, sp):
    if sp > 1:
        use("ddp", PARALLELISM_CONFIG_SP_BACKEND="usp", PARALLELISM_CONFIG_SP_SIZE=str(sp))
    command = f"--model_name_or_path {folder}/model --dataset_name {folder}/data --output_dir {folder}/{sp} --use_cpu"
    command += " --bf16 false --optim sgd --learning_rate 0.1 --max_steps 2 --per_device_train_batch_size 3"
    sys.argv = ["sft", *command.split()]
    runpy.run_module("trl.scripts.sft", run_name="__main__")


def test_trls_sft_script(tmp_path):
    for part in (make_model(), tokenizer()):
        part.save_pretrained(tmp_path / "model")
    (tmp_path / "data").mkdir()
    (tmp_path / "data/train.jsonl").write_text("\n".join(map(json.dumps, completions([r for r in ROWS if r[3:]]))))
    updates = []
    for sp in (2, 1):
        run_ranks(sp, _sft_script, tmp_path, sp, init=False)
        trained = AutoModelForCausalLM.from_pretrained(tmp_path / str(sp))
        updates.append(update(weights(trained), weights(make_model())))
    assert relative_error(*updates) < 1e-4


def _counts(sp):
    accelerator = Accelerator(cpu=True, parallelism_config=parallelism("ddp", sp))
    index = torch.tensor(accelerator.process_index + 1)
    with accelerator.split_between_processes([1, 2, 3]) as part:
        shared, collected = part, gather_object(part)
    assert gather_object([BatchEncoding({"x": torch.tensor(shared)})])[0].x.tolist() == [1, 2]
    if sp > 1:
        with pytest.raises(ValueError, match="this group's ranks have different ones"):
            gather_object([accelerator.state.process_index])
    if accelerator.state.process_index == 1:  # a trigger on any rank reaches all
        accelerator.set_trigger()
    return {
        "processes": (accelerator.num_processes, accelerator.parallelism_config.data_parallel_size),
        "gathered": (accelerator.gather(index).tolist(), accelerator.gather_for_metrics([index.item()])),
        "reduced": (accelerator.reduce(index).item(), accelerator.reduce(index.float(), "mean").item()),
        "collected": collected,
        "averaged": accelerator.reduce(torch.tensor(float(accelerator.state.process_index % 2)), "mean").item(),
        "largest": accelerator.reduce(torch.tensor(float(accelerator.state.process_index % 2)), "max").item(),
        "gradient": torch.autograd.grad(accelerator.reduce(x := torch.ones((), requires_grad=True), "mean"), x)[
            0
        ].item(),
        "own": (accelerator.process_index, shared, accelerator.check_trigger()),
    }, accelerator.is_main_process


def test_the_accelerator_counts_groups():
    (first, _), (second, _) = run_ranks(2, _counts, 1, init=False)
    assert first["processes"] == (2, 2) and first["gathered"] == ([1, 2], [1, 2]) and first["reduced"] == (3, 1.5)
    assert (first["collected"], first["averaged"], first["largest"], first["gradient"]) == ([1, 2, 3], 0.5, 1, 0.5)
    assert run_ranks(4, _counts, 2, init=False) == [(first, True), (first, False), (second, False), (second, False)]


def _gathering_a_loaders_results(sp):
    accelerator = start(Job(sp=sp))
    model, loader = accelerator.prepare(make_model(), DataLoader(ROWS[:8], 2, collate_fn=padded))
    lengths, logits = [], []
    for batch in loader:
        lengths += batch["attention_mask"].sum(1).tolist()
        with torch.no_grad():
            logits += [x[0, 0, :3].tolist() for x in gather_object([model(**batch).logits])]
    lengths, rank, ranks = gather_object(lengths), accelerator.state.process_index, list(range(2 * sp))
    if sp > 1:
        with pytest.raises(ValueError, match="this group's ranks have different ones"):
            gather_object([rank])
    with accelerator.state.split_between_processes(ranks) as part:
        assert gather_object(part) == ranks
    return lengths, torch.tensor(logits)


def test_gather_object_has_a_loaders_results_once():
    expected = run_ranks(2, _gathering_a_loaders_results, 1, init=False)[0]
    torch.testing.assert_close(run_ranks(4, _gathering_a_loaders_results, 2, init=False), [expected] * 4)


def _sp_size_one(wrapper):
    use(wrapper)
    accelerator = Accelerator(cpu=wrapper == "ddp", parallelism_config=ParallelismConfig(sp_backend="usp"))
    model = make_model()
    model, _ = accelerator.prepare(model, torch.optim.SGD(model.parameters()))
    accelerator.backward(model(**padded(ROWS[:2])).loss)
    return accelerator.parallelism_config.data_parallel_size


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_a_config_with_no_sizes_counts_the_processes(wrapper):
    assert run_ranks(2, _sp_size_one, wrapper, init=False) == [2, 2]


def _rows_of(files):
    return ({"ids": row} for file in files for row in file)


def _evaluate_a_stream(stream):
    loaders = DataLoaderConfiguration(dispatch_batches=False)
    accelerator = Accelerator(cpu=True, parallelism_config=parallelism("ddp", 2), dataloader_config=loaders)
    loader = DataLoader(stream, collate_fn=lambda rows: padded([row["ids"] for row in rows]))
    model, loader = accelerator.prepare(make_model(), loader)
    with torch.no_grad(), pytest.raises(ValueError, match="part of the stream ran out"):
        for batch in loader:
            accelerator.gather_for_metrics(model(**batch).loss)


def test_a_loop_over_a_stream_of_unequal_files_raises():
    stream = datasets.IterableDataset.from_generator(_rows_of, gen_kwargs={"files": [ROWS[:2], ROWS[2:]]})
    run_ranks(4, _evaluate_a_stream, stream, init=False, timeout=60)


def _shift_labels():
    accelerator = start(Job())
    model, loader = accelerator.prepare(make_model(), DataLoader(ROWS[:2], 2, collate_fn=padded))
    (batch,) = loader
    assert torch.equal(batch["shift_labels"][:, :-1], batch["labels"][:, 1:])
    batch["labels"][:, 5:] = -100
    loss = model(**batch).loss
    loss.backward()
    with torch.no_grad():
        torch.testing.assert_close(accelerator.unwrap_model(model).forward(**batch).loss, loss)
        torch.testing.assert_close(model(**{key: x.tile(2, 1) for key, x in batch.items()}).loss, loss)
    rebuilt = {key: torch.tensor(x.tolist()) for key, x in batch.items()}
    batch["shift_labels"][:, :2] = -100
    for ambiguous in (rebuilt, batch):
        with pytest.raises(ValueError, match="shift_labels disagrees with labels"):
            model(**ambiguous)
    return {name.removeprefix("module."): grad for name, grad in gradients(model).items()}


def test_the_loaders_shift_labels_never_override_edited_labels():
    model, batch = make_model(), padded(ROWS[:2])
    batch["labels"][:, 5:] = -100
    model(**batch).loss.backward()
    assert relative_error(run_ranks(2, _shift_labels, init=False)[0], gradients(model)) < 1e-4
