"""Gives each attention processor its `Route`, and makes sure that it takes it."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from usp.hf.diffusion.attention import Keys, Route
from usp.hf.diffusion.call import CurrentCall
from usp.hf.diffusion.plan import Plan, argument_names
from usp.hf.diffusion.specs import diffusers_classes, spec_of

WATCH_KEY = -2  # among a module's hooks
SDPA_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")


def attention_modules(model: nn.Module) -> dict[str, Any]:
    return {name: m for name, m in model.named_modules() if "processor" in vars(m) or "processor" in m._modules}


class Processors:
    """A script may replace processors at any time, as loading an IP-Adapter or fusing projections does."""

    def __init__(self, plan: Plan, current: CurrentCall) -> None:
        self.plan, self.current = plan, current
        self.routes: dict[nn.Module, Route] = {}

    def update(self, model: nn.Module) -> None:
        modules = attention_modules(model)
        stale = {
            name: module
            for name, module in modules.items()
            if module not in self.routes or _route_of(module.processor) is not self.routes[module]
        }
        keys = self._keys_of_modules(model) if stale else {}
        for name, module in stale.items():
            self._route(model, name, module, keys.get(module, Keys.ALL))
        if not any(self.routes[module].keys is Keys.ALL for module in modules.values()):
            raise ValueError(
                f"usp cannot reach the attention of {type(model).__name__}, whose blocks have no attention processors: "
                "in a model of your own, call usp.USPAttention directly"
            )

    def _keys_of_modules(self, model: nn.Module) -> dict[nn.Module, Keys]:
        """Modules that are declared before the blocks where the latent is split, such as a text refiner, run first."""
        children, splitting = dict(model.named_children()), {x.partition(".")[0] for x in self.plan.latent_split_at}
        first = 0 if "" in splitting else next((i for i, name in enumerate(children) if name in splitting), 0)
        earlier = list(children.values())[:first]
        early = Keys.TEXT if "" in self.plan.text_split_at else Keys.EARLY
        local = [module for path in spec_of(model).local_attention for module in self.plan.modules_at(model, path)]
        return {
            module: keys
            for parents, keys in ((earlier, early), (local, Keys.WHOLE))
            for parent in parents
            for module in parent.modules()
        }

    def _route(self, model: nn.Module, name: str, module: Any, keys: Keys) -> None:
        processor, attends_to_shards = module.processor, keys in (Keys.ALL, Keys.TEXT)
        home = type(processor).__module__
        if attends_to_shards and spec_of(model).calls_sdpa and home == "diffusers.models.attention_processor":
            processor = SdpaProcessor(processor)
        elif _route_of(processor) is not None:  # several modules share it
            processor = copy.copy(processor)
        if processor is not module.processor:
            module.processor = processor
        route = self.routes[module] = Route(name, keys, self.current, hasattr(processor, "to_k_ip"))
        was_written_for_plan = home == diffusers_classes(model)[0].__module__ and not has_scripts_plan(model)
        route.is_watched = attends_to_shards and not (was_written_for_plan or isinstance(processor, SdpaProcessor))
        processor._parallel_config = route
        for hooks in (module._forward_hooks, module._forward_hooks_with_kwargs):
            hooks.pop(WATCH_KEY, None)
        if route.is_watched:
            module._forward_hooks[WATCH_KEY], module._forward_hooks_with_kwargs[WATCH_KEY] = Watch(route), True


class Watch:
    """A processor that goes round the dispatch would attend within one shard, and give a plausible result."""

    def __init__(self, route: Route) -> None:
        self.route = route

    @torch.compiler.disable
    def __call__(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        call, was_taken, self.route.was_taken = self.route.current.get(), self.route.was_taken, False
        if call is None or was_taken:
            return
        text = (dict(zip(argument_names(module), args, strict=False)) | kwargs).get("encoder_hidden_states")
        is_cross_attention = text is not None and call.text is None and isinstance(output, Tensor)
        if not is_cross_attention:
            raise ValueError(
                f"the {type(module.processor).__name__} of {self.route.name} attended within one rank's tokens. Use "
                "the model's own processor, or call diffusers' dispatch_attention_fn in yours, with "
                "parallel_config=self._parallel_config"
            )


class SdpaProcessor:
    """Runs a processor that calls torch's attention itself, with usp in the place of that."""

    _parallel_config: Route

    def __init__(self, stock: Any) -> None:
        self.stock = stock

    def __call__(
        self,
        attn: nn.Module,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        image_rotary_emb: Any = None,
    ) -> Any:
        with _RoutedSdpa(self._parallel_config):
            return self.stock(attn, hidden_states, encoder_hidden_states, attention_mask, image_rotary_emb)


class _RoutedSdpa(TorchFunctionMode):
    def __init__(self, route: Route) -> None:
        super().__init__()
        self.route = route

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is nn.functional.scaled_dot_product_attention:
            named = {**dict(zip(SDPA_ARGUMENTS, args, strict=False)), **kwargs}
            q, k, v = (named[name].transpose(1, 2) for name in SDPA_ARGUMENTS[:3])
            if (out := self.route.attend(q, k, v, named)) is not None:
                return out.transpose(1, 2)
        return function(*args, **kwargs)


def has_scripts_plan(model: nn.Module) -> bool:
    stock: Any = diffusers_classes(model)[0]
    return model._cp_plan is not stock._cp_plan or hasattr(model, "usp_spec")


def _route_of(processor: Any) -> Any:
    return getattr(processor, "_parallel_config", None)
