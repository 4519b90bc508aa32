"""A sample of document lengths: from numbers, from a dataset's rows, or from a file."""

import csv
import os
import random
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

from usp.planner.workload import integer

SAMPLED_ROWS = 20_000
LARGEST_FILE = 256 << 20
# As Python, pandas and NumPy write a whole number. "1.000" may mean a thousand, so it is none.
_WHOLE_NUMBER = re.compile(r"\d{1,15}(\.00?)?|\d(\.\d+)?[eE]\+?(0?\d|1[0-4])")


def document_lengths(
    data: Any, *, column: str | None = None, tokenizer: Callable[[str], Any] | None = None, rows: int = SAMPLED_ROWS
) -> list[int]:
    """The lengths of the documents in some `rows` of a dataset: random ones, or the first of a stream.

    A row is a length, a list of tokens, a text for the `tokenizer`, or a mapping that has one of those in `column`.
    With no `column`, a mapping has `input_ids`, and may be padded or packed.
    """
    data, rows = data.tolist() if hasattr(data, "tolist") else data, integer("rows", rows)
    if isinstance(data, str | bytes | os.PathLike | Mapping) or not _is_iterable(data):
        raise TypeError(
            f"The documents must be a list of lengths or a dataset, not a {type(data).__name__}. Of a dataset with "
            "splits, pass one, such as dataset['train']."
        )
    if isinstance(data, Sequence) and data and isinstance(data[0], int):
        rows = len(data)  # they cost nothing to read
    found = []
    for row in _sample(data, rows):
        if isinstance(row, Mapping) and column is None and tokenizer is None:
            found += _documents_in(row)
        else:
            found.append(_length(row if column is None else _field(row, column), tokenizer))
    if not any(found):
        raise ValueError("The sample has no tokens. Pass the lengths of some documents, or a dataset that has some.")
    return [length for length in found if length]


def read_lengths(path: str | os.PathLike, column: str | None = None) -> list[int]:
    """From a text file with one length a line or, with `column`, from a CSV file whose first line names its columns."""
    path = Path(path).expanduser()
    if path.stat().st_size > LARGEST_FILE:
        raise ValueError(f"{path} is over {LARGEST_FILE >> 20} MiB. A random sample of its lines is enough.")
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            lines = ((n, [cell.strip() for cell in cells]) for n, cells in enumerate(csv.reader(file, strict=True), 1))
            lengths = list(_lengths_in((line for line in lines if any(line[1])), column))
    except UnicodeError:
        raise ValueError(f"{path} is not UTF-8 text. Save it as UTF-8, or pass a dataset as --dataset.") from None
    except (ValueError, csv.Error) as error:
        raise ValueError(f"cannot read lengths from {path}: {error}") from None
    refuse_total(lengths, path)
    return lengths


def refuse_total(lengths: list[int], path: str | os.PathLike) -> None:
    """A spreadsheet's column may end with one."""
    if len(lengths) > 4 and 0 < lengths[-1] == sum(lengths[:-1]):
        raise ValueError(
            f"The last length in {path} is the sum of the others. If it is a total, remove it; if not, move it up."
        )


def _lengths_in(lines: Iterator[tuple[int, list[str]]], column: str | None) -> Iterator[int]:
    names = [""] if column is None else next(lines, (0, []))[1]
    if column is not None and names.count(column) != 1:
        raise ValueError(
            f"its first line has the columns {str(names)[:200]}, and must have {column!r} once. Separate the columns "
            "with commas, and put nothing above their names."
        )
    index = names.index(column or "")
    remedy = "Write each length in digits alone." + " If the file has a header, pass --column NAME." * (column is None)
    for number, cells in lines:
        if len(cells) != len(names):
            raise ValueError(f"line {number} has {len(cells)} fields in place of {len(names)}. {remedy}")
        if not _WHOLE_NUMBER.fullmatch(text := cells[index]) or float(text) % 1:
            raise ValueError(f"line {number} has {text[:40]!r}, which is no whole number of tokens. {remedy}")
        yield int(float(text))


def _is_iterable(data: Any) -> bool:
    return hasattr(data, "__iter__") or (hasattr(data, "__getitem__") and hasattr(data, "__len__"))


def _sample(data: Any, rows: int) -> Iterator[Any]:
    if not (hasattr(data, "__len__") and hasattr(data, "__getitem__")):
        return islice(data, rows)
    picks = range(len(data)) if len(data) <= rows else sorted(random.Random(0).sample(range(len(data)), rows))
    return (data[i] for i in picks)


def _field(row: Any, column: str) -> Any:
    if not isinstance(row, Mapping) or column not in row:
        has = f"the columns {', '.join(map(str, row))}" if isinstance(row, Mapping) else "no columns"
        raise ValueError(
            f"A row of the dataset has {has}, and not {column!r}. Name the column of tokens or of lengths, or that of "
            "text together with a tokenizer."
        )
    return row[column]


def _documents_in(row: Mapping[str, Any]) -> list[int]:
    """Of a row as a trainer takes it. TRL's packs have `seq_lengths`."""
    if row.get("seq_lengths") is not None:
        return [integer("Each of seq_lengths", length, 0) for length in _listed(row["seq_lengths"])]
    length = _length(_field(row, "input_ids"), None)
    if row.get("attention_mask") is not None:
        return [sum(map(bool, _listed(row["attention_mask"])))]
    if row.get("position_ids") is None:
        return [length]
    starts = [i for i, position in enumerate(_listed(row["position_ids"])) if i and not position]
    return [stop - start for start, stop in pairwise([0, *starts, length])]


def _length(value: Any, tokenizer: Callable[[str], Any] | None) -> int:
    if isinstance(value, str) != (tokenizer is not None):
        raise ValueError(
            f"The documents are text, such as {value!r:.40}, so pass a tokenizer. If they are meant as lengths, write "
            "every one in digits alone, with no quotes."
            if tokenizer is None
            else f"A tokenizer is for text, and this is a {type(value).__name__}. Name the column of text, or drop it."
        )
    value = _listed(value if tokenizer is None else tokenizer(value)["input_ids"])
    if not isinstance(value, Sequence):
        value = int(value) if isinstance(value, float) and value.is_integer() else value
        if not isinstance(value, int):
            raise ValueError(f"A document must be a whole number of tokens or a list of them, not {value!r:.80}.")
        return integer("A document's length", value, 0)
    if value and not hasattr(value[0], "__index__"):
        raise ValueError(f"A document must be a list of token ids, and one begins with {value[0]!r:.80}. Tokenize it.")
    return len(value)


def _listed(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value
