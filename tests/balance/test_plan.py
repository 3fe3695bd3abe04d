"""The plan's peak is the least possible."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lplb_ext import Balancer
from tests.balance.checks import (
    assert_optimal,
    assert_plans_optimally,
    balancer_for,
    forest_case,
    picks_by_expert,
    random_case,
    random_cases,
)
from tests.judge.flow import best_integer_peak
from tests.judge.loads import SETUPS, Case, cases, chain, greedy_placement, recorded_counts, ring

# One for each graph of the flow on the GPU: a warp with one word, a warp with two, and the block.
each_planner = pytest.mark.parametrize("ranks", [8, 48, 100])


@pytest.mark.parametrize("setup", SETUPS, ids=str)
@pytest.mark.parametrize("tokens", [1, 16, 512])
def test_layers(device, source, setup, tokens):
    for case in cases(source, *setup, tokens):
        assert_plans_optimally(case, device)


def test_the_peak_equals_the_judges(device):
    case = cases(None, 32, 64)[0]
    quotas = assert_plans_optimally(case, device)
    assert quotas.reshape(32, -1).sum(axis=1).max() == best_integer_peak(case)


@settings(max_examples=300)
@given(random_cases())
def test_random_placements(device, case):
    assert_plans_optimally(case, device)


@settings(max_examples=300)
@given(st.integers(2, 140), st.sampled_from([30, 3000, 10**6, 2**31 - 1]), st.integers(0, 9999))
def test_forests(device, ranks, picks, seed):
    assert_plans_optimally(forest_case(ranks, picks, seed), device)


@pytest.mark.sanitize
@pytest.mark.parametrize("tile", [1, 16])
def test_forests_of_each_size(device, tile):
    for ranks in 3, 20, 40, 70, 128:
        assert_plans_optimally(forest_case(ranks, 1000 * ranks, seed=ranks), device, tile)


@pytest.mark.parametrize("ranks", [2, 3, 31, 32, 33, 63, 64, 65, 128, 129, 320, 512])
def test_rings(device, ranks):
    for seed in range(3):
        assert_plans_optimally(ring(ranks, seed), device)


@pytest.mark.sanitize
@pytest.mark.parametrize("ranks", [32, 64, 512])
@pytest.mark.parametrize("slope", [-900, 10, 900, 50_000])
def test_chains(device, ranks, slope):
    assert_plans_optimally(chain(ranks, slope), device)


@pytest.mark.parametrize("ranks", [7, 32, 64, 65, 320, 512])
def test_one_expert_on_every_rank(device, ranks):
    phy2log = np.stack([np.zeros(ranks, int), 1 + np.arange(ranks)], axis=1).ravel()
    counts = np.random.default_rng(0).integers(1000, size=ranks + 1)
    counts[0] = 400 * ranks
    assert_plans_optimally(Case(phy2log, ranks, counts), device)


@pytest.mark.parametrize("splits", [32, 33, 64, 65])
def test_many_splits_on_few_ranks(device, splits):
    phy2log = np.array([[*range(splits), splits], [*range(splits), splits + 1]]).ravel()
    counts = np.append(np.arange(splits) + 10, [10 * splits, 0])
    assert_plans_optimally(Case(phy2log, 2, counts), device)


@pytest.mark.parametrize(
    ("phy2log", "counts", "expected"),
    [
        ([0, 0, 1, 0, 2, 3], [10, 2, 4, 2], [7, 0, 2, 3, 4, 2]),  # two copies on one rank
        ([0, -1, 1, 0, 2, -1], [10, 6, 0], [2, 0, 6, 8, 0, 0]),  # empty slots
        ([3, 1, 0, 2], [5, 6, 7, 8], [8, 6, 5, 7]),  # no spare slots
        ([0, 1, -1, -1], [5, 6], [5, 6, 0, 0]),  # a rank that holds nothing
        ([0, 1, 0, 2], [8, -3, 4], [6, 0, 2, 4]),  # a negative count is read as 0
    ],
)
def test_small_cases(device, phy2log, counts, expected):
    assert (
        Balancer(phy2log, 2).to(device).plan(torch.tensor(counts).to(device)).tolist() == expected
    )


@pytest.mark.parametrize("setup", [(32, 32), (64, 64), (320, 64)], ids=str)
def test_a_skewed_recording(device, data, setup):
    layers = recorded_counts(data, "dsr1_skewed")[3:]
    for counts, stale in zip(layers, np.roll(layers, 1, axis=0), strict=True):
        for weights in (counts, stale):
            assert_plans_optimally(
                Case(greedy_placement(weights, *setup), setup[0], counts), device
            )


def test_a_recording_of_zeros(device, data):
    counts = torch.tensor(recorded_counts(data, "dsr1_all_zero"), device=device)
    quotas = balancer_for(cases(data, 16, 16)[0], device).plan(counts)
    assert quotas.shape == (61, 272)
    assert not quotas.any()


@each_planner
def test_the_most_picks(device, ranks):
    case = random_case(ranks, 4, 3 * ranks, picks=2**31 - 1, seed=0)
    assert_plans_optimally(case, device)


@each_planner
@pytest.mark.parametrize("most", [2**25, 2**28, 2**31 - 1])
def test_too_many_picks_lose_only_the_balance(device, ranks, most):
    case = random_case(ranks, 4, 3 * ranks, picks=0, seed=0)
    counts = np.random.default_rng(0).integers(most, size=(20, 3 * ranks), endpoint=True)
    quotas = balancer_for(case, device).plan(torch.tensor(counts, device=device))
    for row, row_quotas in zip(counts, quotas.cpu().numpy(), strict=True):
        np.testing.assert_array_equal(picks_by_expert(case, row_quotas), row)


@pytest.mark.sanitize
@each_planner
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_a_strided_batch(device, ranks, dtype):
    case = random_case(ranks, 4, 3 * ranks, picks=0, seed=0)
    counts = np.random.default_rng(0).integers(1000, size=(3 * ranks, 2, 3))
    batch = torch.tensor(counts, dtype=dtype, device=device).permute(2, 1, 0)
    quotas = balancer_for(case, device).plan(batch).cpu().numpy()
    assert quotas.shape == (3, 2, 4 * ranks)
    for index in np.ndindex(3, 2):
        assert_optimal(case._replace(counts=counts.T[index]), quotas[index])


def test_an_empty_batch(device):
    counts = torch.zeros(2, 0, 3, dtype=torch.int32, device=device)
    assert Balancer([0, 1, 0, 2], 2).to(device).plan(counts).shape == (2, 0, 4)
