"""Iterable datasets, against stock Accelerate with a process for each group, and where that fails."""

from functools import partial

import datasets
import pytest
import torch
from hf_loops import Job, start
from hf_models import make_model
from hf_trainers import ROWS, Script, tokenizer
from ranks import run_ranks
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from transformers import DataCollatorForLanguageModeling, DataCollatorWithFlattening, Trainer, TrainingArguments


class _Numbers(IterableDataset):
    """Each worker reads a part."""

    def __init__(self, count):
        self.count = count

    def __iter__(self):
        worker = get_worker_info()
        return iter(range(worker.id, self.count, worker.num_workers) if worker else range(self.count))

    def __len__(self):
        return self.count


class _Shuffled(_Numbers):
    def __iter__(self):
        return iter(torch.randperm(self.count).tolist())


def _rows(numbers):
    return {"x": torch.tensor(numbers)}


def _doubled(numbers):
    return _rows([*numbers, *(number + 100 for number in numbers)])


def _noisy(numbers):
    return {"x": torch.tensor(numbers) + 100 * torch.randint(1000, (len(numbers),))}


def _whole_batch(number):
    return {"x": torch.arange(4 if number < 3 else 1) + 4 * number}


def _from_datasets(samples):
    return _rows([sample["x"] for sample in samples])


def _backwards(batch, rows, process_index, num_processes):
    return {"x": batch["x"][rows].flip(0)}


def _as_accelerate_deals(sp, dp):
    accelerator = start(Job(sp=sp, dp=dp))
    torch.manual_seed(accelerator.process_index)
    copies = 2 if dp == 1 else 1  # as Trainer repeats its loss

    def read(loader):
        found = []
        for batch in loader:
            gathered = accelerator.gather_for_metrics(batch["x"].repeat(copies))
            found.append((batch["x"].tolist(), gathered.tolist(), loader.end_of_dataloader, torch.rand(()).item()))
        return found

    def prepared(count, size=3, collate_fn=_rows, kind=_Numbers, **options):
        return accelerator.prepare(DataLoader(kind(count), size, collate_fn=collate_fn, **options))

    loaders = {f"{count} samples": prepared(count) for count in (2, 6, 7, 8, 9, 11, 13)}
    loaders |= {f"{count} among workers": prepared(count, num_workers=2) for count in (12, 13, 22)}
    loaders |= {
        "persistent workers": prepared(10, collate_fn=_noisy, num_workers=1, persistent_workers=True),
        "dropped": prepared(13, drop_last=True),
        "skipped": accelerator.skip_first_batches(prepared(14), 1),
        "doubled": prepared(7, 2, _doubled),
        "random": prepared(13, 2, _noisy),
        "three whole batches": prepared(3, None, _whole_batch),
        "a short whole batch": prepared(4, None, _whole_batch),
        "own slicing": accelerator.prepare_data_loader(DataLoader(_Numbers(11), 2, collate_fn=_rows), True, _backwards),
        "not placed": accelerator.prepare_data_loader(DataLoader(_Numbers(7), 2, collate_fn=_rows), False),
    }
    accelerator.dataloader_config.split_batches = True
    loaders |= {f"{count} split": prepared(count, 6) for count in (7, 11, 12)}
    found = {name: (len(loader), len(loader.dataset), read(loader), read(loader)) for name, loader in loaders.items()}
    accelerator.dataloader_config.split_batches = False
    files = datasets.Dataset.from_dict({"x": range(7)}).to_iterable_dataset(2).shuffle(seed=0, buffer_size=4)
    loader = accelerator.prepare(DataLoader(files, 2, collate_fn=_from_datasets))
    found["shuffled files"] = read(loader), read(loader)
    accelerator.dataloader_config.use_stateful_dataloader = True  # which starts reading as it is prepared
    for workers in (0, 1):
        loader = prepared(13, 2, _noisy, _Shuffled, num_workers=workers)
        found[f"stateful, {workers} workers"] = [batch["x"].tolist() for _ in range(2) for batch in loader]
    return found


@pytest.mark.parametrize("dp", [1, 2, 3])
def test_groups_get_what_processes_would(dp):
    expected = run_ranks(dp, _as_accelerate_deals, 1, dp, init=False)
    for rank, found in enumerate(run_ranks(2 * dp, _as_accelerate_deals, 2, dp, init=False)):
        for name, batches in expected[rank // 2].items():
            assert found[name] == batches, name


def _with(entry, numbers):
    return {"more": entry(numbers)} | _rows(numbers)


UNJOINABLE = {
    "unequal widths": lambda numbers: torch.ones(len(numbers), 1 + max(numbers)),
    "strings": lambda numbers: [str(number) for number in numbers],
    "patches": lambda numbers: torch.ones(len(numbers), 2).repeat(2, 1),
    "a count": len,
}


def _where_accelerate_fails(split_batches):
    accelerator = start(Job(dp=2))
    accelerator.dataloader_config.use_stateful_dataloader = split_batches
    accelerator.dataloader_config.split_batches = split_batches
    for name, entry in UNJOINABLE.items():
        for count, workers in ((8, 0), (7, 0), (6, 0), (5, 0), (6, 2)):
            options = {"collate_fn": partial(_with, entry), "num_workers": workers}
            tensors, objects = [], []
            for batch in accelerator.prepare(DataLoader(_Numbers(count), 4 if split_batches else 2, **options)):
                assert 1 <= len(batch["x"]) <= 2
                if not (split_batches and name == "unequal widths"):  # which is padded as one batch, and then cut
                    assert repr(batch["more"]) == repr(entry(batch["x"].tolist()))
                tensors += accelerator.gather_for_metrics(batch["x"]).tolist()
                objects += accelerator.gather_for_metrics(batch["x"].tolist())
            assert tensors == objects
            if not (split_batches and workers and name == "unequal widths"):  # where Accelerate drops a row
                assert (sorted(tensors) if workers else tensors) == list(range(count)), (name, count)


@pytest.mark.parametrize("split_batches", [False, True])
def test_batches_that_cannot_be_joined_stay_whole_and_count_once(split_batches):
    run_ranks(4, _where_accelerate_fails, split_batches, init=False, timeout=120)


def _pairs_of_unequal_widths():
    def collate(numbers):
        return _doubled(numbers) | {"mask": torch.ones(2 * len(numbers), 1 + max(numbers))}

    loader = start(Job(dp=2)).prepare(DataLoader(_Numbers(6), 2, collate_fn=collate))
    return [batch["x"].tolist() for batch in loader]


def test_a_last_batch_is_not_cut_after_others_were_dealt_whole():
    first, _, second, _ = run_ranks(4, _pairs_of_unequal_widths, init=False)
    assert (first, second) == ([[0, 1, 100, 101], [4, 5, 104, 105]], [[2, 3, 102, 103], [4, 5, 104, 105]])


def _evaluation_losses(sp, dp):
    losses = []
    for rows, averages_tokens in (3, True), (4, True), (5, True), (7, False), (9, False):
        options = Script(sp=sp, dp=dp, arguments={"average_tokens_across_devices": averages_tokens}).options()
        collator = DataCollatorForLanguageModeling(tokenizer(), mlm=False)
        trainer = Trainer(make_model(), TrainingArguments(**options), data_collator=collator)
        stream = datasets.Dataset.from_dict({"input_ids": ROWS[:rows]}).to_iterable_dataset()
        losses.append(trainer.evaluate(stream)["eval_loss"])
    options = Script(sp=sp, dp=dp, arguments={"accelerator_config": {"split_batches": True}}).options()
    arguments = TrainingArguments(**options | {"per_device_eval_batch_size": 6})
    trainer = Trainer(make_model(use_cache=False), arguments, data_collator=DataCollatorWithFlattening())
    stream = datasets.Dataset.from_dict({"input_ids": ROWS[:9]}).to_iterable_dataset()
    return [*losses, trainer.evaluate(stream)["eval_loss"]]


def test_a_streams_evaluation_loss_weighs_its_last_batches_as_one_process_does():
    (expected,) = run_ranks(1, _evaluation_losses, 1, 1, init=False)
    assert run_ranks(6, _evaluation_losses, 2, 3, init=False) == [pytest.approx(expected, rel=1e-5)] * 6
