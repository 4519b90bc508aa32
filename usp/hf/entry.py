"""`parallelize` and `unsharded`, which take a Transformers model or a diffusers transformer."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn

from usp.attention import USPAttention
from usp.hf.diffusion import parallelize as diffusion
from usp.hf.diffusion.specs import diffusers_classes
from usp.hf.diffusion.support import find_transformers, holds_a_plan
from usp.hf.log import log
from usp.hf.models import backbone
from usp.hf.models import parallelize as language
from usp.hf.models.support import find_models


def parallelize(
    model: nn.Module, ulysses_degree: int | None = None, ring_degree: int | None = None, **options: Any
) -> USPAttention:
    """Makes the Transformers models or the diffusers transformers in `model` sequence-parallel. Collective.

    Give every rank of the group the same whole inputs, and call the model as always: its outputs are whole too.
    Average the gradients of `model` over all ranks, as DDP and FSDP2 do. Returns the `USPAttention`, whose keyword
    arguments `options` are. A language model also takes `share_prefixes`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"parallelize takes a torch module, such as a pipeline's transformer, not {type(model).__name__}"
        )
    if is_diffusion(model):
        if options.pop("share_prefixes", False):
            raise ValueError("share_prefixes is for language models: leave it out")
        log_text_encoders(model)
        return diffusion.parallelize(model, ulysses_degree, ring_degree, **options)
    if diffusers_classes(model) and not find_models(model):
        raise ValueError(
            f"{type(model).__name__} is not one of diffusers' transformers, which are all that usp shards of its "
            "models: leave it whole"
        )
    return language.parallelize(model, ulysses_degree, ring_degree, **options)


def is_diffusion(model: nn.Module) -> bool:
    """Beside a transformer with a plan, a Transformers model is a text encoder. Beside any other, it is the model."""
    return holds_a_plan(model) or bool(find_transformers(model) and not find_models(model))


def log_text_encoders(model: nn.Module) -> None:
    for _, inner in find_models(model):
        log(f"{type(inner).__name__} is taken for a diffusion model's text encoder, so each rank runs all of it")


@contextmanager
def unsharded(model: nn.Module) -> Iterator[None]:
    """Inside, the model runs on this rank alone, with the attention that it was loaded with."""
    with ExitStack() as stack:
        stack.enter_context(diffusion.unsharded(model))
        if find_models(model) or not find_transformers(model):
            stack.enter_context(backbone.unsharded_by_script(model))
        yield
