"""Plans that count tiles."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lplb_ext import Balancer
from tests.balance.checks import (
    assert_plans_optimally,
    assert_routes_exactly,
    balancer_for,
    picks_by_expert,
    random_case,
    random_cases,
)
from tests.judge.experts import BFLOAT16, best_quotas
from tests.judge.loads import Case, cases, on_our_placement

tiles = st.sampled_from([2, 3, 16, 128, 256, 1000, 2**31 - 1])


@pytest.mark.parametrize("setup", [(16, 32), (32, 32), (64, 64), (144, 32)], ids=str)
@pytest.mark.parametrize("tokens", [1, 64, 512])
def test_layers(device, source, setup, tokens):
    for case in cases(source, *setup, tokens)[::3]:
        assert_routes_exactly(case, device, tile=128)


@settings(max_examples=300)
@given(random_cases(), tiles)
def test_random_placements(device, case, tile):
    quotas = assert_plans_optimally(case, device, tile)
    assert (picks_by_expert(case, quotas > 0)[case.counts <= tile] <= 1).all()


@pytest.mark.sanitize
@pytest.mark.parametrize("ranks", [8, 48, 100])
def test_routes(device, ranks):
    assert_routes_exactly(random_case(ranks, 4, 3 * ranks, 400 * ranks, seed=0), device, tile=32)


@given(st.lists(st.integers(0, 60), min_size=3, max_size=3), st.integers(2, 20))
def test_one_split_has_the_best_of_all_quotas(device, counts, tile):
    """Fewest tiles on the busier rank, then fewest copies in use, then fewest picks there."""

    def order(here):
        quotas = np.array([[here, counts[1]], [counts[0] - here, counts[2]]])
        tiles = -(-quotas // tile)
        wastes_a_tile = tiles[:, 0].sum() > -(-counts[0] // tile)
        return tiles.sum(1).max(), (quotas > 0).sum(), wastes_a_tile, quotas.sum(1).max()

    quotas = assert_plans_optimally(Case(np.array([0, 1, 0, 2]), 2, np.array(counts)), device, tile)
    assert order(quotas[0]) == min(map(order, range(counts[0] + 1)))


def test_no_expert_is_split_where_another_rank_sets_the_peak(device):
    balancer = Balancer([0, 1, 0, 2, 3, -1], 3, tile=10).to(device)
    quotas = balancer.plan(torch.tensor([55, 9, 4, 100], device=device))
    assert quotas.tolist() == [0, 9, 55, 4, 100, 0]


@pytest.mark.parametrize("tokens", [64, 256])
def test_the_modelled_time_is_near_the_least(device, source, tokens):
    ours = least = 0
    for case in on_our_placement(source, 16, 32, tokens)[::12]:
        ours += BFLOAT16.slowest(assert_plans_optimally(case, device, BFLOAT16.tile), 16)
        least += BFLOAT16.slowest(best_quotas(case, BFLOAT16, seconds=3), 16)
    assert ours < 1.03 * least


@pytest.mark.parametrize("tile", [2, 128, 2**30, 2**31 - 1])
def test_too_many_picks_lose_only_the_balance(device, tile):
    case = random_case(48, 4, 144, picks=0, seed=0)
    counts = np.random.default_rng(0).integers(2**31, size=(20, 144))
    quotas = balancer_for(case, device, tile=tile).plan(torch.tensor(counts, device=device))
    for row, row_quotas in zip(counts, quotas.cpu().numpy(), strict=True):
        np.testing.assert_array_equal(picks_by_expert(case, row_quotas), row)
