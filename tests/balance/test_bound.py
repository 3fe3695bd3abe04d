"""With as many empty slots as others, the peak has a bound for any counts."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lplb_ext import Balancer
from lplb_ext.balance.bound import empty_slots_by_rank, most_picks
from tests.balance.checks import balancer_for, random_case
from tests.balance.test_fill import filled, peak_of
from tests.judge.copies import copies_sent, fill_from_one_giver
from tests.judge.loads import Case, unplaced_layers, with_empty_slots


@st.composite
def hard_counts(draw, ranks, per_rank):
    """Among them one hot expert, one hot rank, and ranks with many tiny experts."""
    rng = np.random.default_rng(draw(st.integers(0, 10**6)))
    by_expert, by_rank = (
        rng.lognormal(sigma=draw(st.sampled_from([0, 0.3, 2, 9])), size=shape)
        * (rng.random(shape) < draw(st.sampled_from([1, 1, 0.3])))
        for shape in [(ranks, per_rank), (ranks, 1)]
    )
    weights = (by_expert * by_rank).ravel() + 1e-30
    picks = draw(st.sampled_from([1, 7, 300, 10**5, 2**25, 2**31 - 1]))
    return rng.multinomial(picks, weights / weights.sum())


@st.composite
def setups(draw):
    per_node, nodes = draw(st.sampled_from([1, 2, 3, 8, 33, 70])), draw(st.sampled_from([1, 1, 2]))
    ranks = per_node * nodes
    per_rank = draw(st.sampled_from([1, 2, 5, 20] if ranks < 70 else [1, 3]))
    case = with_empty_slots(draw(hard_counts(ranks, per_rank)), ranks, per_rank)
    tile, target = draw(st.sampled_from([1, 1, 8, 256])), draw(st.sampled_from([1, 1, 1.05, 1.5]))
    return case, {"tile": tile, "target_imbalance": target, "ranks_per_node": per_node}


def bound_in_tiles(case, tile, target_imbalance, ranks_per_node):
    by_node = (-(-case.counts // tile)).reshape(case.ranks // ranks_per_node, -1).sum(axis=1)
    wanted = math.ceil(target_imbalance * by_node.sum() / case.ranks)
    return max(wanted, -(-by_node.max() // ranks_per_node))


@settings(max_examples=400)
@given(setups(), st.sampled_from([0, 0, 1000]))
def test_the_peak_meets_the_bound_and_fits_the_buffers(device, setup, min_picks):
    case, options = setup
    balancer, on_cpu = (
        balancer_for(case, d, fill_empty=True, min_picks=min_picks, **options)
        for d in (device, "cpu")
    )
    quotas = balancer.plan(torch.tensor(case.counts, device=device)).cpu().long()
    assert torch.equal(quotas, on_cpu.plan(torch.tensor(case.counts)))
    picks = int(case.counts.sum())
    assert quotas.sum() == picks
    by_rank = quotas.view(case.ranks, -1)
    if picks >= min_picks:
        assert (-(-by_rank // options["tile"])).sum(1).max() <= bound_in_tiles(case, **options)
    empty = min(empty_slots_by_rank(case.phy2log.tolist(), case.ranks))
    assert by_rank.sum(1).max() <= most_picks(balancer, empty, picks)


@settings(max_examples=100)
@given(setups())
def test_the_split_is_the_best_for_its_copies(device, setup):
    case, options = setup
    filled(case._replace(counts=case.counts % 2**20), device, **options)


@pytest.mark.sanitize
@pytest.mark.parametrize(("ranks", "per_rank"), [(3, 40), (40, 2), (100, 2), (512, 4)])
@pytest.mark.parametrize("tile", [1, 16])
def test_each_size_of_node(device, ranks, per_rank, tile):
    counts = np.random.default_rng(0).lognormal(5, size=ranks * per_rank).astype(np.int64)
    new, _ = filled(case := with_empty_slots(counts, ranks, per_rank), device, tile=tile)
    assert peak_of(new, tile) == bound_in_tiles(case, tile, 1, ranks)


@given(st.integers(2, 9), st.integers(0, 999), st.sampled_from([1, 8]))
def test_it_holds_where_experts_have_copies_already(device, ranks, seed, tile):
    held = random_case(ranks, 4, 3 * ranks, picks=5000, seed=seed, hot_share=0.4)
    phy2log = np.pad(held.phy2log.reshape(ranks, -1), [(0, 0), (4, 0)], constant_values=-1)
    case = Case(phy2log.ravel(), ranks, held.counts)
    new, _ = filled(case, device, tile=tile)
    assert peak_of(new, tile) == bound_in_tiles(case, tile, 1, ranks)


def test_with_fewer_empty_slots_no_bound_is_near_the_mean():
    case = with_empty_slots(np.array([10] * 8 + [0] * 8), 2, 1)
    assert peak_of(filled(case, "cpu")[0]) == 70
    assert most_picks(balancer_for(case, "cpu", fill_empty=True), 1, 80) == 80


@pytest.mark.parametrize("ranks", [8, 16, 32, 64])
def test_the_busiest_rank_sends_fewer_copies_than_with_one_giver(source, ranks):
    cases = unplaced_layers(source, ranks, 256 // ranks)[::3]
    ours, theirs = (
        np.mean([copies_sent(case, fill(case)).max() for case in cases])
        for fill in (lambda case: filled(case, "cpu")[0], fill_from_one_giver)
    )
    assert ours < theirs


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("phy2log", "counts", "peak"),
    [
        ([0, 0, -1], [900], 300),
        ([0, 0, 0, -1, -1], [1000], 200),
        ([0, 1, 0, 2, 0, 3, 4, -1], [900, 30, 20, 10, 40], 250),
    ],
)
def test_one_copy_relieves_every_holder_of_its_expert(device, phy2log, counts, peak):
    ranks = len(phy2log) if len(counts) == 1 else len(phy2log) // 2
    balancer = Balancer(phy2log, ranks, fill_empty=True).to(device)
    assert balancer.plan(torch.tensor(counts, device=device)).view(ranks, -1).sum(1).max() == peak
