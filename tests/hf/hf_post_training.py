"""One script for each of TRL's post-training trainers. With `sp=1` it has no parallelism_config, so usp takes no part.

An online trainer samples as it always does when it is sharded. The run at `sp=1` then replays those completions.
"""

import copy
import gc
import os
import tempfile
from dataclasses import dataclass, field, replace
from functools import cache

import pytest
import torch
import trl
from accelerate.utils import imports
from datasets import Dataset, disable_progress_bars
from hf_jobs import parallelism, update, use, weights, zero_config
from hf_models import make_model, relative_error
from hf_trainers import ROWS, tokenizer
from peft import LoraConfig, get_peft_model
from ranks import run_ranks
from transformers import AutoModelForSequenceClassification
from trl.experimental.gmpo import GMPOConfig, GMPOTrainer

import usp.hf.training.rollouts  # noqa: F401 (imported here once, and not again in every forked rank)
from usp.hf.outputs import collectives

OFFLINE, ONLINE = ("DPO", "KTO", "Reward"), ("GRPO", "RLOO", "Distillation")
CLASSES = {kind: (getattr(trl, f"{kind}Trainer"), getattr(trl, f"{kind}Config")) for kind in OFFLINE + ONLINE}
CLASSES["GMPO"] = GMPOTrainer, GMPOConfig


def text(tokens):
    return "".join(f"<{token}> " for token in tokens)


def dataset(kind, rows):
    def example(i, row):
        prompt, chosen, rejected = text(row[: 2 + i % 3]), text(row[2:]), text(ROWS[i - 5][1:])
        if kind == "KTO":
            return {"prompt": prompt, "completion": chosen, "label": i % 3 > 0}
        if kind in OFFLINE:
            return {"prompt": prompt, "chosen": chosen, "rejected": rejected}
        return {"prompt": text(row), "teacher_id": "ab"[i % 5 % 2]}

    return Dataset.from_list([example(i, row) for i, row in enumerate(rows)])


def above_the_mean(completion_ids, log_metric, log_extra, **_):
    """Depends on the rest of the batch, so it must see the same batch as at sp_size=1."""
    sums = [sum(ids) / 100 for ids in completion_ids]
    log_metric("largest", max(sums))
    log_extra("sum", sums)
    return [abs(each - sum(sums) / len(sums) / 2) for each in sums]


def classifier(family="llama", attention="sdpa", **sizes):
    config = make_model(family, attention, num_labels=1, **sizes).config
    return AutoModelForSequenceClassification.from_config(config, attn_implementation=attention).eval()


@dataclass
class Run:
    kind: str
    wrapper: str = "ddp"
    sp: int = 2
    dp: int = 1
    arguments: dict = field(default_factory=dict)
    settings: dict = field(default_factory=dict)
    family: str = "llama"
    sizes: dict = field(default_factory=dict)
    lora: str | None = None  # "new", whose reference is the disabled adapter, or "trained", of which TRL keeps a copy
    keywords: object = dict  # makes further keywords for the trainer
    set_up: object = None  # is called on each rank, before anything else
    change: object = None  # is given the trainer before it trains, and may return a list in which it takes notes
    checkpoint: str | None = None
    folder: str = ""
    replay: list | None = None  # for each group, what its turns of generation returned

    @property
    def is_online(self):
        return self.kind not in OFFLINE

    def build(self):
        gc.freeze()  # or the collector would make this forked rank copy most of its parent's memory
        imports._is_package_available = cache(imports._is_package_available)  # TRL asks in each step, and it is slow
        disable_progress_bars()
        if self.set_up:
            self.set_up()
        use(self.wrapper, TQDM_DISABLE="1", TRL_EXPERIMENTAL_SILENCE="1", FSDP_STATE_DICT_TYPE="SHARDED_STATE_DICT")
        model = self.model()
        keywords = {"train_dataset": dataset(self.kind, ROWS), "eval_dataset": dataset(self.kind, ROWS[:7])}
        if self.lora == "new":
            keywords["peft_config"] = self.adapter()
        arguments = {
            "output_dir": os.path.join(self.folder, "output"),
            "use_cpu": self.wrapper == "ddp" and not torch.cuda.is_available(),
            "optim": "sgd",
            "learning_rate": 0.1,
            "max_steps": 2,
            "per_device_train_batch_size": 2,
            "per_device_eval_batch_size": 3,
            "gradient_accumulation_steps": 2,
            "gradient_checkpointing": False,
            "bf16": False,
            "logging_steps": 1,
            "save_strategy": "no",
            "disable_tqdm": True,
            "dataloader_pin_memory": False,
            "parallelism_config": parallelism(self.wrapper, self.sp, **self.settings) if self.sp > 1 else None,
            "deepspeed": zero_config(self.wrapper, "auto") if self.wrapper.startswith("zero") else None,
        }
        if self.is_online:
            arguments |= {"max_completion_length": 6, "per_device_train_batch_size": 3}
            arguments["generation_kwargs"] = {"sequence_bias": [[[2], 2.5]]}  # so that completions end apart
            keywords["eval_dataset"] = dataset(self.kind, ROWS[:2])
        if self.kind == "Distillation":
            keywords["teacher_model"] = make_model("qwen2", "sdpa", hidden_size=24)
        elif self.is_online:
            arguments |= {"num_generations": 3, "beta": 0.1}
            keywords["reward_funcs"] = [above_the_mean]
        trainer_class, config_class = CLASSES[self.kind]
        keywords |= {"processing_class": tokenizer(), **self.keywords()}  # before ZeRO-3 changes how models begin
        return trainer_class(model, args=config_class(**arguments | self.arguments), **keywords)

    def model(self):
        """TRL loads a reference from the policy's path, where `saved` has put other weights."""
        model = (classifier if self.kind == "Reward" else make_model)(self.family, "sdpa", **self.sizes)
        model.config._name_or_path = model.name_or_path = os.path.join(self.folder, "reference")
        if self.lora == "trained":
            return get_peft_model(model, self.adapter(init_lora_weights=False))
        return model

    def adapter(self, **options):
        task = "SEQ_CLS" if self.kind == "Reward" else "CAUSAL_LM"
        return LoraConfig(r=4, target_modules=["q_proj", "v_proj"], task_type=task, **options)

    def saved(self, folder):
        reference = make_model(self.family, "sdpa", **self.sizes)
        for weight in reference.parameters():
            weight.data *= 0.95
        reference.save_pretrained(os.path.join(folder, "reference"))
        return replace(self, folder=str(folder))

    def run(self):
        embedded, gathered = watch_embeddings(), watch_gathers()
        trainer = self.build()
        turns, generated = self.watch_generation(trainer, embedded) if self.is_online else ([], [])
        notes = self.change and self.change(trainer)
        before = weights(trainer.model)
        trainer.train(resume_from_checkpoint=self.checkpoint)
        after = weights(trainer.model)
        trainer.evaluate()
        timed = ("runtime", "per_second", "_time", "total_flos")
        logs = [{k: v for k, v in log.items() if not k.endswith(timed)} for log in trainer.state.log_history]
        table = getattr(trainer, "_logs", {})
        table = [
            list(each)
            for each in (table.get("prompt", ()), table.get("completion", ()), *table.get("extra", {}).values())
        ]
        result = {"update": update(after, before), "logs": logs, "table": table, "notes": notes}
        return result | {"turns": turns, "generated": generated, "embedded": sum(embedded), "gathered": gathered}

    def watch_generation(self, trainer, embedded):
        """Lists what each turn returned, and the prompts that this rank generated for."""
        turns, generated, stock, stock_generate = [], [], trainer._generate_single_turn, trainer.model.generate
        if trainer.use_vllm and trainer.vllm_mode == "server":  # whose stand-in draws nothing
            return turns, generated
        script = self.replay and iter(self.replay[trainer.accelerator.process_index])

        def turn(prompt_ids, *args, **kwargs):
            if script:
                prompts, result = next(script)
                assert prompt_ids == prompts
                torch.rand((), device=trainer.args.device)  # sampling moves the generators that shuffle the batch
            elif self.sp == 1:  # the generators move as in a replay, so that both shuffle the batch alike
                with torch.random.fork_rng():
                    result = stock(prompt_ids, *args, **kwargs)
                torch.rand((), device=trainer.args.device)
            else:
                result = stock(prompt_ids, *args, **kwargs)
            turns.append(copy.deepcopy((prompt_ids, result)))
            return result

        def generate(**inputs):
            if inputs["generation_config"].max_time is None:  # or it stops at once, since this rank has no prompt
                rows = zip(inputs["input_ids"], inputs["attention_mask"], strict=True)
                generated.extend(ids[mask == 1].tolist() for ids, mask in rows)
            calls, result = len(embedded), stock_generate(**inputs)
            del embedded[calls:]
            return result

        trainer._generate_single_turn, trainer.model.generate = turn, generate
        return turns, trainer.vllm_generation.llm.prompts if trainer.use_vllm else generated


def watch_embeddings():
    """Lists how many tokens this rank embeds in each call of any model."""
    counts, stock = [], torch.nn.Embedding.forward
    # Under torch's name, or usp would take it for a script's own layer, and run its comparison through it.
    torch.nn.Embedding.forward = lambda module, ids: counts.append(ids.numel()) or stock(module, ids)
    torch.nn.Embedding.forward.__module__ = "torch"
    return counts


def watch_gathers():
    """Lists how many features each token has, whenever more than one token for each of three rows is gathered."""
    widths, stock = [], collectives.gather

    def gather(rows, token_map, *args):
        widths.extend([rows.shape[1:].numel()] * (len(token_map.owners) > 3))
        return stock(rows, token_map, *args)

    collectives.gather = gather
    return widths


def assert_equal(result, expected):
    assert relative_error(result["update"], expected["update"]) < 1e-4
    assert len(result["logs"]) == len(expected["logs"]) > 3
    for log, wanted in zip(result["logs"], expected["logs"], strict=True):
        # An on-policy loss is zero but for rounding.
        different = {k: (x, wanted.get(k)) for k, x in log.items() if x != pytest.approx(wanted.get(k), 1e-4, 1e-5)}
        assert log == pytest.approx(wanted, rel=1e-4, abs=1e-5), different
    assert result["table"] == expected["table"]


def on_ranks(run, **options):
    return run_ranks(run.dp * run.sp, run.run, init=False, timeout=200, **options)


def unsharded(run, results, **changes):
    """The same run at sp_size=1, on the rollouts of `results`."""
    return replace(run, sp=1, settings={}, replay=[result["turns"] for result in results[:: run.sp]], **changes)


def check(run, stock_wrapper="ddp", all_sharded=True):
    """Returns the results of the sharded ranks, and those of the processes at sp_size=1."""
    with tempfile.TemporaryDirectory() as folder:
        run = run.saved(folder)
        results = on_ranks(run)
        references = on_ranks(unsharded(run, results, wrapper=stock_wrapper))
    for result in results:
        assert_equal(result, references[0])
    for group, reference in enumerate(references):
        ranks = results[group * run.sp : (group + 1) * run.sp]
        if not run.arguments.get("use_transformers_continuous_batching"):  # each prompt went to one rank
            asked = [prompt for prompts, _ in ranks[0]["turns"] for prompt in prompts]
            assert sorted(prompt for rank in ranks for prompt in rank["generated"]) == sorted(asked)
        if all_sharded:  # every model ran on a share of the tokens, and nothing gathered logits or hidden states
            assert sum(rank["embedded"] for rank in ranks) <= reference["embedded"]
            assert all(set(rank["gathered"]) == {1} for rank in ranks)
    return results, references
