"""The plug-in in the installed vLLM, which `make test-vllm` puts in an environment of its own."""

import importlib.util
import logging
import os
import re
import shlex
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import Mock, patch

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp

from lplb_ext import rebalance_experts
from lplb_ext.integrations import serving
from lplb_ext.integrations import vllm as plugin
from tests.judge.flow import best_integer_peak
from tests.judge.loads import Case
from tests.processes import ROOT, output_of
from tests.vllm_plugin import worker
from tests.vllm_plugin.worker import EXPERTS, HIDDEN, TOP_K

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="see make test-vllm")


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    for name, value in {**worker.ENVIRONMENT, "LPLB_VLLM": "1", "LPLB_VLLM_TILE": "1"}.items():
        monkeypatch.setenv(name, value)


def gathered(tensor):
    parts = [None] * dist.get_world_size()
    dist.all_gather_object(parts, tensor)
    return parts


def select(layer, seed, tokens, favourite=0):
    """The ids and the slots, through the layer's own router."""
    random = torch.Generator().manual_seed(seed)
    logits = torch.randn(tokens, EXPERTS, generator=random)
    logits[:, favourite] += 1.5
    seen = []
    layer.router.set_capture_fn(seen.append)
    slots = layer.router.select_experts(torch.zeros(tokens, HIDDEN), logits)[1]
    return seen[0], slots


def placement_of(state):
    (model_state,) = state.model_states.values()
    return model_state.physical_to_logical_map


def peaks(phy2log, ids, slots, replicas):
    """The busiest rank's picks, and the least possible. Runs of `replicas` ranks share a batch."""
    assert torch.equal(phy2log[slots].masked_fill(slots < 0, -1), ids.long())
    everyone, ranks = gathered(slots), dist.get_world_size()
    assert all(torch.equal(s, everyone[r // replicas * replicas]) for r, s in enumerate(everyone))
    picks = torch.cat(everyone[::replicas])
    picks = picks[picks >= 0]
    case = Case(phy2log.numpy(), ranks, phy2log[picks].bincount(minlength=EXPERTS).numpy())
    by_rank = picks.bincount(minlength=len(phy2log)).view(ranks, -1).sum(1)
    return by_rank.max().item(), best_integer_peak(case)


def assert_nearly_balanced(phy2log, ids, slots, replicas):
    peak, least = peaks(phy2log, ids, slots, replicas)
    assert peak <= 1.05 * least


@contextmanager
def step(config, tokens, mode="NONE"):
    """A forward pass, for which vLLM's ranks agree on their tokens. Gives a spy on exchanges."""
    from vllm.config import CUDAGraphMode
    from vllm.distributed.parallel_state import get_ep_group
    from vllm.forward_context import set_forward_context

    group = get_ep_group()
    with (
        patch.object(config.parallel_config, "disable_nccl_for_dp_synchronization", True),
        set_forward_context(None, config, tokens, cudagraph_runtime_mode=CUDAGraphMode[mode]),
        patch.object(
            type(group), "all_gather", autospec=True, side_effect=type(group).all_gather
        ) as all_gather,
        patch.object(serving, "DEEPSEEK_V3_EXPERT", HIDDEN * HIDDEN),  # so that ours count as large
    ):
        yield all_gather


def check_which_steps_plan_exactly(config, replicas):
    """The first batch is large and the others are small, so no rank could decide by its own."""
    ranks, tensor_parallel = dist.get_world_size(), config.parallel_config.tensor_parallel_size
    for naive, mode, largest, micro_batches, pays in [
        (False, "NONE", 2048 * ranks, False, True),
        (False, "NONE", 100, False, False),
        (False, "PIECEWISE", 2048 * ranks, False, False),
        (False, "NONE", 2048 * ranks, True, False),
        (True, "NONE", 2048 * ranks, False, False),
    ]:
        with patch.object(config.parallel_config, "enable_dbo", micro_batches):
            model, state = worker.load(config, naive)
        same = ranks if naive else replicas
        tokens = largest if naive or dist.get_rank() < tensor_parallel else 8
        with step(config, tokens, mode) as all_gather:
            rows = tokens if same > 1 else tokens // tensor_parallel
            ids, slots = select(model.moe_layers[1], dist.get_rank() // same, rows)
        is_exact = pays and same == 1
        assert all_gather.call_count == is_exact
        peak, least = peaks(placement_of(state)[1], ids, slots, same)
        assert peak == least or not is_exact


def check_idle_ranks(config, replicas):
    model, state = worker.load(config)
    router = model.moe_layers[0].router
    is_idle = dist.get_rank() >= config.parallel_config.tensor_parallel_size
    for rows in 1, 3:  # a dummy run has rows, with ids of -1
        busy = torch.tensor([[0, 1], [0, 2]] * 5000)
        ids = torch.full((rows, TOP_K), -1) if is_idle else busy
        with step(config, len(ids)):
            slots = router._apply_eplb_mapping(ids)
        peak, least = peaks(placement_of(state)[0], ids, slots, replicas)
        assert peak == least or replicas > 1


def check_a_router_that_differs_in_one_pick(config, replicas):
    """Ranks with the same tokens each compute their own slots, and their results are summed."""
    if replicas == 1:
        return
    model, _ = worker.load(config)
    router = model.moe_layers[0].router
    for seed in range(20):
        ids = torch.tensor(np.random.default_rng(seed).integers(3, size=(5000, TOP_K)))
        ids[0, 0] = dist.get_rank() % replicas
        with step(config, len(ids)):
            everyone = gathered(router._apply_eplb_mapping(ids)[1:])
        assert torch.equal(everyone[0], everyone[1])


def check_the_tile(config, replicas):
    for text, backend, tile in (
        ("", "DeepGemmExperts", 128),
        ("", "MarlinExperts", 64),
        ("7", "", 7),
    ):
        with (
            patch.dict(os.environ, LPLB_VLLM_TILE=text),
            patch.object(plugin, "_backend", return_value=backend),
        ):
            plugin.register()
            model, _ = worker.load(config)
        assert model.lplb_ext_routes[0].balancer.tile == tile
    plugin.register()
    assert "Experts" in plugin._backend(model.moe_layers[0])


def check_statistics(config, replicas):
    model, state = worker.load(config)
    (model_state,) = state.model_states.values()
    state.prepare_forward(config.model_config, 30)
    _, slots = select(model.moe_layers[1], dist.get_rank() // replicas, 40)
    assert slots.min() >= 0  # padding that has ids still gets slots
    expected = slots[:30].flatten().bincount(minlength=model.num_physical_experts)
    assert model_state.expert_load_pass.tolist() == [[0] * len(expected), expected.tolist()]
    state.step(is_dummy=True)  # it also stops the recording, this far from a rebalance
    select(model.moe_layers[1], 0, 40)
    assert not model_state.expert_load_pass.any()


def check_statistics_of_an_exact_step(config, replicas):
    model, state = worker.load(config)
    (model_state,) = state.model_states.values()
    state.prepare_forward(config.model_config, 4000)
    with step(config, 5000) as all_gather:
        _, slots = select(model.moe_layers[0], dist.get_rank() // replicas, 5000)
    assert all_gather.call_count == (replicas == 1)
    expected = slots[:4000].flatten().bincount(minlength=model.num_physical_experts)
    assert model_state.expert_load_pass[0].tolist() == expected.tolist()


def check_micro_batches(config, replicas):
    """Each runs on a thread of its own, and has its own number of real rows."""
    from vllm.v1.worker import ubatching

    with patch.object(config.parallel_config, "enable_dbo", True):
        model, state = worker.load(config)
    (model_state,) = state.model_states.values()
    halves = [SimpleNamespace(token_slice=slice(first, first + 20)) for first in (0, 20)]
    state.prepare_forward(config.model_config, 25, halves)
    ids = torch.arange(20 * TOP_K).view(20, TOP_K) % EXPERTS

    def route(micro_batch):
        with patch.dict(ubatching._THREAD_ID_TO_CONTEXT, {threading.get_ident(): micro_batch}):
            return model.moe_layers[0].router._apply_eplb_mapping(ids)

    first, second = (ThreadPoolExecutor().submit(route, index).result() for index in (0, 1))
    assert torch.equal(placement_of(state)[0, first], ids)
    expected = (
        torch.cat([first, second[:5]]).flatten().bincount(minlength=model.num_physical_experts)
    )
    assert model_state.expert_load_pass[0].tolist() == expected.tolist()


def check_a_rebalance(config, replicas):
    model, state = worker.load(config)
    layer, old = model.moe_layers[0], placement_of(state).clone()
    own = old[0].view(dist.get_world_size(), -1)[dist.get_rank()]
    for weight in model.expert_weights[0]:
        weight.copy_(own[:, None].expand(weight.shape))
    state.prepare_forward(config.model_config, 4000)
    state.expert_rearrangement_step = 99
    ids, _ = select(layer, dist.get_rank() // replicas, 4000, favourite=7)
    counts = torch.cat(gathered(ids)).flatten().bincount(minlength=EXPERTS)
    # A CPU has neither events nor streams.
    with (
        patch("torch.Event", lambda **_: Mock(elapsed_time=lambda _: 0)),
        patch("torch.accelerator.current_stream"),
    ):
        state.step()
    new, ranks = placement_of(state), dist.get_world_size()
    expected = rebalance_experts(counts[None], old.shape[1], 1, 1, ranks, previous=old[:1])[0]
    assert torch.equal(new, torch.cat([expected, old[1:]]))
    assert 0 < (new != old).sum() <= 4
    held = torch.cat(gathered(model.expert_weights[0][0][:, 0]))
    assert held.tolist() == new[0].tolist()
    assert_nearly_balanced(
        new[0], *select(layer, 9 + dist.get_rank() // replicas, 4000, 7), replicas
    )


def check_an_asynchronous_rebalance(config, replicas):
    """Its two parts that need no GPU: the planner's process, and the commit of one layer."""
    from vllm.distributed.eplb.policy import EplbStats
    from vllm.distributed.eplb.policy_process import EplbPolicyProcess

    model, state = worker.load(config)
    (model_state,) = state.model_states.values()
    old, load = placement_of(state).clone(), (torch.arange(EXPERTS) ** 3).repeat(2, 1)
    sizes = old.shape[1], 1, 1, dist.get_world_size()
    new = rebalance_experts(load, *sizes, previous=old)[0]
    if dist.get_rank() == 0 and dist.get_world_size() == 2:
        planner = EplbPolicyProcess(state.policy, timeout=300)
        assert torch.equal(planner.rebalance_experts(EplbStats(load, *sizes), old), new)
        planner.close()
    model_state.last_expert_load = load
    model_state._commit_eplb_maps_for_layer(new[0], 0)
    ids = torch.arange(EXPERTS).repeat_interleave(10 * load[0])
    ids = ids[torch.randperm(len(ids), generator=torch.Generator().manual_seed(0))].view(-1, TOP_K)
    moved, unmoved = (layer.router._apply_eplb_mapping(ids) for layer in model.moe_layers)
    assert_nearly_balanced(new[0], ids, moved, replicas)
    assert torch.equal(old[1, unmoved], ids)


def assert_steps_aside(config, cause, **options):
    from vllm.distributed.eplb.policy import DefaultEplbPolicy

    plugin.warn_once.cache_clear()
    with patch.object(logging.getLogger("lplb_ext"), "handle") as handle:
        for _ in range(2):
            model, state = worker.load(config, **options)
    (warning,) = handle.call_args_list
    assert cause in warning.args[0].getMessage()
    assert type(state.policy) is DefaultEplbPolicy
    assert "_apply_eplb_mapping" not in vars(model.moe_layers[0].router)


def check_what_is_not_supported(config, replicas):
    from vllm.model_executor.layers.fused_moe.router import base_router

    parallel = config.parallel_config
    parallel.elastic_ep_max_dp_size = parallel.data_parallel_size
    for name in "enable_elastic_ep", "enable_fault_tolerance":
        with patch.object(parallel, name, True):
            assert_steps_aside(config, "--" + name.replace("_", "-"))
    assert_steps_aside(config, "--pipeline-parallel-size", layers_elsewhere=2)
    with patch.object(base_router, "eplb_map_to_physical_and_record", lambda topk_ids: None):
        assert_steps_aside(config, "does not fit this vLLM")


def run_checks(rank, folder, tensor_parallel, data_parallel, replicas):
    with worker.groups(folder, rank, tensor_parallel, data_parallel) as config:
        parallel = config.parallel_config
        parallel.eplb_config.num_redundant_experts = dist.get_world_size()
        for check in [value for name, value in globals().items() if name.startswith("check_")]:
            check(config, replicas)
        dist.barrier()
        dist.destroy_process_group()


@pytest.mark.parametrize(
    "sizes",
    [(1, 2, 1), (2, 1, 2), (2, 2, 1), (2, 2, 2)],
    ids=["data", "tensor", "sequence", "data and tensor"],
)
def test_workers(tmp_path, sizes):
    worker.write_model(tmp_path, "mixtral" if sizes[2] > 1 else "qwen3_moe")
    mp.spawn(run_checks, args=(tmp_path, *sizes), nprocs=sizes[0] * sizes[1])


@pytest.mark.parametrize(("switch", "hooked"), [("", False), ("off", False), ("1", True)])
def test_only_the_switch_hooks_it(monkeypatch, switch, hooked):
    monkeypatch.setenv("LPLB_VLLM", switch)
    program = """
from vllm.plugins import load_general_plugins
load_general_plugins()
from vllm.distributed.eplb.eplb_state import EplbState
print(hasattr(EplbState.add_model, "lplb_ext_original"))
"""
    assert output_of("-c", program).split()[-1] == str(hooked)


def test_another_add_model_is_left_alone(monkeypatch, caplog):
    from vllm.distributed.eplb.eplb_state import EplbState

    monkeypatch.setattr(EplbState, "add_model", changed := lambda self, model: None)
    plugin.register()
    assert EplbState.add_model is changed
    assert caplog.text.count("does not fit this vLLM") == 1


def test_the_command_in_the_docs_is_parsed():
    from vllm.engine.arg_utils import EngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    page = (ROOT / "docs/vllm.md").read_text().replace("\\\n", " ")
    flags = shlex.split(re.search(r"vllm serve \S+ (.*)", page)[1])
    found = EngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args(flags)
    assert (found.enable_eplb, found.eplb_config.num_redundant_experts) == (True, 16)


def test_the_policy_lets_copies_cross_only_where_groups_stay_in_nodes():
    from vllm.distributed.eplb.policy import EplbStats

    load = torch.tensor(np.arange(16)[None] ** 2)
    for groups, crossing in (4, 2), (1, 0), (0, 0):
        expected = rebalance_experts(load, 24, groups or None, 2, 4, max_crossing=crossing)[0]
        assert torch.equal(
            plugin.Policy(2).rebalance_experts(EplbStats(load, 24, groups, 2, 4)), expected
        )
