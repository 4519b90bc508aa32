"""The part of `usp plan` that takes document lengths or a dataset, and recommends a size of group."""

import argparse
from dataclasses import asdict
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import median_low
from typing import Any

from usp.hf import require_extra
from usp.hf.config import count
from usp.hf.model_config import layer_kinds, weights_of
from usp.planner import Cluster, GroupPlan, GroupSize, document_lengths, plan_groups
from usp.planner.documents import SAMPLED_ROWS, read_lengths, refuse_total
from usp.planner.groups import STEPS

DATASET_FLAGS = ("split", "tokenizer", "sample_rows")
PLANNER_FLAGS = ("sp_size", "packing", "checkpointing", "num_layers", "num_weights", "steps")


def weights(text: str) -> int:
    if not 1 <= float(text) < 1e15:
        raise ValueError(text)
    return round(float(text))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "choosing sp_size for a dataset",
        "--world-size is then all the job's ranks, --seq-len a row's most tokens, and --batch-size a group's rows now.",
    )
    source, add = group.add_mutually_exclusive_group(), group.add_argument
    source.add_argument("--lengths", metavar="FILE", help="a sample of documents' lengths in tokens, one a line")
    source.add_argument("--dataset", help="a name, folder or file that the `datasets` package opens")
    add("--sp-size", type=count, help="the job's sp_size now")
    add("--column", help="of a CSV file of lengths; or a dataset's tokens, lengths or text; default: input_ids")
    add("--split", help="of the dataset; default: train")
    add("--tokenizer", help="a name or folder, for a column of text")
    add("--sample-rows", type=count, help=f"the most rows to read of the dataset; default: {SAMPLED_ROWS}")
    add("--packing", action=argparse.BooleanOptionalAction, help="default: documents are packed into rows")
    add("--checkpointing", action=argparse.BooleanOptionalAction, help="default: backward recomputes each layer")
    add("--num-layers", type=count, help="those that attend; default: those of --model")
    add("--num-weights", type=weights, help="that a token is multiplied by, such as 7.5e9; default: those of --model")
    add("--steps", type=count, help=f"the batches to simulate; default: {STEPS}")


def is_asked_for(parser: argparse.ArgumentParser, args: argparse.Namespace) -> bool:
    """Ends the command if its flags do not go together."""

    def refuse(names: tuple[str, ...], why: str) -> None:
        for name in (name for name in names if getattr(args, name) != parser.get_default(name)):
            parser.error(f"--{'no-' * (getattr(args, name) is False)}{name.replace('_', '-')} {why}")

    if args.dataset is None:
        refuse(DATASET_FLAGS, "goes with --dataset")
    if args.dataset is None and args.lengths is None:
        refuse(("column", *PLANNER_FLAGS), "goes with --lengths or --dataset")
        return False
    others = "causal", "forward_only", "host_gb", "shards", "weight_bytes"
    refuse(others, "has no effect on the choice of sp_size: leave it out, or leave out --lengths and --dataset")
    if args.sp_size is None or len(args.seq_len or ()) != 1:
        parser.error("give the job's --sp-size as it is now, and one --seq-len: the most tokens in a row")
    if args.model is None and not (args.num_layers and args.num_weights):
        parser.error("give --model, or --num-layers and --num-weights")
    return True


def recommend(
    args: argparse.Namespace, config: Any, attention: dict[str, Any], cluster: Cluster
) -> tuple[GroupPlan, list[int]]:
    """Also returns the sample. `attention` has the arguments that `usp.plan` would get."""
    options = {name: value for name, value in attention.items() if name != "causal"} | {"seq_len": args.seq_len[0]}
    if config is not None:
        options = _layers_of(config, args) | options | {"num_weights": args.num_weights or _count_weights(config)}
    options |= {name: getattr(args, name) for name in PLANNER_FLAGS if getattr(args, name) is not None}
    lengths = document_lengths(read_lengths(args.lengths, args.column)) if args.dataset is None else _sample(args)
    return plan_groups(lengths, **options, cluster=cluster), lengths


def _count_weights(config: Any) -> int:
    try:
        return weights_of(config)
    except ValueError as error:
        raise ValueError(f"give --num-weights, since usp {error}") from None


def _layers_of(config: Any, args: argparse.Namespace) -> dict[str, Any]:
    """A model whose layers differ has its window in only some. With --num-layers, in the same share of those."""
    kinds = [kind for kind in layer_kinds(config) if kind.attends]
    layers, sliding = args.num_layers or len(kinds), sum(kind.name == "sliding_attention" for kind in kinds)
    window = getattr(config.get_text_config(), "sliding_window", None)
    if not (window and 0 < sliding < len(kinds)):
        return {"num_layers": layers}
    return {"num_layers": layers, "window_size": (window - 1, 0), "windowed_layers": sliding * layers // len(kinds)}


def _sample(args: argparse.Namespace) -> list[int]:
    if find_spec("datasets") is None:
        raise ImportError("--dataset needs datasets, which is not installed: pip install datasets, or use --lengths")
    from datasets.exceptions import DatasetsError

    tokenizer = None
    if args.tokenizer is not None:
        require_extra()
        from transformers import AutoTokenizer

        tokenizer = partial(AutoTokenizer.from_pretrained(args.tokenizer, trust_remote_code=False), verbose=False)
    rows = args.sample_rows or SAMPLED_ROWS
    try:
        lengths = document_lengths(_open(args.dataset, args.split), column=args.column, tokenizer=tokenizer, rows=rows)
    except (ValueError, TypeError, DatasetsError) as error:
        raise ValueError(f"cannot read lengths from {args.dataset}: {error}") from None
    refuse_total(lengths, args.dataset)
    return lengths


def _open(name: str, split: str | None) -> Any:
    """Anything but a folder from `save_to_disk` is streamed, so that no more is read than the sample."""
    import datasets

    path = Path(name).expanduser()
    if (path / "state.json").is_file() and split is None:
        return datasets.load_from_disk(str(path))
    split = split or "train"
    if (path / "state.json").is_file() or (path / "dataset_dict.json").is_file():
        if not (path / split / "state.json").is_file():
            raise ValueError(f"it has no split {split!r}. Name another with --split, or none if it has no splits.")
        return datasets.load_from_disk(str(path / split))
    if path.is_file():
        if not path.stat().st_size:
            raise ValueError("the file is empty.")
        return datasets.load_dataset(str(path.resolve().parent), data_files=path.name, split=split, streaming=True)
    if name.startswith(("/", ".", "~")) and not path.exists():
        raise ValueError("there is no such file or folder. Give --dataset a dataset's name, folder or file.")
    return datasets.load_dataset(str(path.resolve()) if path.exists() else name, split=split, streaming=True)


def as_text(made: GroupPlan, lengths: list[int], seq_len: int) -> str:
    cut = sum(length > seq_len for length in lengths)
    lines = [
        f"A sample of {len(lengths):,} documents: median {median_low(lengths):,} tokens, longest {max(lengths):,}"
        + f", {cut:,} cut off" * bool(cut),
        f"A step has {made.current.groups * made.current.batch_size:,} rows of up to {seq_len:,} tokens",
        f"Cluster {made.cluster}",
        "",
        "Predicted for one batch's forward and backward, in the slowest group:",
        f"  {'sp_size':>7}{'batch':>7}  {'U × R':<20}{'time, s':>9}{'attention':>11}{'matmuls':>9}{'host':>7}"
        f"{'balance':>9}{'gain':>7}",
    ]
    for each in made.candidates:
        notes = {"current": each is made.current, "chosen": each is made.chosen, "does not fit": not each.fits}
        lines.append(
            f"{'*' if each is made.chosen else ' '} {each.sp_size:7}{each.batch_size:7}  {each.grid.label:<20}"
            f"{each.time:9.2f}{each.attention_time:11.2f}{each.matmul_time:9.2f}{each.host_time:7.2f}"
            f"{each.balance:9.0%}{made.current.time / each.time:7.2f}  {', '.join(filter(notes.get, notes))}".rstrip()
        )
    settings = (
        f"Set per_device_train_batch_size={made.batch_size}, make dp_replicate_size × dp_shard_size "
        f"{made.chosen.groups}, and keep gradient_accumulation_steps."
    )
    return "\n".join([*lines, "", str(made), settings])


def as_dict(made: GroupPlan) -> dict[str, Any]:
    def row(each: GroupSize) -> dict[str, Any]:
        figures, grid = asdict(each), each.grid
        del figures["grid"]
        degrees = {"ulysses_degree": grid.ulysses, "ring_degree": grid.ring, "ring_inner": grid.ring_inner}
        gain = made.current.time / each.time
        return {"sp_size": each.sp_size, **degrees, **figures, "time": each.time, "predicted_gain": gain}

    return {
        **row(made.chosen),
        "reason": str(made),
        "candidates": [{**row(c), "chosen": c is made.chosen, "current": c is made.current} for c in made.candidates],
        "cluster": made.cluster.to_dict(),
    }
