"""`accelerate launch`, with usp as the sequence-parallel back end, for a script that need not import usp.

`accelerate launch` forwards parallelism settings only for some kinds of job, and only those that it knows. Here they
are gathered from the flags, the config file and the environment, in that order, and every one reaches the script.
"""

import argparse
import copy
import os
from pathlib import Path
from typing import Any

from usp.hf import require_extra
from usp.hf.config import SETTINGS, USPConfig, boolean

PREFIX = "parallelism_config_"
BACKENDS = ["usp", "deepspeed"]
# Settings that Accelerate reads from the environment, but has no flag for.
_UNFLAGGED = {f"{PREFIX}sp_allow_recurrent_layers", f"{PREFIX}sp_disable_in_eval"}


def main(argv: list[str]) -> None:
    require_extra()
    import torch
    from accelerate.commands import launch

    parser = _extend(launch.launch_command_parser())
    args = parser.parse_args(argv)
    args.nondefault = getattr(args, "nondefault", set())
    args.use_parallelism_config = False  # stock code accepts the flag only beside FSDP2
    if args.no_python:
        raise ValueError("--no_python leaves no way to import usp: add `import usp` to the program and use torchrun")
    if not args.module and not os.path.exists(args.training_script):
        raise ValueError(f"there is no script {args.training_script}")
    args.training_script_args = [*(["-m"] if args.module else []), args.training_script, *args.training_script_args]
    args.training_script, args.module = "usp.hf.run", True

    resolved, file = _resolve(args)
    _export(args, getattr(file, "parallelism_config", {}))
    sharded = resolved.use_fsdp or resolved.use_deepspeed
    on_cpu = args.cpu or resolved.use_cpu or (file and file.distributed_type == "MULTI_CPU")
    if on_cpu and sharded:
        raise ValueError("Accelerate runs FSDP and DeepSpeed on accelerators only: on CPU, leave them out to use DDP")
    on_cpu = on_cpu or not (sharded or resolved.multi_gpu or torch.accelerator.is_available())
    if on_cpu:
        os.environ["ACCELERATE_USE_CPU"], args.use_cpu = "true", True
    if sharded or (resolved.multi_gpu and not on_cpu) or resolved.mpirun_hostfile or resolved.num_processes <= 1:
        launch.launch_command(args)
    else:  # `accelerate launch` would start one process here, whatever was asked for
        resolved.use_parallelism_config = False
        launch.multi_gpu_launcher(resolved)


def _extend(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    parser.prog, parser.description = "usp launch", __doc__
    backend = parser._option_string_actions[f"--{PREFIX}sp_backend"]
    backend.choices, backend.help = BACKENDS, "The sequence-parallel back end. Defaults to usp."
    group = parser.add_argument_group("usp")
    for name, (parse, summary) in SETTINGS.items():
        flag = f"--{PREFIX}sp_{name}"
        if flag not in parser._option_string_actions:
            value: dict[str, Any] = {"metavar": parse.__name__.upper()}
            group.add_argument(flag, help=summary, **value)
            short = {"action": "store_true"} if parse is boolean else value
            group.add_argument(f"--{name}", dest=flag[2:], help=f"short for {flag}", **short)
    return parser


def _resolve(args: argparse.Namespace) -> tuple[argparse.Namespace, Any]:
    """The arguments with the config file's values filled in, and that file."""
    import yaml
    from accelerate.commands import launch

    path = Path(args.config_file or launch.default_config_file)
    try:
        if path.is_file() and (args.config_file or not args.cpu):
            root = yaml.compose(path.read_text("utf-8"), yaml.SafeLoader)
            if not isinstance(root, yaml.MappingNode):
                raise yaml.YAMLError("it has no line of the form `key: value`")
            _check_keys(root, path)
        resolved, file, _ = launch._validate_launch_command(copy.deepcopy(args))
    except (yaml.YAMLError, UnicodeError, AttributeError) as error:
        raise ValueError(f"{path} is not a UTF-8 YAML mapping: {error}") from None
    return resolved, file


def _check_keys(node: Any, path: Path) -> None:
    """YAML would keep only the last of two equal keys, and Accelerate fails obscurely on the rest."""
    seen = set()
    for key, value in node.value if node.id == "mapping" else ():
        where = f"line {key.start_mark.line + 1} of {path}"
        if not key.tag.endswith((":str", ":merge")):
            raise ValueError(f"the key {key.value} in {where} is not a name")
        if key.value in seen:
            raise ValueError(f"{key.value} stands a second time in {where}, and would replace the first: join the two")
        if key.value in ("num_processes", "num_machines") and not value.tag.endswith((":int", ":null")):
            raise ValueError(f"{key.value} in {where} must be a whole number, with no quotes")
        if key.value == "distributed_type" and value.tag.endswith(":null"):
            raise ValueError(f"distributed_type in {where} is empty: write one such as MULTI_GPU, FSDP or DEEPSPEED")
        seen.add(key.value)
        _check_keys(value, path)


def _export(args: argparse.Namespace, from_file: dict[str, Any]) -> None:
    """Puts each setting in the environment, and in `args` so that Accelerate writes the same value if it writes one."""
    known = {key for key in vars(args) if key.startswith(PREFIX)} | _UNFLAGGED
    if not isinstance(from_file, dict) or from_file.keys() - known:
        found = sorted(from_file.keys() - known) if isinstance(from_file, dict) else from_file
        raise ValueError(f"parallelism_config in the config file has {found}; its keys are {', '.join(sorted(known))}")
    settings = {key: os.environ[key.upper()] for key in known if key.upper() in os.environ}
    settings |= {key: value for key, value in from_file.items() if value is not None}
    settings |= {key: getattr(args, key) for key in known & args.nondefault}
    backend = settings.setdefault(f"{PREFIX}sp_backend", "usp")
    if backend not in BACKENDS:
        raise ValueError(f"{PREFIX}sp_backend must be {' or '.join(BACKENDS)}, not {backend!r}")
    ours = [name for name in SETTINGS if f"{PREFIX}sp_{name}" in settings and name != "seq_length"]
    if backend != "usp" and ours:
        raise ValueError(f"{ours[0]} is a setting of usp, but the back end is {backend}: set {PREFIX}sp_backend to usp")
    os.environ.update({key.upper(): str(value) for key, value in settings.items()})
    os.environ["ACCELERATE_USE_PARALLELISM_CONFIG"] = "true"
    for key, value in settings.items():
        if key.endswith("_size") and not (str(value).isdecimal() and int(value)):
            raise ValueError(f"{key} must be a positive whole number, not {value!r}")
        setattr(args, key, int(value) if key.endswith("_size") else value)
        args.nondefault.add(key)
    config = USPConfig()
    if f"{PREFIX}sp_size" in settings:
        config.check_degrees(int(settings[f"{PREFIX}sp_size"]))
