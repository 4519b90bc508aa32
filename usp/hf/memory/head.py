"""The language-model loss without the tokens × vocabulary logits.

The model's own `forward` runs, with two parts swapped. Its head computes the loss a tile at a time, inside the hooks
with which FSDP2 and ZeRO-3 gather its weights, and returns a probe in the place of the logits. Its loss function gets
the probe, which shows what the model does to logits on the way, and returns the loss.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from usp.distributed.autograd_graph import first_order_only
from usp.hf.memory.footprint import head_tile
from usp.hf.memory.tiles import RecomputeState, TilePass, leaf
from usp.hf.models.batch import IGNORE
from usp.hf.outputs.collectives import sum_over_ranks
from usp.hf.outputs.reductions import local_targets
from usp.hf.outputs.tensor import ShardedTensor, unwrap
from usp.kernels.copies import accumulation_dtype, triton_kernels

PROBE = (-64.0, 2.0, 64.0)


def innermost(module: nn.Module) -> list[nn.Module]:
    """The module or, if PEFT's `modules_to_save` has wrapped it, each of the copies that may run."""
    if hasattr(module, "modules_to_save"):
        return [module.original_module, *module.modules_to_save.values()]  # type: ignore[list-item, operator]
    return [module]


class LogitTransform(NamedTuple):
    """What a model does to the output of its head."""

    gain: float
    softcap: float

    @classmethod
    def of(cls, config: Any) -> "LogitTransform":
        gain = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
        return cls(gain, float(getattr(config, "final_logit_softcapping", None) or 0))

    def __call__(self, logits: Tensor) -> Tensor:
        logits = logits * self.gain
        return (logits / self.softcap).tanh() * self.softcap if self.softcap else logits


def cross_entropy_(logits: Tensor, targets: Tensor, transform: LogitTransform, scale: float) -> Tensor:
    """Returns each token's loss, and overwrites its logits with their gradient, times `scale`."""
    if triton_kernels(logits):
        from usp.hf.memory import entropy

        return entropy.cross_entropy_(logits, targets, transform.gain, transform.softcap, scale)
    with torch.enable_grad():
        x = leaf(logits.to(accumulation_dtype(logits.dtype)))
        losses = F.cross_entropy(transform(x), targets, reduction="none")
        (grad,) = torch.autograd.grad(losses.sum() * scale, x)
    logits.copy_(grad)
    return losses.detach()


class TiledLoss:
    """The loss of one call of the model."""

    def __init__(self, model: Any, targets: Tensor, tile: int | None) -> None:
        self.name, self.targets = type(model).__name__, targets
        self.vocabulary = model.config.get_text_config().vocab_size
        self.transform = LogitTransform.of(model.config)
        self.tile = tile or head_tile(self.vocabulary)
        self.total: Tensor | None = None
        self.finished = False

    @contextmanager
    def swapped_into(self, model: Any) -> Iterator[None]:
        with ExitStack() as stack:
            for head in innermost(model.get_output_embeddings()):
                stack.enter_context(_swapped(head, "forward", partial(self._head, head, head.forward)))
            stack.enter_context(_swapped(model, "_loss_function", self._finish))
            yield

    @torch.compiler.disable
    def _head(self, head: nn.Module, stock: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        if x.shape[:2] != self.targets.shape:
            raise ValueError(f"the head got {list(x.shape[:2])} tokens for {list(self.targets.shape)} labels")
        targets, sharded = self.targets.to(x.device).flatten(), None
        self.count = (targets != IGNORE).sum()
        if ((targets != IGNORE) & ((targets < 0) | (targets >= self.vocabulary))).any():
            raise ValueError(f"labels must be below the vocabulary size, {self.vocabulary}, or {IGNORE} to be ignored")
        if isinstance(x, ShardedTensor):
            sharded = unwrap(x)
            x, targets = sharded.rows[None], local_targets(sharded, targets.view(x.shape[:2]), IGNORE, None)[0]
        labelled = (targets != IGNORE).nonzero().flatten()
        recompute = RecomputeState(head, x.device)
        tiles = [(tokens, targets[tokens]) for tokens in labelled.split(self.tile)]
        run = partial(_loss_in_tiles, stock, recompute, tiles, self.transform)
        # fp16 needs the scale that only backward brings. Other types take the gradient while the logits are there.
        late = torch.float16 in (x.dtype, recompute.autocast[1] and recompute.autocast[0])
        self.total, probe = _Head.apply(run, torch.is_grad_enabled() and not late, x, *recompute.weights)
        if sharded:
            self.total = sum_over_ranks(self.total, sharded.token_map, "reduce_memory's loss", may_be_compiling=True)
        return probe

    @torch.compiler.disable
    def _finish(self, logits: Tensor, *args: Any, num_items_in_batch: Any = None, **kwargs: Any) -> Tensor:
        expected = self.transform(torch.tensor(PROBE))
        if self.total is None or not torch.allclose(logits.detach().float().cpu(), expected, rtol=0.02):
            raise ValueError(
                f"{self.name} changes its logits in a way that reduce_memory does not know: pass skip_logits=False"
            )
        self.finished = True
        count = self.count if num_items_in_batch is None else num_items_in_batch
        # Through the probe, backward passes the hooks on the head's output. The total goes round them, because
        # FSDP2 would round it to the model's dtype.
        return self.total / torch.as_tensor(count, device=logits.device) + 0 * logits.float().sum()


def _loss_in_tiles(
    stock: Callable[[Tensor], Tensor],
    recompute: RecomputeState,
    tiles: list[tuple[Tensor, Tensor]],
    transform: LogitTransform,
    x: Tensor,
    scale: float | None,
) -> tuple[Tensor, list[Tensor | None]]:
    """The summed loss and, given a `scale`, the gradients of `x` and the weights. With no label, one tile is empty."""
    tile_pass, rows, sums = TilePass(recompute), x.flatten(0, 1), []
    dx = None if scale is None else rows.new_zeros(rows.shape)
    for index, (tokens, targets) in enumerate(tiles):
        part = leaf(rows[tokens])
        with tile_pass.tile(index, grad=dx is not None):
            logits = stock(part)
        grad = logits.detach().contiguous()
        sums.append(cross_entropy_(grad, targets, transform, 1.0 if scale is None else scale).sum())
        if dx is not None:
            dx[tokens] = tile_pass.backward([logits], [grad], [part])[0]
        del logits, grad
    return torch.stack(sums).sum(), [] if dx is None else [dx.view(x.shape), *tile_pass.gradients()]


class _Head(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Callable, at_once: bool, x: Tensor, *weights: Tensor) -> tuple[Tensor, Tensor]:
        total, grads = run(x, 1.0 if at_once and any(ctx.needs_input_grad) else None)
        ctx.run = None if at_once else run
        ctx.save_for_backward(*grads or [x])
        return total, torch.tensor([[PROBE]], device=x.device)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, dtotal: Tensor, dprobe: Tensor) -> tuple[Tensor | None, ...]:
        if dprobe.nan_to_num(0, 0, 0).any():
            raise ValueError("the loss uses logits, which reduce_memory does not build: pass skip_logits=False")
        scale = dtotal.item()  # as a tensor, it would be rounded to the gradients' dtype
        if ctx.run:
            return None, None, *ctx.run(*ctx.saved_tensors, scale)[1]
        return None, None, *(None if grad is None else grad * scale for grad in ctx.saved_tensors)


@contextmanager
def _swapped(owner: Any, name: str, value: Any) -> Iterator[None]:
    own = vars(owner)
    before = {name: own[name]} if name in own else {}
    own[name] = value
    try:
        yield
    finally:
        del own[name]
        own.update(before)
