"""Compares a type that usp has not been tested with against its stock self, on a short input.

It runs a copy of the backbone with random float32 weights that take almost no memory, since the real ones may be
quantized, split over ranks or not loaded yet. One process stands for the group: it holds the tokens in a shuffled
order, beside a document that the stock model does not get. Whatever looks across tokens by itself then gives another
result.
"""

import copy
import math
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from transformers.integrations import hub_kernels

from usp.attention import USPAttention
from usp.distributed.groups import ALONE
from usp.distributed.layout import Layout
from usp.hf.log import log
from usp.hf.models import recurrent
from usp.hf.models.attention import LOST_LAYOUT, NAME
from usp.hf.models.backbone import shard_backbone
from usp.hf.models.batch import Shard
from usp.hf.models.masks import MaskDescription
from usp.hf.models.script_code import script_forwards
from usp.hf.models.shared_prefixes import random_settings
from usp.hf.models.support import backbone_of, check_model, is_tested
from usp.hf.outputs.dispatch import gather
from usp.hf.patch import replaced
from usp.layout.placement import Piece, Placement

LENGTHS = 13, 19, 7, 8  # the last is the document that only the sharded run gets
TOLERANCE = 1e-4  # of the median token of a row, since a router's near tie may flip for a single one
DENSE_BELOW = 1 << 20  # elements


def check_and_compare(entry: nn.Module, model: Any) -> None:
    """Raises if sharding the tokens could change what the model computes."""
    check_model(entry, model)
    backbone = backbone_of(model)
    if not is_tested(model) and getattr(backbone, "usp_compared", None) != script_forwards(backbone):
        error = compare_with_stock(model)
        backbone.usp_compared = script_forwards(backbone)
        log(f"{type(model).__name__} is not among the tested types, but matches its stock self to {error:.0e}")


def model_without_weights(config: Any, trust_remote_code: bool = False) -> Any:
    """The model that a script would train with this config."""
    kinds = ("AutoModelForImageTextToText", "AutoModelForMaskedLM", "AutoModelForCausalLM")
    classes = [getattr(transformers, kind) for kind in kinds]
    remote = getattr(config, "auto_map", ()) if trust_remote_code else ()
    fitting = [cls for cls in classes if cls.__name__ in remote] or [
        cls for cls in classes if type(config) in cls._model_mapping
    ]
    auto = fitting[0] if fitting else transformers.AutoModel
    try:
        with init_empty_weights(include_buffers=False):
            return auto.from_config(copy.deepcopy(config), trust_remote_code=trust_remote_code)
    except Exception as error:
        raise ValueError(
            f"Transformers cannot build a model from this config: {type(error).__name__}: {error}"
        ) from error


def compare_with_stock(model: Any, device: torch.device | None = None) -> float:
    """Returns the relative error of the sharded hidden states, or raises with the cause. It does not communicate."""
    name, backbone = type(model).__name__, backbone_of(model)
    device = device or torch.device("cuda" if torch.cuda.is_available() else "cpu")
    with torch.random.fork_rng([torch.cuda.current_device()] if device.type == "cuda" else []), _in_full_precision():
        try:
            twin = _with_random_weights(backbone, device, getattr(model, "is_quantized", False))
            batch = _batch(twin, device)
            expected = twin(**{key: x[:-1] for key, x in batch.items()}, use_cache=False, return_dict=True)
        except Exception as error:
            raise ValueError(
                f"usp has not been tested with {name}, and could not run it on a short text to compare "
                f"({type(error).__name__}: {error}). Train it at sp_size=1; or compare it with one process yourself, "
                f"and call usp.hf.FAMILIES.add({model.config.model_type!r})"
            ) from error
        try:
            sharding = getattr(twin, "usp_sharding", None) or shard_backbone(twin)
            twin.usp_compared = script_forwards(twin)
            sharding.attention = _ShufflingAttention(group=ALONE)
            twin.config.get_text_config()._attn_implementation = NAME
            with _RefusingPositionsFromArange(
                Shard(batch, sharding.attention, sharding.has_bidirectional_layers).width
            ):
                actual = twin(**batch, use_cache=False, return_dict=True)
            hidden_states = gather(actual[0])[:-1]
        except Exception as error:
            cause = (
                error if isinstance(error, ValueError) else f"{type(error).__name__}: {error}. Train it at sp_size=1"
            )
            if str(error) == LOST_LAYOUT:
                cause = "its layers do not hand their keyword arguments on to attention. Train it at sp_size=1"
            elif MaskDescription.__name__ in str(error):
                cause = "it reads or edits the attention mask, which usp never builds. Train it at sp_size=1"
            raise ValueError(f"{name} does not run on a shard of a short text: {cause}") from error
    errors = (hidden_states - expected[0]).flatten(2).norm(dim=2) / expected[0].flatten(2).norm(dim=2)
    worst = torch.stack([row[real != 0].median() for row, real in zip(errors, batch["attention_mask"], strict=False)])
    if not worst.max() < TOLERANCE:
        raise ValueError(
            f"{name} differs from its stock self by {worst.max():.2g} on a shard of a short text. So it mixes tokens "
            "outside attention, as a mean or a shift along the sequence does, or takes their positions from something "
            "other than position_ids: train it at sp_size=1"
        )
    if expected.get("pooler_output") is not None:
        pooled, wanted = (
            gather(actual.pooler_output)[:2],
            expected.pooler_output[:2],
        )  # the rows that begin with a token
        if pooled.shape != wanted.shape or (pooled - wanted).norm() > 100 * TOLERANCE * wanted.norm():
            raise ValueError(f"{name} pools its tokens in a way that usp does not know: train it at sp_size=1")
    return float(worst.max())


@contextmanager
def _in_full_precision() -> Iterator[None]:
    """Layers take the torch path that they have for exports, since flash-linear-attention's kernels round to TF32."""
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "ieee"
    try:
        with torch.no_grad(), replaced(hub_kernels, is_torchdynamo_exporting=lambda: True):
            yield
    finally:
        matmul.fp32_precision = before


def _with_random_weights(backbone: Any, device: torch.device, is_quantized: bool) -> Any:
    is_wrapped = any(isinstance(module, FSDPModule) for module in backbone.modules())
    if is_quantized or is_wrapped or any(buffer.is_meta for buffer in backbone.buffers()):
        with init_empty_weights(include_buffers=False):
            backbone = type(backbone)(copy.deepcopy(backbone.config))
    generator, copies = torch.Generator().manual_seed(0), {}
    for x in chain(backbone.parameters(), backbone.buffers()):
        if isinstance(x, nn.Parameter) and x.is_floating_point():
            copies[id(x)] = nn.Parameter(_random(getattr(x, "ds_shape", x.shape), generator, device), False)
        else:
            copies[id(x)] = x.to(device, torch.float32 if x.is_floating_point() else None, copy=True)
    twin = copy.deepcopy(backbone, copies).train()  # some layers mix tokens only in training
    for part in chain(twin.modules(), [twin.config.get_text_config()]):
        vars(part).update(dict.fromkeys(random_settings(part), 0.0))
    config = twin.config.get_text_config()
    config._attn_implementation = config._experts_implementation = "eager"
    return twin


def _random(shape: torch.Size, generator: torch.Generator, device: torch.device) -> Tensor:
    """In a large matrix each row is the one before it, moved on by one element."""
    is_dense = math.prod(shape) < DENSE_BELOW
    values = torch.randn(shape if is_dense else sum(shape), generator=generator).to(device)
    values = values * shape[-1] ** -0.5 if len(shape) > 1 else 0.5 + 0.2 * values
    return values if is_dense else values.as_strided(shape, (1,) * len(shape))


def _batch(twin: Any, device: torch.device) -> dict[str, Tensor]:
    """Rows with padding on the right, none and on the left. Recurrent layers have their own check of the last."""
    mask = torch.arange(max(LENGTHS)) < torch.tensor(LENGTHS)[:, None]
    if not recurrent.mixers_in(twin.get_decoder()):
        mask[2] = mask[2].flip(0)
    config = twin.config.get_text_config()
    ids = torch.randint(3, min(config.vocab_size, 90), mask.shape, generator=torch.Generator().manual_seed(0))
    ids = ids.masked_fill(~mask, getattr(config, "pad_token_id", None) or 0)
    return {"input_ids": ids.to(device), "attention_mask": mask.long().to(device)}


class _ShufflingAttention(USPAttention):
    def layout(self, lengths: Any, **_: Any) -> Layout:
        pieces = [Piece(doc, i, min(i + 2, size)) for doc, size in enumerate(lengths) for i in range(0, size, 2)]
        random.Random(0).shuffle(pieces)
        return Layout(Placement.of_pieces(ALONE.grid, tuple(lengths), (tuple(pieces),)), 0, None)


class _RefusingPositionsFromArange(TorchFunctionMode):
    """Follows each `arange` over the tokens. What it scales may begin to differ only far beyond a short input."""

    def __init__(self, tokens: int) -> None:
        super().__init__()
        self.tokens, self.derived = tokens, dict[int, Tensor]()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **kwargs or {}), getattr(func, "__name__", "")
        if type(result) is not Tensor or name.startswith("new_"):
            return result
        is_models = not sys._getframe(1).f_globals.get("__name__", "").startswith("usp.")
        begins = name == "arange" and is_models and len(result) == self.tokens
        # As an index it only picks tokens, and a wrong pick shows in the result.
        operands = args[:1] if name.startswith(("__getitem", "gather", "scatter", "index", "take")) else (args, kwargs)
        if begins or any(id(x) in self.derived for x in tree_leaves(operands)):
            if result.is_floating_point():
                raise ValueError(
                    "it computes with positions from torch.arange, which count one rank's tokens. Make it read "
                    "position_ids, or train at sp_size=1"
                )
            self.derived[id(result)] = result
        return result
