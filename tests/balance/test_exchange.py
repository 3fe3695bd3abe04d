"""The whole call across real processes. With a GPU, they all share it."""

import copy
import pickle

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp

from lplb_ext import Balancer
from tests.balance.checks import assert_routes_exactly, expected_routes, random_case
from tests.judge.loads import deal
from tests.processes import world


def batch(ranks, seed):
    """Rank 1 is idle."""
    case = random_case(ranks, 6, 4 * ranks, picks=2400, seed=seed, empty_share=0.5)
    sizes = {2: [2400, 0], 4: [1600, 0, 80, 720]}[ranks]
    return case, [torch.tensor(ids).view(-1, 8) for ids in deal(case, 0, sizes)]


def check_layer(rank, ranks, device, options, **exchange):
    batches = [batch(ranks, seed) for seed in (1, 2)]
    balancer = Balancer(batches[0][0].phy2log, ranks, **options, **exchange).to(device)
    assert balancer.rank == rank
    ids = batches[0][1][rank].to(device, copy=True)
    compiled = torch.compile(balancer.route, fullgraph=True)
    calls = [balancer.route, compiled]
    if device == "cuda":
        calls.append(torch.compile(balancer.route, fullgraph=True, mode="reduce-overhead"))
        compiled(ids)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            captured = balancer.route(ids), compiled(ids)
        calls += [lambda _, route=route: graph.replay() or route for route in captured]

    for case, ids_by_rank in batches * 2:
        balancer.update(case.phy2log)
        ids.copy_(ids_by_rank[rank])
        expected = expected_routes(case, ids_by_rank, **options)[rank]
        for call in calls:
            torch.testing.assert_close(call(ids), expected, check_device=False)
        twin = copy.deepcopy(balancer)
        assert twin.exchange_group is exchange["exchange_group"]
        assert torch.equal(twin(ids).cpu(), expected.slots)
    balancer.record()
    balancer(ids)
    assert balancer.recording.total.tolist() == case.counts.tolist()
    with pytest.raises(TypeError, match="Save the model's state_dict"):
        pickle.dumps(balancer)
    if device == "cuda":
        graph.reset()  # NCCL cannot shut down while a graph holds its work
    torch.compiler.reset()


def run_layers(rank, ranks, folder, device, exchange):
    backend = "nccl" if (device, exchange) == ("cuda", "collective") else "gloo"
    with world(backend, folder, rank, ranks) as group:
        for options in {}, {"tile": 16, "fill_empty": True}:
            check_layer(rank, ranks, device, options, exchange_group=group, exchange=exchange)
        dist.barrier()


@pytest.mark.parametrize("ranks", [2, 4])
def test_the_collective(device, tmp_path, ranks):
    mp.spawn(run_layers, args=(ranks, tmp_path, device, "collective"), nprocs=ranks)


@pytest.mark.parametrize("ranks", [2, 4])
def test_peer_memory(cuda, tmp_path, ranks):
    mp.spawn(run_layers, args=(ranks, tmp_path, cuda, "peer"), nprocs=ranks)


def test_the_expected_routes_are_exact():
    case, ids = batch(4, seed=1)
    slots = torch.cat([route.slots for route in expected_routes(case, ids)])
    exact = assert_routes_exactly(case, "cpu", [picks.numpy() for picks in ids])
    np.testing.assert_array_equal(slots, exact)


def run_misuse(rank, folder):
    with world("gloo", folder, rank, 4) as group:
        phy2log, ids = [0, 1, 2, 0], torch.zeros(rank, 2, dtype=torch.int32)  # rank 0 is idle
        with pytest.raises(ValueError, match="has 4 members, but needs num_ranks, 2"):
            Balancer(phy2log, 2, exchange_group=group)
        with pytest.raises(ValueError, match=f"this process's in exchange_group, {rank}"):
            Balancer(phy2log, 4, rank=3 - rank, exchange_group=group)
        pairs = dist.new_group([0, 1]), dist.new_group([2, 3])
        assert Balancer(phy2log, 2, exchange_group=pairs[rank // 2]).rank == rank % 2
        with pytest.raises(ValueError, match="does not hold this process"):
            Balancer(phy2log, 2, exchange_group=pairs[1 - rank // 2])
        with pytest.raises(RuntimeError, match='exchange="peer" needs a GPU'):
            Balancer(phy2log, 4, exchange_group=group, exchange="peer")
        for other in {"phy2log": [1, 0, 2, 0]}, {"tile": 2}:
            options = {"phy2log": phy2log, **(other if rank == 3 else {})}
            with pytest.raises(RuntimeError, match="differ in phy2log or in their options"):
                Balancer(num_ranks=4, exchange_group=group, **options)(ids)
        dist.barrier()


def test_misuse_is_an_error_on_every_rank(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    mp.spawn(run_misuse, args=(tmp_path,), nprocs=4)


def test_counts_with_a_checksum_through_an_exchange_of_ones_own(device):
    ids = [torch.tensor(own, device=device) for own in ([0, 0, 0, 1], [0, 2])]
    balancer = Balancer([0, 1, 0, 2], 2).to(device)
    gathered = torch.stack([balancer.count(own, checksum=True) for own in ids])
    for rank, own in enumerate(ids):
        expected = balancer.dispatch(own, gathered[:, :-1], rank)
        assert torch.equal(balancer.dispatch(own, gathered, rank, checksum=True), expected)
    assert balancer.route(ids[0], counts_by_rank=gathered[:, :-1]).sent.tolist() == [2, 1, 1, 0]


@pytest.mark.parametrize("change", [{"phy2log": [0, 1, 2, -1]}, {"tile": 2}, {"min_picks": 9}])
def test_the_checksum_covers_the_setup(change):
    setup, ids = {"phy2log": [0, 1, -1, 2], "num_ranks": 2, "fill_empty": True}, torch.tensor([0])
    one, other = Balancer(**setup), Balancer(**{**setup, **change})
    gathered = torch.stack([balancer.count(ids, checksum=True) for balancer in (one, other)])
    with pytest.raises(RuntimeError, match="differ in phy2log or in their options"):
        one.dispatch(ids, gathered, 0, checksum=True)
