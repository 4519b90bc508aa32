"""What a hook asks before it acts: whether the back end is usp, and for its objects."""

import sys
from typing import Any

CONFIG, ACCELERATOR = "accelerate.parallelism_config", "accelerate.accelerator"


def is_usp(config: Any) -> bool:
    return getattr(config, "sp_backend", None) == "usp"


def sharding_backend(accelerator: Any) -> Any:
    """The accelerator's `Backend`, if it shards sequences."""
    backend = vars(accelerator).get("usp_backend")
    return backend if backend and backend.size > 1 else None


def current_processes() -> Any:
    module = sys.modules.get("usp.hf.training.processes")
    return module and module.Processes.current
