"""The examples, with the commands that the docs give and a small local model in place of a download."""

import contextlib
import io
import os
import runpy
import shutil
import sys

import pytest
from hf_commands import free_port, losses, run, started
from hf_models import make_model
from manual import ROOT
from ranks import run_ranks
from tokenizers import Tokenizer, models, trainers
from transformers import PreTrainedTokenizerFast

from benchmarks.links import network


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    letters = Tokenizer(models.BPE(unk_token="<unk>"))
    specials = ["<pad>", "<unk>", "<eos>"]
    letters.train_from_iterator(
        ["abcdefghijklmnopqrstuvwxyz ."], trainers.BpeTrainer(vocab_size=31, special_tokens=specials)
    )
    PreTrainedTokenizerFast(tokenizer_object=letters, pad_token="<pad>", eos_token="<eos>").save_pretrained(folder)
    make_model(head_dim=64).save_pretrained(folder)
    return folder


def _example(command):
    sys.argv = command.split()
    os.environ["ACCELERATE_USE_CPU"] = "true"
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(str(ROOT / sys.argv[0]), run_name="__main__")
    return losses(output.getvalue())


def forked(ranks, command):
    return run_ranks(ranks, _example, command, init=False, timeout=550)[0]


def test_finetune_learns_and_resumes_with_the_losses_of_one_process(tmp_path):
    text = tmp_path / "text.txt"
    text.write_text("Call me Ishmaël.\n" * 50, encoding="utf-8")
    command = f"examples/finetune.py --text {text} --seq-len 130"
    expected = forked(1, f"{command} --steps 6")
    assert expected[-1] < expected[0] - 1

    text.write_text("Call me Ishmaël.\n" * 50, encoding="utf-8-sig", newline="\r\n")  # as Notepad saves it
    command += f" --state {tmp_path / 'state'}"
    first = forked(4, f"{command} --steps 3 --parallel fsdp --checkpointing")
    assert first + forked(3, f"{command} --steps 6 --ring-degree 3") == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
@pytest.mark.usefixtures("one_at_a_time")
def test_finetune_smollm2_on_four_ranks():
    """Downloads the model."""
    command = "examples/finetune.py --model HuggingFaceTB/SmolLM2-135M-Instruct --seq-len 512 --steps 5 --parallel fsdp"
    expected = losses(run(f"torchrun --standalone --nproc-per-node 1 {command}"))
    actual = losses(run(f"torchrun --standalone --nproc-per-node 4 {command}"))
    print(expected, actual)
    assert len(expected) == 5 and actual == pytest.approx(expected, rel=1e-4)


def arguments(example, model, folder):
    return f"examples/{example}.py --model {model} --seq-len 96" + f" --output {folder}" * (example == "sft")


@pytest.mark.parametrize("example", ["accelerate_loop", pytest.param("sft", marks=pytest.mark.slow)])
def test_cpu_config(example, model, tmp_path):
    script = arguments(example, model, tmp_path)
    output = run(f"usp launch --config_file examples/configs/cpu.yaml --main_process_port {free_port()} {script}")
    assert "ulysses_degree=2, ring_degree=2" in output
    expected = forked(1, script)
    assert len(expected) == 5 and losses(output) == pytest.approx(expected, rel=1e-3 if example == "sft" else 1e-5)


@pytest.mark.slow
@pytest.mark.skipif(os.geteuid() or not shutil.which("tc"), reason="network namespaces need root, ip and tc")
def test_two_machines(model):
    script = arguments("accelerate_loop", model, None)
    command = "usp launch --config_file examples/configs/cpu.yaml --num_machines 2 --main_process_ip 10.0.0.1"
    with network(2, mbit=1000) as names, contextlib.ExitStack() as stack:
        machines = [
            stack.enter_context(
                started(
                    f"{command} --main_process_port 29500 --machine_rank {rank} --same_network {script}",
                    prefix=["ip", "netns", "exec", name],
                    GLOO_SOCKET_IFNAME="eth0",
                )
            )
            for rank, name in enumerate(names)
        ]
        outputs = [machine.communicate(timeout=300)[0] for machine in machines]
    assert [machine.returncode for machine in machines] == [0, 0], outputs
    assert losses(outputs[0]) == pytest.approx(forked(1, script), rel=1e-5)


SHARE_ONE_GPU = """
import os, runpy, sys, torch, usp.mesh
if torch.cuda.device_count() < 4:
    usp.mesh.share_gpu(os.environ["RANK"])
    os.environ["LOCAL_RANK"] = "0"
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.mark.gpu
@pytest.mark.parametrize(("example", "config"), [("accelerate_loop", "fsdp2"), ("sft", "zero3")])
def test_gpu_configs(example, config, model, tmp_path):
    (tmp_path / "share.py").write_text(SHARE_ONE_GPU)
    script = f"{tmp_path / 'share.py'} {arguments(example, model, tmp_path)}"
    output = run(
        f"accelerate launch --config_file examples/configs/{config}.yaml --main_process_port {free_port()} {script}"
    )
    print(output[-3000:])
    assert "from the planner" in output and "kernel" in output
    assert len(losses(output)) == 5 and all(0 < loss < 10 for loss in losses(output))


@pytest.mark.gpu
@pytest.mark.slow
def test_finetune_a_qwen_shape_at_64k_tokens(tmp_path):
    from transformers import Qwen2Config

    shape = {"hidden_size": 896, "intermediate_size": 4864, "num_attention_heads": 14, "num_key_value_heads": 2}
    config = Qwen2Config(**shape, num_hidden_layers=24, vocab_size=8192, max_position_embeddings=65536)
    config.to_json_file(tmp_path / "qwen.json")
    command = (
        f"examples/finetune.py --model {tmp_path / 'qwen.json'} --seq-len 65536 --steps 6 --lr 1e-4 --checkpointing"
    )
    with started(f"torchrun --standalone --nproc-per-node 1 {command}") as alone:
        sharded = run(f"torchrun --standalone --nproc-per-node 4 {command}")
        expected = alone.communicate()[0]
    print(expected, sharded)
    assert len(losses(expected)) == 6 and losses(expected)[-1] < losses(expected)[0] - 1
    assert losses(sharded) == pytest.approx(losses(expected), rel=1e-2)


@pytest.mark.slow
@pytest.mark.usefixtures("one_at_a_time")
def test_a_pretrained_vision_language_model_learns_from_frames_as_in_one_process(tmp_path):
    """Downloads the model."""
    script = f"examples/video.py --frames 2 --steps 3 --output {tmp_path}"
    launch = f"usp launch --config_file examples/configs/cpu.yaml --main_process_port {free_port()}"
    expected, actual = (
        losses(run(f"torchrun --standalone --nproc-per-node 1 {script}")),
        losses(run(f"{launch} {script}")),
    )
    print(expected, actual)
    assert len(expected) >= 3 and expected[2] < expected[0] and actual == pytest.approx(expected, rel=1e-3)
