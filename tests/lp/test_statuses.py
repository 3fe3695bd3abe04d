"""A status of 0, 2 or 3 is true, and at status 0 the objective is right to 0.1%.

benchmarks/statuses.py judges many more programs of the same families.
"""

import numpy as np
import pytest
import scipy.optimize
import torch

from tests.judge.batches import solve_by_shape
from tests.judge.hard_programs import FAMILIES, rounded
from tests.judge.programs import degenerate, general, solvable
from tests.judge.verdicts import GIVEN_UP, HIGHS_WRONG, RIGHT, WRONG, verdict
from tests.lp.test_linprog import linprog

PROGRAMS = 60  # of each family
MOST_GIVEN_UP = 0.005

pytestmark = pytest.mark.parametrize("dtype", ["float32", "float64"])


def solve(lp, device, dtype):
    return linprog(lp, device, getattr(torch, dtype))


def verdicts(lps, device, dtype):
    lps = [rounded(lp, dtype) for lp in lps]
    answers = solve_by_shape(lambda batch: solve(batch, device, dtype), lps)
    return [verdict(lp, *answer) for lp, answer in zip(lps, answers, strict=True)]


def test_hard_programs_get_no_wrong_answer_and_few_are_given_up(device, dtype):
    found = {
        (family, seed): judged
        for family, make in FAMILIES.items()
        for seed, judged in enumerate(verdicts(map(make, range(PROGRAMS)), device, dtype))
    }
    assert {case: judged for case, judged in found.items() if judged in WRONG} == {}
    given_up = [case for case, judged in found.items() if judged == GIVEN_UP]
    assert len(given_up) <= MOST_GIVEN_UP * len(found), given_up


@pytest.mark.parametrize("big", [1e5, 1e10])
def test_a_large_cost_does_not_hide_a_cheap_ray(device, dtype, big):
    lp = {"c": [big, 1, -2], "A_ub": [[-1, 2, 0]], "b_ub": [-1]}
    assert solve(lp, device, dtype).status == 3


def test_every_unbounded_program_comes_with_its_ray(device, dtype):
    lps = [rounded(FAMILIES["mixed magnitudes"](seed), dtype) for seed in range(200)]
    results = ((lp, solve(lp, device, dtype)) for lp in lps)
    rays = [(lp, found.x.cpu().double().numpy()) for lp, found in results if found.status == 3]
    assert len(rays) > 20
    for lp, ray in rays:
        assert lp["c"] @ ray == pytest.approx(-1, abs=1e-6 * (abs(lp["c"]) @ abs(ray)))
        assert (lp["A_ub"] @ ray <= 1e-6 * (abs(lp["A_ub"]) @ abs(ray))).all()
        assert (abs(lp["A_eq"] @ ray) <= 1e-6 * (abs(lp["A_eq"]) @ abs(ray))).all()


def test_rows_that_were_dependent_before_rounding_still_are(device, dtype):
    """In exact arithmetic, their last bits would be a constraint of their own."""
    rows, columns = np.geomspace(0.1, 10, 12), np.geomspace(0.3, 3, 20)
    for seed in range(10):
        A, b, c = degenerate(12, 20, seed)
        bounds = np.stack([np.zeros(20), 9 / columns], 1)
        scaled = {"c": c * columns, "A_eq": A * np.outer(rows, columns), "b_eq": b * rows}
        found = solve({**scaled, "bounds": bounds}, device, dtype)
        expected = scipy.optimize.linprog(c, A_eq=A, b_eq=b, bounds=(0, 9)).fun
        assert found.fun.item() == pytest.approx(expected, rel=1e-3, abs=1e-3), seed


def test_rounding_a_degenerate_program_leaves_its_marginals_moderate(device, dtype):
    """A pivot on what is only rounding would make them 1e8 times the costs, or end in status 4."""
    A, b, c = degenerate(12, 20)
    rng = np.random.default_rng(0)
    rows, columns = 10 ** rng.uniform(-1, 1, (300, 12)), 10 ** rng.uniform(-1, 1, (300, 20))
    lp = {"c": c * columns, "A_eq": A * rows[:, :, None] * columns[:, None], "b_eq": b * rows}
    found = solve(lp, device, dtype)
    assert found.success.all()
    is_huge = abs(found.eqlin.marginals.cpu().numpy() * rows).max(1) >= 1e4
    is_from_simplex = (found.x == 0).any(1).cpu().numpy()
    assert not is_huge[is_from_simplex].any()
    # The interior-point method may follow the rounded program's own duals, which can be huge.
    assert is_huge.mean() < 0.01


def test_a_transport_with_rounded_marginals_is_optimal(device, dtype):
    """The supplies exceed the demands by 3e-8, which HiGHS allows too."""
    A_eq = np.vstack([np.kron(np.eye(3), np.ones(2)), np.kron(np.ones(3), np.eye(2))])
    b_eq = [np.float32(1 / 3)] * 3 + [0.5, 0.5]
    found = solve({"c": [1, 2, 3, 1, 2, 2], "A_eq": A_eq, "b_eq": b_eq}, device, dtype)
    assert found.status == 0
    assert found.fun.item() == pytest.approx(4 / 3, rel=1e-3)


def test_a_side_of_1e20_is_as_infinity(device, dtype):
    lps = [general(12, 3, 10, seed) for seed in range(100)]
    batch = {name: np.stack([lp[name] for lp in lps]) for name in lps[0]}
    unlimited = np.random.default_rng(0).random(batch["b_ub"].shape) < 0.3
    found, expected = (
        solve({**batch, "b_ub": np.where(unlimited, limit, batch["b_ub"])}, device, dtype)
        for limit in (1e20, np.inf)
    )
    assert set(expected.status.tolist()) >= {0, 2, 3}
    assert found.status.tolist() == expected.status.tolist()
    torch.testing.assert_close(found.fun, expected.fun)
    torch.testing.assert_close(found.x, expected.x)
    torch.testing.assert_close(found.ineqlin.marginals, expected.ineqlin.marginals)


def with_close_rows(seed):
    """The first equation becomes the second, but for the fifth digit. The solution stays."""
    A, b, c = solvable(30, 48, seed)
    for side in A, b:
        side[0] = side[1] + 1e-4 * side[0]
    no_inequalities = {"A_ub": np.zeros((0, 48)), "b_ub": np.zeros(0)}
    bounds = np.tile([0, np.inf], (48, 1))
    return {"c": c, **no_inequalities, "A_eq": A, "b_eq": b, "bounds": bounds}


def test_rows_that_agree_to_four_digits_are_told_apart(device, dtype):
    assert set(verdicts(map(with_close_rows, range(20)), device, dtype)) <= {RIGHT, HIGHS_WRONG}
