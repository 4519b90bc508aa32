"""The same comparisons over real NCCL, on each GPU kernel. With one GPU, the ranks share it."""

from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from cases import check, cut, device, random_case
from ranks import run_ranks
from test_kernels import excuse

from usp import USPAttention
from usp.kernels.base import Feature
from usp.tools.verify import Case, error

pytestmark = pytest.mark.gpu

MESHES = {4: [(2, 2), (4, 1), (1, 4)], 6: [(2, 3)]}
DENSE = Case((2304,), heads=8, kv_heads=2, dim=64, dtype=torch.bfloat16)
PACKED = replace(DENSE, lengths=(1500, 1, 3, 2100, 90, 5, 300, 0, 9))
TREE, SPANS = (None, 0, 0, 1, 0, None, 4, 6, 7), [(100, 356), (400, 402), (1600, 2900)]
FRAMES = [(start, start + 576, 0, start + 576) for start in range(0, 2304, 576)]


def sample(ranks):
    """Cases, how they are cut, and the features that they need."""
    shards = (900, 0, 1100, 700, 650, 600)[:ranks]
    return [
        (DENSE, "whole", []),
        (replace(DENSE, lengths=(3001,), batch=2, sinks=True), "finest", []),
        (replace(DENSE, lengths=(3001,), causal=False), "waves", []),
        (replace(DENSE, lengths=shards, contiguous=True), "head groups", []),
        (replace(DENSE, heads=9, kv_heads=3), "head groups", []),
        (replace(DENSE, heads=8, kv_heads=1), "finest", []),
        (replace(DENSE, lengths=(3001,), alibi=True), "waves", [Feature.ALIBI]),
        (replace(PACKED, lengths=(1500, 3, 2100), causal=False, alibi=True), "whole", [Feature.ALIBI]),
        (PACKED, "head groups", [Feature.PACKING]),
        (replace(PACKED, causal=False, batch=2), "whole", [Feature.PACKING]),
        (replace(PACKED, window_size=(400, 0), sinks=True), "whole", [Feature.PACKING, Feature.WINDOW]),
        (replace(PACKED, mask={"parents": TREE}, sinks=True), "whole", [Feature.PACKING]),
        (replace(PACKED, mask={"parents": TREE, "spans": SPANS}), "waves", [Feature.PACKING, Feature.WINDOW]),
        (replace(PACKED, mask={"parents": TREE, "chunk_size": 1000}), "head groups", [Feature.PACKING]),
        (replace(DENSE, mask={"blocks": FRAMES}, causal=False), "whole", [Feature.PACKING]),
    ]


def check_sample(ranks, kernel):
    for degrees in MESHES[ranks]:
        attn = USPAttention(*degrees, kernel=kernel)
        for case, name, features in sample(ranks):
            if not excuse(kernel, features=features):
                with cut(name):
                    check(attn, case)


@pytest.mark.parametrize("ranks", MESHES)
@pytest.mark.parametrize("kernel", ["flash4", "flash2", "cudnn", "torch_flash", "matmul"])
def test_kernels(ranks, kernel):
    if reason := excuse(kernel):
        pytest.skip(reason)
    run_ranks(ranks, check_sample, ranks, kernel, backend="nccl", timeout=550)  # with cold caches it mostly compiles


def part_of_a_job():
    """Ranks 0 to 3 make a mesh that rank 4 knows nothing of, in a job bound to its devices, as torch 2.15 does."""
    dist.init_process_group("nccl", device_id=torch.device("cuda", torch.cuda.current_device()))
    group = dist.new_group([0, 1, 2, 3])
    if dist.get_rank() < 4:
        attn = USPAttention(2, 2, group=group, kernel="torch_flash")
        assert attn.mesh.device_type == "cuda"
        check(attn, PACKED)
    for degrees in ((1, 5), (5, 1)):  # whose groups are split from the world's communicator
        check(USPAttention(*degrees, kernel="torch_flash"), PACKED)


def test_a_group_in_a_job_with_bound_devices():
    run_ranks(5, part_of_a_job, backend="nccl", init=False)


def check_random():
    torch.use_deterministic_algorithms(True, warn_only=True)  # memory that nothing has written is then NaN
    for seed in range(24):
        attn = USPAttention(*MESHES[4][seed % 3], kernel="tiled")
        with cut(["whole", "head groups", "finest", "waves"][seed % 4]):
            check(attn, random_case(seed, 4))


def test_random_features_on_the_tiled_kernel():
    run_ranks(4, check_random, backend="nccl")


def large_messages(ranks):
    """Messages of 64 MiB pass NCCL's buffers, and the second call must not make the host wait for the GPU."""
    attn = USPAttention(1, ranks, kernel="torch_flash")
    case = Case((4096 * ranks,), heads=64, kv_heads=64, dim=128, dtype=torch.bfloat16)
    torch.manual_seed(0)
    whole = [torch.randn(1, 4096 * ranks, 64, 128, device=device(), dtype=case.dtype).requires_grad_() for _ in "qkv"]
    expected = torch.nn.functional.scaled_dot_product_attention(*(x.transpose(1, 2) for x in whole), is_causal=True)
    truths = torch.autograd.grad(expected.float().square().sum(), whole)
    for mode in ("default", "error"):
        layout = attn.layout(case.lengths)
        shards = [layout.shard(x.detach()).requires_grad_() for x in whole]
        torch.cuda.set_sync_debug_mode(mode)
        with cut("whole"):
            grads = torch.autograd.grad(attn(*shards, layout=layout, causal=True).float().square().sum(), shards)
        torch.cuda.set_sync_debug_mode("default")
        assert all(error(x, layout.shard(truth).double(), 2) < 0.02 for x, truth in zip(grads, truths, strict=True))


def memory_while_the_gpu_lags():
    """The most that torch holds, freed or not, over the most that is in use."""
    attn = USPAttention(1, 4, kernel="torch_flash")
    layout = attn.layout(8192)
    qkv = [torch.randn(1, 2048, 16, 128, device=device(), dtype=torch.bfloat16, requires_grad=True) for _ in "qkv"]
    for _ in range(2):
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        torch.cuda._sleep(10**9)
        with cut("waves"):
            torch.autograd.grad(attn(*qkv, layout=layout), qkv, qkv[0])
    torch.cuda.synchronize()  # or the ranks would be ended with transfers under way
    stats = torch.cuda.memory_stats()
    return stats["active_bytes.all.peak"] / stats["allocated_bytes.all.peak"]


def test_buffers_do_not_pile_up_while_the_gpu_lags():
    ratios = run_ranks(4, memory_while_the_gpu_lags, backend="nccl")
    assert max(ratios) < 1.5


@pytest.mark.parametrize("ranks", [2, 3])
def test_large_messages_end_with_no_synchronisation(ranks):
    run_ranks(ranks, large_messages, ranks, backend="nccl")
