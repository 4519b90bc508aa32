"""A prepared loader's next batch is laid out behind this one's backward, and open degrees follow the first batch."""

from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from unittest import mock

import pytest
import torch
from hf_jobs import update, weights
from hf_loops import Job, one_process, train
from hf_models import documents, make_model, packed, relative_error
from hf_trainers import Script
from ranks import run_ranks

import usp
from usp.distributed.groups import agreement_of
from usp.hf.models import first_batch
from usp.hf.models.batch import Shard
from usp.hf.models.fingerprint import RUN, fingerprint
from usp.hf.training.backend import Backend
from usp.runtime.context import AttentionContext


@contextmanager
def work_by_place():
    """Yields the shards and contexts that were made ahead of their steps, and in them."""
    made, place = {"ahead": [], "step": []}, ["step"]

    def noting(kind):
        def init(self, *args, real=kind.__init__):
            made[place[-1]].append(kind.__name__)
            real(self, *args)

        return mock.patch.object(kind, "__init__", init)

    def after_backward(backend, real=Backend.after_backward):
        place.append("ahead")
        state = torch.get_rng_state()
        with mock.patch("usp.distributed.agreement.Agreement.agree") as agree:
            real(backend)
        assert not agree.called and torch.equal(state, torch.get_rng_state())
        place.pop()

    with noting(Shard), noting(AttentionContext), mock.patch.object(Backend, "after_backward", after_backward):
        yield made


@dataclass
class Packed(Job):
    edit: str = ""
    prefix: int = 0

    def collate(self, rows):
        (prompt,) = documents([self.prefix]) if self.prefix else ([],)
        ids = torch.tensor([[token for row in rows for token in prompt + row]])
        positions = torch.cat([torch.arange(self.prefix + len(row)) for row in rows])[None]
        return {"input_ids": ids, "position_ids": positions, "labels": ids.masked_fill(positions == 0, -100)}

    def loss_of(self, model, batch):
        if self.edit == "documents":
            batch["position_ids"].copy_(torch.arange(batch["position_ids"].shape[1]))
        elif self.edit == "prefix":
            batch["input_ids"][0, 3] = 1
        return model(**batch, use_cache=False).loss


def train_and_count(jobs):
    results = []
    for job in jobs:
        with work_by_place() as made:
            results.append((train(job)[0], made))
    return results


@pytest.mark.parametrize("backend", ["gloo", pytest.param("nccl", marks=pytest.mark.gpu)])
def test_a_loop_finds_its_batches_ready_unless_it_edits_them(backend):
    ring = {"settings": {"ring_degree": 2}}
    jobs = [Job(**ring), Packed(prefix=40, **ring), Packed(edit="documents", **ring)]
    jobs.append(Packed(prefix=40, edit="prefix", **ring))
    for results in run_ranks(2, train_and_count, jobs, backend=backend, init=False):
        for job, (actual, made) in zip(jobs, results, strict=True):
            assert relative_error(actual, one_process(job)[0]) < 1e-4
            assert made["ahead"].count("Shard") == 3
            if getattr(job, "edit", ""):
                assert made["step"].count("Shard") == 4
            else:
                assert made["step"] == ["Shard", "AttentionContext"]


def trainers_work(script):
    trainer = script.build()
    before = weights(trainer.model)
    with work_by_place() as made:
        trainer.train()
    return update(weights(trainer.model), before), made


def test_a_trainer_that_fetches_a_step_at_once_finds_each_batch_ready():
    expected, _ = run_ranks(1, trainers_work, Script(sp=1), init=False)[0]
    for actual, made in run_ranks(2, trainers_work, Script(settings={"ring_degree": 2}), init=False):
        assert relative_error(actual, expected) < 1e-4
        assert made["step"] == ["Shard", "AttentionContext"]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_fingerprint_tells_tensors_apart_and_not_devices(device):
    x = torch.randint(-100, 1 << 40, (3, RUN + 5), generator=torch.Generator().manual_seed(0))
    others = [x, x.flip(0), x.flip(1), x.view(-1, 3), x > 1 << 39, x.float(), x[:1].expand(3, -1)]
    for place in (0, RUN - 1, RUN, x.numel() - 1):
        others.append(x.clone())
        others[-1].view(-1)[place] += 1
    found = [fingerprint(each.to(device)) for each in others]
    assert len(set(found)) == len(others) and found == [fingerprint(each.clone()) for each in others]


def train_with_open_degrees(job):
    """The planner is told of thousands of short documents, which a ring need not send at all."""
    planned, meshes, real = [], [], Shard.__init__

    def plan(seq_len, **options):
        planned.append(seq_len)
        return usp.plan(seq_len=[64] * 1000 * len(seq_len), **options)

    def init(shard, batch, attention, *args):
        meshes.append((attention.ulysses_degree, attention.ring_degree))
        real(shard, batch, attention, *args)

    with mock.patch.object(first_batch, "plan", plan), mock.patch.object(Shard, "__init__", init):
        return train(job)[0], planned, meshes


@pytest.mark.parametrize(
    ("wrapper", "backend"),
    [
        ("ddp", "gloo"),
        pytest.param("fsdp", "gloo", marks=pytest.mark.slow),
        pytest.param("zero3", "gloo", marks=pytest.mark.slow),
        pytest.param("fsdp", "nccl", marks=pytest.mark.gpu),
    ],
)
def test_open_degrees_follow_the_heaviest_first_batch_on_all_ranks(wrapper, backend):
    job = Job(wrapper, dp=2, settings={"cluster": "l40s-pcie"})
    expected, _ = one_process(job)
    for actual, planned, meshes in run_ranks(4, train_with_open_degrees, job, backend=backend, init=False):
        assert relative_error(actual, expected) < 1e-4
        assert planned == [[30, 12]]
        assert meshes[0] == (2, 1) and set(meshes[1:]) == {(1, 2)}, meshes


class WithDropout(Job):
    def model(self):
        model = super().model().train()
        model.model.layers[0].self_attn.attention_dropout = 0.1
        return model


@pytest.mark.slow
@pytest.mark.parametrize(
    "job",
    [Job(settings={"seq_length": 4096}), Job(settings={"ulysses_degree": 2}), WithDropout()],
)
def test_given_settings_and_dropout_keep_the_mesh(job):
    for _, planned, meshes in run_ranks(2, train_with_open_degrees, job, init=False):
        assert not planned and len(set(meshes)) == 1


def meetings_before_attention_and_in_backward():
    model, counts = make_model(), []
    agreement = agreement_of(usp.hf.parallelize(model, 1, 2).group)
    model.model.layers[1].register_forward_pre_hook(lambda *_: counts.append(agreement.progress[0] - before))
    for step in range(4):
        before = agreement.progress[0]
        loss = model(**packed(documents([9 + step, 20]))).loss
        before = agreement.progress[0]
        loss.backward()
        counts.append(agreement.progress[0] - before)
    return counts[4:]


def test_ranks_meet_once_before_a_steps_layers_and_once_in_its_backward():
    assert run_ranks(2, meetings_before_attention_and_in_backward) == [[1] * 4] * 2


def disagreeing_after_some_steps():
    model, batch = make_model(), packed(documents([9, 20]))
    usp.hf.parallelize(model, 1, 2)
    for name, mode in (("grad mode", torch.set_grad_enabled), ("autocast", partial(torch.autocast, "cpu", None))):
        for _ in range(3):
            model(**batch).loss.backward()
        with mode(torch.distributed.get_rank() == 0), pytest.raises(ValueError, match=f"disagree on {name}"):
            model(**batch, use_cache=False)


def test_that_meeting_compares_the_modes_too():
    run_ranks(2, disagreeing_after_some_steps, timeout=30)
