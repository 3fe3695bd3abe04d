"""Every layer of every set-up, against the float64 iteration."""

import numpy as np
import pytest
import torch

import lplb_ext
from tests.ipm.problems import assert_matches_float64, solve
from tests.judge.barrier import affine_scaling, best_peak, build_lp, peak_of, rotated
from tests.judge.loads import SETUPS, cases

each_setup = pytest.mark.parametrize("setup", SETUPS, ids=str)


@each_setup
def test_x_and_peak(device, source, setup):
    for case in cases(source, *setup):
        x, expected = assert_matches_float64(build_lp(case), device)
        assert peak_of(case, x) == pytest.approx(peak_of(case, expected), rel=0.005)


@each_setup
def test_rotated_and_shuffled(device, source, setup):
    for layer, case in enumerate(cases(source, *setup)):
        a, b, c = rotated(build_lp(case), seed=layer)
        order = np.append(np.random.default_rng(layer).permutation(len(c) - 1), len(c) - 1)
        x, expected = assert_matches_float64((a[:, order], b, c[order]), device)
        back = np.argsort(order)
        assert peak_of(case, x[back]) == pytest.approx(peak_of(case, expected[back]), rel=0.01)


@each_setup
def test_more_iterations_never_undo_the_progress(device, source, setup):
    for case in cases(source, *setup):
        lp = build_lp(case)
        after_five = peak_of(case, solve(lp, device)[0])
        for num_iters in (6, 7, 8, 10, 15, 25, 50):
            x, accepted = solve(lp, device, num_iters)
            assert accepted
            assert peak_of(case, x) <= 1.005 * after_five


@each_setup
def test_one_iteration_is_not_accepted(device, source, setup):
    for case in cases(source, *setup):
        x, accepted = solve(build_lp(case), device, num_iters=1)
        assert not accepted
        assert (x == 0.5).all()


def test_more_iterations_approach_the_optimum(device, source):
    def mean_gap(num_iters):
        peaks = [peak_of(case, solve(build_lp(case), device, num_iters)[0]) for case in layers]
        return np.mean(np.array(peaks) / best - 1)

    layers = cases(source, 32, 64)[:12]
    best = np.array([best_peak(case) for case in layers])
    assert -1e-6 < mean_gap(20) < mean_gap(5) / 3


@pytest.mark.parametrize("num_iters", [0, 3, 4, 5, 6, 8])
def test_float64_follows_the_judge_closely(source, num_iters):
    for case in cases(source, 16, 32):
        lp = build_lp(case)
        expected, expected_accepted = affine_scaling(*lp, num_iters)
        x, accepted = solve(lp, "cpu", num_iters, torch.float64)
        assert accepted == expected_accepted
        np.testing.assert_allclose(x, expected, rtol=0, atol=1e-7)


@pytest.mark.parametrize(
    ("setup", "expected"),
    list(zip(SETUPS, [1.016, 1.089, 1.045, 1.161, 1.085, 1.313, 1.869], strict=True)),
    ids=str,
)
@pytest.mark.usefixtures("fresh_compiler")
def test_imbalance_of_real_loads_in_a_compiled_graph(device, data, setup, expected):
    compiled = torch.compile(torch.ops.lplb.solve_ipm, fullgraph=True, dynamic=True)
    imbalances = []
    for case in cases(data, *setup):
        lp = lplb_ext.balancing_lp(case.phy2log, case.ranks, torch.tensor(case.counts).to(device))
        imbalances.append(case.imbalance(peak_of(case, compiled(*lp[:3]).cpu().numpy())))
    assert np.mean(imbalances) == pytest.approx(expected, abs=0.003)
