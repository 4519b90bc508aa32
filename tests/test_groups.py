"""Transfers run in process groups of usp's own, whose NCCL streams have high priority and whose buffers come first."""

import os
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from cases import check, cut, device
from ranks import run_ranks
from torch.distributed.device_mesh import init_device_mesh

from usp import USPAttention
from usp.attention.between_steps import connect_peers
from usp.distributed import groups
from usp.distributed.collectives import exchange_rows
from usp.tools.verify import Case, differentiate


def groups_that_carry(attn):
    """Those of the transfers under a layout, of contiguous shards that are moved, and of an exchange of rows."""
    case = Case((90, 9))
    with (
        mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as exchanges,
        mock.patch.object(dist, "batch_isend_irecv", wraps=dist.batch_isend_irecv) as batches,
    ):
        check(attn, case)
        check(attn, replace(case, lengths=(20,) * attn.size, contiguous=True))
        ones = [1] * attn.size
        ranks = exchange_rows(torch.full((attn.size,), attn.rank, device=device()), ones, ones, attn.group)
    assert ranks.tolist() == list(range(attn.size))
    used = {call.args[0][0].group for call in batches.call_args_list}
    return used | {call.args[4] for call in exchanges.call_args_list}


def own_groups():
    mesh = init_device_mesh(device().type, (2, 2), mesh_dim_names=("ring", "ulysses"))
    part, world = dist.new_group([0, 1, 2]), dist.group.WORLD
    modules = [USPAttention(4, 1), USPAttention(1, 4), USPAttention(2, 2), USPAttention(mesh=mesh)]
    modules += [USPAttention(1, 3, group=part)] if dist.get_rank() < 3 else []
    assert modules[0].group is world  # stored layouts name it
    count = dist.get_pg_count(), len(dist.distributed_c10d._world.pg_names)
    carriers = [groups_that_carry(attn) for attn in modules]
    assert count == (dist.get_pg_count(), len(dist.distributed_c10d._world.pg_names))  # by which torch names groups
    assert len(carriers[0] | carriers[1]) == 1  # NCCL keeps buffers for each peer in each group
    for attn, used in zip(modules, carriers, strict=True):
        assert used and not used & {world, part, *mesh.get_all_groups(), modules[3].group}
        assert USPAttention(mesh=attn.mesh).mesh.get_all_groups() == attn.mesh.get_all_groups()
        if device().type == "cuda":
            assert all(group._get_backend(device()).options.is_high_priority_stream for group in used)
    dist.all_reduce(total := torch.ones((), device=device()), group=dist.new_group())
    assert total == 4


@pytest.mark.parametrize("backend", ["gloo", pytest.param("nccl", marks=pytest.mark.gpu)])
def test_transfers_share_no_group_with_the_job(backend):
    run_ranks(4, own_groups, backend=backend)


def greetings():
    attn, greeted, real = USPAttention(2, 2), [], groups._greet_every_peer

    def greet(group, _):
        greeted.append(group)
        if torch.__version__ >= "2.13":  # older gloo has no all-to-all of lists, which usp asks only of NCCL
            real(group, torch.device("cpu"))

    with mock.patch.multiple(groups, _uses_nccl=lambda _: True, _greet_every_peer=greet):
        for _ in range(2):
            connect_peers(attn, torch.device("cuda", 0))
        assert greeted == attn.mesh.get_all_groups()
        connect_peers(attn, torch.device("cuda", 0), has_recurrent_layers=True)
    assert greeted[2:] == [groups.transfer_group(attn.group)]


def test_both_axes_connect_once_and_the_whole_group_for_recurrent_layers():
    run_ranks(4, greetings)


def connections_by_stage(log):
    """NCCL's log has a line for each channel that it connects to a peer."""
    with mock.patch.dict("os.environ", NCCL_DEBUG="INFO", NCCL_DEBUG_FILE=f"{log}/%p"):
        dist.init_process_group("nccl")

        def connections():
            torch.cuda.synchronize()
            return sum(" via " in line for line in (log / str(os.getpid())).read_text().splitlines())

        attn, case = USPAttention(2, 3, kernel="tiled"), Case((900, 90))
        dist.all_reduce(torch.zeros(1, device="cuda"))  # NCCL opens its log
        before = connections()
        connect_peers(attn, torch.device("cuda", torch.cuda.current_device()))
        connected, layout = connections(), attn.layout(case.lengths)
        with cut("waves"):
            shards = list(map(layout.shard, case.inputs(device())))
            differentiate(lambda *qkv, **options: attn(*qkv, layout=layout, **options), case, shards)
        return before, connected, connections()


@pytest.mark.gpu
def test_after_connect_a_call_makes_no_connection(tmp_path):
    for before, connected, after in run_ranks(6, connections_by_stage, tmp_path, backend="nccl", init=False):
        assert before < connected == after
