"""The whole call across real processes."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp

from lplb_ext import Balancer
from tests.balance.checks import assert_routes_exactly, random_case
from tests.judge.loads import deal
from tests.processes import world

CASE = random_case(4, 6, 16, picks=2400, seed=0)
IDS = [ids.reshape(-1, 8) for ids in deal(CASE, 0, [1600, 80, 0, 720])]  # rank 2 is idle


def run_rank(rank, folder):
    with world("gloo", folder, rank, 4) as group:
        balancer = Balancer(CASE.phy2log, 4, exchange_group=group)
        ids = torch.tensor(IDS[rank])
        slots = balancer(ids)
        assert (balancer.rank, slots.shape) == (rank, ids.shape)
        assert torch.equal(torch.compile(balancer, fullgraph=True)(ids), slots)
        np.save(folder / f"{rank}.npy", slots)

        with pytest.raises(ValueError, match="has 4 members, but needs num_ranks, 2"):
            Balancer(CASE.phy2log, 2, exchange_group=group)
        with pytest.raises(ValueError, match=f"this process's in exchange_group, {rank}"):
            Balancer(CASE.phy2log, 4, rank=3 - rank, exchange_group=group)
        pairs = dist.new_group([0, 1]), dist.new_group([2, 3])
        assert Balancer(CASE.phy2log, 2, exchange_group=pairs[rank // 2]).rank == rank % 2
        with pytest.raises(ValueError, match="does not hold this process"):
            Balancer(CASE.phy2log, 2, exchange_group=pairs[1 - rank // 2])
        dist.barrier()


def test_four_processes_give_the_slots_of_one(tmp_path):
    mp.spawn(run_rank, args=(tmp_path,), nprocs=4)
    slots = np.concatenate([np.load(tmp_path / f"{rank}.npy") for rank in range(4)])
    np.testing.assert_array_equal(slots, assert_routes_exactly(CASE, "cpu", IDS))


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("compiled", [False, True])
def test_nccl_inside_a_captured_graph(cuda, tmp_path, compiled):
    with world("nccl", tmp_path, 0, 1) as group:
        balancer = Balancer([2, 0, 1], 1, exchange_group=group).to(cuda)
        call = torch.compile(balancer, fullgraph=True) if compiled else balancer
        ids = torch.tensor([[0, 1], [2, 0]], device=cuda)
        assert call(ids).tolist() == [[1, 2], [0, 1]]
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            slots = call(ids)
        balancer.update([1, 2, 0])
        ids[0, 0] = -1
        graph.replay()
        assert slots.tolist() == [[-1, 0], [1, 2]]
        graph.reset()  # NCCL cannot shut down while a graph holds its work
