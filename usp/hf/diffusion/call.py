"""One call of a model: its streams, and how the model's hooks and processors find them, in forward and in backward."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from usp.attention import USPAttention
from usp.distributed.collectives import in_backward
from usp.distributed.lone_failure import mark_as_shared
from usp.hf.diffusion.sequence import ShardedSequence
from usp.hf.diffusion.streams import Stream, layout_of
from usp.hf.models.averaging import VisibleGradients

TEXT_NAMES = ("encoder_", "txt_")  # how diffusers' arguments begin if they hold the text's tokens


class ShardedCall:
    """The text's length is known from the start. The latent's is that of the first other tensor that is split."""

    def __init__(
        self,
        attention: USPAttention,
        device: torch.device,
        text_length: int | None,
        splits_text: bool,
        text_first: bool | None,
        visible_gradients: VisibleGradients,
    ) -> None:
        self.visible_gradients = visible_gradients
        self.attention, self.device, self.text_length, self.text_first = attention, device, text_length, text_first
        self.text = Stream(text_length, attention, device) if splits_text and text_length else None
        self.text_alone = ShardedSequence([self.text], attention) if self.text else None
        self.latent: Stream | None = None
        self.sequence: ShardedSequence | None = None  # the latent and, if it is split, the text

    @torch.compiler.disable
    def set_latent_length(self, total: int) -> None:
        # The streams' longer shards go to different ranks, unless a tensor's length could not tell its stream.
        self.latent = Stream(total, self.attention, self.device, longer_last=total != self.text_length)
        streams = [self.latent, self.text][:: -1 if self.text_first else 1] if self.text else [self.latent]
        self.sequence = ShardedSequence(streams, self.attention, not self.text or self.text_first is not None)

    def shard(self, name: str, x: Tensor, dim: int) -> Tensor:
        """This rank's tokens of the argument or output `name`."""
        length, is_text = x.shape[dim], name.startswith(TEXT_NAMES)
        if self.latent is None and not is_text and (length > 1 or name == "hidden_states"):
            self.set_latent_length(length)
        for stream in (self.text,) if is_text else (self.latent, self.text):
            if stream is not None and length == stream.positions.shape[0]:
                return stream.shard(x, dim)
        if length <= 1:  # it is broadcast over the tokens
            return x
        raise ValueError(
            f"{name} has {length} tokens along dim {dim} of {list(x.shape)}, but {self.describe()}: check the inputs' "
            "shapes, and the model's _cp_plan"
        )

    def leading_tokens(self, count: int) -> int:
        """How many of the latent's first `count` tokens this rank holds."""
        assert self.latent
        return min(max(0, count - self.latent.start), self.latent.indices.shape[0])

    def gather(self, x: Tensor, dim: int) -> Tensor:
        """All the latent's tokens, on every rank. Backward sums the ranks' gradients."""
        if self.latent is None or x.shape[dim] != len(self.latent.indices):
            raise ValueError(
                f"the model's _cp_plan gathers dim {dim} of {list(x.shape)}, which is not a shard of the latent: "
                f"{self.describe()}"
            )
        layout = layout_of(self.latent.counts, self.attention)
        if group := layout.process_group():
            self.visible_gradients.end_forward(x)
            mark_as_shared(x, group)
            in_backward(x, lambda _: self.visible_gradients.average(group))
        return layout.unshard(x.narrow(dim, 0, layout.local_length), dim)

    def describe(self) -> str:
        latent = "no latent has been split" if self.latent is None else f"the latent has {len(self.latent.positions)}"
        return f"{latent} and the text has {self.text_length}"


class CurrentCall:
    """Holds a model's call while it runs, and again while backward passes it, for checkpoints to recompute."""

    def __init__(self) -> None:
        self.call: ShardedCall | None = None  # None if the model runs whole
        self.is_running = self.is_unsharded = False

    def __reduce__(self) -> tuple[Any, ...]:
        return CurrentCall, ()  # a copy of a model is in no call

    def get(self) -> ShardedCall | None:
        if not (self.is_running or self.is_unsharded):
            raise ValueError(
                "a part of a sequence-parallel model was called on its own. Call model(...) and not its "
                "forward, or use `with usp.hf.unsharded(model):`"
            )
        return self.call

    def attention(self) -> USPAttention | None:
        return None if self.call is None else self.call.attention

    def set(self, call: ShardedCall | None, is_running: bool = True) -> None:
        self.call, self.is_running = call, is_running

    def resume_in_backward(self, output: Tensor) -> Tensor:
        """Autograd runs later nodes first, so it finishes one call of the model before it reaches an earlier one."""
        return in_backward(output, partial(self._resume, self.call))

    def _resume(self, call: ShardedCall | None, _: Tensor) -> None:
        self.set(call)
        torch.autograd.Variable._execution_engine.queue_callback(partial(self.set, None, False))
