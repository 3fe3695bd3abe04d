"""The most picks that a rank can get. include/lplb/balance/leveler.h has the proof."""

from collections.abc import Sequence

from lplb_ext.balance.balancer import TARGET_UNIT, Balancer
from lplb_ext.balance.checks import EMPTY_SLOT


def empty_slots_by_rank(phy2log: Sequence[int], ranks: int) -> list[int]:
    per_rank = len(phy2log) // ranks
    starts = range(0, len(phy2log), per_rank)
    return [phy2log[first : first + per_rank].count(EMPTY_SLOT) for first in starts]


def most_picks(balancer: Balancer, fewest_empty_slots: int, picks: int) -> int:
    """For any batch with at most `picks` picks over all ranks.

    `fewest_empty_slots` is the least number that a rank has.
    """
    ranks, tile = balancer.num_ranks, balancer.tile
    if not balancer.fill_empty or 2 * fewest_empty_slots * ranks < balancer.num_slots:
        return picks  # one rank's experts may get them all, and too few of those can be copied
    tiles = (picks + balancer.num_experts * (tile - 1)) // tile  # each expert's last may be short
    node_mean = -(-tiles // (balancer.ranks_per_node or ranks))
    wanted = tiles // ranks * int(balancer.target_imbalance * TARGET_UNIT) // TARGET_UNIT
    return min(max(tile * node_mean, tile * wanted, balancer.min_picks - 1), picks)
