"""`import usp`, `usp launch` and `accelerate launch`."""

import os
import runpy
import subprocess
import sys

import pytest
from accelerate.commands import launch as stock_launch
from hf_commands import free_port, resumes_on_cpu, run
from hf_models import make_model
from manual import ROOT
from ranks import run_ranks

from usp.cli import launch

SCRIPT = "tests/hf/stock_script.py"


def python(code):
    return subprocess.run([sys.executable, "-c", code], text=True, capture_output=True, cwd=ROOT)


def test_import_is_light_and_hooks_a_later_accelerate():
    """The other order, Accelerate first, is that of the other tests."""
    result = python(
        "import sys, usp\n"
        "assert not {'accelerate', 'transformers', 'torch'} & set(sys.modules)\n"
        "from accelerate import ParallelismConfig\n"
        "assert ParallelismConfig(sp_backend='usp', sp_size=2).dp_cp_dim_names == ['sp']\n"
        "other = ParallelismConfig(sp_size=2)\n"
        "assert other.dp_cp_dim_names == [] and type(other.sp_handler).__name__.startswith('DeepSpeed')"
    )
    assert result.returncode == 0, result.stderr


def test_a_missing_extra_is_named():
    result = python("import sys; sys.modules['transformers'] = None; import usp; usp.hf.parallelize")
    assert 'pip install "usp-attention[hf]"' in result.stderr


def test_an_accelerate_that_lacks_a_hooked_method_is_refused():
    result = python(
        "from accelerate import Accelerator, ParallelismConfig\n"
        "del Accelerator._prepare_deepspeed\n"
        "import usp\n"
        "ParallelismConfig(sp_size=2); print('others work')\n"
        "ParallelismConfig(sp_backend='usp', sp_size=2)"
    )
    assert "others work" in result.stdout
    assert "needs accelerate.accelerator.Accelerator._prepare_deepspeed" in result.stderr


@pytest.fixture
def launched(monkeypatch, tmp_path):
    """Runs `usp launch` up to torchrun, and returns the environment and the arguments that torchrun would get."""
    import torch.distributed.run

    def start(arguments, config=None, **variables):
        seen = []
        monkeypatch.setattr(os, "environ", {**os.environ, **variables})
        monkeypatch.setattr(stock_launch, "default_config_file", str(tmp_path / "none"))
        for owner, name in ((torch.distributed.run, "run"), (stock_launch, "_run_torchrun")):
            monkeypatch.setattr(owner, name, lambda args: seen.append((dict(os.environ), args)), raising=False)
        if config is not None:
            (tmp_path / "config.yaml").write_bytes(config.encode())
            arguments = f"--config_file {tmp_path / 'config.yaml'} {arguments}"
        launch.main([*arguments.split(), str(ROOT / SCRIPT), "--ring_degree", "9"])
        environment, args = seen[0]
        assert args.training_script_args == [str(ROOT / SCRIPT), "--ring_degree", "9"]
        prefix = "PARALLELISM_CONFIG_"
        return {key.removeprefix(prefix).lower(): value for key, value in environment.items() if prefix in key}, args

    return start


def config(name):
    return (ROOT / "examples/configs" / name).read_text()


@pytest.mark.parametrize("kind", ["--cpu", "--multi_gpu", "--use_deepspeed", "--use_fsdp --fsdp_version 2"])
def test_flags_reach_the_script_in_every_kind_of_job(launched, kind):
    flags = "--num_processes 4 --parallelism_config_sp_backend usp --parallelism_config_sp_size 4"
    settings, args = launched(f"{kind} {flags} --ring-degree 2 --offload")
    assert args.nproc_per_node == "4"
    assert {
        "sp_backend": "usp",
        "sp_size": "4",
        "sp_ring_degree": "2",
        "sp_offload": "True",
    }.items() <= settings.items()


@pytest.mark.parametrize("name", ["cpu.yaml", "fsdp2.yaml", "zero3.yaml"])
def test_flags_beat_the_file_which_beats_the_environment(launched, name):
    text = config(name).replace("  parallelism_config_sp_backend: usp\n", "  parallelism_config_sp_kernel: a\n")
    text = "\ufeff" + (text + "  parallelism_config_sp_seq_length: 64\n").replace("\n", "\r\n")
    variables = {"PARALLELISM_CONFIG_SP_SEQ_LENGTH": "32", "PARALLELISM_CONFIG_SP_REDUCE_MEMORY": "true"}
    settings, _ = launched("--kernel b", text, **variables)
    expected = {"sp_backend": "usp", "sp_kernel": "b", "sp_seq_length": "64", "sp_reduce_memory": "true"}
    assert expected.items() <= settings.items()
    assert settings["sp_size"] == ("2" if name == "fsdp2.yaml" else "4")


@pytest.mark.parametrize(
    ("arguments", "text", "reason"),
    [
        ("", config("cpu.yaml") + "  ring_degree: 2\n", r"has \['ring_degree'\]"),
        ("", config("cpu.yaml").replace("sp_size: 4", "sp_size: four"), "sp_size must be a positive whole number"),
        ("", config("cpu.yaml").replace("  ", "\t"), "not a UTF-8 YAML mapping"),
        ("--ring_degree 3", config("cpu.yaml"), "must be sp_size=4"),
        ("--parallelism_config_sp_backend deepspeed", config("cpu.yaml"), "ring_degree is a setting of usp"),
        ("--cpu", config("fsdp2.yaml"), "accelerators only"),
        ("--multi_gpu", config("zero3.yaml").replace("sp_size", "sp_sizes"), "sp_sizes"),
        ("--no_python", None, "no way to import usp"),
        (
            "",
            config("cpu.yaml") + "parallelism_config:\n  parallelism_config_sp_size: 2\n",
            "parallelism_config stands a",
        ),
        ("", config("cpu.yaml").replace("num_processes: 4", "num_processes: '4'"), "with no quotes"),
        ("", config("cpu.yaml") + "  7: 2\n", "the key 7 in line"),
        ("", "", "not a UTF-8 YAML mapping: it has no line"),
        ("", config("fsdp2.yaml").replace("type: FSDP", "type:"), "distributed_type in line 2 .* is empty"),
        ("", config("fsdp2.yaml").replace("backend: usp", "backend: USP"), "must be usp or deepspeed, not 'USP'"),
    ],
    ids=range(14),
)
def test_settings_that_cannot_be_honoured_are_refused(launched, arguments, text, reason):
    with pytest.raises(ValueError, match=reason):
        launched(arguments, text)


def test_a_module_runs_with_usp_imported_and_its_own_arguments(tmp_path):
    (tmp_path / "job.py").write_text("import sys; print(__name__, 'usp' in sys.modules, sys.argv[1:])")
    assert "__main__ True ['-m', '1']" in run("usp launch --cpu -m job -m 1", PYTHONPATH=f"{tmp_path}:{ROOT}")


def _one_process(*arguments):
    sys.argv = [SCRIPT, *map(str, arguments)]
    runpy.run_path(str(ROOT / SCRIPT))


def _with_only_the_hf_extra(folder):
    """A path that hides the other packages. Accelerate exports some names only where DeepSpeed is installed."""
    hidden = ["deepspeed", "trl", "peft", "diffusers", "datasets", "fla", "liger_kernel", "lightning"]
    (folder / "sitecustomize.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({hidden}))")
    return f"{folder}:{ROOT}"


@resumes_on_cpu
def test_killing_a_rank_ends_the_job_and_it_resumes_with_the_same_losses(tmp_path):
    model, alone, sharded = tmp_path / "model", tmp_path / "alone", tmp_path / "sharded"
    make_model().save_pretrained(model)
    run_ranks(1, _one_process, model, alone, init=False)

    command = "usp launch --cpu --num_processes 2 --parallelism_config_sp_size 2 --main_process_port {} {} {} {} {}"
    output = run(command.format(free_port(), "--ring_degree 2", SCRIPT, model, sharded) + " 4", fails=True)
    assert "ring_degree=2" in output and "SIGKILL" in output
    assert [path.name for path in sharded.iterdir()] == ["checkpoint-2"]
    resume = command.format(free_port(), "--ulysses_degree 2", SCRIPT, model, sharded)
    assert "ulysses_degree=2" in run(resume, PYTHONPATH=_with_only_the_hf_extra(tmp_path))

    expected, actual = ([float(x) for x in (folder / "losses").read_text().split()] for folder in (alone, sharded))
    assert len(expected) == 7 and actual == pytest.approx(expected, rel=1e-4)
