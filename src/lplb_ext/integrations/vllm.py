"""The entry point that vLLM's plug-in loader calls; see docs/vllm.md.

It hooks `EplbState.add_model`, which runs in each worker once a model is loaded. There every rank
decides alike, from the configuration, whether we take over. Each layer's balancer reads vLLM's own
table of the placement, so it follows every rebalance, also inside captured graphs.
"""

import functools
from collections.abc import Callable
from importlib import import_module
from typing import Any

from torch import Tensor

from lplb_ext.balance.balancer import Balancer
from lplb_ext.balance.checks import MAX_EXPERTS, MAX_RANKS
from lplb_ext.integrations.hooks import (
    check_parameters,
    int_from_environment,
    is_on,
    is_supported,
    logger,
    warn_once,
)
from lplb_ext.placement.rebalance import rebalance_experts

_STATE = "vllm.distributed.eplb.eplb_state"
_GROUPS = "vllm.distributed.parallel_state"
_ROUTER = "vllm.model_executor.layers.fused_moe.router.base_router"
_MISFIT = "lplb-ext does not fit this vLLM, and changes nothing"
# All that we call or replace. It is checked once a worker has imported the router, which is slow.
_SIGNATURES = {
    "vllm.distributed.eplb.policy:AbstractEplbPolicy.rebalance_experts": (
        "self stats old_global_expert_indices"
    ),
    "vllm.distributed.eplb.policy:EplbStats": (
        "global_expert_load_window num_replicas num_groups num_nodes num_gpus"
    ),
    f"{_GROUPS}:GroupCoordinator.all_gather": "self input_ dim",
    f"{_ROUTER}:BaseRouter._apply_eplb_mapping": "self topk_ids",
    f"{_ROUTER}:eplb_map_to_physical_and_record": (
        "topk_ids expert_load_view logical_to_physical_map logical_replica_count record_enabled "
        "num_unpadded_tokens"
    ),
}


def register() -> None:
    if not is_on("LPLB_VLLM", default=False):
        return
    tile = int_from_environment("LPLB_VLLM_TILE", 1)
    policy = Policy(int_from_environment("LPLB_VLLM_MAX_CROSSING", 0))
    try:
        check_parameters(
            f"{_STATE}:EplbState.add_model", ["self", "model", "model_config", "model_name"]
        )
    except Exception as error:  # an import can raise anything
        warn_once(f"{_MISFIT}: {error}")
        return
    state_class = import_module(_STATE).EplbState
    original = getattr(state_class.add_model, "lplb_ext_original", state_class.add_model)

    @functools.wraps(original)
    def add_model(state: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        original(state, model, *args, **kwargs)
        _take_over(state, model, tile, policy)

    add_model.lplb_ext_original = original  # type: ignore[attr-defined]
    state_class.add_model = add_model


class Policy:
    """vLLM pickles it, for the process in which it plans an asynchronous rebalance."""

    def __init__(self, max_crossing: int) -> None:
        self.max_crossing = max_crossing

    def rebalance_experts(
        self, stats: Any, old_global_expert_indices: Tensor | None = None
    ) -> Tensor:
        groups, nodes = stats.num_groups or 1, stats.num_nodes
        return rebalance_experts(
            stats.global_expert_load_window,
            *(stats.num_replicas, groups, nodes, stats.num_gpus),
            previous=old_global_expert_indices,
            max_crossing=0 if groups % nodes else self.max_crossing,
        )[0]


class _Route:
    """Stands in for one router's `_apply_eplb_mapping`."""

    def __init__(
        self, balancer: Balancer, group: Any, layer_state: Any, micro_batch: Callable[[], int]
    ) -> None:
        self.balancer, self.group = balancer, group
        self._state, self._micro_batch = layer_state, micro_batch
        # Its experts are our slots, so it counts the picks of each slot.
        self._slots = Balancer(range(balancer.num_slots), 1)

    def __call__(self, topk_ids: Tensor) -> Tensor:
        """As in vLLM, padding that has ids gets slots, and is only left out of the statistics."""
        balancer, state = self.balancer, self._state
        if self.group is None:  # all ranks have these very picks, and must give them the same slots
            slots: Tensor = balancer(topk_ids)
        else:
            own = balancer.count(topk_ids, checksum=True)
            counts = self.group.all_gather(own[None], dim=0)
            slots = balancer.dispatch(topk_ids, counts, self.group.rank_in_group, checksum=True)
        real = self._slots.count(slots, state.num_unpadded_tokens_tensors[self._micro_batch()])
        state.expert_load_view.addcmul_(real, state.should_record_tensor)
        return slots


def _take_over(state: Any, model: Any, tile: int, policy: Policy) -> None:
    routes = None
    try:
        for target, names in _SIGNATURES.items():
            check_parameters(target, names.split())
        if cause := _obstacle(state, model):
            warn_once(f"lplb-ext does not support {cause}, so vLLM's own code runs")
        else:
            routes = _routes(state, model, tile)
    except (ImportError, AttributeError, TypeError) as error:
        warn_once(f"{_MISFIT}: {error}")
    if routes is None:
        # A draft model shares the policy, and our placement is poor under vLLM's even split.
        if isinstance(state.policy, Policy):
            state.policy = state.create_policy()
        return
    for layer, route in zip(model.moe_layers, routes, strict=True):
        layer.router._apply_eplb_mapping = route
    if len(state.model_states) == 1:
        state.policy = policy
    # vLLM shows only its own loggers at this level.
    import_module("vllm.logger").init_logger(f"vllm.{logger.name}").info(
        "lplb-ext routes the picks of %d MoE layers, in tiles of %d", len(routes), tile
    )


def _obstacle(state: Any, model: Any) -> str | None:
    config, layers = state.parallel_config, model.moe_layers
    base_router = import_module(_ROUTER).BaseRouter
    causes = {
        "this kind of device": not is_supported(state.device.type),
        "--enable-elastic-ep": config.enable_elastic_ep,
        "--enable-fault-tolerance": config.enable_fault_tolerance,
        "micro-batches (--enable-dbo, --ubatch-size)": config.use_ubatching,
        "--prefill-context-parallel-size": config.prefill_context_parallel_size > 1,
        # DeepSeek sizes vLLM's tables for the layers of all stages, and lists only this stage's.
        "--pipeline-parallel-size with this model": len(layers) != model.num_moe_layers,
        f"more than {MAX_EXPERTS} slots or {MAX_RANKS} ranks": (
            model.num_physical_experts > MAX_EXPERTS
            or model.num_physical_experts > MAX_RANKS * model.num_local_physical_experts
        ),
        "MoE kernels that do their own routing": any(
            not isinstance(getattr(layer, "router", None), base_router) or layer.is_monolithic
            for layer in layers
        ),
    }
    return next((cause for cause, holds in causes.items() if holds), None)


def _routes(state: Any, model: Any, tile: int) -> list[_Route]:
    (model_state,) = (one for one in state.model_states.values() if one.model is model)
    ranks = model.num_physical_experts // model.num_local_physical_experts
    micro_batch = import_module(_ROUTER).dbo_current_ubatch_id
    routes = []
    for layer, phy2log in zip(model.moe_layers, model_state.physical_to_logical_map, strict=True):
        balancer = Balancer(
            phy2log, ranks, num_experts=model.num_logical_experts, tile=tile, shared_experts=False
        )
        balancer.phy2log = phy2log  # not a copy
        group = _ranks_with_own_tokens(layer, state.parallel_config)
        routes.append(_Route(balancer, group, layer.router.eplb_state, micro_batch))
    return routes


def _ranks_with_own_tokens(layer: Any, config: Any) -> Any:
    """None if the router of every rank sees all tokens."""
    parallel, groups = layer.moe_config.moe_parallel_config, import_module(_GROUPS)
    if not parallel.use_all2all_kernels or layer.do_naive_dispatch_combine:
        return None
    if config.tensor_parallel_size > 1 and not parallel.is_sequence_parallel:
        return groups.get_dp_group()  # the ranks of a TP group share theirs
    return groups.get_ep_group()
