"""Choosing `sp_size` from document lengths: the samples, the prediction and the command."""

import json
import random
from collections import Counter
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
import yaml
from manual import blocks

import usp
from usp.cli.plan import main
from usp.planner import document_lengths, groups
from usp.planner.batches import draw_rows
from usp.planner.documents import read_lengths

K = 1024
LLAMA = {"num_layers": 32, "num_weights": 7_504_658_432, "num_heads": 32, "num_kv_heads": 8}
JOB = {"world_size": 16, "sp_size": 4, "seq_len": 64 * K, "steps": 4, **LLAMA}
FLAGS = "--world-size 16 --sp-size 4 --seq-len 64k --steps 4"
SIZES = "--num-layers 32 --num-weights 7504658432 --num-heads 32 --num-kv-heads 8"
LENGTHS = [60000, 700, 12000, 90, *[1500] * 80]


@pytest.mark.parametrize("checkpointing", [False, True])
def test_prediction_against_the_arithmetic(checkpointing):
    """Each step has one row that is a single document, so the narrow groups wait for whichever has that one."""
    length, short = 256 * K, 4 * K
    rows = [[length] if i % 9 == 0 else [short] * 64 for i in range(24)]
    with mock.patch.object(groups, "draw_rows", return_value=rows):
        job = {"world_size": 64, "sp_size": 8, "seq_len": length, "steps": 3, "checkpointing": checkpointing}
        plan = usp.plan_groups([1], **job, **LLAMA)

    def attention(tokens):
        return 32 * 2 * tokens**2 * 32 * 128 * ((1 + checkpointing) / 650e12 + 2.5 / 595e12)

    matmuls = (6 + 2 * checkpointing) * LLAMA["num_weights"] * length / 8 / 650e12
    narrow, wide = attention(length) / 8, (attention(length) + 7 * 64 * attention(short)) / 64
    assert (plan.sp_size, plan.batch_size, plan.chosen.groups) == (64, 8, 1)
    assert narrow < plan.current.attention_time < 1.1 * narrow and wide < plan.chosen.attention_time < 1.3 * wide
    assert [size.matmul_time for size in plan.candidates] == pytest.approx([matmuls] * 4, rel=0.05)
    assert plan.predicted_gain == pytest.approx((narrow + matmuls) / (wide + matmuls), rel=0.15)
    assert plan.current.balance == pytest.approx((wide + matmuls) / (narrow + matmuls), rel=0.01)
    assert f"predicted to be {plan.predicted_gain:.2f} times" in str(plan)


@pytest.mark.parametrize(
    ("world", "sp", "batch", "sizes"), [(12, 4, 1, [4, 12]), (12, 6, 3, [2, 4, 6, 12]), (4, 1, 1, [1, 2, 4])]
)
def test_every_size_keeps_the_global_batch(world, sp, batch, sizes):
    job = {"world_size": world, "sp_size": sp, "batch_size": batch, "steps": 1, "num_heads": 2, "num_kv_heads": 1}
    plan = usp.plan_groups(LENGTHS, **JOB | job, packing=False)
    assert [size.sp_size for size in plan.candidates] == sizes
    for size in plan.candidates:
        assert (size.sp_size * size.groups, size.batch_size * size.groups) == (world, batch * world // sp)


def test_the_manuals_snippet():
    exec(blocks("docs/choosing-sizes.md")[0], names := {})
    assert names["plan"].predicted_gain > 1 and names["plan"].sp_size == 8 * names["plan"].batch_size


def test_nothing_to_gain_keeps_the_size():
    plan = usp.plan_groups([2 * K], **JOB)
    assert plan.chosen is plan.current and plan.predicted_gain == 1 and "Keep sp_size=4" in str(plan)


def test_windows_take_the_gain_away():
    window = {"window_size": (1023, 0)}
    full, some, all_ = (usp.plan_groups(LENGTHS, **JOB, **o) for o in ({}, window | {"windowed_layers": 24}, window))
    assert full.predicted_gain > some.predicted_gain > all_.predicted_gain and all_.predicted_gain < 1.1
    mixed = 0.25 * full.current.attention_time + 0.75 * all_.current.attention_time
    assert some.current.attention_time == pytest.approx(mixed, rel=0.2)


def test_a_size_that_does_not_fit_is_passed_over():
    def with_memory(size):
        cluster = replace(free.cluster, device=replace(free.cluster.device, memory_gb=size / 1e9))
        return usp.plan_groups([K] * 5 + [1024 * K], **job, cluster=cluster)

    job = JOB | {"world_size": 8, "sp_size": 1, "seq_len": 1024 * K, "packing": False, "steps": 2}
    free = usp.plan_groups([K] * 5 + [1024 * K], **job)
    tight = with_memory(0.9 * free.current.device_bytes)
    assert tight.chosen.fits and not tight.current.fits and "does not fit" in str(tight)
    with pytest.raises(ValueError, match="No group fits"):
        with_memory(1e6)


def test_rows_are_full_and_their_documents_whole():
    rows = draw_rows([100, 700, 3000, 9000], 200, 4096, True, random.Random(0))
    assert len(rows) == 200 and max(map(sum, rows)) <= 4096 and np.mean(list(map(sum, rows))) > 0.95 * 4096
    counts = Counter(length for row in rows for length in row)
    assert counts.keys() == {100, 700, 3000, 4096} and max(counts.values()) < 1.4 * min(counts.values())
    assert {tuple(row) for row in draw_rows([100, 9000], 50, 4096, False, random.Random(0))} == {(100,), (4096,)}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sp_size": 3}, "must divide world_size"),
        ({"windowed_layers": 4}, "needs a window_size"),
        ({"steps": 10**9}, "limit of 1,024 steps"),
        ({"batch_size": 10**9}, "1,048,576 rows"),
        ({"seq_len": 10**12}, "limit is 4,194,304"),
        ({"num_weights": 0}, "num_weights must be at least 1"),
    ],
)
def test_bad_requests(options, message):
    with pytest.raises(ValueError, match=message):
        usp.plan_groups(LENGTHS, **JOB | options)


def test_forms_of_a_sample():
    forms = [
        [3, 0, 5, 2],
        np.array([3, 5, 2]),
        torch.tensor([3, 5, 2]),
        iter([[7] * 3, np.ones(5, int), torch.ones(2).long()]),
        [{"input_ids": [7] * n} for n in (3, 5, 2)],
        [{"input_ids": [7] * 6, "attention_mask": [1] * n + [0] * (6 - n)} for n in (3, 5, 2)],
        [{"input_ids": [7] * 10, "seq_lengths": [3, 5, 2]}],
        [{"input_ids": torch.ones(10).long(), "position_ids": torch.tensor([0, 1, 2, 0, 1, 2, 3, 4, 0, 1])}],
    ]
    assert list(map(document_lengths, forms)) == [[3, 5, 2]] * len(forms)
    rows = [{"n": 3, "text": "a b c"}, {"n": 1, "text": "d"}]
    assert document_lengths(rows, column="n") == [3, 1]
    assert document_lengths(rows, column="text", tokenizer=lambda text: {"input_ids": list(text.encode())}) == [5, 1]


def test_a_sorted_dataset_is_sampled_all_over():
    found = document_lengths([{"n": n} for n in range(1, 10_001)], column="n", rows=400)
    assert len(found) == 400 and np.mean(found) == pytest.approx(5000, rel=0.1)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("lengths.txt", "list of lengths or a dataset"),
        ({"train": [1]}, "pass one"),
        ([0], "no tokens"),
        ([4, -1], "at least 0"),
        ([2.5], "whole number"),
        (["some text"], "pass a tokenizer"),
        ([{"text": "a"}], "has the columns text, and not 'input_ids'"),
        ([[{"role": "user"}]], "Tokenize it"),
    ],
)
def test_bad_samples(data, message):
    with pytest.raises((ValueError, TypeError), match=message):
        document_lengths(data)


@pytest.mark.parametrize(
    ("text", "column"),
    [
        ("120\n7\n90000", None),
        ("\ufeff120\r\n\r\n 7 \r\n90000\r\n", None),
        ("120.0\n7.000000000000000000e+00\n9E+04\n", None),
        ('\ufefflength,id\r\n120,"a, b"\r\n"7",c\r\n,\r\n90000,d\r\n', "length"),
    ],
)
def test_files_as_people_save_them(text, column, tmp_path):
    (tmp_path / "lengths.csv").write_bytes(text.encode())
    assert read_lengths(tmp_path / "lengths.csv", column) == [120, 7, 90000]


@pytest.mark.parametrize(
    ("data", "column", "message"),
    [
        (b"length\n5\n", None, "line 1 has 'length'.*pass --column"),
        (b"5\n1,234\n", None, "line 2 has 2 fields"),
        (b"5\n1.000\n", None, "line 2 has '1.000'"),
        (b"id,n\na,5\nb,1\nc,2\nd,9\nTotal,17\n", "n", "is a total"),
        (b"5\n-3\n", None, "line 2 has '-3'"),
        (b"id;length\na;5\n", "length", "with commas"),
        (b"id,length\na,\n", "length", "line 2 has ''"),
        ("5\n".encode("utf-16"), None, "not UTF-8"),
    ],
)
def test_bad_files(data, column, message, tmp_path):
    (tmp_path / "lengths.csv").write_bytes(data)
    with pytest.raises(ValueError, match=message):
        read_lengths(tmp_path / "lengths.csv", column)


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lengths.txt").write_text("\n".join(map(str, LENGTHS)))

    def run(line):
        main(line.split())
        return capsys.readouterr().out

    return run


def test_command_gives_the_plan_and_its_settings(run):
    plan, line = usp.plan_groups(LENGTHS, **JOB), f"{FLAGS} {SIZES} --lengths lengths.txt"
    assert plan.sp_size > 4
    assert all(part in run(line) for part in (str(plan), f"per_device_train_batch_size={plan.batch_size},"))
    result = json.loads(run(f"{line} --json"))
    assert [row["time"] for row in result["candidates"]] == [size.time for size in plan.candidates]
    assert result["predicted_gain"] == plan.predicted_gain
    settings = yaml.safe_load(result["yaml"])["parallelism_config"]
    wanted = {"size": plan.sp_size, "ulysses_degree": plan.ulysses_degree, "ring_degree": plan.ring_degree}
    assert {name: settings[f"parallelism_config_sp_{name}"] for name in wanted} == wanted


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (  # The published 8,030,261,248 weights, less the embedding and the norms.
            {
                "model_type": "llama",
                "num_hidden_layers": 32,
                "vocab_size": 128256,
                "intermediate_size": 14336,
                "num_key_value_heads": 8,
            },
            {"num_layers": 32, "num_weights": 8_030_261_248 - (128256 + 65) * 4096},
        ),
        (
            {"model_type": "mixtral", "num_hidden_layers": 2},
            {"num_weights": 4096 * (2 * (2 * 4096 + 2 * 1024 + 8 + 2 * 3 * 14336) + 32000)},
        ),
        (
            {"model_type": "gemma2", "num_hidden_layers": 6},
            {"num_layers": 6, "windowed_layers": 3, "window_size": (4095, 0)},
        ),
    ],
)
def test_a_model_gives_its_sizes(config, expected, run, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"num_attention_heads": 32, "hidden_size": 4096} | config))
    with mock.patch("usp.cli.plan_groups.plan_groups", wraps=usp.plan_groups) as planner:
        run(f"{FLAGS} --steps 1 --model {tmp_path} --lengths lengths.txt")
    assert {name: planner.call_args.kwargs[name] for name in expected} == expected


def test_datasets_give_the_plan_of_their_lengths(run, tmp_path, monkeypatch):
    import datasets
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    data = datasets.Dataset.from_list([{"input_ids": [1] * n, "n": n, "text": "a " * n} for n in LENGTHS[1:6]])
    data.save_to_disk("saved")
    datasets.DatasetDict(train=data.select([0]), test=data).save_to_disk("splits")
    data.to_parquet("files/train.parquet")
    data.to_json("rows.jsonl")
    words = Tokenizer(models.WordLevel({"a": 0}, unk_token="a"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained("words")
    (tmp_path / "few.txt").write_text("\n".join(map(str, LENGTHS[1:6])))

    line = f"{FLAGS} {SIZES} --steps 1"
    expected = run(f"{line} --lengths few.txt")
    for flags in ("saved", "splits --split test", "files --column n", "rows.jsonl --column text --tokenizer words"):
        assert run(f"{line} --dataset {flags}") == expected
    files = {"points.csv": "n\n" + "".join(f"{n}.0\n" for n in LENGTHS[1:6]), "empty.jsonl": ""}
    files |= {"total.csv": "n\n5\n1\n2\n9\n17\n", "commas.csv": 'n\n"1,200"\n'}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert run(f"{line} --dataset points.csv --column n") == expected
    for flags, message in (
        ("splits --split dev", "no split 'dev'"),
        ("./none", "no such file"),
        ("empty.jsonl", "is empty"),
        ("total.csv --column n", "is a total"),
        ("commas.csv --column n", "'1,200'.*digits alone"),
    ):
        with pytest.raises(ValueError, match=message):
            run(f"{line} --dataset {flags}")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"{FLAGS} {SIZES}", "--sp-size goes with --lengths or --dataset"),
        (f"{FLAGS} {SIZES} --lengths lengths.txt --split test", "--split goes with --dataset"),
        (f"{FLAGS} {SIZES} --lengths lengths.txt --no-causal", "--no-causal has no effect"),
        (f"{FLAGS} --num-heads 8 --lengths lengths.txt", "--num-layers and --num-weights"),
        (f"--world-size 8 {SIZES} --lengths lengths.txt", "give the job's --sp-size"),
    ],
)
def test_flags_that_do_not_go_together(line, message, run, capsys):
    with pytest.raises(SystemExit):
        run(line)
    assert message in capsys.readouterr().err
