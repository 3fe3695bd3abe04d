"""Places experts so that the balancer has somewhere to send load."""

from typing import NamedTuple

import torch
from torch import Tensor

from lplb_ext._checks import check_int
from lplb_ext._library import library
from lplb_ext.balance.checks import MAX_EXPERTS, MAX_RANKS, MAX_SLOTS
from lplb_ext.balance.splits import exact_imbalance

_SIZES = "Tensor weight, int slots, int groups, int nodes, int ranks"
library.define(f"_greedy_placement({_SIZES}, bool keep_twins) -> Tensor")
library.define(f"_linked_placement({_SIZES}, bool scatter) -> Tensor")

# Each recipe is the part of each weight that is moved to the mean, and whether neighbouring experts
# are kept apart. The first expects the load to drift, and the second does not.
_RECIPES = ((0.4, True), (0.0, False))
# The imbalance that a recipe may lose to EPLB's method if the load does not change at all.
_ALLOWED_LOSS = 0.002


class Cluster(NamedTuple):
    """Checked sizes. Where copies may cross nodes, there is one group and one node."""

    slots: int
    groups: int
    nodes: int
    ranks: int


def rebalance_experts(
    weight: Tensor,
    num_replicas: int,
    num_groups: int | None,
    num_nodes: int,
    num_gpus: int,
    enable_hierarchical: bool | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """A placement for each layer, with the arguments and results of DeepSeek's EPLB.

    It is made for `Balancer`. With an even split, EPLB's own placement does better.

    Args:
        weight: (layers, experts), the load of each expert.
        num_replicas: The slots of a layer, over all ranks.
        num_groups: The router's groups of neighbouring experts, or None.
        num_nodes: Each node owns an equal, contiguous run of ranks.
        num_gpus: The number of ranks.
        enable_hierarchical: Whether each group stays inside one node. By default it does if
            `num_groups` is a multiple of `num_nodes`.

    Returns:
        int64 tensors on the CPU: `phy2log` (layers, slots), the expert in each slot; `log2phy`
        (layers, experts, most copies), each expert's slots, padded with -1; and `copies`
        (layers, experts).
    """
    weight = _checked_weight(weight)
    experts = weight.shape[1]
    cluster = checked_cluster(
        experts, num_replicas, num_groups, num_nodes, num_gpus, enable_hierarchical
    )
    phy2log = place(weight, cluster)
    return phy2log, *_slots_and_copies(phy2log, experts)


def place(weight: Tensor, cluster: Cluster) -> Tensor:
    """Each layer takes the first recipe that keeps up with EPLB's method on `weight` itself."""
    weight = _scaled(weight)
    phy2log: Tensor = torch.ops.lplb._greedy_placement(weight, *cluster, False)
    counts = (weight * (2**30 / weight.shape[1])).long()
    allowed = exact_imbalance(phy2log, cluster.ranks, counts) + _ALLOWED_LOSS
    layers = torch.arange(len(weight), device="cpu")
    for shrinkage, scatter in _RECIPES:
        expected = weight[layers] * (1 - shrinkage) + shrinkage
        linked = torch.ops.lplb._linked_placement(expected, *cluster, scatter)
        keeps_up = exact_imbalance(linked, cluster.ranks, counts[layers]) <= allowed[layers]
        phy2log[layers[keeps_up]] = linked[keeps_up]
        layers = layers[~keeps_up]
    return phy2log


def place_like_eplb(weight: Tensor, cluster: Cluster) -> Tensor:
    """For comparison. A rank may get two copies of an expert."""
    phy2log: Tensor = torch.ops.lplb._greedy_placement(_scaled(weight), *cluster, True)
    return phy2log


def checked_cluster(
    experts: int, slots: int, groups: int | None, nodes: int, ranks: int, by_node: bool | None
) -> Cluster:
    check_int("the number of experts", experts, 1, MAX_EXPERTS)
    check_int("the number of ranks", ranks, 1, MAX_RANKS)
    check_int("the number of slots", slots, experts, MAX_SLOTS)
    check_int("the number of nodes", nodes, 1, MAX_RANKS)
    if groups is not None:
        check_int("the number of groups", groups, 1, MAX_EXPERTS)
    _check_multiple(slots, "slots", ranks, "ranks")
    if by_node is None:
        by_node = groups is not None and groups % nodes == 0
    if not by_node:
        return Cluster(int(slots), 1, 1, int(ranks))
    if groups is None:
        raise ValueError("num_groups is None, but enable_hierarchical needs a number of groups")
    _check_multiple(experts, "experts", groups, "groups")
    _check_multiple(groups, "groups", nodes, "nodes")
    _check_multiple(ranks, "ranks", nodes, "nodes")
    return Cluster(int(slots), int(groups), int(nodes), int(ranks))


def _check_multiple(count: int, things: str, divisor: int, owners: str) -> None:
    if count % divisor:
        raise ValueError(f"{count} {things} cannot be shared equally among {divisor} {owners}")


def _checked_weight(weight: Tensor) -> Tensor:
    weight = torch.as_tensor(weight, device="cpu").detach()
    if weight.dim() != 2:
        raise ValueError(f"weight has shape {tuple(weight.shape)}, but needs (layers, experts)")
    if weight.is_complex():
        raise ValueError(f"weight has dtype {weight.dtype}, but needs a real dtype")
    weight = weight.double()
    if len(bad := (~weight.isfinite() | (weight < 0)).nonzero()):
        layer, expert = bad[0].tolist()
        raise ValueError(
            f"weight[{layer}, {expert}] is {weight[layer, expert]}, "
            "but needs to be finite and not negative"
        )
    return weight


def _scaled(weight: Tensor) -> Tensor:
    """Each layer gets a mean of 1. One without load counts as even."""
    weight = (weight.double() / weight.amax(1, keepdim=True)).nan_to_num(1.0)  # no sum overflows
    return weight / weight.mean(1, keepdim=True)


def _slots_and_copies(phy2log: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    layers, slots = phy2log.shape
    copies = phy2log.new_zeros(layers, experts).scatter_add_(1, phy2log, torch.ones_like(phy2log))
    most = int(copies.max()) if layers else 1
    held, slot = phy2log.sort(stable=True)
    order = torch.arange(slots, device="cpu") - (copies.cumsum(1) - copies).gather(1, held)
    log2phy = phy2log.new_full((layers, experts * most), -1).scatter_(1, held * most + order, slot)
    return log2phy.view(layers, experts, most), copies
