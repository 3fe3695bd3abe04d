"""The balancing LP, and what solve_ipm must compute."""

import numpy as np
from scipy.optimize import linprog

from tests.judge.loads import Case


def split_slots(case: Case):
    """The slots whose expert has several copies: the LP's first variables, in this order."""
    return np.flatnonzero(np.bincount(case.phy2log)[case.phy2log] > 1)


def build_lp(case: Case):
    """(A, b, c) in the form that SGLang hands to its solver."""
    share = case.counts / max(case.counts.sum(), 1)
    slots = split_slots(case)
    experts, row_of = np.unique(case.phy2log[slots], return_inverse=True)
    k, n = len(experts), len(slots)

    a = np.zeros((k + case.ranks, n + case.ranks + 2))
    a[row_of, np.arange(n)] = 1
    a[k + case.rank_of_slot[slots], np.arange(n)] = 1
    a[k:, n:-2] = np.eye(case.ranks)
    a[k:, -2] = -1
    fixed = share[case.phy2log]
    fixed[slots] = 0
    b = np.concatenate([share[experts], -np.bincount(case.rank_of_slot, fixed, case.ranks)])
    a[:, -1] = b - a.sum(axis=1)
    c = np.zeros(a.shape[1])
    c[-2:] = 1, 1000
    return a, b, c


def rotated(lp, seed):
    """The same LP with a dense A."""
    a, b, c = lp
    rotation = np.linalg.qr(np.random.default_rng(seed).normal(size=(len(b), len(b))))[0]
    return rotation @ a, rotation @ b, c


def best_peak(case: Case):
    """The least possible picks on the busiest rank when picks can be divided (HiGHS)."""
    a, b, c = build_lp(case)
    return float(linprog(c[:-1], A_eq=a[:, :-1], b_eq=b * case.counts.sum()).fun)


def peak_of(case: Case, x=None):
    """Expected picks on the busiest rank when x sets the split. None: an even split."""
    weight = np.ones(len(case.phy2log))
    if x is not None:
        slots = split_slots(case)
        weight[slots] = np.maximum(x[: len(slots)], 1e-30)
    part = weight / np.bincount(case.phy2log, weight)[case.phy2log]
    return float((case.counts[case.phy2log] * part).reshape(case.ranks, -1).sum(axis=1).max())


def affine_scaling(a, b, c, num_iters=5):
    """(x, accepted), in the inputs' precision."""
    x, accepted, merit = np.ones_like(c), False, np.inf
    for done in range(num_iters):
        weighted = a * x**2
        y = np.linalg.solve(weighted @ a.T + 1e-12 * np.eye(len(b), dtype=a.dtype), weighted @ c)
        step = x * (c - y @ a)
        top = step.max()
        new = x * (1 - step * (0.999 / top if top > 1e-9 else 1.0))
        residual = np.abs(a @ new - b).max()
        new_accepted = top < 0.1 and 0 <= new[-1] < 1e-4 and residual < 0.05
        new_merit = c @ new + 2 * residual
        if done >= 5 and accepted and not (new_accepted and new_merit < merit):
            break
        x, accepted, merit = new, new_accepted, new_merit
    return (x if accepted else np.full_like(c, 0.5)), bool(accepted)
