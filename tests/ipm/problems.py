"""LPs of any size that the barrier solver accepts, and ways to solve and judge them."""

import numpy as np
import torch

import lplb_ext  # noqa: F401
from tests.judge.barrier import affine_scaling, build_lp
from tests.judge.loads import Case

X_TOLERANCE = 2e-3


def balancing_problem(nc, nv, seed=0, splits=None):
    """A balancing LP of exactly this shape. Needs nv >= nc + splits + 2."""
    rng = np.random.default_rng(seed)
    splits = min(nc // 2, (nv - nc - 2) // 2) if splits is None else splits
    ranks = nc - splits
    copies = nv - ranks - 2
    shared = np.concatenate(
        [np.repeat(np.arange(splits), 2), rng.integers(splits, size=copies - 2 * splits)]
    )
    slots = (copies // ranks + 4) * ranks
    phy2log = rng.permutation(np.concatenate([shared, splits + np.arange(slots - copies)]))
    counts = rng.integers(50, 150, size=phy2log.max() + 1) * np.bincount(phy2log)
    lp = build_lp(Case(phy2log, ranks, counts))
    assert lp[0].shape == (nc, nv)
    return lp


def with_feasible_start(a, b, c):
    a = a.copy()
    a[:, -1] = b - a[:, :-1].sum(axis=1)
    return a, b, c


def dense_problem(nc, nv, seed=0):
    """Any shape with nv > nc: orthonormal rows, and a small positive solution."""
    rng = np.random.default_rng(seed)
    rows = np.linalg.qr(rng.normal(size=(nv - 1, nc)))[0].T
    b = rows @ rng.uniform(0.5, 1.5, nv - 1)
    c = np.append(rng.uniform(0, 0.01, nv - 1), 1000)
    return with_feasible_start(np.pad(rows, [(0, 0), (0, 1)]), b, c)


def tensors(lp, device, dtype=torch.float32):
    return tuple(torch.tensor(np.ascontiguousarray(v), dtype=dtype, device=device) for v in lp)


def stacked(lps):
    return tuple(np.stack(parts) for parts in zip(*lps, strict=True))


def solve(lp, device, num_iters=5, dtype=torch.float32):
    x, accepted = torch.ops.lplb.solve_ipm_ex(*tensors(lp, device, dtype), num_iters)
    return x.double().cpu().numpy(), accepted.cpu().numpy()


def assert_matches_float64(lp, device, tolerance=X_TOLERANCE):
    """Returns our x and the judge's. Two answers of all 0.5 would prove nothing, so they fail."""
    expected, expected_accepted = affine_scaling(*lp)
    assert expected_accepted
    x, accepted = solve(lp, device)
    assert accepted
    np.testing.assert_allclose(x, expected, rtol=0, atol=tolerance)
    return x, expected
