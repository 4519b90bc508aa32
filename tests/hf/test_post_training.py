"""Updates, logs and evaluation of TRL's post-training trainers equal those of the script at sp_size=1."""

import importlib
import os
import pkgutil
import re
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import deepspeed
import pytest
import torch
import trl
from datasets import load_from_disk
from hf_commands import free_port, resumes_on_cpu
from hf_commands import run as run_command
from hf_jobs import WRAPPERS, parallelism
from hf_models import make_model, relative_error
from hf_post_training import OFFLINE, ONLINE, Run, assert_equal, check, dataset, on_ranks, unsharded
from hf_trainers import ROWS
from ranks import run_ranks
from transformers import Trainer, TrainingArguments

KINDS = OFFLINE + ONLINE
PRECOMPUTED = {"precompute_ref_log_probs": True}
slow = pytest.mark.slow


def matrix(names, *by_default):
    """Each of `names` under every wrapper."""
    pairs = [(name, wrapper) for name in names for wrapper in WRAPPERS]
    cases = [pytest.param(*pair, marks=() if "-".join(pair) in by_default else slow) for pair in pairs]
    return pytest.mark.parametrize(("kind", "wrapper"), cases)


def options(cases, *by_default):
    runs = [pytest.param(run, id=name, marks=() if name in by_default else slow) for name, run in cases.items()]
    return pytest.mark.parametrize("run", runs)


@matrix(KINDS, "Reward-ddp", "Distillation-zero3")
def test_two_ranks(kind, wrapper):
    check(Run(kind, wrapper))


@matrix(KINDS, "DPO-fsdp", "RLOO-ddp")
def test_two_groups_of_two(kind, wrapper):
    check(Run(kind, wrapper, dp=2))


@matrix(KINDS)
@pytest.mark.parametrize("lora", ["new", "trained"])
def test_lora_with_checkpointing(kind, wrapper, lora):
    check(Run(kind, wrapper, lora=lora, arguments={"gradient_checkpointing": True}))


@matrix(KINDS, "KTO-ddp")
def test_reduce_memory(kind, wrapper):
    check(Run(kind, wrapper, settings={"reduce_memory": True}, arguments={"gradient_checkpointing": True}))


@matrix(KINDS)
def test_a_hybrid_model(kind, wrapper, monkeypatch):
    # Accelerate 1.15 would look for the vision tower's blocks too.
    monkeypatch.setenv("FSDP_TRANSFORMER_CLS_TO_WRAP", "Qwen3_5DecoderLayer")
    teacher = {"teacher_model": make_model("qwen3_5_text", "sdpa", hidden_size=24)} if kind == "Distillation" else {}
    arguments = {"learning_rate": 0.5} if teacher else {}  # or A_log's last bit is more than 1e-4 of its update
    check(Run(kind, wrapper, arguments=arguments, family="qwen3_5_text", keywords=lambda: teacher))


@slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_ring_of_all_to_alls_with_tied_embeddings(kind):
    degrees = {"ulysses_degree": 2, "ring_degree": 2}
    check(Run(kind, "fsdp", sp=4, settings=degrees, sizes={"tie_word_embeddings": True}))


def move_off_the_reference(trainer):
    """Or rounding would decide which of two equal rewards is the larger."""
    for weight in trainer.model.parameters():
        with deepspeed.zero.GatheredParameters(weight, modifier_rank=0):
            weight.data *= 1.05


@matrix(["DPO", "KTO"], "DPO-ddp")
def test_precomputed_reference(kind, wrapper):
    """With no reference model, the policy itself runs before it is prepared. Under FSDP2, TRL loads a reference."""
    keywords = (lambda: {"ref_model": make_model(attention="sdpa")}) if wrapper == "fsdp" else dict
    check(Run(kind, wrapper, arguments=PRECOMPUTED, keywords=keywords, change=move_off_the_reference))


@slow
@pytest.mark.parametrize(("kind", "wrapper", "lora"), [("DPO", "fsdp", "trained"), ("KTO", "ddp", None)])
def test_precomputed_reference_of_a_dataset_in_files(kind, wrapper, lora, tmp_path):
    """Without usp, several processes take no other. Each run has its own copy, or it would find the other's scores."""

    def keywords():
        folder = tmp_path / os.environ["WORLD_SIZE"]
        return {f"{name}_dataset": load_from_disk(folder / name) for name in ("train", "eval")}

    def leave_the_reference(trainer):
        """Or all first rewards are zero, and rounding decides `rewards/accuracies`."""
        for weight in trainer.model.parameters():
            weight.data.mul_(0.9 if weight.requires_grad else 1)

    for ranks in "24":
        dataset(kind, ROWS).save_to_disk(tmp_path / ranks / "train")
        dataset(kind, ROWS[:7]).save_to_disk(tmp_path / ranks / "eval")
    check(Run(kind, wrapper, dp=2, arguments=PRECOMPUTED, keywords=keywords, lora=lora, change=leave_the_reference))


def as_on_a_gpu():
    """There, TRL picks the labelled tokens before its kernel, and does not mask the others after it."""
    trl.trainer.utils._use_triton = trl.trainer.distillation_trainer._use_triton = lambda device: True


def offload_activations(trainer):
    """TRL's own hooks need a GPU. Like them, these read the memory of whatever autograd saves."""

    def copy(x):
        x.untyped_storage()
        return x.detach().clone()

    trainer.maybe_activation_offload_context = torch.autograd.graph.saved_tensors_hooks(copy, lambda x: x)


def with_metrics():
    return {"compute_metrics": lambda prediction: {"first": float(prediction.predictions[:, 0].mean())}}


def as_streams(kind):
    return lambda: {f"{name}_dataset": dataset(kind, rows).to_iterable_dataset() for name, rows in STREAMS.items()}


def two_teachers():
    return {"teacher_model": {"a": make_model("qwen2", "sdpa"), "b": make_model("gemma2", "eager")}}


STREAMS = {"train": ROWS, "eval": ROWS[:6]}
SYNCED = {"sync_ref_model": True, "ref_model_sync_steps": 1}
F_LOSSES = ["sigmoid", "sigmoid_norm", "hinge", "ipo", "exo_pair", "robust", "discopop", "sft", "udpo"]
OTHER_LOSSES = ["nca_pair", "bco_pair", "sppo_hard", "aot", "aot_unpaired", "apo_zero", "apo_down"]
GRPO_LOSSES = ["grpo", "bnpo", "dr_grpo", "cispo", "sapo", "luspo", "vespo"]
CASES = {
    **{f"DPO {x}": Run("DPO", arguments={"loss_type": x, "label_smoothing": 0.1}) for x in F_LOSSES + OTHER_LOSSES},
    **{
        f"DPO {x}": Run("DPO", arguments={"f_divergence_type": x})
        for x in ("forward_kl", "js_divergence", "alpha_divergence")
    },
    "DPO mixed losses": Run(
        "DPO",
        arguments={"loss_type": ["sigmoid", "bco_pair", "sft"], "loss_weights": [0.8, 0.2, 1.0], "ld_alpha": 0.5},
        set_up=as_on_a_gpu,
    ),
    "DPO weighting": Run("DPO", arguments={"use_weighting": True, "learning_rate": 1.0}),
    "DPO truncation": Run("DPO", arguments={"max_length": 12, "truncation_mode": "keep_end"}),
    "DPO offloading": Run("DPO", change=offload_activations),
    "DPO reference of another family": Run("DPO", keywords=lambda: {"ref_model": make_model("qwen2", "sdpa")}),
    # With or without usp, TRL cannot sync a reference under FSDP2.
    **{f"DPO synced {wrapper}": Run("DPO", wrapper, arguments=SYNCED) for wrapper in ("ddp", "zero2", "zero3")},
    "KTO apo": Run("KTO", arguments={"loss_type": "apo_zero_unpaired", "desirable_weight": 0.5}),
    "Reward centred": Run("Reward", arguments={"center_rewards_coefficient": 0.1}),
    "Reward metrics": Run("Reward", dp=2, keywords=with_metrics),
    **{f"GRPO {x}": Run("GRPO", arguments={"loss_type": x, "num_iterations": 2, "max_steps": 3}) for x in GRPO_LOSSES},
    "GRPO statistics of all groups": Run(
        "GRPO",
        dp=2,
        arguments={"scale_rewards": "batch", "top_entropy_quantile": 0.6, "use_adaptive_entropy": True}
        | {"entropy_coef": 0.1, "per_device_train_batch_size": 1, "num_generations": 4, "num_generations_eval": 3},
    ),
    "GRPO truncated": Run("GRPO", arguments={"mask_truncated_completions": True}, set_up=as_on_a_gpu),
    "GRPO generation batch": Run("GRPO", dp=2, arguments={"generation_batch_size": 24, "temperature": 0.8, **SYNCED}),
    "GRPO float32 head": Run("GRPO", arguments={"cast_lm_head_to_fp32": True, "beta": 0.0, "log_completions": True}),
    # With or without usp, backward fails here if the head is trained.
    "GRPO split while generating": Run(
        "GRPO", "zero3", dp=2, arguments={"ds3_gather_for_generation": False}, lora="trained"
    ),
    "GMPO": Run("GMPO", dp=2),
    "RLOO normalized": Run("RLOO", dp=2, arguments={"normalize_advantages": True, "num_iterations": 2, "max_steps": 3}),
    "Distillation logged": Run("Distillation", dp=2, arguments={"beta": 0.5, "log_completions": True}),
    "Distillation from two": Run("Distillation", dp=2, keywords=two_teachers),
    **{f"{kind} as on a GPU": Run(kind, "fsdp", set_up=as_on_a_gpu) for kind in KINDS if kind != "Reward"},
    **{f"{kind} stream": Run(kind, dp=2, keywords=as_streams(kind)) for kind in KINDS},
    **{f"{kind} experts": Run(kind, family="mixtral", sizes={"output_router_logits": False}) for kind in KINDS},
}


@options(CASES, "DPO mixed losses")
def test_options(run):
    check(run)


@slow
@pytest.mark.parametrize("kind", ["DPO", "KTO"])
def test_metrics_of_the_logits(kind):
    check(Run(kind, dp=2, keywords=with_metrics), all_sharded=False)


@slow
@pytest.mark.parametrize("kind", KINDS[:1] + KINDS[3:])
def test_padding_is_not_computed(kind):
    """Beyond each row's last left pad."""
    results, references = check(Run(kind, arguments={"pad_to_multiple_of": 128}))
    assert sum(result["embedded"] for result in results) < references[0]["embedded"] / 4


@slow
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("wrapper", [pytest.param("ddp", marks=resumes_on_cpu), "fsdp", "zero3"])
def test_resuming(kind, wrapper, tmp_path):
    """It goes on as at sp_size=1, and samples what it would have without the break."""
    run = Run(kind, wrapper, arguments={"max_steps": 3, "save_strategy": "steps", "save_steps": 1}).saved(tmp_path)
    whole = on_ranks(run)[0]
    run = replace(run, arguments={"max_steps": 3}, checkpoint=str(tmp_path / "output" / "checkpoint-1"))
    resumed = on_ranks(run)[0]
    assert resumed["turns"] == whole["turns"][1:]
    assert relative_error(resumed["update"], whole["update"]) < 1e-4

    stock = Run(kind, sp=1, wrapper=wrapper, replay=[whole["turns"]]).saved(tmp_path / "stock")
    on_ranks(replace(stock, arguments={"max_steps": 3, "save_strategy": "steps", "save_steps": 1}))
    checkpoint = str(tmp_path / "stock" / "output" / "checkpoint-1")
    (expected,) = on_ranks(replace(stock, arguments={"max_steps": 3}, checkpoint=checkpoint, replay=[resumed["turns"]]))
    assert_equal(resumed, expected)


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "wrapper"), [("DPO", "fsdp"), ("GRPO", "ddp")])
def test_half_precision_over_nccl(kind, wrapper, tmp_path):
    """Sharding may at most double the error that rounding causes."""
    run = Run(kind, wrapper, arguments={"bf16": True, "gradient_checkpointing": True}, sizes={"head_dim": 64})
    run = run.saved(tmp_path)
    results = on_ranks(run, backend="nccl")
    references = unsharded(run, results), unsharded(run, results, wrapper="ddp", arguments={})
    with ThreadPoolExecutor() as pool:
        (rounded,), (exact,) = pool.map(partial(on_ranks, backend="nccl"), references)
    errors = [relative_error(result["update"], exact["update"]) for result in (results[0], rounded)]
    print("update error, sharded and unsharded:", errors)
    assert errors[0] < 2 * errors[1] < 0.5
    assert [log.get("num_tokens") for log in results[0]["logs"]] == [log.get("num_tokens") for log in exact["logs"]]
    drawn = [ids for _, (completions, *_) in results[0]["turns"] for ids in completions if len(ids) > 3]
    assert len(set(map(tuple, drawn))) == len(drawn)


def exported_trainers():
    """Those of `trl` and of each package of `trl.experimental`."""
    packages = [
        f"trl.experimental.{each.name}" for each in pkgutil.iter_modules(trl.experimental.__path__) if each.ispkg
    ]
    with warnings.catch_warnings(action="ignore"):
        modules = [importlib.import_module(name) for name in ("trl", *packages)]
    found = [getattr(module, name) for module in modules for name in dir(module) if name.endswith("Trainer")]
    return {cls for cls in found if issubclass(cls, Trainer)}


def _taken(classes, folder):
    """Only `Trainer`'s part of each is built, since some would go on to look for a server."""
    taken = set()
    for cls in classes:
        arguments = TrainingArguments(folder, use_cpu=True, parallelism_config=parallelism("ddp", 2))
        try:
            Trainer.__init__(object.__new__(cls), make_model(), arguments)
            taken.add(cls.__name__)
        except ValueError as error:
            assert re.search("not been checked against TRL's .* at sp_size=1", str(error))
    return taken


def test_every_other_trainer_of_trls_is_refused(tmp_path):
    classes = exported_trainers()
    taken = run_ranks(2, _taken, classes, str(tmp_path), init=False)[0]
    assert taken == {f"{kind}Trainer" for kind in (*KINDS, "SFT", "GMPO")} and len(classes) > 15


@slow
@pytest.mark.parametrize(("example", "metric"), [("dpo", "eval_rewards/margins"), ("grpo", "reward")])
@pytest.mark.usefixtures("one_at_a_time")
def test_the_examples_learn(example, metric, tmp_path):
    """Downloads the model."""
    launch = f"usp launch --config_file examples/configs/cpu.yaml --main_process_port {free_port()}"
    output = run_command(f"{launch} examples/{example}.py --output {tmp_path}", HF_HUB_DISABLE_TELEMETRY="1")
    values = [float(value) for value in re.findall(rf"'{metric}': '?([-\d.e]+)", output)]
    print(metric, values)
    assert "ulysses_degree=2, ring_degree=2" in output and values[-1] > values[0] + 0.1
