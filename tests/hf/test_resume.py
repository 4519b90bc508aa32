"""Checkpoints load without usp, and training resumes from them at other degrees with the same losses."""

import pytest
import torch
from hf_commands import resumes_on_cpu
from hf_jobs import use, weights
from hf_loops import ROWS, Job, start
from hf_models import make_model, relative_error
from hf_trainers import Script, tokenizer
from ranks import run_ranks
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, DataCollatorForLanguageModeling

ADAM = {"optim": "adamw_torch", "learning_rate": 1e-2, "adam_epsilon": 1e-4, "max_steps": 7, "save_steps": 2}


def _train(script, checkpoint):
    use(script.wrapper, FSDP_STATE_DICT_TYPE="SHARDED_STATE_DICT")
    trainer = script.build()
    trainer.train(resume_from_checkpoint=checkpoint)
    return [log["loss"] for log in trainer.state.log_history if "loss" in log], weights(trainer.model)


@pytest.mark.parametrize("wrapper", [pytest.param("ddp", marks=resumes_on_cpu), "fsdp", "zero3"])
def test_resume_at_other_degrees(wrapper, tmp_path):
    arguments = {**ADAM, "output_dir": str(tmp_path), "save_strategy": "steps"}
    expected, final = run_ranks(1, _train, Script(sp=1, arguments=ADAM), None, init=False)[0]
    first = Script(wrapper=wrapper, settings={"ulysses_degree": 2}, arguments=arguments)
    assert run_ranks(2, _train, first, None, init=False)[0][0] == pytest.approx(expected, rel=1e-4)
    if wrapper == "ddp":
        saved = AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-7")
        assert "usp" not in (tmp_path / "checkpoint-7" / "config.json").read_text()
        assert relative_error(weights(saved), final) < 1e-4
        assert saved(torch.tensor([[3, 4]])).logits.isfinite().all()

    sp = 2 if wrapper == "zero3" else 3  # a ZeRO checkpoint is tied to the number of ranks
    second = Script(wrapper=wrapper, sp=sp, settings={"ring_degree": sp}, arguments=arguments)
    losses, resumed = run_ranks(sp, _train, second, str(tmp_path / "checkpoint-2"), init=False)[0]
    assert losses == pytest.approx(expected, rel=1e-4)  # the seventh step is in the second epoch
    assert relative_error(resumed, final) < 1e-4


def _loop(job, folder, skip):
    accelerator = start(job)
    accelerator.gradient_accumulation_steps = 1
    model = make_model()
    loader = DataLoader(
        [{"input_ids": row} for row in ROWS[:10]], 2, collate_fn=DataCollatorForLanguageModeling(tokenizer(), mlm=False)
    )
    model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 1e-2, eps=1e-4), loader)
    if skip:
        accelerator.load_state(folder)
    losses = []
    for step, batch in enumerate(accelerator.skip_first_batches(loader, skip), skip + 1):
        loss = model(**batch.to(accelerator.device)).loss
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        if step == 2:
            accelerator.save_state(folder)
    return losses


def test_a_plain_loop_resumes_on_more_ranks(tmp_path):
    expected = run_ranks(1, _loop, Job(sp=1), tmp_path / "alone", 0, init=False)[0]
    assert run_ranks(2, _loop, Job(sp=2), tmp_path, 0, init=False)[0] == pytest.approx(expected, rel=1e-4)
    assert run_ranks(4, _loop, Job(sp=4), tmp_path, 2, init=False)[0] == pytest.approx(expected[2:], rel=1e-4)


def _draws(sp, dp, folder, saves, through_trainer):
    """The number that each group draws after saving, or after loading."""
    if through_trainer:
        use("ddp")
        trainer = Script(sp=sp, dp=dp).build()
        accelerator, save, load = trainer.accelerator, trainer._save_rng_state, trainer._load_rng_state
    else:
        accelerator = start(Job(sp=sp, dp=dp))
        save, load = accelerator.save_state, accelerator.load_state
    torch.manual_seed(100 * saves + accelerator.process_index)
    (save if saves else load)(folder)
    return torch.rand(()).item()


@pytest.mark.parametrize("through_trainer", [False, True])
@pytest.mark.parametrize("dp", [pytest.param(1, marks=pytest.mark.slow), 2])
def test_each_group_gets_its_random_state_back_at_another_size(dp, through_trainer, tmp_path):
    for before, after in (2, 1), (1, 2):
        drawn = run_ranks(before * dp, _draws, before, dp, str(tmp_path), True, through_trainer, init=False)[::before]
        again = run_ranks(after * dp, _draws, after, dp, str(tmp_path), False, through_trainer, init=False)[::after]
        assert again == drawn and len(set(drawn)) == dp


def test_random_states_that_are_numbered_by_rank_still_load(tmp_path):
    drawn = run_ranks(4, _draws, 1, 4, str(tmp_path), True, False, init=False)
    assert run_ranks(4, _draws, 2, 2, str(tmp_path), False, False, init=False) == drawn
