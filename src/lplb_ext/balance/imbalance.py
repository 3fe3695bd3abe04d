"""The peak over the mean, with each way to split an expert's picks among its copies.

Each function takes `phy2log` (layers, slots) and `counts` (layers, ..., experts) on the CPU, and
returns (layers, ...). A batch with no picks gives NaN, and so does an LP past the solver's limits.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from lplb_ext.balance.balancer import Balancer
from lplb_ext.balance.checks import EMPTY_SLOT
from lplb_ext.ipm.balancing_lp import balancing_lp
from lplb_ext.ipm.ops import MAX_COLUMNS, MAX_ROWS
from lplb_ext.ipm.solve import solve_ipm


def _even_quotas(phy2log: Tensor, ranks: int, counts: Tensor) -> Tensor:
    used = phy2log != EMPTY_SLOT
    return (counts.double() / phy2log[used].bincount())[..., phy2log] * used


def _barrier_quotas(phy2log: Tensor, ranks: int, counts: Tensor) -> Tensor:
    """x only gives the proportions, so an answer that is not accepted is an even split."""
    copies = phy2log[phy2log != EMPTY_SLOT].bincount()
    splits = copies[copies > 1]
    if len(splits) + ranks > MAX_ROWS or splits.sum() + ranks + 2 > MAX_COLUMNS:
        return counts.new_full(phy2log.shape, torch.nan, dtype=torch.float64)
    lp = balancing_lp(phy2log, ranks, counts)
    x = solve_ipm(lp.A, lp.b, lp.c)[..., : len(lp.slots)].double().clamp(min=1e-30)
    experts = phy2log[lp.slots]
    sums = x.new_zeros(counts.shape).index_add_(-1, experts, x)
    quotas = _even_quotas(phy2log, ranks, counts)
    quotas[..., lp.slots] = counts[..., experts] * x / sums[..., experts]
    return quotas


def _exact_quotas(phy2log: Tensor, ranks: int, counts: Tensor) -> Tensor:
    return Balancer(phy2log, ranks).plan(counts)


def _imbalance(
    quotas_of: Callable[[Tensor, int, Tensor], Tensor], phy2log: Tensor, ranks: int, counts: Tensor
) -> Tensor:
    peaks = counts.new_empty(counts.shape[:-1], dtype=torch.float64)
    for layer, placement in enumerate(phy2log):
        quotas = quotas_of(placement, ranks, counts[layer])
        peaks[layer] = quotas.unflatten(-1, (ranks, -1)).sum(-1).amax(-1)
    return peaks * ranks / counts.sum(-1)


even_imbalance = partial(_imbalance, _even_quotas)
barrier_imbalance = partial(_imbalance, _barrier_quotas)
exact_imbalance = partial(_imbalance, _exact_quotas)
