"""Problems that must not be accepted, and values that broke other solvers."""

import numpy as np
import pytest

from tests.ipm.problems import assert_matches_float64, balancing_problem, solve, stacked
from tests.judge.barrier import affine_scaling, rotated

KINDS = {
    "sparse": balancing_problem(30, 48),
    "dense": rotated(balancing_problem(30, 48), seed=0),
    "large sparse": balancing_problem(140, 220),
    "large dense": rotated(balancing_problem(140, 220), seed=0),
}
each_kind = pytest.mark.parametrize("lp", KINDS.values(), ids=KINDS)


def assert_not_accepted(lp, device, num_iters=5):
    x, accepted = solve(lp, device, num_iters)
    assert not accepted
    assert (x == 0.5).all()


def test_an_infeasible_start(device):
    assert_not_accepted(([[1, 1]], [1], [1, 2]), device)


@each_kind
def test_a_residual_in_any_one_row(device, lp):
    a, b, c = lp
    for row in (0, len(b) // 2, len(b) - 1):
        miss = np.eye(len(b))[row]
        assert_matches_float64((a, b + 0.04 * miss, c), device)
        assert_not_accepted((a, b - 0.06 * miss, c), device)


@each_kind
def test_no_iterations(device, lp):
    assert_not_accepted(lp, device, num_iters=0)


@each_kind
def test_the_most_iterations(device, lp):
    x, accepted = solve(lp, device, num_iters=1000)
    assert accepted
    assert lp[2] @ x <= lp[2] @ affine_scaling(*lp)[0] + 1e-4


@pytest.mark.parametrize("shape", [(1, 1), (5, 3), (30, 48), (200, 100), (300, 400)], ids=str)
def test_all_zeros(device, shape):
    assert_not_accepted((np.zeros(shape), np.zeros(shape[0]), np.zeros(shape[1])), device, 1000)


@each_kind
@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("operand", range(3), ids="Abc")
@pytest.mark.parametrize("position", [0, -1])
def test_a_bad_value_spoils_only_its_own_problem(device, lp, bad, operand, position):
    batch = stacked([lp] * 3)
    batch[operand][1].flat[position] = bad
    x, accepted = solve(batch, device, num_iters=7)
    assert accepted.tolist() == [True, False, True]
    assert (x[1] == 0.5).all()
    np.testing.assert_array_equal(x[[0, 2]], [solve(lp, device, num_iters=7)[0]] * 2)


@each_kind
def test_the_largest_step_in_the_first_column(device, lp):
    a, b, c = lp
    c = c.copy()
    c[0] = 500
    first_step = c - np.linalg.lstsq(a.T, c)[0] @ a
    assert first_step.argmax() == 0
    assert_matches_float64((a, b, c), device)


@each_kind
def test_a_repeated_row_changes_nothing(device, lp):
    a, b, c = lp
    x, accepted = solve((np.vstack([a, a[-1]]), np.append(b, b[-1]), c), device)
    assert accepted
    np.testing.assert_allclose(x, affine_scaling(*lp)[0], rtol=0, atol=2e-3)
