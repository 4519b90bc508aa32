"""Trains a tiny hybrid model through Trainer on ever new rows that share prefixes, and prints what could leak.

torchrun --nproc-per-node 2 benchmarks/soak_trainer.py
"""

import argparse
import os
import random
import tempfile

import torch
from accelerate import ParallelismConfig
from soak_report import report
from transformers import AutoConfig, AutoModelForCausalLM, PrinterCallback, Trainer, TrainerCallback, TrainingArguments

import usp
from usp.cli.job import joined, say

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=2000)
parser.add_argument("--tokens", type=int, default=96, help="at most, in a prompt, and a third of that in an answer")
parser.add_argument("--ring-degree", type=int, default=2)
parser.add_argument("--reduce-memory", action="store_true")
args = parser.parse_args()

VOCAB = 128
SIZES = {"vocab_size": VOCAB, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 64}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "layer_types": ["linear_attention", "full_attention"]}
SIZES |= {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}


def collate(seeds: list[int]) -> dict[str, torch.Tensor]:
    """Several answers to one prompt, padded."""
    rng = random.Random(seeds[0])
    prompt = rng.choices(range(VOCAB), k=rng.randint(args.tokens // 2, args.tokens))
    answers = [rng.choices(range(VOCAB), k=rng.randint(1, args.tokens // 3)) for _ in range(rng.randint(2, 4))]
    rows = [torch.tensor(prompt + answer) for answer in answers]
    labels = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-100)
    return {"input_ids": labels.clamp(min=0), "attention_mask": (labels >= 0).long(), "labels": labels}


class Report(TrainerCallback):
    def on_step_end(self, arguments, state, control, **kwargs):
        report(state.global_step, args.steps)


with joined() as device, tempfile.TemporaryDirectory() as folder:
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen3_5_text", **SIZES))
    settings = usp.USPConfig(ring_degree=args.ring_degree, reduce_memory=args.reduce_memory)
    arguments = TrainingArguments(
        folder,
        parallelism_config=ParallelismConfig(
            sp_backend="usp", sp_size=int(os.environ["WORLD_SIZE"]), sp_handler=settings
        ),
        use_cpu=device.type == "cpu",
        bf16=device.type == "cuda",
        max_steps=args.steps,
        per_device_train_batch_size=1,
        remove_unused_columns=False,
        logging_steps=max(1, args.steps // 8),
        save_strategy="no",
        disable_tqdm=True,
    )
    trainer = Trainer(model, arguments, collate, range(args.steps), callbacks=[Report()])
    trainer.remove_callback(PrinterCallback)
    usp.log_statistics(trainer)
    trainer.train()
    last = trainer.state.log_history[-2]
    say(f"At the end the loss is {last['loss']:.2f}, and sharing saves {last['usp/prefix_saving']:.0%} of the tokens.")
