"""Copies that are chosen for each batch."""

import re

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from lplb_ext import Balancer
from tests.balance.checks import (
    assert_optimal,
    assert_traffic_is_right,
    balancer_for,
    picks_by_expert,
    random_case,
    random_cases,
)
from tests.judge.copies import fill_greedily, least_imbalance
from tests.judge.flow import can_meet
from tests.judge.loads import deal, draw, trace_batches, unplaced_layers, with_empty_slots


def peak_of(case, tile=1):
    quotas = balancer_for(case, "cpu", tile=tile).plan(torch.tensor(case.counts)).numpy()
    return (-(-quotas // tile)).reshape(case.ranks, -1).sum(axis=1).max()


def filled(case, device, **options):
    """The case on its new placement, and the quotas. Checks what holds for any options."""
    counts, tile = torch.tensor(case.counts), options.get("tile", 1)
    balancer, on_cpu = (balancer_for(case, d, fill_empty=True, **options) for d in (device, "cpu"))
    placed, quotas = balancer.place(counts.to(device)).cpu(), balancer.plan(counts.to(device)).cpu()
    assert placed.dtype == torch.int32
    assert torch.equal(placed, on_cpu.place(counts))
    assert torch.equal(quotas, on_cpu.plan(counts))
    new, quotas = case._replace(phy2log=placed.numpy().astype(np.int64)), quotas.numpy()
    assert_optimal(new, quotas, tile)
    made = new.phy2log != case.phy2log
    assert (case.phy2log[made] == -1).all()
    assert quotas[made].all()
    assert not made.any() or peak_of(new, tile) < peak_of(case, tile)
    return new, quotas


def assert_beats_the_plain_method(cases, device):
    ours = [case.imbalance(peak_of(filled(case, device)[0])) for case in cases]
    plain = [case.imbalance(peak_of(fill_greedily(case))) for case in cases]
    assert np.mean(ours) <= np.mean(plain)
    assert max(ours) <= max(plain)


@st.composite
def homes(draw_from):
    ranks, per_rank, spare = (draw_from(st.integers(1, most)) for most in (70, 8, 3))
    seed, picks = draw_from(st.integers(0, 999)), draw_from(st.sampled_from([0, 40, 5000, 10**6]))
    weights = np.random.default_rng(seed).lognormal(size=ranks * per_rank)
    return with_empty_slots(draw(weights, picks, seed), ranks, spare)


@pytest.mark.parametrize(
    ("ranks", "spare"), [(8, 1), (8, 2), (32, 1), (32, 2), (64, 1), (64, 2), (128, 1)]
)
def test_layers(device, source, ranks, spare):
    assert_beats_the_plain_method(unplaced_layers(source, ranks, spare), device)


@pytest.mark.parametrize(("ranks", "spare"), [(8, 1), (16, 1), (16, 2)])
def test_real_batches(device, data, ranks, spare):
    cases = [with_empty_slots(counts, ranks, spare) for counts in trace_batches(data, "law")]
    assert_beats_the_plain_method(cases, device)


def test_it_is_near_the_best_choice(device, source):
    cases = unplaced_layers(source, 8, 1)[::10]
    ours = [case.imbalance(peak_of(filled(case, device)[0])) for case in cases]
    gaps = np.array(ours) - [least_imbalance(case, seconds=5)[1] for case in cases]
    assert gaps.min() > -1e-6
    assert gaps.mean() < 0.01


@settings(max_examples=150)
@given(random_cases(), st.sampled_from([1, 1, 8, 128]))
def test_random_placements(device, case, tile):
    assume((case.phy2log < 0).any())
    filled(case, device, tile=tile)


@settings(max_examples=100)
@given(homes())
def test_every_copy_lowers_the_peak(device, case):
    new, _ = filled(case, device)
    peak = peak_of(new)
    for slot in np.flatnonzero(new.phy2log != case.phy2log):
        without = np.where(np.arange(len(new.phy2log)) == slot, -1, new.phy2log)
        assert not can_meet(new._replace(phy2log=without), peak)


def test_a_target_trades_balance_for_copies(device, source):
    for case in unplaced_layers(source, 32, 2)[::10]:
        copies = []
        for target in 1, 1.1, 1.3, 32:
            new, _ = filled(case, device, target_imbalance=target)
            assert case.imbalance(peak_of(new)) <= target + 1e-3
            copies.append((new.phy2log != case.phy2log).sum())
        assert copies[0] > copies[1] > copies[2] >= copies[3] == 0


@pytest.mark.sanitize
@pytest.mark.parametrize("per_node", [1, 8, 32])
def test_copies_stay_inside_nodes(device, per_node):
    case = unplaced_layers(None, 64, 2)[0]
    new, quotas = filled(case, device, ranks_per_node=per_node)
    held = new.phy2log >= 0
    assert (new.rank_of_slot[held] // per_node == new.phy2log[held] // 4 // per_node).all()
    busiest_node = case.counts.reshape(-1, 4 * per_node).sum(axis=1).max()
    assert quotas.reshape(64, -1).sum(axis=1).max() <= 1.01 * busiest_node / per_node


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("ranks", "per_rank", "experts", "picks"),
    [(4, 9, 20, 900), (48, 5, 190, 9000), (3, 40, 100, 20_000), (512, 8, 2048, 100_000)],
)
@pytest.mark.parametrize("tile", [1, 16])
def test_routes_meet_the_quotas_of_the_new_placement(device, ranks, per_rank, experts, picks, tile):
    case = random_case(ranks, per_rank, experts, picks, seed=0, empty_share=0.8)
    new, quotas = filled(case, device, tile=tile)
    assert (new.phy2log != case.phy2log).any()
    balancer = balancer_for(case, device, tile=tile, fill_empty=True)
    sizes = np.zeros(ranks, int)
    sizes[:3] = picks // 2, 0, picks // 2
    ids = [torch.tensor(part, device=device) for part in deal(case, 0, sizes)]
    counts = torch.stack([balancer.count(part) for part in ids])
    slots = [balancer.dispatch(part, counts, rank).cpu().numpy() for rank, part in enumerate(ids)]
    np.testing.assert_array_equal(new.phy2log[np.concatenate(slots)], torch.cat(ids).cpu())
    np.testing.assert_array_equal(np.bincount(np.concatenate(slots), minlength=len(quotas)), quotas)
    assert_traffic_is_right(balancer, ids, counts, slots, new.phy2log)


@pytest.mark.parametrize("most", [2**22, 2**25, 2**31 - 1])
def test_too_many_picks_lose_only_the_balance(device, most):
    for counts in np.random.default_rng(0).integers(most, size=(10, 96), endpoint=True):
        case, on_device = with_empty_slots(counts, 12, 2), torch.tensor(counts, device=device)
        balancer = balancer_for(case, device, fill_empty=True)
        new = case._replace(phy2log=balancer.place(on_device).cpu().numpy())
        quotas = balancer.plan(on_device).cpu().numpy()
        np.testing.assert_array_equal(picks_by_expert(new, quotas), counts)
        assert counts.sum() >= 2**31 or case.imbalance(peak_of(new)) < 1.001


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_compiled(device, mode):
    balancer = Balancer([0, -1, 1, -1], 2, fill_empty=True).to(device)
    route = torch.compile(balancer.route, fullgraph=True, mode=mode)
    for hot, expected in [(0, [0, -1, 1, 0]), (1, [0, 1, 1, -1])] * 2:
        found = route(torch.full((5, 2), hot, device=device))
        assert found.phy2log.tolist() == expected
        assert found.sent.view(2, 2).sum(1).tolist() == [5, 5]
    assert balancer.phy2log.tolist() == [0, -1, 1, -1]


def test_a_batch_of_counts_and_the_calls_that_do_not_fill(device):
    counts = torch.tensor([[[8, 0], [4, 4]], [[0, 0], [1, 7]]], device=device)
    given = [0, -1, 1, -1]
    balancer = Balancer(given, 2, fill_empty=True).to(device)
    assert balancer.place(counts).tolist() == [[[0, -1, 1, 0], given], [given, [0, 1, 1, -1]]]
    assert Balancer(given, 2).to(device).place(counts).tolist() == [[given] * 2] * 2
    crowded = Balancer([0, 1, -1, -1], 2, fill_empty=True).to(device)
    assert crowded.lookup(torch.arange(2, device=device)).tolist() == [0, 1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"phy2log": [0, 1, 0]}, "fill_empty is True, but needs a slot of -1"),
        ({"target_imbalance": 0.05}, "target_imbalance is 0.05, but needs to be from 1 to"),
        ({"target_imbalance": float("nan")}, "target_imbalance is nan, but needs to be from 1 to"),
        ({"ranks_per_node": 2}, "ranks_per_node is 2, but needs to divide num_ranks, 3"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        Balancer(**{"phy2log": [0, 1, -1], "num_ranks": 3, "fill_empty": True, **options})


def test_an_update_needs_an_empty_slot_too():
    with pytest.raises(ValueError, match="fill_empty is True"):
        Balancer([0, 1, -1], 3, fill_empty=True).update([0, 1, 0])


@pytest.mark.parametrize("tile", [1, 8])
def test_a_batch_below_min_picks_makes_no_copy(device, tile):
    balancer = Balancer([0, -1, 1, -1], 2, fill_empty=True, tile=tile, min_picks=100).to(device)
    placements = balancer.place(torch.tensor([[90, 9], [90, 10]], device=device))
    assert placements.tolist() == [[0, -1, 1, -1], [0, -1, 1, 0]]
