"""Reads a model's `_cp_plan`, and carries it out with hooks that cut tokens into shards and join them again."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from usp.hf.diffusion.call import TEXT_NAMES, CurrentCall, ShardedCall
from usp.hf.diffusion.specs import COMMON_ARGUMENTS, LeadingTokens, Split, spec_of

# Compiled code checks the keys of a module's hooks, so blocks share one graph only if they share those.
HOOK_KEY = -1


class Plan:
    """The model's plan and its spec's, by the path of each module. The path "" is the model itself."""

    def __init__(self, model: Any) -> None:
        spec = spec_of(model)
        self.arguments: dict[str, dict[str, Any]] = {"": dict(COMMON_ARGUMENTS)}
        self.outputs: dict[str, dict[int, Any]] = {}  # to split
        self.gathers: dict[str, list[int | None]] = {}  # for each output, its axis of tokens
        self.optional: set[str] = set()
        for path, entry in [*(model._cp_plan or {}).items(), *spec.plan.items()]:
            if type(entry).__name__ == "Conditional":
                entry = entry.value
                self.optional.add(path)
            if not isinstance(entry, dict):
                entries = [entry] if hasattr(entry, "gather_dim") else entry
                self.gathers[path] = [each and each.gather_dim for each in entries]
                continue
            for key, rule in entry.items():
                if isinstance(key, int):
                    self.outputs.setdefault(path, {})[key] = _plain(rule)
                elif not (spec.whole_text and key.startswith(TEXT_NAMES)):
                    self.arguments.setdefault(path, {})[key] = _plain(rule)
        self.latent_split_at, self.text_split_at = (
            [path for path, rules in self.arguments.items() if name in rules]
            for name in ("hidden_states", "encoder_hidden_states")
        )
        if not self.gathers:
            raise ValueError(f"the _cp_plan of {type(model).__name__} gathers no output: add a ContextParallelOutput")

    def modules_at(self, model: nn.Module, path: str) -> list[nn.Module]:
        """`*` stands for each module of a list."""
        modules: list[Any] = [model]
        for name in filter(None, path.split(".")):
            if name == "*":
                modules = [child for module in modules for child in module.children()]
                continue
            modules = [getattr(module, name, None) for module in modules]
            if None in modules and path not in self.optional:
                raise ValueError(
                    f"the plan of {type(model).__name__} names {path}, which this model does not have: correct its "
                    "_cp_plan, or run it without sequence parallelism"
                )
            modules = [module for module in modules if module is not None]
        return modules


class PlanHooks:
    """Keeps the hooks on the modules that the plan names, which LoRA and other wrappers replace."""

    def __init__(self, plan: Plan, current: CurrentCall) -> None:
        self.plan, self.current = plan, current
        self.hooked: dict[str, list[nn.Module]] = {}

    def update(self, model: nn.Module) -> None:
        plan = self.plan
        found = {path: plan.modules_at(model, path) for path in {*plan.arguments, *plan.outputs, *plan.gathers} - {""}}
        if found == self.hooked:
            return
        for module in model.modules():  # a wrapper may also hold a copy of the module, with its hooks
            for hooks in (module._forward_pre_hooks, module._forward_pre_hooks_with_kwargs, module._forward_hooks):
                hooks.pop(HOOK_KEY, None)
        arguments: dict[nn.Module, dict[str, Any]] = {}
        for path, rules in plan.arguments.items():
            for module in found.get(path, ()):
                arguments.setdefault(module, {}).update(rules)
        for module, rules in arguments.items():
            if (hook := SplitArguments(module, rules, self.current)).rules:
                module._forward_pre_hooks[HOOK_KEY], module._forward_pre_hooks_with_kwargs[HOOK_KEY] = hook, True
        for path, outputs in plan.outputs.items():
            for module in found[path]:
                module._forward_hooks[HOOK_KEY] = SplitOutputs(path, outputs, self.current)
        for path, dims in plan.gathers.items():
            for module in found[path]:
                module._forward_hooks[HOOK_KEY] = GatherOutputs(dims, self.current)
        self.hooked = found


class SplitArguments:
    def __init__(self, module: nn.Module, rules: dict[str, Any], current: CurrentCall) -> None:
        names = argument_names(module)
        # The latent's length comes from the first tensor that is split.
        ordered = sorted(rules, key=lambda name: name != "hidden_states")
        self.rules = [(name, names.index(name), rules[name]) for name in ordered if name in names]
        self.current = current

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (call := self.current.get()) is None:
            return None
        values, kwargs = list(args), dict(kwargs)
        for name, position, rule in self.rules:
            if name in kwargs:
                kwargs[name] = _split(call, name, kwargs[name], rule)
            elif position < len(values):
                values[position] = _split(call, name, values[position], rule)
        return tuple(values), kwargs


class SplitOutputs:
    def __init__(self, path: str, rules: dict[int, Any], current: CurrentCall) -> None:
        self.path, self.rules, self.current = path, rules, current

    def __call__(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
        if (call := self.current.get()) is None:
            return None
        outputs = [output] if isinstance(output, Tensor) else list(output)
        for index, rule in self.rules.items():
            outputs[index] = _split(call, f"an output of {self.path}", outputs[index], rule)
        return outputs[0] if isinstance(output, Tensor) else tuple(outputs)


class GatherOutputs:
    def __init__(self, dims: list[int | None], current: CurrentCall) -> None:
        self.dims, self.current = dims, current

    @torch.compiler.disable
    def __call__(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
        outputs = [output] if isinstance(output, Tensor) else output
        whole = [x if dim is None else self._gather(x, dim) for x, dim in zip(outputs, self.dims, strict=True)]
        return whole[0] if isinstance(output, Tensor) else tuple(whole)

    def _gather(self, x: Tensor, dim: int) -> Tensor:
        if (call := self.current.get()) is None:
            return self.current.resume_in_backward(x).clone()  # an edit in place would drop a view's hook
        return call.gather(self.current.resume_in_backward(x), dim)


def argument_names(module: nn.Module) -> list[str]:
    """Of the `forward` inside any wrappers for checkpointing or compiling, and of a base that it hands some on to."""
    for inner in ("_checkpoint_wrapped_module", "_orig_mod"):
        if (wrapped := module._modules.get(inner)) is not None:
            return argument_names(wrapped)
    names: list[str] = []
    for forward in (vars(cls)["forward"] for cls in type(module).__mro__ if "forward" in vars(cls)):
        _, *parameters = inspect.signature(forward).parameters.values()
        named = [each.name for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
        names += [name for name in named if name not in names]
        if len(named) == len(parameters):
            break
    return names


def _plain(rule: Any) -> Any:
    if isinstance(rule, (Split, LeadingTokens)):
        return rule
    if isinstance(rule, (list, tuple)):
        return [_plain(each) for each in rule]
    return Split(rule.split_dim, rule.expected_dims, rule.split_output)


def _split(call: ShardedCall, name: str, value: Any, rule: Any) -> Any:
    if isinstance(value, (list, tuple)):
        rules = rule if isinstance(rule, list) else [rule] * len(value)
        return type(value)([_split(call, name, x, each) for x, each in zip(value, rules, strict=True)])
    if isinstance(rule, LeadingTokens):
        return None if value is None else call.leading_tokens(value)
    if not isinstance(value, Tensor) or (rule.expected_dims is not None and value.ndim != rule.expected_dims):
        return value
    return call.shard(name, value, rule.split_dim)
