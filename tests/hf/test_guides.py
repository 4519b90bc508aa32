"""The program that opens each guide, started by the command below it, against the same program in one process."""

import contextlib
import json
import re
from pydoc_data.topics import topics

import pytest
from hf_commands import free_port, losses, run, started
from manual import blocks

pytestmark = pytest.mark.slow

ON_CPU = {"CUDA_VISIBLE_DEVICES": ""}
STOCK = {r"usp\.hf\.parallelize\(": "(lambda *_, **__: None)("}
WITHOUT_CONFIG = {r"parallelism_config=.*": ""}
# What makes each program one for a single process. Only a model of one's own still runs usp's code then.
ALONE = {
    "loops": STOCK,
    "lightning": STOCK | {"GROUPS, SP_SIZE = 2, 2": "GROUPS, SP_SIZE = 1, 1"},
    "tensor-parallelism": STOCK | {r"\(2, 2\)": "(1, 1)", r"(parallelize_module|fully_shard)\(.*": "pass"},
    "hybrids": WITHOUT_CONFIG,
    "diffusion": STOCK,
    "own-model": {},
    # These download a model.
    "fine-tuning": WITHOUT_CONFIG,
    "post-training": WITHOUT_CONFIG,
    "vision": WITHOUT_CONFIG,
}


def opening(guide, folder, changes=None):
    """Saves the guide's program under the name that its command has, and returns that command."""
    program, command = (blocks(f"docs/{guide}.md", language)[0] for language in ("python", "bash"))
    for pattern, replacement in (changes or {}).items():
        program, found = re.subn(pattern, replacement, program)
        assert found, pattern
    (folder / command.split()[-1]).write_text(program)
    return command


def output_of(command, folder):
    command = command.replace("usp launch", f"usp launch --main_process_port {free_port()}")
    return run(command.replace("torchrun", f"torchrun --master-port {free_port()}"), cwd=folder, **ON_CPU)


def in_one_process(command):
    return re.sub(r"(--num_processes|--nproc-per-node|--parallelism_config_sp_size) \d+", r"\1 1", command)


def errors(output):
    return [float(number) for number in re.findall(r"off by (\d\.\de[-+]\d\d)", output)]


@pytest.mark.parametrize("guide", ALONE)
@pytest.mark.usefixtures("one_at_a_time")
def test_a_guide_trains_with_the_losses_of_one_process(guide, tmp_path):
    if guide == "lightning":
        pytest.importorskip("lightning")
    output = output_of(opening(guide, tmp_path), tmp_path)
    expected = losses(output_of(in_one_process(opening(guide, tmp_path, ALONE[guide])), tmp_path))
    print(losses(output), expected)
    assert guide == "own-model" or re.search(r"usp: \w+: ulysses_degree=(?!1, ring_degree=1\b)", output)
    assert len(set(expected)) == 3
    # Trainer prints four digits.
    assert losses(output) == pytest.approx(expected, rel=1e-3 if ALONE[guide] is WITHOUT_CONFIG else 1e-5)


@pytest.mark.usefixtures("one_at_a_time")
def test_trls_own_script(tmp_path):
    """Downloads the model."""
    (command,) = (block for block in blocks("docs/fine-tuning.md", "bash") if "trl.scripts.sft" in block)
    command = command.partition("#")[0].replace("\\\n", "")
    (tmp_path / "data").mkdir()
    rows = (json.dumps({"text": text[: 100 + 9 * index]}) for index, text in enumerate(topics.values()))
    (tmp_path / "data/train.jsonl").write_text("\n".join(rows))
    output, expected = output_of(command, tmp_path), losses(output_of(in_one_process(command), tmp_path))
    print(losses(output), expected)
    assert "usp: LlamaForCausalLM: ulysses_degree=" in output
    assert len(expected) == 3 and losses(output) == pytest.approx(expected, rel=1e-3)


def test_troubleshooting(tmp_path):
    (error,) = errors(output_of(opening("troubleshooting", tmp_path), tmp_path))
    assert 0 < error < 1e-4


def test_several_nodes(tmp_path):
    command = opening("several-nodes", tmp_path).replace("29500", str(free_port()))
    command = command.replace("$HEAD", "127.0.0.1").replace("$GPUS", "2")
    with contextlib.ExitStack() as stack:
        nodes = [stack.enter_context(started(command.replace("$NODE", node), cwd=tmp_path, **ON_CPU)) for node in "01"]
        output = "".join(node.communicate(timeout=300)[0] for node in nodes)
    assert [node.returncode for node in nodes] == [0, 0], output
    assert len(errors(output)) == 4 and max(errors(output)) < 1e-5
