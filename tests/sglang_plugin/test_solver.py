"""The calls that the hooks end in. They need no SGLang."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp

from lplb_ext.integrations.sglang import plugin
from lplb_ext.sglang import LPLBSolver, dispatch_probability
from tests.balance.checks import expected_routes
from tests.balance.test_exchange import batch
from tests.processes import world


def solver_of(phy2log, ranks, **groups):
    return LPLBSolver(phy2log, torch.zeros(int(phy2log.max()) + 1, 1), ranks, **groups)


@pytest.mark.parametrize(("text", "copies"), [("", 2), (" 128", 1)])
def test_the_tile_comes_from_the_environment(device, monkeypatch, text, copies):
    monkeypatch.setenv("LPLB_SGLANG_TILE", text)
    solver = solver_of(torch.tensor([0, 1, 0, 2], device=device), 2)
    ids = torch.zeros(4, dtype=torch.int32, device=device)
    assert len(dispatch_probability(ids, solver.solve(ids)).unique()) == copies


@pytest.mark.parametrize("text", ["0", "-1", "1.5", "big"])
def test_a_bad_tile(monkeypatch, text):
    monkeypatch.setenv("LPLB_SGLANG_TILE", text)
    with pytest.raises(ValueError, match=f"LPLB_SGLANG_TILE is '{text}'"):
        solver_of(torch.tensor([0, 1, 0, 2]), 2)


def run_rank(rank, ranks, folder, device):
    batches = [batch(ranks, seed) for seed in (1, 2)]
    phy2log = torch.tensor(batches[0][0].phy2log, device=device)
    ids = batches[0][1][rank].to(device, copy=True)
    with world("nccl" if device == "cuda" else "gloo", folder, rank, ranks) as group:
        solver = solver_of(phy2log, ranks, allreduce_group=group)

        def route():
            solved = solver.solve(ids)
            return dispatch_probability(ids, solved) if len(ids) else ids  # as SGLang's idle ranks

        # A compiler drops a collective whose result is unused, so an idle rank stays eager.
        compiled = torch.compile(route, fullgraph=True, backend="aot_eager") if len(ids) else route
        route()
        if device == "cuda":
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                captured = route()
        for case, ids_by_rank in batches:
            solver_of(phy2log.copy_(torch.tensor(case.phy2log)), ranks, allreduce_group=group)
            ids.copy_(ids_by_rank[rank])
            expected = expected_routes(case, ids_by_rank)[rank].slots
            assert torch.equal(route().cpu(), expected)
            assert torch.equal(compiled().cpu(), expected)
            if device == "cuda":
                graph.replay()
                assert torch.equal(captured.cpu(), expected)
        if device == "cuda":
            graph.reset()  # NCCL cannot shut down while a graph holds its work
        dist.barrier()


@pytest.mark.parametrize("ranks", [2, 4])
def test_processes_follow_a_rebalance(device, tmp_path, ranks):
    mp.spawn(run_rank, args=(ranks, tmp_path, device), nprocs=ranks)


def test_the_plug_in_captures_no_exchange(cuda):
    group, ids = Mock(world_size=2, rank_in_group=1), torch.zeros(9000, 8, device=cuda).int()
    ours = solver_of(torch.tensor([0, 1, 0, 2], device=cuda), 2, ep_group=group)
    ours.balancer.lookup(ids)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        solved = plugin._solve(None, SimpleNamespace(lplb_ext_solver=ours), ids)
        slots = dispatch_probability(ids, solved)
    group.all_gather_into_tensor.assert_not_called()
    for load, slot in ([1, 9, 0], 2), ([1, 0, 9], 0):
        ours.balancer.expect(load)
        graph.replay()
        assert slots.unique().tolist() == [slot]
