"""Builds a tiny model of every type in the installed Transformers, and compares it on two ranks with one process.

`PYTHONPATH=tests python tests/hf/sweep.py` writes the results to usp/hf/models/tested.py and docs/models.md.
"""

import copy
import re
import textwrap
import traceback
from contextlib import suppress
from unittest import mock

import torch
from hf_models import documents, gradients, packed, padded, relative_error
from manual import ROOT
from ranks import run_ranks
from tiny_models import KINDS, required_inputs, tiny_model, with_media
from transformers import AutoConfig

import usp
import usp.hf.memory.model
from usp.hf.models import masks, support, tested
from usp.hf.models.comparison import model_without_weights

EXACT = "exact"
BY_COLUMN = ("llama4", "llama4_text")  # a packed document's result depends on where it lies in its row


def text_batches(model_type):
    """Each with the batch that gives the stock model the same documents. Not all of those keep packed ones apart."""
    prefix, *rows = documents([33, 17, 5, 9])
    right, left, pack, apart = padded(rows), padded([prefix + row for row in rows], "left"), packed(rows), padded(rows)
    apart["position_ids"] = torch.arange(17).repeat(3, 1)
    for batch in (right, left, apart):  # padding predicts nothing
        batch["labels"][batch["attention_mask"].cumsum(1) <= 1] = -100
    if model_type in BY_COLUMN and not masks.CHUNKS_FOLLOW_DOCUMENTS:  # usp refuses the pack
        return [(right, right), (left, left)]
    return [(right, right), (left, left), (pack, pack if model_type in BY_COLUMN else apart)]


def verdict(model, batches, prepare):
    """EXACT, or else "refused", "wrong", "crashed" or "stock fails", with the cause."""
    reference, model = copy.deepcopy(model), copy.deepcopy(model)
    reference.config.get_text_config()._attn_implementation = "eager"  # the only one that has softcaps and sinks
    try:
        prepare(model)
        for batch, stock_batch in batches:
            try:
                expected = reference(**stock_batch, use_cache=False).loss
                expected.backward()
            except Exception as error:
                return f"stock fails: {error}"
            loss = model(**batch).loss
            loss.backward()
            error = relative_error(gradients(model, average=True), gradients(reference))
            if not (error < 1e-4 and abs(loss / expected - 1) < 1e-5):
                return f"wrong: gradients by {error:.2g}, the loss by {abs(loss / expected - 1):.2g}, for {list(batch)}"
    except ValueError as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        is_usps = "/usp/" in place.filename and place.line.startswith("raise")
        return f"{'refused' if is_usps else 'crashed'}: {error}"
    except Exception as error:
        return f"crashed: {error!r} in {traceback.extract_tb(error.__traceback__)[-1].line}"
    return EXACT


def _sharded(model):
    usp.hf.parallelize(model, ring_degree=2)


def _tiled(model):
    usp.hf.reduce_memory(model, tile=8)


def _on_ranks(model, model_type, media):
    """As for a type that usp has never seen, but with no list in the way of images or `reduce_memory`."""
    support.FAMILIES.clear()
    everything = {model_type, support.backbone_of(model).config.model_type}
    with mock.patch.multiple(tested, MEDIA=dict.fromkeys(tested.MEDIA, everything), REDUCE_MEMORY=everything):
        batches = text_batches(model_type)
        if required_inputs(model, batches[0][0]):  # and so one document in each row
            batches = [(batch | required_inputs(model, batch),) * 2 for batch, _ in batches[:2]]
        results = {"text": verdict(model, batches, _sharded)}
        if results["text"] != EXACT:
            return results
        support.FAMILIES.add(model_type)
        for medium, each in media.items():
            results[medium] = verdict(model, [(batch, batch) for batch in each], _sharded)
        batches += [(each[0], each[0]) for medium, each in media.items() if results[medium] == EXACT]
        tiled = (verdict(model, batches, each) for each in (_tiled, lambda model: (_tiled(model), _sharded(model))))
        results["reduce_memory"] = next((each for each in tiled if each != EXACT), EXACT)
    return results


def _refusal(model):
    try:
        return support.check_model(model, model)
    except ValueError as error:
        return f"refused: {error}"


def _refusal_at_full_size(model_type):
    with suppress(Exception), torch.device("meta"):
        return _refusal(model_without_weights(AutoConfig.for_model(model_type)))


def results_of(kind, model_type):
    """A verdict for "text" and, where that is exact, for "image", "video" and "reduce_memory"."""
    try:
        model = tiny_model(kind, model_type)
    except Exception as error:
        return {"text": _refusal_at_full_size(model_type) or f"not built: {type(error).__name__}: {error}"}
    if refusal := _refusal(model):
        return {"text": refusal}
    media, unmade = {}, {}
    for medium in ("image", "video") if kind == "image-text" else ():
        try:
            media[medium] = [with_media(model, medium, count) for count in (3, 1)]
        except Exception as error:
            unmade[medium] = f"no input: {error!r}"
    try:
        return unmade | run_ranks(2, _on_ranks, model, model_type, media, timeout=100)[0]
    except AssertionError as error:
        return {"text": f"crashed: {str(error)[-300:]}"}


def exact_types(results, column):
    """Those for which no kind of model has another verdict. `results` are by `(kind, model_type)`."""
    found = {model_type for (_, model_type), verdicts in results.items() if verdicts.get(column) == EXACT}
    return found - {name for (_, name), verdicts in results.items() if verdicts.get(column, EXACT) != EXACT}


def write_lists(results):
    def names(column):
        return (
            '"""\n'
            + textwrap.fill(" ".join(sorted(exact_types(results, column))), 120, break_on_hyphens=False)
            + '\n"""'
        )

    (ROOT / "usp/hf/models/tested.py").write_text(
        f'''"""The values of `config.model_type` that match one process. tests/hf/sweep.py writes this file."""

_TEXT = {names("text")}
_IMAGE = {names("image")}
_VIDEO = {names("video")}
_REDUCE_MEMORY = {names("reduce_memory")}

TEXT, REDUCE_MEMORY = frozenset(_TEXT.split()), frozenset(_REDUCE_MEMORY.split())
MEDIA = {{"image": frozenset(_IMAGE.split()), "video": frozenset(_VIDEO.split())}}
'''
    )


# A pattern in a verdict, and the manual's words for it.
CAUSES = {
    "^not built|^stock fails": "Not tested, since the tests do not install timm",
    "could not run it": "Refused: does not run on text alone, so usp cannot compare it",
    "its own attention|layers called usp's": "Refused: attention of its own",
    "encoder-decoder": "Refused: encoder-decoder",
    "mixes tokens in a way": "Refused: a kind of layer that usp does not shard",
    "keyword arguments": "Refused: layers that do not hand keyword arguments on",
    "mask": "Refused: a mask that usp does not know, or that the model edits",
    "differs from its stock self|arange": "Refused: counts positions or mixes tokens by itself",
    "^refused": "Refused: another cause, which `usp check --model` gives",
}


def write_table(results):
    def row(title, types):
        return f"| {title} | {len(types)} | {' '.join(f'`{name}`' for name in sorted(types))} |"

    exact = {column: exact_types(results, column) for column in ("text", "image", "video", "reduce_memory")}
    titles = {"causal": "Causal, on text", "image-text": "Image-text, on text", "encoder": "Encoders"}
    rows = [
        row(f"**Exact.** {title}", {name for (k, name), each in results.items() if k == kind and each["text"] == EXACT})
        for kind, title in titles.items()
    ]
    rows += [row("**Exact** with images", exact["image"]), row("**Exact** with video", exact["video"])]
    rows.append(row("Exact, but `reduce_memory` refuses them", exact["text"] - exact["reduce_memory"]))
    causes = {title: set() for title in CAUSES.values()}
    for (_, name), verdicts in results.items():
        if verdicts["text"] != EXACT:
            causes[next(CAUSES[x] for x in CAUSES if re.search(x, verdicts["text"]))].add(name)
    rows += [row(title, types) for title, types in causes.items() if types]
    page, heading = ROOT / "docs/models.md", "| Result | Types | `config.model_type` |\n|---|--:|---|\n"
    page.write_text(page.read_text().partition(heading)[0] + heading + "\n".join(rows) + "\n")


if __name__ == "__main__":
    found = {(kind, name): results_of(kind, name) for kind, (_, names) in KINDS.items() for name in names}
    write_table(found)
    write_lists(found)
