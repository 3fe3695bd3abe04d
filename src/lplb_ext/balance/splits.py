"""Ways to split each expert's picks among its copies, to compare with each other.

Each takes `phy2log` (slots,), the number of ranks and `counts` (..., experts) on the CPU, and gives
quotas in whole picks, (..., slots).
"""

import torch
from torch import Tensor

from lplb_ext.balance.balancer import Balancer
from lplb_ext.balance.checks import EMPTY_SLOT
from lplb_ext.ipm.balancing_lp import balancing_lp
from lplb_ext.ipm.ops import MAX_COLUMNS, MAX_ROWS
from lplb_ext.ipm.solve import solve_ipm


def even_quotas(phy2log: Tensor, ranks: int, counts: Tensor) -> Tensor:
    return _in_proportion(phy2log, counts, torch.ones(len(phy2log), device="cpu"))


def barrier_quotas(phy2log: Tensor, ranks: int, counts: Tensor) -> Tensor | None:
    """None past the solver's limits. An answer that is not accepted is an even split."""
    copies = phy2log[phy2log != EMPTY_SLOT].bincount()
    splits = copies[copies > 1]
    if len(splits) + ranks > MAX_ROWS or splits.sum() + ranks + 2 > MAX_COLUMNS:
        return None
    lp = balancing_lp(phy2log, ranks, counts)
    shares = lp.b.new_ones(*counts.shape[:-1], len(phy2log))
    shares[..., lp.slots] = solve_ipm(lp.A, lp.b, lp.c)[..., : len(lp.slots)].clamp(min=1e-30)
    return _in_proportion(phy2log, counts, shares)


def exact_quotas(phy2log: Tensor, ranks: int, counts: Tensor, tile: int = 1) -> Tensor:
    return Balancer(phy2log, ranks, tile=tile).plan(counts).long()


def imbalance(quotas: Tensor, ranks: int) -> Tensor:
    """The peak over the mean, (...). NaN for a batch with no picks."""
    by_rank = quotas.unflatten(-1, (ranks, -1)).sum(-1).double()
    return torch.div(by_rank.amax(-1) * ranks, by_rank.sum(-1))


def quotas_by_layer(phy2log: Tensor, ranks: int, counts: Tensor) -> Tensor:
    """Exact, with a placement for each layer: (layers, slots) and (layers, experts)."""
    quotas = torch.empty_like(phy2log)
    balancer = None
    for layer, placement in enumerate(phy2log):
        balancer = balancer or Balancer(placement, ranks)  # making one takes longer than a plan
        balancer.phy2log = placement
        quotas[layer] = balancer.plan(counts[layer])
    return quotas


def exact_imbalance(phy2log: Tensor, ranks: int, counts: Tensor) -> Tensor:
    """Of `quotas_by_layer`: (layers,)."""
    return imbalance(quotas_by_layer(phy2log, ranks, counts), ranks)


def _in_proportion(phy2log: Tensor, counts: Tensor, shares: Tensor) -> Tensor:
    """Lays all picks in one row, by expert, and cuts it at the pick nearest to each share's end."""
    experts, slots = phy2log.sort(stable=True)
    experts, slots = experts[experts != EMPTY_SLOT], slots[experts != EMPTY_SLOT]
    shares = shares.double().expand(*counts.shape[:-1], -1)[..., slots]
    sums = shares.new_zeros(counts.shape).index_add_(-1, experts, shares)
    ends = (counts[..., experts] * shares / sums[..., experts]).cumsum(-1).round().long()
    quotas = ends.new_zeros(*counts.shape[:-1], len(phy2log))
    quotas[..., slots] = ends.diff(prepend=torch.zeros_like(ends[..., :1]))
    return quotas
