"""Which models can be sharded: those whose tokens meet only in places that usp knows."""

from collections.abc import Iterable
from typing import Any

from torch import nn
from transformers import GenerationMixin, PreTrainedModel

from usp.hf.model_config import layer_kinds
from usp.hf.models import qwen4, recurrent, tested
from usp.hf.models.script_code import is_from_script, is_patched


class Families(set[str]):
    """The values of `config.model_type` that are sharded with no comparison. A script may add to them."""

    def __init__(self, names: Iterable[str]) -> None:
        super().__init__(names)
        self.added: set[str] = set()

    def add(self, name: str) -> None:
        super().add(name)
        self.added.add(name)


FAMILIES = Families(tested.TEXT)
# The values of PEFT's `peft_type` whose adapters act on each token alone.
ADAPTERS = {
    *("ADALORA", "BEFT", "BOFT", "C3A", "DEFT", "DELORA", "FOURIERFT", "FROD", "GLORA", "GRALORA", "HIRA", "HRA"),
    *("IA3", "LN_TUNING", "LOHA", "LOKR", "LORA", "MISS", "OFT", "OSF", "PACA", "PEANUT", "PSOFT", "RANDLORA"),
    *("ROAD", "SHIRA", "SUPERTUNING", "TINYLORA", "TRAINABLE_TOKENS", "UNILORA", "VBLORA", "VERA", "WAVEFT"),
}


def is_tested(model: Any) -> bool:
    """A tested type's name is not enough: it may hold any text model, and remote code or a script may add to it."""
    config, backbone = model.config, backbone_of(model)
    text_type, declared = config.get_text_config().model_type, config.sub_configs.get("text_config")
    has_tested_text = text_type in FAMILIES or text_type == getattr(declared, "model_type", None)
    modules = backbone, *backbone.get_decoder().modules()
    is_stock = not any(is_from_script(type(module).forward) or is_patched(module) for module in modules)
    is_remote = type(backbone).__module__.startswith("transformers_modules.")
    return is_added_by_script(model) or (
        config.model_type in FAMILIES and has_tested_text and is_stock and not is_remote
    )


def is_added_by_script(model: Any) -> bool:
    return model.config.model_type in FAMILIES.added | (FAMILIES - tested.TEXT)


def backbone_of(model: Any) -> Any:
    """The module that a model calls with its tokens, and that returns their hidden states."""
    backbone = model.base_model
    while is_causal_lm(backbone):  # its base_model_prefix names no child
        children = (getattr(backbone, name, None) for name in ("model", "language_model"))
        if (child := next((each for each in children if isinstance(each, PreTrainedModel)), None)) is None:
            break
        backbone = child
    return backbone.decoder if [name for name, _ in backbone.named_children()] == ["decoder"] else backbone


def find_models(module: nn.Module, entry: nn.Module | None = None) -> list[tuple[nn.Module, PreTrainedModel]]:
    """Each Transformers model in `module`, after the module that is called with its batch. PEFT makes these differ."""
    if isinstance(module, PreTrainedModel):
        return [(module if entry is None else entry, module)]
    entry = module if entry is None and _is_peft(module) else entry
    return list(dict.fromkeys(found for child in module.children() for found in find_models(child, entry)))


def require_models(module: nn.Module) -> list[tuple[nn.Module, PreTrainedModel]]:
    if found := find_models(module):
        return found
    raise ValueError(
        f"usp cannot reach the attention of {type(module).__name__}, which holds no Transformers model: "
        "in a model of your own, call usp.USPAttention directly"
    )


def is_causal_lm(model: nn.Module) -> bool:
    return isinstance(model, GenerationMixin)


def check_model(entry: Any, model: Any) -> None:
    """Raises if the model is built of parts that usp cannot shard. Nothing is run."""
    name = type(model).__name__
    if model.config.is_encoder_decoder:
        raise ValueError(
            f"{name} is an encoder-decoder, whose cross-attention usp does not shard: train it at sp_size=1"
        )
    decoder = backbone_of(model).get_decoder()
    unknown = [f"{kind.name} layers" for kind in layer_kinds(model.config) if not kind.is_known]
    unknown += [type(module).__name__ for module in decoder.modules() if isinstance(module, nn.RNNBase)]
    unknown += filter(None, map(recurrent.why_not_shardable, recurrent.mixers_in(decoder)))
    if any(kind.name == "indexed_attention" for kind in layer_kinds(model.config)) and not qwen4.is_home_of(decoder):
        unknown.append("indexed_attention layers")
    if unknown:
        raise ValueError(
            f"{name} has {unknown[0]}, and so mixes tokens in a way that usp does not shard: train it at sp_size=1"
        )
    if not (model.is_backend_compatible() or model._can_set_attn_implementation()):
        raise ValueError(
            f"{name} has its own attention, which does not go through Transformers' attention registry: "
            "load a version that does (without trust_remote_code), or train at sp_size=1"
        )
    for setting, value in vars(model.config.get_text_config()).items():
        if setting.endswith("layerdrop") and value:
            raise ValueError(f"with {setting}={value}, each rank would skip other layers: set it to 0")
    if any(vars(module).get("chunk_size_feed_forward") for module in decoder.modules()):
        raise ValueError("chunk_size_feed_forward has to divide the length, and ranks' lengths vary: set it to 0")
    for adapter in entry.peft_config.values() if _is_peft(entry) else ():
        options = [option for option in ("alora_invocation_tokens", "velora_config") if getattr(adapter, option, None)]
        if options or adapter.peft_type not in ADAPTERS:
            raise ValueError(
                f"{options[0] if options else type(adapter).__name__} is not among the adapters that are known to act "
                "on each token alone, and one that adds, searches or averages tokens would do so in each shard: "
                "use plain LoRA"
            )


def _is_peft(module: nn.Module) -> bool:
    return any(cls.__name__ in ("PeftModel", "PeftMixedModel") for cls in type(module).__mro__)
