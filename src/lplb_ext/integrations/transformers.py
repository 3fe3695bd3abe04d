"""Puts `ExpertParallel` behind the experts of a Hugging Face model; see docs/transformers.md.

A model's `ep_plan` names its modules of experts and their weights. Each such module keeps its place
and its code, and its weights move into a child. That child runs the module's own `forward` on the
rows that arrive, so every kind of expert and every `experts_implementation` works.
"""

import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lplb_ext._checks import check_int
from lplb_ext.balance.balancer import Balancer
from lplb_ext.balance.checks import MAX_SLOTS
from lplb_ext.integrations.hooks import logger, require
from lplb_ext.parallel.layer import ExpertParallel
from lplb_ext.placement.cluster import Cluster, check_spare_slots, checked_cluster
from lplb_ext.placement.fresh import place, place_in_order

_STYLE, _WEIGHT_STYLE = "ep_dispatch_experts", "grouped_gemm"
_CHILD = "balanced"


def balance(
    model: Any,
    *,
    redundant: int,
    group: "dist.ProcessGroup | None" = None,
    tile: int = 1,
    fill_empty: bool = False,
) -> Any:
    """Shares the experts of every MoE layer among the ranks, in place, and returns the model.

    Each rank gives the same whole model, and from then on runs its own batches, in step with the
    others. The balancers record, so `lplb_ext.training.rebalance` can follow the load.

    Args:
        model: A `PreTrainedModel`, loaded with no `distributed_config`.
        redundant: The spare slots of a layer, over all ranks.
        group: By default all processes, or this one alone if torch.distributed is not set up.
        tile: See `Balancer`.
        fill_empty: Whether the spare slots get their copies anew for each batch.
    """
    found = expert_modules(model)
    if any(hasattr(module, _CHILD) for module in found):
        raise ValueError("the model is balanced already")
    if getattr(model, "is_distributed_loading_by_transformers", False):
        raise ValueError("the model is sharded by a distributed_config, but needs to be whole")
    if any(weight.is_meta for weights in found.values() for weight in weights.values()):
        raise ValueError("the model's experts are on the meta device, but need to be loaded")
    check_int("redundant", redundant, int(fill_empty), MAX_SLOTS)
    group = group or (dist.group.WORLD if dist.is_initialized() else None)
    ranks = 1 if group is None else dist.get_world_size(group)

    balancers = []  # all of them first, so that an error leaves the model as it was
    for weights in found.values():
        weight = next(iter(weights.values()))
        check_spare_slots(len(weight), redundant, ranks, "redundant=")
        cluster = checked_cluster(len(weight), len(weight) + redundant, None, 1, ranks, False)
        phy2log = _first_placement(len(weight), cluster, fill_empty).to(weight.device)
        options: dict[str, Any] = {"tile": tile, "fill_empty": fill_empty, "exchange_group": group}
        # Some models give the id that follows their last expert to a pick that is to be skipped.
        balancers.append(Balancer(phy2log, ranks, shared_experts=False, **options))
    for (module, weights), balancer in zip(found.items(), balancers, strict=True):
        balancer.record()
        _install(module, weights, balancer)
        weights.clear()  # so that memory holds only one layer twice
    if ranks > 1 and hasattr(model, "generate"):  # a rank that is done must keep its experts going
        model.generate = functools.partial(model.generate, synced_gpus=True)
    logger.info("lplb-ext balances %d MoE layers on %d ranks", len(found), ranks)
    return model


def expert_modules(model: Any) -> dict[nn.Module, dict[str, Tensor]]:
    """In the model's order, each with its weights of (experts, ...) by their names in it."""
    _register()
    if not hasattr(model, "ep_plan"):
        raise TypeError(f"model is a {type(model).__name__}, but needs to be a PreTrainedModel")
    plan = model._expand_parallel_plan(model.ep_plan)
    found = {
        module: {
            name: weight
            for name, weight in module.named_parameters()
            if plan.get(f"{path}.{name}") == _WEIGHT_STYLE
        }
        for path, module in model.named_modules()
        if plan.get(path) == _STYLE
    }
    if not found:
        raise ValueError(
            f"{type(model).__name__} has no MoE layer: its ep_plan names no module of experts"
        )
    return found


def _first_placement(experts: int, cluster: Cluster, fill_empty: bool) -> Tensor:
    if fill_empty:
        return place_in_order(experts, cluster)
    return place(torch.ones(1, experts, device="cpu"), cluster)[0]


@functools.cache
def _register() -> Any:
    """Returns the style that installs an implementation."""
    library = require("transformers.distributed.expert_parallel", "transformers")

    class BalancedEP(library.EPImplementation):  # type: ignore[name-defined,misc]
        def __init__(self, experts: nn.Module, ep_mesh: object, tp_mesh: object) -> None:
            if not hasattr(experts, _CHILD):
                raise ValueError("load the model whole, and call lplb_ext.transformers.balance")
            self.layer = experts.get_submodule(_CHILD)  # its balancer has the group

        def __call__(
            self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
        ) -> Any:
            return self.layer(hidden_states, top_k_index, top_k_weights)

    library.EPImplementationInterface.register("lplb", BalancedEP)
    return library.ALL_PARALLEL_STYLES[_STYLE]


def _install(module: nn.Module, weights: Mapping[str, Tensor], balancer: Balancer) -> None:
    names = {name.replace(".", "__"): name for name in weights}  # a parameter's has no dot
    compute = functools.partial(_run_experts, module, type(module).forward, names)
    layer = ExpertParallel({ours: weights[name] for ours, name in names.items()}, compute, balancer)
    module.add_module(_CHILD, layer)
    for name in weights:
        owner, _, last = name.rpartition(".")
        delattr(module.get_submodule(owner), last)
    _register().install_forward(module, None, tp_mesh=None, ep_implementation="lplb")

    # A checkpoint has the keys and shapes of the unchanged model.
    keys = {f"{_CHILD}.weights.{ours}": name for ours, name in names.items()}
    module.register_state_dict_post_hook(functools.partial(_rename, keys))
    module.register_load_state_dict_pre_hook(
        functools.partial(_rename, {name: key for key, name in keys.items()})
    )


def _rename(
    keys: Mapping[str, str], module: nn.Module, state: dict[str, Any], prefix: str, *_: object
) -> None:
    for old, new in keys.items():
        if prefix + old in state:
            state[prefix + new] = state.pop(prefix + old)


def _run_experts(
    module: nn.Module,
    forward: Callable[..., Tensor],
    names: Mapping[str, str],
    x: Tensor,
    ends: Tensor,
    /,
    **weights: Tensor,
) -> Tensor:
    """Each row is a token that picks its slot alone, with a weight of 1."""
    twin = _with_weights(module, {names[name]: weight for name, weight in weights.items()})
    vars(twin)["num_experts"] = len(ends)
    slots = torch.bucketize(torch.arange(len(x), device=x.device), ends, right=True)
    return forward(twin, x, slots[:, None], x.new_ones(len(x), 1))


def _with_weights(module: nn.Module, weights: Mapping[str, Tensor]) -> nn.Module:
    """A shallow copy."""
    twin = copy.copy(module)
    twin._modules = dict(module._modules)
    for name, weight in weights.items():
        child, _, rest = name.partition(".")
        if rest:
            twin._modules[child] = _with_weights(twin.get_submodule(child), {rest: weight})
        else:
            vars(twin)[name] = weight
    return twin
