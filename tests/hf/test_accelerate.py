"""A plain Accelerate loop, against the same steps in one process with neither usp nor Accelerate."""

import copy
import logging
import os
import random
from contextlib import suppress
from datetime import timedelta
from functools import partial

import datasets
import numpy as np
import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator, DeepSpeedPlugin, ParallelismConfig
from accelerate.utils import DeepSpeedSequenceParallelConfig, DummyOptim, DummyScheduler
from hf_jobs import WRAPPERS, parallelism, use, world_mean, zero_config
from hf_loops import ROWS, Job, check, one_process, start, train
from hf_models import gradients, make_model, padded, relative_error
from ranks import run_ranks
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, IterableDataset
from transformers.trainer_utils import seed_worker

import usp
from usp.distributed import lone_failure
from usp.distributed.lone_failure import FailedAlone


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_hybrid(wrapper):
    settings = {"ulysses_degree": 2, "ring_degree": 2, "ring_inner": wrapper == "zero2"}
    check(Job(wrapper, sp=4, settings=settings, clip=0.5))


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp", "zero0", "zero1", "zero2", "zero3"])
def test_one_label_with_accumulation_and_data_parallelism(wrapper):
    check(Job(wrapper, dp=2, one_label=True))


def test_fsdp_with_replicas():
    check(Job("fsdp", dp=2, settings={"replicate": True}, family="mixtral"))


@pytest.mark.parametrize("wrapper", ["fsdp", "zero3"])
def test_dynamic_rope_and_auxiliary_loss_under_wrappers_that_replace_arguments(wrapper):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    sizes = {"rope_parameters": rope, "max_position_embeddings": 16}
    check(Job(wrapper, family="gpt_oss", sizes=sizes, settings={"ring_degree": 2}))


@pytest.mark.parametrize("wrapper", ["fsdp", "zero3"])
def test_sharded_loading_leaves_half_the_weights_on_a_rank(wrapper, tmp_path):
    make_model().save_pretrained(tmp_path)
    job = Job(wrapper, load=str(tmp_path), variables={"FSDP_CPU_RAM_EFFICIENT_LOADING": "true"})
    for *_, local in check(job):
        assert local == make_model().num_parameters() // 2


@pytest.mark.parametrize("wrapper", ["zero2", "zero3"])
def test_zero_offload(wrapper):
    check(Job(wrapper, offload=True))


def test_lora_with_fsdp_checkpointing():
    check(Job("fsdp", lora=True, variables={"FSDP_ACTIVATION_CHECKPOINTING": "true"}))


@pytest.mark.parametrize("loss", ["gathered", "logits"])
def test_documented_recipe_where_a_rank_has_no_label(loss):
    check(Job(loss=loss, one_label=True, settings={"ring_degree": 2}))


def _token_weighted(sp):
    """Accelerate's recipe for accumulating over batches with different numbers of labels."""
    accelerator = start(Job(sp=sp))
    model, loader = accelerator.prepare(make_model(), DataLoader(ROWS[:8], 2, collate_fn=padded))
    batches = list(loader)
    labels = accelerator.gather(sum(batch["labels"].ne(-100).sum() for batch in batches)).sum()
    for batch in batches:
        accelerator.backward(model(**batch, num_items_in_batch=labels).loss * accelerator.num_processes)
    return gradients(model)


def test_a_loop_that_passes_num_items_in_batch():
    expected = run_ranks(2, _token_weighted, 1, init=False)[0]
    assert relative_error(run_ranks(4, _token_weighted, 2, init=False)[0], expected) < 1e-4


def test_mixed_precision_is_as_close_as_in_one_process():
    exact, losses = one_process(Job())
    with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
        rounded, _ = one_process(Job())
    actual, own_losses, _ = run_ranks(2, train, Job(precision="bf16"), init=False)[0]
    assert 1e-4 < relative_error(actual, exact) < 2 * relative_error(rounded, exact)
    assert own_losses == pytest.approx(losses, rel=2e-2)


def _evaluate(sp):
    accelerator = start(Job(sp=sp))
    loader = accelerator.prepare(DataLoader(ROWS[:7], 2, collate_fn=padded))  # before the model, on purpose
    model = accelerator.prepare(make_model()).eval()
    losses, tokens, names, seen = [], 0, [], []
    accelerator.unwrap_model(model).get_input_embeddings().register_forward_hook(
        lambda _, args, out: seen.append(args[0].numel())
    )
    for index, batch in enumerate(loader):
        with torch.no_grad():
            loss = model(**batch).loss
        losses += accelerator.gather_for_metrics(loss.repeat(2)).tolist()
        losses.append(accelerator.gather_for_metrics(loss).mean().item())
        tokens += accelerator.gather_for_metrics(batch["attention_mask"].sum()).sum().item()
        names += accelerator.gather_for_metrics([f"{index}a", f"{index}b"])
    return losses, tokens, names, seen


@pytest.mark.parametrize(("dp", "sp"), [(1, 4), (2, 2)])
def test_evaluation_is_sharded_and_counts_each_sample_once(dp, sp):
    losses, tokens, names, _ = run_ranks(dp, _evaluate, 1, init=False)[0]
    results = run_ranks(dp * sp, _evaluate, sp, init=False)
    assert results[0][0] == pytest.approx(losses, rel=1e-5)
    assert results[0][1:3] == (tokens, names)
    first = [seen[0] for *_, seen in results[:sp]]
    assert sum(first) == 17 + 5 and max(first) <= 22 / sp + 2


def _random_collate(rows):
    return padded(
        [[*row, random.randrange(3, 60), np.random.randint(3, 60), torch.randint(3, 60, ()).item()] for row in rows]
    )


class _Stream(IterableDataset):
    def __iter__(self):
        return iter(ROWS)


def _read_batches():
    accelerator = start(Job(dp=2))
    rank = accelerator.process_index
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(rank)
    seeded = partial(seed_worker, num_workers=2, rank=rank)
    loaders = [
        DataLoader(ROWS, 2, shuffle=True, collate_fn=_random_collate, num_workers=2, worker_init_fn=seeded),
        DataLoader(ROWS, 2, shuffle=True, collate_fn=_random_collate),
        DataLoader(_Stream(), 2, collate_fn=_random_collate),
    ]
    return [[batch["input_ids"].tolist() for batch in accelerator.prepare(x)] for x in loaders]


def test_random_collators_give_one_batch_a_group():
    first, second, third, fourth = run_ranks(4, _read_batches, init=False)
    assert first == second and third == fourth
    for ours, theirs in zip(first, third, strict=True):
        rows = [[token for token in row if token][:-3] for batch in ours + theirs for row in batch]
        assert sorted(rows) == sorted(ROWS)


class _ShuffledBatches(IterableDataset):
    def __iter__(self):
        return (padded([row]) for row in random.sample(ROWS, len(ROWS)))


def _read_streams(files):
    accelerator = start(Job(dp=2))
    random.seed(accelerator.process_index)
    loaders = [
        DataLoader(files, collate_fn=lambda rows: padded([row["ids"] for row in rows])),
        DataLoader(_ShuffledBatches(), None),
    ]
    return [[batch["input_ids"][0].tolist() for batch in accelerator.prepare(x)] for x in loaders]


def _rows_of(files):
    return ({"ids": row} for file in files for row in file)


def test_streams_are_dealt_out_evenly_whatever_their_files_and_seeds():
    files = datasets.IterableDataset.from_generator(_rows_of, gen_kwargs={"files": [ROWS[:2], ROWS[2:]]})
    first, second, third, fourth = run_ranks(4, _read_streams, files, init=False, timeout=60)
    assert first == second and third == fourth
    assert (first[0], third[0]) == (ROWS[::2], ROWS[1::2])
    assert sorted(first[1] + third[1]) == sorted(ROWS)


def _skipping_bad_batches(calls_backbone):
    accelerator = start(Job())
    model, good = accelerator.prepare(make_model()), padded(ROWS[:2])
    with pytest.raises(TypeError):  # on all ranks, so the loop may go on
        model(**good, logits_to_keep="all")
    accelerator.backward(model(**good).loss)
    bad = good | {"input_ids": good["input_ids"].index_put((torch.tensor(0), torch.tensor(0)), torch.tensor(10**6))}
    lone_failure.PATIENCE = timedelta(seconds=2)
    with pytest.raises(FailedAlone) as raised, suppress(Exception):
        model.module.model(bad["input_ids"]) if calls_backbone else model(**bad)
    return str(raised.value)


@pytest.mark.parametrize("calls_backbone", [False, True])
def test_an_exception_on_one_rank_passes_a_loop_that_skips_bad_batches(calls_backbone):
    messages = run_ranks(2, _skipping_bad_batches, calls_backbone, init=False)
    assert sum("raised IndexError" in message for message in messages) == 1


def _out_of_memory(*_):
    raise torch.OutOfMemoryError("no room")


def _failing_in_a_bare_backward(way):
    model, batch = start(Job()).prepare(make_model()), padded(ROWS[:2])
    inner, stock = model.module, make_model()
    lone_failure.PATIENCE = timedelta(seconds=2)

    def backward(model, fails):
        loss = model(**batch).loss
        if fails:
            (inner.model.layers[1].mlp.up_proj.weight if way == "in a layer" else loss).register_hook(_out_of_memory)
        torch.autograd.grad(loss, [*model.parameters()]) if way == "grad" else loss.backward()

    if way == "on the loss":
        with pytest.raises(torch.OutOfMemoryError), model.no_sync():  # on all ranks, so the loop may go on
            backward(model, fails=True)
        if dist.get_rank():
            with pytest.raises(torch.OutOfMemoryError), usp.hf.unsharded(model):  # no rank waits for this one
                backward(inner, fails=True)
        backward(model, fails=False)
        backward(stock, fails=False)
        assert relative_error(gradients(inner), gradients(stock)) < 1e-4
    with suppress(Exception):
        backward(inner if way == "grad" else model, fails=dist.get_rank() == 1)


@pytest.mark.parametrize("way", ["on the loss", "in a layer", "grad"])
def test_an_exception_on_one_rank_in_a_bare_backward_ends_the_job(way):
    with pytest.raises(AssertionError, match=r"FailedAlone: rank \d raised"):
        run_ranks(2, _failing_in_a_bare_backward, way, init=False, timeout=30)


def _generating_alone_under_fsdp():
    model, prompt = make_model(), torch.tensor([[5, 6, 7]])
    expected = model.generate(prompt, max_new_tokens=3)
    accelerator = start(Job())
    usp.hf.parallelize(model, mesh=accelerator.torch_device_mesh["sp"])
    for part in model.model.layers[0], model:
        fully_shard(part)
    assert torch.equal(model.generate(prompt, max_new_tokens=3), expected)
    with pytest.raises(ValueError, match=r"all have to generate|reached wait_for_everyone"):
        accelerator.wait_for_everyone() if dist.get_rank() else model.generate(prompt, max_new_tokens=3)


def test_generating_on_one_rank_raises_where_fsdp2_has_split_the_weights():
    run_ranks(2, _generating_alone_under_fsdp, init=False, timeout=60)


def _generating_alone_under_zero3():
    model, prompt = make_model(), torch.tensor([[5, 6, 7]])
    expected, accelerator = model.generate(prompt, max_new_tokens=3), start(Job("zero3"))
    accelerator.prepare(model, torch.optim.SGD(model.parameters()), DataLoader(ROWS, 2, collate_fn=padded))
    assert torch.equal(model.generate(prompt, max_new_tokens=3), expected)
    with pytest.raises(ValueError, match=r"all have to generate|reached wait_for_everyone"):
        accelerator.wait_for_everyone() if dist.get_rank() else model.generate(prompt, max_new_tokens=3)


def test_generating_on_one_rank_raises_where_zero3_has_split_the_weights():
    run_ranks(2, _generating_alone_under_zero3, init=False, timeout=60)


def _from_a_prepared_config():
    model, batch = start(Job()).prepare(make_model()).module, padded(ROWS[:2])
    twin = type(model)(copy.deepcopy(model.config))
    twin.load_state_dict(model.state_dict())
    with pytest.raises(ValueError, match="built from a prepared model's config"):
        twin(**batch)
    usp.hf.parallelize(twin, 1, 2)
    with usp.hf.unsharded(twin):
        alone = twin(**batch).loss
    torch.testing.assert_close([alone, twin(**batch).loss], [make_model()(**batch).loss] * 2)


def test_a_model_built_from_a_prepared_ones_config():
    run_ranks(2, _from_a_prepared_config, init=False)


def _epochs(sp):
    accelerator = start(Job(sp=sp))
    torch.manual_seed(accelerator.process_index)
    loader = accelerator.prepare(DataLoader(ROWS[:10], 3, shuffle=True, collate_fn=padded))
    epochs = [list(loader), list(loader), list(accelerator.skip_first_batches(loader, 3))]
    return len(loader), [[b["input_ids"].tolist() for b in e] for e in epochs]


def test_epochs_have_the_steps_and_the_order_of_one_process():
    expected = run_ranks(1, _epochs, 1, init=False)[0]
    assert [len(epoch) for epoch in expected[1]] == [4, 4, 1]
    assert run_ranks(4, _epochs, 4, init=False) == [expected] * 4


def _deepspeed_schedule():
    use("zero2")
    config = zero_config("zero2") | {"optimizer": {"type": "Adam", "params": {"lr": "auto", "torch_adam": True}}}
    config["scheduler"] = {"type": "WarmupDecayLR", "params": {"total_num_steps": "auto"}}
    accelerator = Accelerator(deepspeed_plugin=DeepSpeedPlugin(config), parallelism_config=parallelism("zero2", 2))
    model = make_model()
    optimizer = DummyOptim(model.parameters())
    schedule = DummyScheduler(optimizer, total_num_steps=100)
    engine, *_ = accelerator.prepare(model, optimizer, schedule, DataLoader(ROWS, 2, collate_fn=padded))
    return engine.lr_scheduler.total_num_steps


def test_deepspeeds_own_schedule_keeps_its_length():
    assert run_ranks(2, _deepspeed_schedule, init=False) == [100, 100]


def _ways_in(way):
    messages = []
    handler = logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("usp").addHandler(handler)
    if way == "variables":
        settings = {
            "BACKEND": "usp",
            "SIZE": "2",
            "RING_DEGREE": "2",
            "SEQ_LENGTH": "None",
            "ATTN_IMPLEMENTATION": "sdpa",
        }
        os.environ.update({f"PARALLELISM_CONFIG_SP_{name}": value for name, value in settings.items()})
        config = None
    else:
        old = DeepSpeedSequenceParallelConfig(32, False, "flash_attention_2")
        config = ParallelismConfig(sp_backend="usp", sp_size=2, sp_handler=old)
    accelerator = Accelerator(cpu=True, parallelism_config=config)
    model, loader = accelerator.prepare(make_model(), DataLoader(ROWS[:4], 2, collate_fn=padded))
    losses = [world_mean(model(**batch).loss) for batch in loader]
    return losses, messages if dist.get_rank() == 0 else len(messages)


@pytest.mark.parametrize(
    ("way", "degrees"), [("variables", "ring_degree=2, as given"), ("handler", "from the planner")]
)
def test_variables_and_deepspeeds_handler_are_accepted(way, degrees):
    (losses, messages), (_, others) = run_ranks(2, _ways_in, way, init=False)
    assert losses == pytest.approx([make_model()(**padded(ROWS[i : i + 2])).loss.item() for i in (0, 2)], rel=1e-5)
    assert len(messages) == 2 and degrees in messages[0] and "kernel" in messages[1]
    assert others == 0
