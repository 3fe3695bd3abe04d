"""Every kernel at the edges of its sizes, and patterns on both sides of the sparse path's test."""

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from lplb_ext.ipm.ops import buckets
from tests.ipm.problems import (
    X_TOLERANCE,
    assert_matches_float64,
    balancing_problem,
    dense_problem,
    solve,
    stacked,
    with_feasible_start,
)
from tests.judge.barrier import affine_scaling, build_lp, rotated
from tests.judge.loads import Case

# The last entry is the largest balancing LP that the large kernel keeps in shared memory.
EDGES = sorted(
    {
        (nc + more_rows, nv + more_columns)
        for nc, nv in [*buckets(), (200, 320)]
        for more_rows, more_columns in [(-1, -1), (0, 0), (1, 0), (0, 1)]
    }
    | {(128, 194), (173, 207)}
)
each_edge = pytest.mark.parametrize("shape", EDGES, ids=str)
ONE_PER_KERNEL = [*buckets(), (173, 260)]
each_kernel = pytest.mark.parametrize("shape", ONE_PER_KERNEL, ids=str)


def splits_of(a):
    return int((a[:, -2] == 0).sum())


@each_edge
@pytest.mark.sanitize
def test_balancing_lp(device, shape):
    assert_matches_float64(balancing_problem(*shape), device, tolerance=1e-4)


@each_edge
def test_dense(device, shape):
    assert_matches_float64(rotated(balancing_problem(*shape), seed=0), device)
    assert_matches_float64(dense_problem(*shape), device)


@each_edge
def test_expert_rows_scaled(device, shape):
    a, b, c = balancing_problem(*shape)
    scale = np.ones(len(b))
    scale[: splits_of(a)] = np.geomspace(0.01, 100, splits_of(a)) * (-1) ** np.arange(splits_of(a))
    assert_matches_float64((a * scale[:, None], b * scale, c), device)


@each_edge
@pytest.mark.parametrize("among", ["experts", "all rows"])
def test_expert_rows_out_of_order(device, shape, among):
    a, b, c = balancing_problem(*shape)
    order = np.arange(len(b))
    np.random.default_rng(0).shuffle(order[: splits_of(a) if among == "experts" else None])
    assert_matches_float64((a[order], b[order], c), device)


@each_kernel
def test_any_values_and_costs_in_the_balancing_pattern(device, shape):
    a, b, c = balancing_problem(*shape)
    rng = np.random.default_rng(1)
    c[:-2] = rng.uniform(0, 0.002, len(c) - 2)
    assert_matches_float64(with_feasible_start(a * rng.uniform(0.9, 1.1, a.shape), b, c), device)


def third_entry(a):
    a[np.flatnonzero(a[:, 0] == 0)[-1], 0] = 0.5


def two_experts_in_a_column(a):
    a[:, 0] = 0
    a[:2, 0] = 1


def two_ranks_in_a_column(a):
    a[:, 0] = 0
    a[-2:, 0] = 1


def peak_in_an_expert_row(a):
    a[1, -2] = -0.01


def copy_on_no_rank(a):
    a[splits_of(a) :, 0] = 0


def empty_column(a):
    a[:, 0] = 0


def tiny_entry(a):
    a[: splits_of(a), 0] *= 1e-25


@each_kernel
@pytest.mark.parametrize(
    "change",
    [
        third_entry,
        two_experts_in_a_column,
        two_ranks_in_a_column,
        peak_in_an_expert_row,
        copy_on_no_rank,
        empty_column,
        tiny_entry,
    ],
)
def test_nearly_the_balancing_pattern(device, shape, change):
    a, b, c = balancing_problem(*shape)
    change(a)
    assert_matches_float64(with_feasible_start(a, b, c), device)


@each_kernel
@pytest.mark.parametrize("where", [0, -1])
def test_a_row_of_zeros(device, shape, where):
    a, b, c = balancing_problem(shape[0] - 1, shape[1])
    at = where % shape[0]
    assert_matches_float64((np.insert(a, at, 0, axis=0), np.insert(b, at, 0), c), device)


@pytest.mark.parametrize(
    ("nc", "nv", "splits"),
    [
        (16, 18, 0),  # no spare slots
        (128, 130, 0),
        (24, 56, 23),  # one rank
        (9, 200, 1),  # one expert in nearly every slot
        (64, 104, 1),  # every pair of ranks is linked
        (129, 320, 1),
        (200, 320, 1),  # more linked ranks than the large kernel's shared memory takes
        (136, 320, 128),
        (137, 320, 129),  # one split more
    ],
)
@pytest.mark.sanitize
def test_extreme_numbers_of_splits(device, nc, nv, splits):
    assert_matches_float64(balancing_problem(nc, nv, splits=splits), device)


@pytest.mark.sanitize
@pytest.mark.parametrize("ranks", [1, 8, 9, 16, 17, 24, 25, 32, 33, 48, 49, 64, 65, 96, 97, 128])
def test_each_size_of_the_ranks_system(device, ranks):
    """One expert has a copy on every rank, so that none is lone."""
    phy2log = np.stack([np.zeros(ranks, int), *(1 + np.arange(2 * ranks).reshape(2, -1))], axis=1)
    phy2log[-1, -1] = 0
    counts = np.random.default_rng(0).integers(50, 150, 2 * ranks) * np.bincount(phy2log.ravel())
    assert_matches_float64(build_lp(Case(phy2log.ravel(), ranks, counts)), device)


@pytest.mark.parametrize(("nc", "nv"), [(96, 120), (128, 160), (173, 207)])
@pytest.mark.sanitize
def test_any_values_and_costs_in_lone_ranks(device, nc, nv):
    a, b, c = balancing_problem(nc, nv, splits=10)
    rng = np.random.default_rng(0)
    c[:-2] = rng.uniform(0, 0.002, nv - 2)
    lp = with_feasible_start(a * rng.uniform(0.98, 1.02, a.shape), b, c)
    assert_matches_float64(lp, device, tolerance=1e-4)


@pytest.mark.parametrize(
    "shape",
    [(1, 3), (1, 2048), (2, 4), (8, 201), (191, 640), (192, 641), (511, 520), (512, 2048)],
    ids=str,
)
def test_extreme_shapes(device, shape):
    assert_matches_float64(dense_problem(*shape), device)


def test_a_balancing_lp_at_the_limits(device):
    assert_matches_float64(balancing_problem(512, 2048), device)


@pytest.mark.parametrize("shape", [(30, 48), (140, 220)], ids=str)
def test_a_batch_that_mixes_patterns_and_outnumbers_the_multiprocessors(device, shape):
    lps = [balancing_problem(*shape, seed) for seed in range(5)]
    lps += [rotated(lp, seed=0) for lp in lps[:2]]
    alone = np.stack([assert_matches_float64(lp, device)[0] for lp in lps])
    x, accepted = solve(stacked(lps * 22), device)
    assert accepted.all()
    np.testing.assert_array_equal(x, np.tile(alone, (22, 1)))


@given(
    nc=st.integers(2, 150), more=st.integers(4, 90), dense=st.booleans(), seed=st.integers(0, 99)
)
def test_random_shapes(device, nc, more, dense, seed):
    lp = balancing_problem(nc, nc + more, seed)
    assume(affine_scaling(*lp)[1])
    assert_matches_float64(rotated(lp, seed) if dense else lp, device)


@pytest.mark.sanitize
@each_kernel
@pytest.mark.parametrize("less", [0, 5])
def test_guarded_steps_on_both_paths_of_each_kernel(device, shape, less):
    lp = balancing_problem(shape[0] - less, shape[1] - less)
    x, accepted = solve(stacked([lp, rotated(lp, seed=0)]), device, num_iters=6)
    assert accepted.all()
    np.testing.assert_allclose(x, [affine_scaling(*lp, 6)[0]] * 2, rtol=0, atol=X_TOLERANCE)
