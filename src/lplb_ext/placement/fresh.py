"""Places experts so that the balancer has somewhere to send load."""

import torch
from torch import Tensor

from lplb_ext._library import library
from lplb_ext.balance.checks import EMPTY_SLOT
from lplb_ext.balance.splits import exact_imbalance
from lplb_ext.placement.cluster import Cluster

_SIZES = "Tensor weight, int slots, int groups, int nodes, int ranks, int max_crossing"
library.define(f"_greedy_placement({_SIZES}, bool keep_twins) -> Tensor")
library.define(f"_linked_placement({_SIZES}, bool scatter) -> Tensor")

# The part of each weight that a forecast moves to the mean: hot experts cool, and cold ones warm.
_SHRINKAGE = 0.4
# Each recipe is the part of each weight that is moved to the mean, and whether neighbouring experts
# are kept apart. The first expects the load to drift, and the second does not.
_RECIPES = ((_SHRINKAGE, True), (0.0, False))
# The imbalance that a recipe may lose to EPLB's method if the load does not change at all.
_ALLOWED_LOSS = 0.002


def place(weight: Tensor, cluster: Cluster) -> Tensor:
    """Each layer takes the first recipe that keeps up with EPLB's method on `weight` itself."""
    weight = scaled(weight)
    phy2log: Tensor = torch.ops.lplb._greedy_placement(weight, *cluster, False)
    allowed = imbalance_on(weight, phy2log, cluster) + _ALLOWED_LOSS
    layers = torch.arange(len(weight), device="cpu")
    for shrinkage, scatter in _RECIPES:
        expected = shrunk(weight[layers], shrinkage)
        linked = torch.ops.lplb._linked_placement(expected, *cluster, scatter)
        keeps_up = imbalance_on(weight[layers], linked, cluster) <= allowed[layers]
        phy2log[layers[keeps_up]] = linked[keeps_up]
        layers = layers[~keeps_up]
    return phy2log


def place_like_eplb(weight: Tensor, cluster: Cluster) -> Tensor:
    """For comparison. A rank may get two copies of an expert, and no copy crosses nodes."""
    sizes = cluster._replace(max_crossing=0)
    phy2log: Tensor = torch.ops.lplb._greedy_placement(scaled(weight), *sizes, True)
    return phy2log


def place_in_order(experts: int, cluster: Cluster) -> Tensor:
    """One copy of each expert, as equally many a rank as can be. The other slots are empty."""
    firsts = torch.arange(cluster.ranks + 1, device="cpu") * experts // cluster.ranks
    home = firsts[:-1, None] + torch.arange(cluster.slots // cluster.ranks, device="cpu")
    return home.where(home < firsts[1:, None], EMPTY_SLOT).flatten()


def scaled(weight: Tensor) -> Tensor:
    """Each layer gets a mean of 1. One without load counts as even."""
    weight = (weight.double() / weight.amax(1, keepdim=True)).nan_to_num(1.0)  # no sum overflows
    return weight / weight.mean(1, keepdim=True)


def shrunk(scaled_weight: Tensor, shrinkage: float = _SHRINKAGE) -> Tensor:
    """A forecast of the next load: each weight is moved that part of the way to the mean, 1."""
    return scaled_weight * (1 - shrinkage) + shrinkage


def as_counts(scaled_weight: Tensor) -> Tensor:
    return (scaled_weight * (2**30 / scaled_weight.shape[1])).long()


def imbalance_on(scaled_weight: Tensor, phy2log: Tensor, cluster: Cluster) -> Tensor:
    return exact_imbalance(phy2log, cluster.ranks, as_counts(scaled_weight))
