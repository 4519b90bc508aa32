"""`usp bench --model`, at a tiny size."""

import json
import os
from unittest import mock

import deepspeed.sequence.layer  # noqa: F401 (imported here once, and not again in every forked rank)
import pytest
from ranks import run_ranks
from transformers import LlamaForCausalLM  # noqa: F401

from usp.cli.bench import main
from usp.tools.bench import step_methods, steps

TINY = {"model_type": "llama", "vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 3}
TINY |= {"num_attention_heads": 4, "num_key_value_heads": 1}


def bench(folder, flags, **config):
    own = folder / os.environ.get("RANK", "alone")
    own.mkdir(exist_ok=True)
    (own / "config.json").write_text(json.dumps(TINY | config))
    (own / "lengths.txt").write_text("3\n7\n20\n50\n")
    common = f"--cpu --model {own} --lengths {own}/lengths.txt --layers 2 --tokens 61 --steps 2 --json {own}/out.json"
    with mock.patch.object(steps, "WARM_UP", 1):
        main(f"{common} {flags}".split())
    return json.loads((own / "out.json").read_text()) if (own / "out.json").exists() else None


def shapes(report):
    return [(row["library"], row["groups"], row["wrong"], len(row.get("step_ms", ()))) for row in report["methods"]]


def on_real_ranks(folder):
    report = bench(folder, "--sp-size 2")
    stock = step_methods.deepspeed_ulysses

    def across_documents(work, *args):
        return stock(type(work)(**vars(work) | {"lengths": (work.tokens,)}), *args)

    with mock.patch.object(step_methods, "deepspeed_ulysses", across_documents):
        return report, bench(folder, "--sp-size 2 --libraries deepspeed")


@pytest.mark.slow
def test_real_ranks_check_the_gradients_and_then_time_each_method(tmp_path):
    report, spoiled = run_ranks(4, on_real_ranks, tmp_path)[0]
    assert report["checked"] and report["mode"] == "4 ranks over gloo"
    assert shapes(report) == [*[("deepspeed", 2, False, 2)] * 2, ("usp", 2, False, 2), ("usp", 1, False, 2)]
    assert shapes(spoiled) == [("deepspeed", 2, True, 0)] * 2


def replay(folder):
    del os.environ["RANK"]
    packs = []
    with mock.patch.object(step_methods, "with_usp", lambda *_: lambda pack, _: packs.append(pack.lengths)):
        bench(folder, "--ranks 4 --sp-size 2 --libraries usp --seed 5 --ulysses-degrees 2")
    rows = steps.draw_rows([3, 7, 20, 50], 6, 61, True, steps.random.Random(5))
    pairs = list(zip(rows[::2], rows[1::2], strict=True))
    weights = 2 * (2 * 32 * 32 + 2 * 32 * 8 + 3 * 32 * 32) + 64 * 32

    def work(row):
        return sum(8 * weights * n + 9 * 2 * 32 * n**2 for n in row)

    assert packs[:3] == [tuple(max(pair, key=work)) for pair in pairs]
    assert packs[3:] == [(*first, *second) for first, second in pairs] * 2  # on the two ends of the ring

    packs.clear()
    with mock.patch.object(step_methods, "with_deepspeed", lambda *_: lambda pack, _: packs.append(pack.lengths)):
        bench(folder, "--ranks 4 --sp-size 2 --libraries deepspeed --seed 5")
    for (first, second), dealt in zip(pairs, packs[3:], strict=True):
        assert work(first + second) / 2 <= work(dealt) <= work(first + second) / 2 + work(dealt[-1:])

    for flags, config, message in (
        ("--ranks 4 --sp-size 3", {}, "do not divide"),
        ("--layers 9", {}, "the model has 3"),
        ("--libraries deepspeed", {}, "divides the 4 heads"),
        ("--libraries deepspeed --ranks 2", {"model_type": "mistral"}, "plain causal attention"),
    ):
        with pytest.raises(ValueError, match=message):
            bench(folder, flags, **config)
    return bench(folder, "--ranks 4 --sp-size 2 --ulysses-degrees 2 --reduce-memory")


def test_a_replay_takes_the_busiest_group(tmp_path):
    (report,) = run_ranks(1, replay, tmp_path, init=False)
    assert (report["mode"], report["checked"]) == ("replay", False)
    assert shapes(report) == [*[("deepspeed", 2, False, 2)] * 2, ("usp", 2, False, 2), ("usp", 1, False, 2)]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--steps 3", "--steps goes with --model"),
        ("--model m --workloads dense-32k", "for attention alone"),
        ("--model m --libraries yunchang", "usp and deepspeed"),
    ],
)
def test_flags_that_do_not_go_together(flags, message, capsys):
    with pytest.raises(SystemExit):
        main(flags.split())
    assert message in capsys.readouterr().err
