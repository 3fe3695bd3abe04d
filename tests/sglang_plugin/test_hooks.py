"""Through SGLang's plug-in loader."""

import logging
import sys
from collections import defaultdict
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
import torch.multiprocessing as mp

import lplb_ext
from lplb_ext.integrations.sglang import plugin
from tests.balance.checks import assert_routes_exactly, random_case
from tests.judge.loads import deal
from tests.processes import world
from tests.sglang_plugin import server
from tests.sglang_plugin.server import srt

CASE = random_case(3, 6, 12, picks=24000, seed=1)
IDS = [ids.reshape(-1, 8) for ids in deal(CASE, 0, [16000, 0, 8000])]  # rank 1 is idle


@pytest.fixture(autouse=True)
def _plugins(monkeypatch):
    monkeypatch.setenv("LPLB_SGLANG_TILE", "1")
    monkeypatch.setattr(plugin._recent, "load", None)
    server.load_plugins()


@pytest.fixture
def registered(monkeypatch):
    """What another call of the entry point registers."""
    hooks = defaultdict(list)
    monkeypatch.setattr(srt("plugins.hook_registry").HookRegistry, "_hooks", hooks)
    return hooks


def run_rank(rank, folder):
    server.load_plugins()
    with world("gloo", folder, rank, 3) as raw_group, server.arguments():
        ep_group = server.coordinator("gloo", 3)
        routed = []
        for groups in {"ep_group": ep_group}, {"ep_group": object(), "allreduce_group": raw_group}:
            server.install_solvers(torch.tensor(CASE.phy2log)[None], 12, 3, **groups)
            with server.batch([len(ids) for ids in IDS], 3):
                routed.append(server.route(torch.tensor(IDS[rank])))
        assert torch.equal(*routed)
        np.save(folder / f"{rank}.npy", routed[0])
        torch.distributed.barrier()


LARGE = [3000, 0, 1000]


@pytest.mark.parametrize(
    ("tokens", "is_prefill", "graphs", "is_exact"),
    [
        (LARGE, True, None, True),
        (LARGE, True, [], True),
        (LARGE, True, [8, 2048], True),
        (LARGE, True, [8, 3000], False),
        ([900, 0, 600], True, None, False),
        (LARGE, False, None, False),
        ([9000], True, None, False),
        (None, True, None, False),
    ],
    ids=[
        "prefill",
        "no sizes",
        "past the graphs",
        "in a graph",
        "small",
        "decode",
        "own only",
        "two batches",
    ],
)
def test_which_batches_exchange_their_counts(device, tokens, is_prefill, graphs, is_exact):
    """With --enable-dp-lm-head a rank knows only its own tokens, and may be the only eager one."""
    group = Mock(world_size=1, rank_in_group=0)
    group.all_gather_into_tensor.side_effect = lambda out, own: out.copy_(own.view(out.shape))
    phy2log = torch.tensor(CASE.phy2log, device=device)
    with server.arguments(device=device, prefill_graphs=graphs):
        server.install_solvers(phy2log[None], 12, 3, ep_group=group)
        for ids in IDS:  # the same choice, however many rows this rank has
            group.reset_mock()
            with server.batch(tokens, 3, is_prefill):
                slots = server.route(torch.tensor(ids, device=device))
            assert group.all_gather_into_tensor.call_count == is_exact
            assert phy2log[slots].tolist() == ids.tolist()


@pytest.mark.usefixtures("fresh_compiler")
def test_a_compiled_graph_holds_no_exchange():
    group, ids = Mock(world_size=1, rank_in_group=0), torch.tensor(IDS[0])
    with server.arguments(), server.batch(LARGE, 3):
        server.install_solvers(torch.tensor(CASE.phy2log)[None], 12, 3, ep_group=group)
        solver = srt("eplb.lplb_solver").get_global_lplb_solver(0)

        @torch.compile(fullgraph=True, backend="aot_eager")
        def route(ids):
            return lplb_ext.sglang.dispatch_probability(ids, plugin._solve(None, solver, ids))

        assert CASE.phy2log[route(ids)].tolist() == ids.tolist()
    group.all_gather_into_tensor.assert_not_called()


@pytest.mark.parametrize(
    ("text", "backend", "tile"),
    [("", "auto", 128), ("", "deep_gemm", 128), ("", "triton", 64), ("32", "triton", 32)],
)
def test_the_tile_comes_from_the_backend(monkeypatch, text, backend, tile):
    monkeypatch.setenv("LPLB_SGLANG_TILE", text)
    srt("layers.moe.utils").MoeRunnerBackend(backend)  # it is one of SGLang's
    with server.arguments(backend=backend):
        server.install_solvers(torch.tensor([[0, 1, 0, 2]]), 3, 2)
    assert srt("eplb.lplb_solver").get_global_lplb_solver(0).lplb_ext_solver.balancer.tile == tile


def test_each_layer_expects_the_load_of_the_last_rebalance(device, monkeypatch):
    metadata = object.__new__(srt("eplb.expert_location").ExpertLocationMetadata)
    metadata.physical_to_logical_map = phy2log = torch.tensor([[0, 1, 0, 2]] * 3, device=device)
    resources = srt("runtime_context").get_resources()
    monkeypatch.setattr(resources, "expert_location_metadata", metadata)
    ids = torch.zeros(64, 1, dtype=torch.int32, device=device)
    with server.arguments(device=device):
        rebalance(torch.tensor([[1, 9, 0], [1, 0, 9], [0, 0, 0]], device=device), 4, 2)
        server.install_solvers(phy2log, 3, 2)
        used = [server.route(ids, layer).unique().tolist() for layer in range(3)]
    assert used == [[2], [0], [0, 2]]


def test_three_processes_route_exactly(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("SGLANG_USE_CPU_ENGINE", "1")
    mp.spawn(run_rank, args=(tmp_path,), nprocs=3)
    slots = np.concatenate([np.load(tmp_path / f"{rank}.npy") for rank in range(3)])
    np.testing.assert_array_equal(slots, assert_routes_exactly(CASE, "cpu", IDS))


def test_a_captured_graph_follows_a_rebalance(cuda, tmp_path):
    with world("nccl", tmp_path, 0, 1), server.arguments(device=cuda):
        ep_group = server.coordinator("nccl", 1)
        phy2log = torch.tensor([[0, 1, 2, 3, 0, 0]] * 2, device=cuda)
        server.install_solvers(phy2log, 4, 2, ep_group=ep_group)
        ids = torch.ones(500, 2, dtype=torch.int32, device=cuda)
        assert server.route(ids, 1).unique().tolist() == [1]
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            slots = server.route(ids, 1)

        phy2log.copy_(rebalance(torch.tensor([[9, 1, 1, 1], [1, 9, 1, 1]], device=cuda), 6, 3)[0])
        server.install_solvers(phy2log, 4, 2, ep_group=ep_group)
        graph.replay()
        assert phy2log[1, slots].unique().tolist() == [1]
        assert torch.equal(slots, server.route(ids, 1))


def test_old_solvers_follow_a_rebalance_but_not_a_change_of_size(device):
    phy2log = torch.tensor([[0, 1, 2, 3, 0, 0]] * 2, device=device)
    ids = torch.ones(4, 1, dtype=torch.int32, device=device)
    with server.arguments(device=device), server.batch([4096], 1):
        server.install_solvers(phy2log, 4, 2)
        old = [srt("eplb.lplb_solver").get_global_lplb_solver(layer) for layer in range(2)]
        phy2log[1, 5] = 1
        server.install_solvers(phy2log, 4, 2)
        server.install_solvers(phy2log[:, :4], 4, 1)
        assert server.route(ids, 1).flatten().tolist() == [1] * 4
        slots = [lplb_ext.sglang.dispatch_probability(ids, solver.solve(ids)) for solver in old]
    assert [s.flatten().tolist() for s in slots] == [[1, 1, 1, 1], [1, 1, 5, 5]]


def test_padding_rows_are_not_counted(device, monkeypatch, registered):
    router = server.router()
    monkeypatch.setitem(sys.modules, server.ROUTER, router)
    monkeypatch.setitem(sys.modules, "sglang.srt.layers.moe", SimpleNamespace(topk=router))
    monkeypatch.setattr(srt("plugins.hook_registry").HookRegistry, "_patched", set())
    plugin._hook_padding.cache_clear()
    # Counted, the padding would fill rank 0 and push all real picks to rank 1.
    ids = torch.tensor([[0, 3]] * 2 + [[1, 3]] * 6, dtype=torch.int32, device=device)
    config = SimpleNamespace(
        num_shared_topk_slots=1, top_k=2, fused_shared_experts_scaling_factor=None
    )
    with server.arguments(device=device), server.batch([4096], 1):
        server.install_solvers(torch.tensor([[0, 1, 0, 2]], device=device), 3, 2)
        slots, *_ = router._post_process_topk_ids(
            ids,
            None,
            config,
            None,
            0,
            num_token_non_padded=torch.tensor(2, dtype=torch.int32, device=device),
            expert_location_dispatch_info=server.dispatch_info(),
        )
        assert slots[:, 0].tolist() == [0, 2] + [-1] * 6
        assert server.route(ids[:, :1]).flatten().tolist() == [2, 2] + [1] * 6


def rebalance(weight, slots, slots_a_rank):
    module = srt("eplb.eplb_algorithms")
    return module.rebalance_experts(
        weight[None], slots, slots_a_rank, None, 1, module.EplbAlgorithm.deepseek
    )


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"algorithm": "static"},
        {"algorithm": None},
        {"device": "npu"},
        {"elastic": "mooncake"},
        {"use_ray": True},
        {"weight_cache": "daemon"},
    ],
    ids=str,
)
def test_whose_placement_runs(settings):
    weight = torch.arange(1, 33).view(2, 16) ** 2
    ours = lplb_ext.rebalance_experts(weight, 24, None, 1, 4)
    theirs = srt("eplb.eplb_algorithms.deepseek").rebalance_experts.__wrapped__(
        weight, 24, None, 1, 4, False
    )
    assert not torch.equal(ours[0], theirs[0])
    with server.arguments(**settings):
        assert all(map(torch.equal, rebalance(weight, 24, 6), theirs if settings else ours))


def test_a_rebalance_stays_near_the_placement_in_use(monkeypatch):
    weight = torch.arange(1, 33).view(2, 16) ** 2
    in_use = lplb_ext.rebalance_experts(weight, 24, None, 1, 4)[0].flip(1)
    metadata = object.__new__(srt("eplb.expert_location").ExpertLocationMetadata)
    metadata.physical_to_logical_map = in_use
    monkeypatch.setattr(
        srt("runtime_context").get_resources(), "expert_location_metadata", metadata
    )
    with server.arguments():
        assert torch.equal(rebalance(weight, 24, 6)[0], in_use)
        assert rebalance(weight, 20, 5)[0].shape == (2, 20)


@pytest.mark.parametrize(("algorithm", "accelerator"), [("static", "cpu"), ("lp", "meta")])
def test_otherwise_sglangs_solver_runs(algorithm, accelerator):
    with server.arguments(algorithm), pytest.raises(ValueError, match="LPLBSolver requires"):
        server.install_solvers(torch.zeros(1, 3, dtype=torch.int64, device=accelerator), 1, 2)


def test_elastic_ranks_get_sglangs_solver_and_one_warning(caplog):
    plugin.warn_once.cache_clear()
    for _ in range(2):
        with server.arguments(elastic="nixl"), pytest.raises(ValueError, match="LPLBSolver req"):
            server.install_solvers(torch.zeros(1, 3, dtype=torch.int64), 1, 2)
    assert caplog.text.count("--elastic-ep-backend") == 1


def test_probabilities_go_to_sglangs_dispatch():
    from sglang.kernels.ops.lplb.cuda_solver import dispatch_probability

    with pytest.raises(AssertionError, match="random_vals must be shape"):
        dispatch_probability(torch.zeros(1, 1), torch.ones(2, 1), torch.ones(2, 1), torch.ones(3))
    with pytest.raises(TypeError, match="needs to be the result of"):
        lplb_ext.sglang.dispatch_probability(torch.zeros(1, 1), torch.ones(2, 1))


@pytest.mark.parametrize(
    ("variable", "value", "targets", "line"),
    [
        ("LPLB_SGLANG_BALANCER", "1", 5, "balancer on, placement on"),
        ("LPLB_SGLANG_BALANCER", "0", 1, "balancer off, placement on"),
        ("LPLB_SGLANG_PLACEMENT", "Off", 4, "balancer on, placement off"),
    ],
)
def test_each_part_has_a_switch(registered, monkeypatch, caplog, variable, value, targets, line):
    monkeypatch.setenv(variable, value)
    with caplog.at_level(logging.INFO):
        plugin.register()
    assert len(registered) == targets
    assert [message.split(": ")[-1] for message in caplog.messages] == [line]


@pytest.mark.parametrize("replacement", [None, lambda weight: None], ids=["gone", "changed"])
def test_another_version_is_left_alone(registered, monkeypatch, caplog, replacement):
    module = srt("eplb.eplb_algorithms.deepseek")
    monkeypatch.delattr(module, "rebalance_experts")
    if replacement:
        monkeypatch.setattr(module, "rebalance_experts", replacement, raising=False)
    plugin.register()
    assert not registered
    assert "changes nothing" in caplog.text
    assert "rebalance_experts" in caplog.text
