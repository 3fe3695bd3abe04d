"""Graphs of ranks on both sides of the limits of the GPU's sparse factorization."""

import itertools

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from tests.ipm.problems import assert_matches_float64, solve, with_feasible_start
from tests.judge.barrier import affine_scaling, best_peak, build_lp, peak_of
from tests.judge.loads import Case


def placement(ranks, splits, seed=0):
    """Each of `splits` lists the ranks of one expert's copies. Other experts fill the slots up."""
    held = [[] for _ in range(ranks)]
    for expert, split in enumerate(splits):
        for rank in split:
            held[rank].append(expert)
    others, slots = itertools.count(len(splits)), max(map(len, held)) + 1
    phy2log = np.array(
        [[*own, *itertools.islice(others, slots - len(own))] for own in held]
    ).ravel()
    copies = np.bincount(phy2log)
    return Case(phy2log, ranks, np.random.default_rng(seed).integers(50, 150, len(copies)) * copies)


def chain(ranks, copies=2):
    return [range(first, first + copies) for first in range(0, ranks - copies + 1, copies - 1)]


GRAPHS = {
    "no links": (64, [(0, 0), (5, 5)]),
    "a chain": (64, chain(64)),
    "a ring with padding": (50, [*chain(50), (49, 0)]),
    "a star, whose centre has many earlier neighbours": (64, [(9, rank) for rank in range(10, 50)]),
    "the most rounds": (64, [range(9), (20, 40)]),
    "a round too many": (64, [range(10), (20, 40)]),
    "many entries": (64, [range(first, first + 8) for first in range(0, 48, 8)]),
    "too many entries": (64, [range(first, first + 8) for first in range(0, 56, 8)]),
    "96 linked ranks": (96, chain(96, copies=3)),
    "128 linked ranks": (128, [range(first, first + 2) for first in range(0, 128, 2)]),
    "lone ranks too": (160, [*chain(60, copies=4), (3, 159)]),
}
each_graph = pytest.mark.parametrize(("ranks", "splits"), GRAPHS.values(), ids=GRAPHS)


@each_graph
@pytest.mark.sanitize
def test_any_values_and_costs(device, ranks, splits):
    a, b, c = build_lp(placement(ranks, splits))
    assert_matches_float64((a, b, c), device, tolerance=1e-4)
    rng = np.random.default_rng(0)
    c[:-2] = rng.uniform(0, 0.002, len(c) - 2)
    lp = with_feasible_start(a * rng.uniform(0.98, 1.02, a.shape), b, c)
    assert_matches_float64(lp, device, tolerance=1e-4)


@each_graph
def test_slacks_near_zero(device, ranks, splits):
    """Near the optimum, the ranks' matrix is singular but for the peak's column."""
    case = placement(ranks, splits)
    x, accepted = solve(build_lp(case), device, num_iters=50)
    assert accepted
    assert peak_of(case, x) == pytest.approx(best_peak(case), rel=0.01)


@given(ranks=st.integers(49, 128), experts=st.integers(1, 60), seed=st.integers(0, 99))
def test_random_graphs(device, ranks, experts, seed):
    rng = np.random.default_rng(seed)
    splits = [rng.integers(ranks, size=1 + rng.geometric(0.6)) for _ in range(experts)]
    lp = build_lp(placement(ranks, splits, seed))
    assume(affine_scaling(*lp)[1])
    assert_matches_float64(lp, device, tolerance=1e-4)
