"""`usp check`: compares outputs and gradients with unsharded attention, on the user's own machines."""

import argparse
import sys
from contextlib import nullcontext
from dataclasses import replace

import torch
import torch.distributed as dist

from usp.attention import USPAttention, arguments
from usp.cli.job import joined, say, world_size
from usp.hf.model_config import load_config
from usp.kernels import KERNELS
from usp.kernels.base import Feature, KernelRequirements
from usp.layout.placement import even_ranges
from usp.recurrent.call import why_not_fla
from usp.schedule.attention import PipelineLimits, cut_by
from usp.tools import verify_recurrent
from usp.tools.verify import Case, compare

# By itself a pass has several waves only at lengths whose reference would fit no GPU.
FINE_LIMITS = PipelineLimits(unit_flops=1, stage_tiles=1, stage_bytes=1, wave_bytes=0)


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="torchrun --nproc-per-node N -m usp check", description=__doc__)
    parser.add_argument("--ulysses-degree", type=int, help="default: every way to factorise the ranks")
    parser.add_argument("--ring-degree", type=int)
    parser.add_argument("--num-heads", type=int, default=14)
    parser.add_argument("--num-kv-heads", type=int, help="default: 2, or --num-heads if that is given")
    parser.add_argument("--head-dim", type=int, default=64)
    parser.add_argument("--seq-len", type=int, default=1001, help="the reference holds its square for each head")
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], help="default: bfloat16 on a GPU")
    parser.add_argument("--kernel", choices=["auto", *KERNELS], default="auto")
    parser.add_argument("--recurrent", action="store_true", help="also check the recurrences and the convolution")
    parser.add_argument("--cpu", action="store_true", help="use the CPU even if there are GPUs")
    parser.add_argument("--model", help="instead, compare this Transformers model's type with its stock self")
    parser.add_argument("--trust-remote-code", action="store_true", help="with --model: run the code that it brings")
    args = parser.parse_args(argv)
    if args.model is not None:
        allowed = ("model", "trust_remote_code", "cpu")
        if others := [name for name, x in vars(args).items() if name not in allowed and x != parser.get_default(name)]:
            parser.error(f"--model checks a model in one process: leave out --{others[0].replace('_', '-')}")
        return _check_model(args.model, args.trust_remote_code, args.cpu)
    if args.trust_remote_code:
        parser.error("--trust-remote-code needs --model")
    for name in ("num_heads", "head_dim", "seq_len"):
        arguments.integer(f"--{name.replace('_', '-')}", getattr(args, name), 1)

    with joined(args.cpu) as device:
        dtype = getattr(torch, args.dtype or ("bfloat16" if device.type == "cuda" else "float32"))
        kv_heads = args.num_kv_heads or (2 if args.num_heads == 14 else args.num_heads)
        base = Case((args.seq_len,), heads=args.num_heads, kv_heads=kv_heads, dim=args.head_dim, dtype=dtype)
        degrees = [(args.ulysses_degree, args.ring_degree)]
        if degrees == [(None, None)]:
            degrees = [(u, None) for u in range(1, min(world_size(), base.heads) + 1) if world_size() % u == 0]
        say(f"{world_size()} ranks on {device.type}, {dtype}, {base.heads}/{kv_heads} heads of dim {base.dim}")
        say(f"{'U × R':<9}{'case':<28}{'kernel':<13}{'worst':<9}{'error':>9}{'limit':>9}")
        failures = sum(_check(USPAttention(*pair, kernel=args.kernel), base, device) for pair in degrees)
        if args.recurrent:
            failures += sum(_check_recurrent(USPAttention(*pair), base, device) for pair in degrees)
        total = torch.tensor(failures, device=device)
        if dist.is_initialized():
            dist.all_reduce(total)
        failures = int(total)
        say(f"{failures} cases FAILED" if failures else "All outputs and gradients match unsharded attention.")
    if failures:
        sys.exit(1)


def _check_model(name: str, trust_remote_code: bool, cpu: bool) -> None:
    config = load_config(name, trust_remote_code)
    from usp.hf.models import comparison, support, tested

    model = comparison.model_without_weights(config, trust_remote_code)
    support.check_model(model, model)
    error = comparison.compare_with_stock(model, torch.device("cpu") if cpu else None)
    print(f"{type(model).__name__} can be sharded: on a short text it matches its stock self to {error:.0e}.")
    lists = {"images": tested.MEDIA["image"], "video": tested.MEDIA["video"], "reduce_memory": tested.REDUCE_MEMORY}
    if extras := [what for what, types in lists.items() if config.model_type in types]:
        print(f"Its type is also tested with: {', '.join(extras)}.")


def _check(attn: USPAttention, base: Case, device: torch.device) -> int:
    (n,) = base.lengths
    shards = tuple(map(len, even_ranges(n, attn.size)))
    packed = replace(base, lengths=_pack(n))
    cases = {
        "causal": (base, ()),
        "not causal, batch 2": (replace(base, causal=False, batch=2), ()),
        "contiguous shards": (replace(base, lengths=shards, contiguous=True), ()),
        "packed": (packed, (Feature.PACKING,)),
        "tree, spans": (
            replace(packed, mask={"parents": (1, None, 1, 0), "spans": ((n // 5, n // 3),)}),
            (Feature.PACKING, Feature.WINDOW),
        ),
        "packed, window, sinks": (
            replace(packed, window_size=(n // 5, 0), sinks=True),
            (Feature.PACKING, Feature.WINDOW),
        ),
    }
    # A head group has whole K/V heads, and each Ulysses rank needs some for several groups.
    wide = replace(base, heads=4 * attn.ulysses_degree, kv_heads=2 * attn.ulysses_degree)
    finely_cut = {
        "waves, head groups": (wide, ()),
        "packed, waves, head groups": (replace(wide, lengths=packed.lengths), (Feature.PACKING,)),
    }
    failures = 0
    for name, (case, features) in (cases | finely_cut).items():
        label = _label(attn, name)
        if features and attn.kernel != "auto":
            reason = KERNELS[attn.kernel].unsupported_reason(
                KernelRequirements(device, case.dtype, case.dim, frozenset(features))
            )
            if reason:
                say(f"{label}not run: {reason}")
                continue
        with cut_by(FINE_LIMITS) if name in finely_cut else nullcontext():
            errors = compare(attn, case, case.inputs(device))
        failures += _report(f"{label}{attn.kernel_name:<13}", errors)
    return failures


def _check_recurrent(attn: USPAttention, base: Case, device: torch.device) -> int:
    failures = 0
    for function in verify_recurrent.FUNCTIONS:
        case = verify_recurrent.RecurrentCase(function, _pack(*base.lengths), dim=base.dim, dtype=base.dtype)
        errors = verify_recurrent.compare(attn, case, case.inputs(device))
        kernel = "torch" if why_not_fla(device.type, case.dtype, case.dim) else "fla"
        failures += _report(f"{_label(attn, function)}{kernel:<13}", errors)
    return failures


def _pack(n: int) -> tuple[int, ...]:
    return n // 9, n - n // 9 - n // 4 - n // 50, n // 50, n // 4


def _label(attn: USPAttention, name: str) -> str:
    return f"{f'{attn.ulysses_degree} × {attn.ring_degree}':<9}{name:<28}"


def _report(label: str, errors: dict[str, tuple[float, float]]) -> bool:
    """Prints the worst error, on the rank that has measured them. Returns whether any is over its limit."""
    failed = [name for name, (error, limit) in errors.items() if not error <= limit]
    if errors:
        worst = failed[0] if failed else max(errors, key=lambda name: errors[name][0] / errors[name][1])
        error, limit = errors[worst]
        say(f"{label}{worst:<9}{error:9.1e}{limit:9.1e}  {'FAILED' if failed else 'ok'}")
    return bool(failed)
