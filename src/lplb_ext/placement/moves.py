"""Places again, near the placement in use.

The two searches are in csrc/placement: repair.h fits a placement to the load, and headroom.h makes
room for the load's next change.
"""

import torch
from torch import Tensor

from lplb_ext._library import library
from lplb_ext.balance.checks import EMPTY_SLOT
from lplb_ext.placement.cluster import Cluster, copies_in, crossing_slots, home_nodes
from lplb_ext.placement.fresh import imbalance_on, place, scaled, shrunk

library.define(
    "_repaired_placement(Tensor weight, Tensor previous, Tensor start, Tensor homes, Tensor goals, "
    "int slots, int nodes, int ranks, int max_crossing, int max_moves, float move_price) -> Tensor"
)
library.define(
    "_placement_with_headroom(Tensor forecast, Tensor previous, int slots, int nodes, int ranks, "
    "int max_moves) -> Tensor"
)

# No slot moves once the imbalance is this near to that of a fresh placement.
_NEAR_ENOUGH = 0.003
_ROUNDING = 1e-6  # imbalances that differ by less count as equal
# What the imbalance must gain for it to be worth moving every slot.
_PRICE_OF_ALL_MOVES = 0.02
# A layer that must change anyway may move this share of its slots, to make room for the next drift.
_SHARE_FOR_HEADROOM = 0.1
# Of those moves, this share is kept back to fit the present load afterwards.
_SHARE_KEPT_BACK = 0.1


def place_near(weight: Tensor, previous: Tensor, cluster: Cluster, max_moves: int) -> Tensor:
    """Repairs `previous`. Where that gets stuck, starts nearer to a fresh placement compete.

    A layer that changes is then repaired once more, from a start with room for the next drift.
    That result is taken if it does as well on `weight`.
    """
    result = previous.clone()
    loaded = weight.any(1)  # the other layers give no reason to move
    weight, previous = scaled(weight[loaded]), previous[loaded]
    experts, price = weight.shape[1], _PRICE_OF_ALL_MOVES / cluster.slots
    fresh = place(weight, cluster)
    goals = imbalance_on(weight, fresh, cluster) + _NEAR_ENOUGH
    sizes = cluster.slots, cluster.nodes, cluster.ranks

    def repair(
        rows: Tensor | slice, start: Tensor, moves: int = max_moves
    ) -> tuple[Tensor, Tensor]:
        homes = home_nodes(start, experts, cluster)
        phy2log = torch.ops.lplb._repaired_placement(
            weight[rows],
            previous[rows],
            start,
            homes,
            goals[rows],
            *sizes,
            cluster.max_crossing,
            moves,
            price,
        )
        return phy2log, imbalance_on(weight[rows], phy2log, cluster)

    before = imbalance_on(weight, previous, cluster)

    def cost(layer: int, phy2log: Tensor, left: Tensor) -> tuple[bool, bool, float]:
        moves = int((phy2log != previous[layer]).sum())
        is_refused = moves > max_moves or bool(left > before[layer])
        breaks_groups = bool(_breaks_groups(phy2log, experts, cluster))
        return is_refused, breaks_groups, float(max(left, goals[layer]) + price * moves)

    best, left = repair(slice(None), previous)
    is_stuck = (left > goals + _ROUNDING) | _breaks_groups(best, experts, cluster)
    for layer in is_stuck.nonzero()[:, 0].tolist():
        row = slice(layer, layer + 1)
        starts = [_aligned(previous[row], fresh[row], experts, cluster)]
        if cluster.nodes > 1:
            starts.append(_regrouped(weight[layer], previous[row], cluster, float(goals[layer])))
        options = [(best[row], left[row]), *(repair(row, start) for start in starts)]
        best[row], left[row] = min(options, key=lambda option: cost(layer, *option))

    # Only layers that change anyway get room, so a load that has not changed moves nothing.
    (rows,) = (best != previous).any(1).nonzero(as_tuple=True)
    budget = min(max_moves, int(_SHARE_FOR_HEADROOM * cluster.slots))
    start = torch.ops.lplb._placement_with_headroom(
        shrunk(weight[rows]), previous[rows], *sizes, int(budget * (1 - _SHARE_KEPT_BACK))
    )
    roomy, left_by_roomy = repair(rows, start, budget)
    is_as_good = left_by_roomy <= torch.maximum(left[rows], goals[rows]) + _ROUNDING
    is_as_good &= left_by_roomy <= before[rows]
    is_as_good &= _breaks_groups(roomy, experts, cluster) <= _breaks_groups(
        best[rows], experts, cluster
    )
    best[rows[is_as_good]] = roomy[is_as_good]
    result[loaded] = best
    return result


def _breaks_groups(phy2log: Tensor, experts: int, cluster: Cluster) -> Tensor:
    crossing = crossing_slots(phy2log, experts, cluster)
    at_home = copies_in(phy2log.masked_fill(crossing, EMPTY_SLOT), experts)[:, 0]
    return (crossing.sum(1) > cluster.max_crossing) | (at_home == 0).any(1)


def _aligned(previous: Tensor, fresh: Tensor, experts: int, cluster: Cluster) -> Tensor:
    """`fresh` with its nodes, and then each node's ranks, matched to those of `previous`."""
    fresh, by_node = _matched(previous, fresh, experts, cluster.nodes), (cluster.nodes, -1)
    ranks = cluster.ranks // cluster.nodes
    return _matched(previous.view(by_node), fresh.view(by_node), experts, ranks).view(1, -1)


def _regrouped(weight: Tensor, previous: Tensor, cluster: Cluster, goal: float) -> Tensor:
    """Swaps whole groups to relieve the busiest node. Hot experts get the slots with copies."""
    experts = len(weight)
    members = torch.arange(experts, device="cpu").view(cluster.groups, -1)
    by_heat, by_copies = (
        members.gather(1, key[members].argsort(stable=True))
        for key in (weight, copies_in(previous, experts)[0, 0])
    )
    nodes = home_nodes(previous, experts, cluster)[0, members[:, 0]]  # of each group's slots
    loads = weight[members].sum(1) * cluster.nodes / experts  # as imbalances
    tenants = torch.arange(cluster.groups, device="cpu")  # of those slots
    for _ in range(cluster.groups):
        by_node = loads.new_zeros(cluster.nodes).index_add_(0, nodes, loads[tenants])
        peak, busiest = by_node.max(0)
        (its_own,) = (nodes == busiest).nonzero(as_tuple=True)
        moved = loads[tenants[its_own], None] - loads[tenants]
        peaks = torch.maximum(peak - moved, by_node[nodes] + moved)
        if peak <= goal or peak - peaks.min() < 2 * _PRICE_OF_ALL_MOVES / cluster.groups:
            break
        first, second = divmod(int(peaks.argmin()), cluster.groups)
        pair = [int(its_own[first]), second]
        tenants[pair] = tenants[pair[::-1]]
    heirs = torch.arange(experts, device="cpu")
    is_swapped = tenants != tenants.sort().values
    heirs[by_copies[is_swapped]] = by_heat[tenants[is_swapped]]
    return heirs[previous].where(previous != EMPTY_SLOT, EMPTY_SLOT)


def _matched(previous: Tensor, fresh: Tensor, experts: int, parts: int) -> Tensor:
    """Reorders each row's equal runs of slots, so that the most experts stay in theirs."""
    from scipy.optimize import linear_sum_assignment  # it takes a while to import

    old, new = (copies_in(rows, experts, parts).clamp(max=1).float() for rows in (previous, fresh))
    return torch.stack(
        [
            row.view(parts, -1)[linear_sum_assignment(shared.numpy(), maximize=True)[1]].flatten()
            for row, shared in zip(fresh, old @ new.mT, strict=True)
        ]
    )
