"""What filling the empty slots can reach: by a plain greedy method, and at best, by HiGHS."""

import numpy as np
from scipy import sparse
from scipy.optimize import Bounds, LinearConstraint, milp

from tests.judge.loads import Case


def _homes(case: Case):
    """For `with_empty_slots`: (ranks, experts a rank), and the number of empty slots a rank."""
    rows = case.phy2log.reshape(case.ranks, -1)
    spare = int((rows[0] < 0).sum())
    return rows[:, :-spare], spare


def fill_greedily(case: Case):
    """The emptiest rank is filled up to the mean from the fullest one's hottest expert."""
    home, spare = _homes(case)
    left = case.counts[home].astype(np.int64)
    load, copies = left.sum(axis=1), np.full((case.ranks, spare), -1)
    limit = -(-load.sum() // case.ranks)
    while (load > limit).any():
        room = np.where(copies[:, -1] < 0, limit - load, 0)
        giver, taker = load.argmax(), room.argmax()
        if room[taker] <= 0:
            break
        place = left[giver].argmax()
        picks = min(room[taker], left[giver, place])
        copies[taker, (copies[taker] >= 0).sum()] = home[giver, place]
        left[giver, place] -= picks
        load[giver] -= picks
        load[taker] += picks
    return case._replace(phy2log=np.hstack([home, copies]).ravel())


def least_imbalance(case: Case, seconds=10):
    """The best that is found within the time, and a proven lower bound. Picks may be fractions."""
    home, spare = _homes(case)
    ranks, shares = case.ranks, case.counts * case.ranks / case.counts.sum()
    # A rank can give away no more experts than the others have slots, and its hottest serve best.
    order = np.argsort(-shares[home], axis=1)[:, : spare * (ranks - 1)]
    hot = np.take_along_axis(home, order, axis=1)
    giver, place, taker = np.nonzero(
        np.broadcast_to(~np.eye(ranks, dtype=bool)[:, None], (*hot.shape, ranks))
    )
    expert, n = hot[giver, place], len(giver)

    def of(index, size):
        return sparse.csr_array((np.ones(n), (index, np.arange(n))), shape=(size, n))

    # Variables: for each possible copy its load and whether it is made; then the peak.
    blocks = [
        [of(taker, ranks) - of(giver, ranks), None, -np.ones((ranks, 1))],
        [of(expert, len(shares)), None, None],
        [sparse.eye_array(n), sparse.diags_array(-shares[expert]), None],
        [None, of(taker, ranks), None],
    ]
    most = np.r_[-shares[home].sum(axis=1), shares, np.zeros(n), np.full(ranks, spare)]
    result = milp(
        np.r_[np.zeros(2 * n), 1],
        constraints=LinearConstraint(sparse.block_array(blocks), -np.inf, most),
        integrality=np.r_[np.zeros(n), np.ones(n), 0],
        bounds=Bounds(0, np.r_[shares[expert], np.ones(n), np.inf]),
        options={"time_limit": seconds, "mip_rel_gap": 1e-3},
    )
    return result.fun, result.mip_dual_bound


def fill_from_one_giver(case: Case):
    """The method of Megatron-core's planner, for as many empty slots as home ones.

    The emptiest rank takes all that it lacks from the fullest one, largest experts first.
    """
    home, spare = _homes(case)
    left = case.counts[home].astype(np.int64)
    load, copies = left.sum(axis=1), np.full((case.ranks, spare), -1)
    limit = -(-load.sum() // case.ranks)
    while (load > limit).any():
        giver, taker = load.argmax(), load.argmin()
        for slot, place in enumerate(np.argsort(-left[giver])):
            if picks := min(limit - load[taker], left[giver, place]):
                copies[taker, slot] = home[giver, place]
                left[giver, place] -= picks
                load[giver] -= picks
                load[taker] += picks
    return case._replace(phy2log=np.hstack([home, copies]).ravel())


def copies_sent(case: Case, filled: Case):
    """By each rank, for `with_empty_slots`."""
    copied = filled.phy2log[filled.phy2log != case.phy2log]
    return np.bincount(copied // (len(case.counts) // case.ranks), minlength=case.ranks)
