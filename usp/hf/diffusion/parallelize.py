"""`parallelize` for diffusers' transformers, and what happens around each call of one."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from usp.attention import USPAttention
from usp.distributed.collectives import mean_in_backward
from usp.hf.diffusion.attention import take_over_dispatch
from usp.hf.diffusion.call import CurrentCall, ShardedCall
from usp.hf.diffusion.inputs import check_same_inputs
from usp.hf.diffusion.plan import Plan, PlanHooks, SplitArguments, argument_names
from usp.hf.diffusion.processors import Processors, attention_modules
from usp.hf.diffusion.specs import spec_of
from usp.hf.diffusion.support import check_call, check_model, find_transformers
from usp.hf.models.base_sharding import BaseSharding
from usp.hf.models.hook_guard import HookGuard
from usp.hf.outputs.tensor import ShardedTensor
from usp.hf.randomness import numbers_of_this_rank, share_generators


def parallelize(
    model: nn.Module, ulysses_degree: int | None = None, ring_degree: int | None = None, **options: Any
) -> USPAttention:
    """Makes the diffusers transformers in `model` sequence-parallel. Collective.

    Returns the `USPAttention`, whose keyword arguments `options` are.
    """
    found = find_transformers(model)
    for inner in found:
        check_model(inner)
    take_over_dispatch()
    attentions = []
    for inner in found:
        attention = USPAttention(ulysses_degree, ring_degree, **{**_heads_of(inner), **options})
        sharding = vars(inner).get("usp_sharding") or Sharding(inner)
        vars(inner)["usp_sharding"] = sharding
        sharding.use(attention, model, type(inner).__name__)
        attentions.append(attention)
    if attention.group and attention.size > 1:
        share_generators(attention.group, _device_of(attention.group), {})
    return attentions[0]


@contextmanager
def unsharded(model: nn.Module) -> Iterator[None]:
    """Inside, the diffusers transformers in `model` run on this rank alone, with their own attention."""
    with ExitStack() as stack:
        for inner in find_transformers(model):
            if sharding := vars(inner).get("usp_sharding"):
                if not sharding.current.is_unsharded:
                    sharding.meet_if_weights_are_split(inner)
                stack.callback(setattr, sharding.current, "is_unsharded", sharding.current.is_unsharded)
                sharding.current.is_unsharded = True
        yield


class Sharding(BaseSharding):
    """What `parallelize` keeps on a transformer, as `usp_sharding`.

    It acts through torch's hooks, since offloading and caches put back a `forward` that they saw earlier.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self.model, self.plan, self.current = model, Plan(model), CurrentCall()
        self.split_arguments = SplitArguments(model, self.plan.arguments[""], self.current)
        self.plan_hooks = PlanHooks(self.plan, self.current)
        self.processors = Processors(self.plan, self.current)
        self.scope = ExitStack()  # open for as long as a call lasts
        self.processors.update(model)
        self.plan_hooks.update(model)
        model.register_forward_pre_hook(self.begin, with_kwargs=True)
        model.register_forward_hook(self.end, always_call=True)

    @torch.compiler.disable
    def begin(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.scope.close()  # after an interrupt, `end` has not run
        self.is_in_groups_pass = False
        current, attention = self.current, self.attention
        self.scope.callback(current.set, current.call, current.is_running)
        current.set(None)
        take_over_dispatch()
        self.processors.update(self.model)
        self.plan_hooks.update(self.model)
        if attention is None or current.is_unsharded:
            return None
        self.is_in_groups_pass = attention.size > 1
        check_model(self.model)
        check_call(self.model, self.begin)
        arguments = dict(zip(argument_names(self.model), args, strict=False)) | kwargs
        call = self._sharded_call(attention, arguments)
        if (group := attention.group) and attention.size > 1:
            if torch.is_grad_enabled():
                self.visible_gradients.begin_forward(group)
            self.is_in_groups_pass = False  # a meeting raises on all ranks
            check_same_inputs(arguments, group)
            share_generators(group, device := _device_of(group), {})
            self.is_in_groups_pass = True
            self.scope.enter_context(numbers_of_this_rank(attention.rank, device))
            if torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in tree_leaves(arguments)):
                args, kwargs = tree_map_only(Tensor, partial(_with_whole_gradient, group), (args, kwargs))
        HookGuard(self.model, current.attention).guard_new_hooks()
        current.set(call)
        return self.split_arguments(module, args, kwargs)

    @torch.compiler.disable
    def end(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        self.scope.close()
        self.end_pass(sys.exc_info()[1] if output is None else None)
        self.log_kernel(self.attention)

    def _sharded_call(self, attention: USPAttention, arguments: dict[str, Any]) -> ShardedCall:
        spec, text = spec_of(self.model), arguments.get("encoder_hidden_states")
        for name, cause in spec.refused_arguments.items():
            if arguments.get(name) is not None:
                raise ValueError(
                    f"{name} does not work on shards, because {cause}: leave it out, or use "
                    "`with usp.hf.unsharded(model):`"
                )
        tensors = [x for x in tree_leaves([arguments.get("hidden_states"), arguments]) if isinstance(x, Tensor)]
        if any(isinstance(x, ShardedTensor) for x in tensors):
            raise ValueError(
                "an input comes from a sequence-parallel language model, which does not compute the padding that "
                "diffusion models read: run the text encoder inside `with usp.hf.unsharded(text_encoder):`"
            )
        device = tensors[0].device if tensors else torch.device("cpu")
        text_length = text.shape[-2] if isinstance(text, Tensor) else None
        splits_text = bool(self.plan.text_split_at)
        call = ShardedCall(attention, device, text_length, splits_text, spec.text_first, self.visible_gradients)
        if spec.count_tokens:
            call.set_latent_length(spec.count_tokens(self.model.config, tensors[0].shape))
        return call


def _heads_of(model: Any) -> dict[str, int]:
    """The planner's arguments."""
    counts = [module.heads for module in attention_modules(model).values() if hasattr(module, "heads")]
    sizes = {
        "num_heads": min(counts, default=None),
        "head_dim": getattr(getattr(model, "config", None), "attention_head_dim", None),
    }
    return {name: size for name, size in sizes.items() if isinstance(size, int)}


def _device_of(group: dist.ProcessGroup) -> torch.device:
    """For the generators. Not that of the inputs, which offloading may leave on the host."""
    return torch.device("cuda" if "nccl" in dist.get_backend_config(group) else "cpu")


def _with_whole_gradient(group: dist.ProcessGroup, x: Tensor) -> Tensor:
    """Each rank's tokens give an input a part of its gradient, and nothing else may be going to average those."""
    return mean_in_backward(x, group) if x.requires_grad else x
