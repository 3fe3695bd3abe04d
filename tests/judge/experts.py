"""A model of the time that a rank's experts take, and the quotas that make it least, by HiGHS."""

from typing import NamedTuple

import numpy as np
from scipy.optimize import Bounds, LinearConstraint, milp

from tests.judge.loads import Case


class Cost(NamedTuple):
    """Microseconds that a slot adds to its rank. A slot with no picks adds none."""

    per_copy: float
    per_tile: float
    tile: int
    per_pick: float

    def by_rank(self, quotas, ranks):
        tiles = -(-quotas // self.tile)
        slots = self.per_copy * (quotas > 0) + self.per_tile * tiles + self.per_pick * quotas
        return slots.reshape(ranks, -1).sum(axis=1)

    def slowest(self, quotas, ranks):
        return self.by_rank(quotas, ranks).max()


# Fitted to DeepSeek-V3's experts on an H100, with torch's grouped products.
BFLOAT16 = Cost(per_copy=6.5, per_tile=25.3, tile=256, per_pick=0.025)
FLOAT8 = Cost(per_copy=0, per_tile=11.2, tile=128, per_pick=0)


def best_quotas(case: Case, cost: Cost, seconds=10):
    """The best that is found within the time."""
    held = case.phy2log >= 0
    picks = np.where(held, case.counts[case.phy2log], 0)
    free = np.flatnonzero((np.bincount(case.phy2log[held])[case.phy2log] > 1) & (picks > 0))
    quotas = picks.copy()
    quotas[free] = 0
    if not len(free):
        return quotas

    # Variables: for each free slot its picks, its tiles and whether it is used; then the time.
    n, most = len(free), picks[free]
    tiles = -(-most // cost.tile)
    experts, row = np.unique(case.phy2log[free], return_inverse=True)
    of_expert = np.eye(len(experts))[row].T
    of_rank = np.eye(case.ranks)[case.rank_of_slot[free]].T
    eye, zero = np.eye(n), np.zeros((n, n))

    def rows(blocks, time, low, high):
        return LinearConstraint(np.hstack([*blocks, np.full((len(blocks[0]), 1), time)]), low, high)

    total, prices = case.counts[experts], (cost.per_pick, cost.per_tile, cost.per_copy)
    result = milp(
        np.r_[np.zeros(3 * n), 1],
        constraints=[
            rows([of_expert, 0 * of_expert, 0 * of_expert], 0, total, total),
            rows([eye, -cost.tile * eye, zero], 0, -np.inf, 0),
            rows([zero, eye, -np.diag(tiles)], 0, -np.inf, 0),
            rows([k * of_rank for k in prices], -1, -np.inf, -cost.by_rank(quotas, case.ranks)),
        ],
        integrality=np.r_[np.ones(3 * n), 0],
        bounds=Bounds(0, np.r_[most, tiles, np.ones(n), np.inf]),
        options={"time_limit": seconds, "mip_rel_gap": 1e-3},
    )
    quotas[free] = result.x[:n].round()
    return quotas
