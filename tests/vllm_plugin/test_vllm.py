"""The plug-in in the installed vLLM, which `make test-vllm` puts in an environment of its own."""

import importlib.util
import logging
import re
import shlex
from unittest.mock import Mock, patch

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp

from lplb_ext import rebalance_experts
from lplb_ext.integrations import vllm as plugin
from tests.judge.flow import best_integer_peak
from tests.judge.loads import Case
from tests.processes import ROOT, output_of
from tests.vllm_plugin import worker
from tests.vllm_plugin.worker import EXPERTS, HIDDEN, TOP_K

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="see make test-vllm")


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    for name, value in {**worker.ENVIRONMENT, "LPLB_VLLM": "1"}.items():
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


def assert_balanced(phy2log, ids, slots, replicas):
    """Each run of `replicas` ranks has the same tokens."""
    assert torch.equal(phy2log[slots].masked_fill(slots < 0, -1), ids.long())
    everyone, ranks = gathered(slots), dist.get_world_size()
    assert all(torch.equal(s, everyone[r // replicas * replicas]) for r, s in enumerate(everyone))
    picks = torch.cat(everyone[::replicas])
    picks = picks[picks >= 0]
    case = Case(phy2log.numpy(), ranks, phy2log[picks].bincount(minlength=EXPERTS).numpy())
    assert picks.bincount(minlength=len(phy2log)).view(ranks, -1).sum(1).max() == best_integer_peak(
        case
    )


def check_routes(config, replicas):
    for naive in False, True:
        model, state = worker.load(config, naive)
        same = dist.get_world_size() if naive else replicas
        batch = dist.get_rank() // same
        ids, slots = select(model.moe_layers[1], batch, 50 + 20 * batch)
        assert_balanced(placement_of(state)[1], ids, slots, same)


def check_idle_ranks(config, replicas):
    model, state = worker.load(config)
    router, is_idle = model.moe_layers[0].router, dist.get_rank() >= replicas
    for rows in 0, 3:  # a dummy run has rows, with ids of -1
        ids = torch.full((rows, TOP_K), -1) if is_idle else torch.tensor([[0, 1], [0, 2]] * 9)
        assert_balanced(placement_of(state)[0], ids, router._apply_eplb_mapping(ids), replicas)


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


def check_a_rebalance(config, replicas):
    model, state = worker.load(config)
    layer, old = model.moe_layers[0], placement_of(state).clone()
    own = old[0].view(dist.get_world_size(), -1)[dist.get_rank()]
    for weight in model.expert_weights[0]:
        weight.copy_(own[:, None].expand(weight.shape))
    state.prepare_forward(config.model_config, 200)
    state.expert_rearrangement_step = 99
    ids, _ = select(layer, dist.get_rank() // replicas, 200, favourite=7)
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
    assert_balanced(new[0], *select(layer, dist.get_rank() // replicas, 60, 7), replicas)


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
    model_state._commit_eplb_maps_for_layer(new[0], 0)
    for layer, phy2log in zip(model.moe_layers, (new[0], old[1]), strict=True):
        assert_balanced(phy2log, *select(layer, dist.get_rank() // replicas, 60, 7), replicas)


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
    for name in "enable_dbo", "enable_elastic_ep", "enable_fault_tolerance":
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
