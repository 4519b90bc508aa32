"""Each kernel on one device, on inputs that have broken kernels or their callers before."""

import importlib.metadata
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from cases import check, cut

from usp import USPAttention
from usp.kernels import KERNELS, capable_kernels, copies, flash2, flash4
from usp.kernels.base import Feature, KernelRequirements, ScoreOptions
from usp.schedule.kernel_calls import blocks, make_kernel_calls
from usp.schedule.mask import Mask
from usp.tools.verify import Case, differentiate, error, reference

ON_CPU = [("cpu_flash", "cpu"), ("tiled", "cpu")]
ON_GPU = [(name, "cuda") for name in ("flash4", "flash2", "cudnn", "torch_flash", "matmul", "tiled")]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(params=[*ON_CPU, *(pytest.param(pair, marks=pytest.mark.gpu) for pair in ON_GPU)], ids="-".join)
def setup(request):
    """A module that runs the kernel, a case for it, and the device."""
    name, device = request.param
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    require(name, device, dtype, 64)
    return USPAttention(kernel=name), Case((384,), heads=8, kv_heads=2, dim=64, dtype=dtype), device


# What each kernel has to serve. A test skips by this table, and never on the kernel's own word.
SERVES = {
    "flash4": {Feature.PACKING, Feature.WINDOW, Feature.SOFTCAP, Feature.ALIBI},
    "cudnn": set(),
    "flash2": {Feature.PACKING, Feature.WINDOW, Feature.SOFTCAP, Feature.DETERMINISM},
    "torch_flash": {Feature.PACKING, Feature.WINDOW, Feature.DROPOUT, Feature.DETERMINISM},
    "matmul": {Feature.PACKING, Feature.WINDOW, Feature.SOFTCAP, Feature.DETERMINISM},
    "cpu_flash": {Feature.PACKING, Feature.DETERMINISM},
    "tiled": set(Feature),
}
PACKAGES = {"flash4": "flash-attn-4", "flash2": "flash-attn"}


def excuse(name, dim=64, features=()):
    """Why the kernel need not serve a call in half precision on this machine, if it need not."""
    features = set(features)
    if missing := features - SERVES[name]:
        return f"it does not have {missing}"
    if name in PACKAGES and not any(importlib.metadata.distributions(name=PACKAGES[name])):
        return f"{PACKAGES[name]} is not installed"
    if name == "flash2" and torch.version.hip and Feature.SOFTCAP in features:
        return "it has no softcap on ROCm"
    if name == "matmul" and torch.version.hip:
        return "it needs an NVIDIA GPU"
    if dim > 256 and name not in ("matmul", "tiled", "cpu_flash"):
        return "it lacks this head dim"
    if name not in ("flash4", "cudnn"):
        return None
    generation = None if torch.version.hip else torch.cuda.get_device_capability()[0]
    if generation not in (9, 10):
        return "it needs Hopper or Blackwell"
    if Feature.ALIBI in features and (generation == 10 or Feature.SOFTCAP in features):
        return "it has ALiBi only on Hopper, without softcap"
    return "it lacks this head dim" if dim > 128 and (generation == 10 or (name == "cudnn" and dim != 256)) else None


def require(name, device, dtype, dim, *features):
    if reason := excuse(name, dim, features):
        pytest.skip(reason)
    assert not KERNELS[name].unsupported_reason(
        KernelRequirements(torch.device(device), dtype, dim, frozenset(features))
    )


@pytest.mark.parametrize("tokens", [33, 256])
def test_log_sum_exp(setup, tokens):
    attn, case, device = setup
    kernel, mask = KERNELS[attn.kernel], Mask(right=0)
    q, k, v, _ = replace(case, lengths=(tokens,), batch=2).inputs(device)
    (call,) = make_kernel_calls(
        list(blocks(range(tokens), 0, range(tokens), 0, mask, kernel.capabilities)), mask, kernel.capabilities
    )
    logits = torch.einsum("bihd,bjhd->bhij", q.double(), k.double().repeat_interleave(4, dim=2)) / 8
    expected = logits.masked_fill(torch.ones_like(logits).triu(1).bool(), -torch.inf).logsumexp(-1)
    assert error(kernel.forward(q, k, v, call, ScoreOptions(1 / 8))[1], expected) < 1e-5


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("queries", "keys"), [(704, 704), (704, 768), (768, 768)])
def test_very_negative_logits_leave_gradients_finite(setup, causal, queries, keys):
    attn, case, device = setup
    case = replace(case, lengths=(queries,), key_lengths=(keys,), causal=causal)
    q, k, v, dout = case.inputs(device)
    q[..., 0], k[..., 0] = 31, -31  # every logit is near -120
    results = differentiate(attn, case, [q, k, v, dout])
    truths = differentiate(reference, case, [x.double() for x in (q, k, v, dout)])
    # dQ's first column is 31 times a sum that cancels, so it shows only rounding.
    results[1], truths[1] = results[1][..., 1:], truths[1][..., 1:]
    assert all(error(x, truth, 2) < 0.02 for x, truth in zip(results, truths, strict=True))


def test_strides_after_a_contiguous_call(setup):
    attn, case, device = setup
    case = replace(case, batch=2)
    inputs = case.inputs(device)
    truths = differentiate(reference, case, [x.double() for x in inputs])
    views = [
        lambda x: x,
        lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
        lambda x: torch.cat([x, x], dim=2)[:, :, : x.shape[2]],
        lambda x: torch.cat([x, x], dim=3).roll(1, 3)[..., 1 : 1 + x.shape[3]],
        lambda x: x.mT.contiguous().mT,
    ]
    for view in views:
        for strided in ([3], [0], [1, 2], [0, 1, 2, 3]):
            results = differentiate(attn, case, [view(x) if i in strided else x for i, x in enumerate(inputs)])
            limit = 1e-5 if device == "cpu" else 0.01
            assert all(error(x, truth, 2) < limit for x, truth in zip(results, truths, strict=True))


@pytest.mark.parametrize(
    ("dim", "value_dim", "kv_heads"),
    [(192, 128, 8), (192, 128, 2), (256, 256, 2), (36, 36, 2), (96, 96, 2), (512, 512, 1), (576, 512, 2)],
)
def test_head_dims(setup, dim, value_dim, kv_heads):
    attn, case, device = setup
    require(attn.kernel, device, case.dtype, dim)
    case = replace(case, dim=dim, value_dim=value_dim, kv_heads=kv_heads)
    check(attn, case, case.inputs(device))


@pytest.mark.gpu
@pytest.mark.parametrize("changes", [{}, {"window_size": (9000, 0), "softcap": 5.0}, {"causal": False, "batch": 2}])
def test_wide_heads_over_several_tiles(changes):
    attn, case = USPAttention(), Case((3, 10001, 700, 1), heads=2, kv_heads=1, dim=512, dtype=torch.bfloat16)
    check(attn, replace(case, **changes), replace(case, **changes).inputs("cuda"))
    assert attn.kernel_name == "matmul"


FEATURES = {
    "fp16": ({"dtype": torch.float16}, []),
    "softcap": ({"softcap": 2.0, "lengths": (300, 200)}, [Feature.SOFTCAP, Feature.PACKING]),
    "one query in each document": ({"lengths": (1, 1, 1), "key_lengths": (300, 1, 9)}, [Feature.PACKING]),
    "more queries than keys": ({"lengths": (900,), "key_lengths": (200,), "sinks": True}, []),
    "open left": (
        {"lengths": (900,), "key_lengths": (200,), "causal": False, "window_size": (-1, 500)},
        [Feature.WINDOW],
    ),
    "open right": (
        {"lengths": (900,), "key_lengths": (200,), "causal": False, "window_size": (50, -1)},
        [Feature.WINDOW],
    ),
    "skipped keys": (
        {"lengths": (40, 300), "key_lengths": (700, 900), "window_size": (70, 0), "kv_heads": 8, "batch": 2},
        [Feature.WINDOW, Feature.PACKING],
    ),
    "alibi": ({"alibi": True, "lengths": (1100,)}, [Feature.ALIBI]),
    "alibi in a window": (
        {"alibi": True, "lengths": (500, 300), "key_lengths": (900, 200), "causal": False, "window_size": (400, 90)},
        [Feature.ALIBI, Feature.WINDOW, Feature.PACKING],
    ),
}


@pytest.mark.parametrize("name", FEATURES)
def test_features(setup, name):
    attn, case, device = setup
    changes, features = FEATURES[name]
    require(attn.kernel, device, case.dtype, case.dim, *features)
    case = replace(case, **changes)
    inputs = case.inputs(device)
    junk = [torch.full((1 << size,), torch.nan, device=device) for size in range(10, 24)]
    del junk  # what is allocated next and never written is NaN
    check(attn, case, inputs)


def test_alibi_slopes_for_each_sample(setup):
    attn, case, device = setup
    require(attn.kernel, device, case.dtype, case.dim, Feature.ALIBI)
    case, slopes = replace(case, batch=2), torch.rand(2, 8, device=device) / 8
    inputs = case.inputs(device)

    def sloped(attend):
        return lambda *qkv, **options: attend(*qkv, **options | {"alibi_slopes": slopes})

    truths = differentiate(sloped(reference), case, [x.double() for x in inputs])
    for x, truth in zip(differentiate(sloped(attn), case, inputs), truths, strict=True):
        assert error(x, truth, 2) < (1e-5 if device == "cpu" else 0.01)


@pytest.mark.parametrize("lengths", [(64,), (40, 24)])
def test_dropout_has_one_mask_in_forward_and_backward(setup, lengths):
    attn, case, device = setup
    require(attn.kernel, device, case.dtype, case.dim, Feature.DROPOUT)
    case = replace(case, lengths=lengths, batch=2, kv_heads=8, causal=False)
    q, k, v, dout = case.inputs(device)
    identity = torch.eye(64, device=device, dtype=case.dtype)[None, :, None].expand_as(v)

    def dropping(q, k, v, **options):
        torch.manual_seed(0)
        return attn(q, k, v, layout=attn.layout(lengths), dropout_p=0.25, **options)

    # With the identity for values, the output is the matrix of weights.
    kept = dropping(q, k, identity) != 0
    assert not torch.equal(kept[0], kept[1]) and not torch.equal(kept[:, :, 0], kept[:, :, 1])
    assert kept[:, :24, :, :24].double().mean().item() == pytest.approx(0.75, abs=0.03)

    def masked(q, k, v, **options):
        weights = reference(q, k, identity.double(), lengths=lengths, **options)
        return torch.einsum("bihj,bjhd->bihd", weights * kept / 0.75, v)

    truths = differentiate(masked, case, [x.double() for x in (q, k, v, dout)])
    for x, truth in zip(differentiate(dropping, case, [q, k, v, dout]), truths, strict=True):
        assert error(x, truth, 2) < (1e-5 if device == "cpu" else 0.01)


@pytest.mark.parametrize("device", DEVICES)
def test_merging_blocks_whose_logits_are_far_apart(device):
    parts = torch.randn(2, 2, 70, 3, 24, device=device).bfloat16()
    lses = torch.randn(2, 2, 3, 70, device=device)
    lses[0, ..., :20] += 200
    lses[1, ..., 20:40] += 200
    out, lse = torch.zeros(parts.shape[1:], device=device), torch.full_like(lses[0], -torch.inf)
    for part, part_lse in zip(parts, lses, strict=True):
        copies.merge(out, lse, part, part_lse)
    assert error(lse, lses.double().logsumexp(0)) < 1e-6
    assert error(out, (parts * lses.double().softmax(0).mT[..., None]).sum(0)) < 1e-5


@pytest.mark.gpu
def test_copies_past_two_billion_elements():
    rows = (1 << 19) + 77
    x = torch.zeros(1, rows, 32, 128, device="cuda", dtype=torch.bfloat16)
    x[:, -100:] = torch.randn_like(x[:, -100:])
    buffer, back = torch.empty_like(x).view(-1), torch.ones_like(x)
    copy = copies.RegionCopy([[copies.Region(0, rows, 0, 32, 0, 4096)]])
    copy.pack([x], buffer)
    copy.unpack([back], buffer, (True,))
    assert x.numel() > 2**31 and torch.equal(buffer, x.view(-1)) and torch.equal(back, x + 1)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["flash4", "flash2", "cudnn", "torch_flash"])
@pytest.mark.parametrize(
    ("rows", "kv_heads", "limits"),
    [(525312, 32, "cuda"), (525312, 32, "whole"), (525312, 8, "whole"), (471040, 8, "whole")],
)
@pytest.mark.parametrize("long", ["queries", "keys"])
def test_attention_around_two_billion_elements(name, rows, kv_heads, limits, long):
    """Only rows at the two ends of the long side count, so the reference can do with those.

    32 heads of 524,288 rows have 2³¹ elements.
    """
    require(name, "cuda", torch.bfloat16, 128)
    few, attn = 512, USPAttention(kernel=name)
    case = Case((few,), heads=32, kv_heads=kv_heads, dim=128, dtype=torch.bfloat16, causal=False)
    small, ends = case.inputs("cuda"), torch.arange(-few // 2, few // 2, device="cuda")
    inputs, stretched = list(small), (0, 3) if long == "queries" else (1, 2)
    small[0][..., 0], small[1][..., 0] = 16, 0
    for i in stretched:
        inputs[i] = small[i].new_zeros(1, rows, *small[i].shape[2:])
        inputs[i][..., 0] = -64 if i == 1 else 0  # other keys have logits of -90, and other queries no gradient
        inputs[i][:, ends] = small[i]
    with nullcontext() if limits == "cuda" else cut(limits):
        results = differentiate(attn, case, inputs)
    for x, truth in zip(results, differentiate(reference, case, [x.double() for x in small]), strict=True):
        assert x.isfinite().all() and error(x[:, ends] if x.shape[1] == rows else x, truth, 2) < 0.01


@pytest.mark.gpu
def test_auto_takes_the_fastest_kernel_that_has_the_feature():
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("the order below is Hopper's")
    installed = {dist.name.replace("_", "-") for dist in importlib.metadata.distributions()}
    attn = USPAttention()
    q, k, v, _ = Case((384,), dim=64, dtype=torch.bfloat16).inputs("cuda")
    for options, expected in [
        ({}, "flash4" if "flash-attn-4" in installed else "cudnn"),
        ({"dropout_p": 0.1}, "torch_flash"),
        ({"alibi_slopes": torch.ones(8, device="cuda")}, "flash4" if "flash-attn-4" in installed else "tiled"),
        ({"alibi_slopes": torch.ones(8, device="cuda"), "softcap": 2.0}, "tiled"),
    ]:
        attn(q, k, v, causal=True, **options)
        assert attn.kernel_name == expected


def _early_forward(q, k, v, cu_seqlens_q=None, softmax_scale=None, causal=False, softcap=None):
    """The signature of the `flash_attn.cute` that flash-attn 2.8.3 ships, in short."""


def _broken_import():
    raise AttributeError("module 'cutlass.cute' has no attribute 'ThrMma'")


@pytest.mark.parametrize(
    ("flash4_interface", "hip", "feature", "expected"),
    [
        (lambda: SimpleNamespace(_flash_attn_fwd=_early_forward), None, Feature.SOFTCAP, "flash2"),
        (_broken_import, None, Feature.SOFTCAP, "flash2"),
        (_broken_import, "7.0", Feature.SOFTCAP, "tiled"),
        (_broken_import, "7.0", Feature.WINDOW, "flash2"),
    ],
    ids=["early flash_attn.cute", "broken flash_attn.cute", "softcap on ROCm", "window on ROCm"],
)
def test_auto_avoids_packages_that_would_crash_or_drop_an_option(monkeypatch, flash4_interface, hip, feature, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(flash4, "_interface", flash4_interface)
    monkeypatch.setattr(flash2, "_interface", lambda: SimpleNamespace(_wrapped_flash_attn_forward=None))
    requirements = KernelRequirements(torch.device("cuda"), torch.bfloat16, 64, frozenset({feature}))
    assert capable_kernels.__wrapped__("auto", requirements)[0].name == expected
