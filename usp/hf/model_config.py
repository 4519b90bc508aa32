"""The planner's arguments for a Transformers model."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from usp.hf import require_extra

LARGEST_CONFIG = 16 << 20  # bytes
_ATTENTION = ("full_attention", "sliding_attention", "chunked_attention", "indexed_attention", "attention", "hybrid")
_RECURRENT = ("linear_attention", "mamba", "conv", "hybrid")


class LayerKind(NamedTuple):
    """An entry of a config's `layer_types`."""

    name: str

    @property
    def attends(self) -> bool:
        return self.name in _ATTENTION

    @property
    def recurs(self) -> bool:
        """Whether it has a recurrence or a convolution."""
        return self.name in _RECURRENT

    @property
    def only_attends(self) -> bool:
        """Whether tokens meet in one call of plain attention, and nowhere else."""
        return self.attends and not self.recurs and self.name != "indexed_attention"

    @property
    def is_known(self) -> bool:
        return self.attends or self.recurs or self.name in ("mlp", "moe")


def layer_kinds(config: Any) -> list[LayerKind]:
    text = config.get_text_config()
    names = getattr(text, "layer_types", None) or ["attention"] * getattr(text, "num_hidden_layers", 0)
    return [LayerKind(name) for name in names]


def attention_share(config: Any) -> float:
    """Of the layers in which tokens meet, the share that attends."""
    kinds = layer_kinds(config)
    return sum(kind.attends for kind in kinds) / max(1, sum(kind.attends + kind.recurs for kind in kinds))


def load_config(model: str, trust_remote_code: bool = False) -> Any:
    """The config of a model's name, folder or config.json. No weights are read."""
    require_extra()
    from huggingface_hub.errors import StrictDataclassError
    from transformers import AutoConfig

    path = Path(model).expanduser()
    if model.startswith(("/", ".", "~")) and not path.exists():
        raise ValueError(f"there is no file or folder {model}: give --model a model's name, folder or config.json")
    try:
        if trust_remote_code or not path.exists():
            name = str(path) if path.exists() else model
            return AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)
        return _config_in(path / "config.json" if path.is_dir() else path)
    except (OSError, ValueError, TypeError, ArithmeticError, AttributeError, StrictDataclassError) as error:
        cause = " ".join(str(error).split())
        raise ValueError(f"cannot read the config of {model}; give --num-heads instead, or fix this: {cause}") from None


def _config_in(file: Path) -> Any:
    from transformers import CONFIG_MAPPING

    if file.stat().st_size > LARGEST_CONFIG:
        raise ValueError(f"it is larger than the limit of {LARGEST_CONFIG >> 20} MiB, so it is no config.json")
    try:
        settings = json.loads(file.read_bytes())
    except ValueError as error:
        raise ValueError(f"it is not a valid JSON file ({error})") from None
    if not isinstance(settings, dict) or settings.get("model_type") not in CONFIG_MAPPING:
        raise ValueError("it needs a model_type that this version of Transformers has")
    config = CONFIG_MAPPING[settings["model_type"]].from_dict(settings | {"dtype": None, "torch_dtype": None})
    # Transformers leaves defaults out of a nested config, but never out of the outer one.
    heads = {"num_attention_heads", config.attribute_map.get("num_attention_heads")}
    if config.get_text_config() is config and hasattr(config, "num_attention_heads") and not heads & settings.keys():
        raise ValueError("it has no num_attention_heads")
    return config


def widest_layer(config: Any) -> Any:
    """The text config or, where its layers have configs of their own, that of the one with the widest heads."""
    text = config.get_text_config()
    if not getattr(text, "is_heterogeneous", False):
        return text
    return max(text.per_layer_config, key=lambda layer: getattr(layer, "head_dim", None) or 0)


def heads_of(config: Any) -> dict[str, int]:
    config = widest_layer(config)
    if not (heads := getattr(config, "num_attention_heads", None)):
        raise ValueError(f"a {config.model_type} model has no num_attention_heads, so it has no attention to plan")
    sizes = {
        "num_heads": heads,
        "num_kv_heads": getattr(config, "num_key_value_heads", None) or heads,
        "head_dim": getattr(config, "qk_head_dim", getattr(config, "head_dim", None)) or config.hidden_size // heads,
    }
    for name, size in sizes.items():
        if type(size) is not int:
            raise ValueError(f"the config's {name} is {size!r}: write it as a whole number, with no point or quotes")
    return sizes


def attention_of(config: Any) -> dict[str, Any]:
    """Layers with full attention cost the most, so a window counts only if every layer has it."""
    layer = widest_layer(config)
    window = hasattr(type(layer), "sliding_window") and layer.sliding_window  # a config also keeps what nothing reads
    if window and not {"full_attention", "hybrid"} & {kind.name for kind in layer_kinds(config)}:
        return {**heads_of(config), "window_size": (window - 1, 0)}
    return heads_of(config)


def weights_of(config: Any) -> int:
    """Those that a token is multiplied by: the matrices but for the embeddings, and of experts only the chosen ones."""
    import torch
    from transformers import AutoModelForCausalLM

    text = config.get_text_config()
    try:
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(text, trust_remote_code=False)
    except (ValueError, TypeError) as error:
        cause = str(error).partition("\n")[0]
        raise ValueError(f"cannot build a causal language model from this config: {cause}") from None
    chosen, total = getattr(text, "num_experts_per_tok", None), 0
    for name, module in model.named_modules():
        for weight in () if isinstance(module, torch.nn.Embedding) else module.parameters(recurse=False):
            is_routed = chosen and weight.ndim == 3 and re.search(r"(?<!shared_)experts|moe", name)
            total += weight[0].numel() * chosen if is_routed else weight.numel() * (weight.ndim > 1)
    return total
