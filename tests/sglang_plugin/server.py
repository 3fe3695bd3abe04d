"""SGLang's real modules, with stand-ins for what only a running server has."""

import ast
import importlib
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest.mock import MagicMock, patch

import pytest
import torch

ROUTER = "sglang.srt.layers.moe.topk"


def srt(name):
    return importlib.import_module(f"sglang.srt.{name}")


def load_plugins():
    pytest.importorskip("sglang")
    srt("plugins").load_plugins()


@contextmanager
def arguments(
    algorithm="lp",
    device="cpu",
    elastic=None,
    use_ray=False,
    weight_cache="off",
    backend="auto",
    prefill_graphs=None,
):
    """Publishes the arguments that the plug-in reads. launch.py uses the real class of them."""
    moe = SimpleNamespace(
        ep_dispatch_algorithm=algorithm, elastic_ep_backend=elastic, moe_runner_backend=backend
    )
    prefill = srt("model_executor.cuda_graph_config").PhaseConfig(
        backend="disabled" if prefill_graphs is None else "breakable", bs=prefill_graphs
    )
    graph = SimpleNamespace(cuda_graph_config=SimpleNamespace(prefill=prefill))
    bags = {
        "exec": SimpleNamespace(moe=moe, graph=graph),
        "device": SimpleNamespace(device=device, use_ray=use_ray),
        "model": SimpleNamespace(weight_cache_mode=weight_cache),
    }
    with patch.object(srt("runtime_context").get_context(), "_config_bags", bags):
        yield


@contextmanager
def batch(tokens, ranks, is_prefill=True):
    """Publishes what a rank has learnt from the schedulers, as a ForwardBatch does."""
    dp_attention = srt("layers.dp_attention")
    dp_attention.set_dp_buffer_len(0, 0, False, tokens)
    dp_attention.set_is_extend_in_batch(is_prefill)
    parallel = SimpleNamespace(attn_dp_size=ranks, tp_size=ranks)
    try:
        with patch.object(srt("runtime_context"), "get_parallel", lambda: parallel):
            yield
    finally:
        dp_attention.set_is_extend_in_batch(False)


def coordinator(backend, size):
    off = dict.fromkeys(
        [
            "pynccl",
            "mscclpp",
            "custom_allreduce",
            "torch_symm_mem_all_reduce",
            "hpu_communicator",
            "xpu_communicator",
        ],
        False,
    )
    return srt("distributed.parallel_state").GroupCoordinator(
        [list(range(size))], 0, backend, **{f"use_{name}": value for name, value in off.items()}
    )


def install_solvers(phy2log, experts, ranks, **groups):
    """As a server does at its start, and after each rebalance."""
    module = srt("eplb.lplb_solver")
    module.clear_global_lplb_solvers()
    for layer, row in enumerate(phy2log):
        log2phy = torch.zeros(experts, 1, dtype=torch.int64, device=row.device)  # cut down
        solver = module.LPLBSolver(phy2log=row, log2phy=log2phy, num_gpus=ranks, **groups)
        module.set_global_lplb_solver(layer, solver)


def dispatch_info():
    return srt("eplb.expert_location_dispatch").ExpertLocationDispatchInfo(
        "lp", None, None, None, 0
    )


def route(topk_ids, layer=0):
    """An idle rank solves, but does not dispatch."""
    module = srt("eplb.expert_location_dispatch")
    solved = module.solve_lplb_prob(topk_ids, dispatch_info(), layer)
    return (
        module.topk_ids_logical_to_physical(topk_ids, dispatch_info(), solved)
        if len(topk_ids)
        else topk_ids
    )


def router():
    """SGLang's own `_post_process_topk_ids`, without its module, which imports every model."""
    path = Path(srt("plugins").__file__).parents[1] / "layers/moe/topk.py"
    name = "_post_process_topk_ids"
    (function,) = (n for n in ast.parse(path.read_text()).body if getattr(n, "name", "") == name)
    used = {node.id for node in ast.walk(function) if isinstance(node, ast.Name)}
    module = ModuleType(ROUTER)
    vars(module).update(
        dict.fromkeys((flag for flag in used if flag.startswith(("_is_", "_use_"))), False),
        **{k: v for k, v in vars(srt("eplb.expert_location_dispatch")).items() if k in used},
        _is_cuda=True,
        TopKConfig=None,
        has_per_rank_fused_shared_slots=lambda _: False,
        capture_routed_experts_if_allowed=MagicMock(),
        _mask_topk_ids_padded_region=MagicMock(),
    )
    exec(compile(ast.Module([function], []), path, "exec"), vars(module))
    return module
