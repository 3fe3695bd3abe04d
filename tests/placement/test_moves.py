"""Placing again near a previous placement, and copies that cross nodes."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lplb_ext import rebalance_experts
from lplb_ext.placement.cluster import Cluster, crossing_slots
from tests.judge.flow import best_integer_peak
from tests.judge.loads import Case, cases, draw, drifting, run_pair, trace_totals
from tests.placement.test_rebalance import assert_valid, mean_imbalance


@st.composite
def clusters(draw):
    nodes = draw(st.integers(1, 3))
    groups, ranks = nodes * draw(st.integers(1, 3)), nodes * draw(st.integers(1, 5))
    experts = groups * draw(st.integers(1, 6))
    slots = ranks * (-(-experts // ranks) + draw(st.integers(0, 2)))
    return experts, Cluster(slots, groups, nodes, ranks, draw(st.sampled_from([0, 1, 99])))


def placed(weight, cluster, **options):
    return rebalance_experts(
        torch.as_tensor(weight), *cluster[:4], max_crossing=cluster.max_crossing, **options
    )


def loads(seed, experts):
    return (np.random.default_rng(seed).lognormal(size=(2, 1, experts)) * 1000).astype(int)


def assert_groups_stay_home(phy2log, experts, cluster):
    """Some deal of whole groups to nodes leaves few enough copies elsewhere."""
    by_node, size = (
        [node.tolist() for node in phy2log.view(cluster.nodes, -1)],
        experts // cluster.groups,
    )
    crossing = 0
    for group in range(cluster.groups):
        members = set(range(group * size, (group + 1) * size))
        inside = [sum(e in members for e in node) for node in by_node]
        crossing += sum(inside) - max(
            n for n, node in zip(inside, by_node, strict=True) if members <= set(node)
        )
    assert crossing <= cluster.max_crossing


@settings(max_examples=200)
@given(clusters(), st.sampled_from([None, 0, 1, 2, 5]), st.booleans(), st.integers(0, 99))
def test_any_previous_placement(sizes, max_moves, is_ours, seed):
    (experts, cluster), rng = sizes, np.random.default_rng(seed)
    old_load, new_load = loads(seed, experts)
    previous = placed(old_load, cluster)[0]
    if not is_ours:
        others = rng.integers(-1, experts, cluster.slots - experts)
        previous = torch.tensor(rng.permutation([*range(experts), *others]))[None]
    phy2log, log2phy, copies = placed(new_load, cluster, previous=previous, max_moves=max_moves)
    old, new = previous[0].numpy(), phy2log[0].numpy()
    assert max_moves is None or (old != new).sum() <= max_moves
    before, after = (best_integer_peak(Case(p, cluster.ranks, new_load[0])) for p in (old, new))
    assert after <= before
    for expert, slots in enumerate(log2phy[0].tolist()):
        assert 0 < copies[0, expert] == (new == expert).sum()
        assert [slot for slot in slots if slot >= 0] == np.flatnonzero(new == expert).tolist()
    for was, now in zip(*(np.split(p, cluster.ranks) for p in (old, new)), strict=True):
        assert set(was[was != now]).isdisjoint(now[was != now])
    if is_ours:
        assert_groups_stay_home(previous, experts, cluster)
        assert_groups_stay_home(phy2log, experts, cluster)
        assert torch.equal(placed(old_load, cluster, previous=previous)[0], previous)
    if is_ours and max_moves is None:
        fresh = placed(new_load, cluster)[0][0].numpy()
        fresh = best_integer_peak(Case(fresh, cluster.ranks, new_load[0]))
        assert after <= fresh + 0.025 * new_load.sum() / cluster.ranks + 1


@pytest.mark.parametrize("cluster", [(288, 1, 1, 32), (288, 8, 4, 32), (256, 1, 1, 32)], ids=str)
def test_noise_moves_almost_nothing(source, cluster):
    history, cluster = run_pair(source)[0], Cluster(*cluster)
    noisy = history * np.random.default_rng(0).normal(1, 0.001, history.shape)
    previous = placed(history, cluster)[0]
    assert (placed(noisy, cluster, previous=previous)[0] != previous).float().mean() <= 0.01


def test_a_drift_takes_few_moves(source):
    history, current = run_pair(source)
    previous = placed(history, cluster := Cluster(288, 1, 1, 32))[0]
    results = placed(current, cluster, previous=previous)
    assert_valid(results, 256, 32)
    assert (results[0] != previous).sum(1).max() <= 28
    assert mean_imbalance(results[0], cases(source, 32, 32)) <= 1.01


def test_a_long_drift_keeps_room_for_the_next_load():
    cluster = Cluster(288, 1, 1, 32)
    *history, last = drifting(run_pair(None)[0][:24], steps=25, memory=0.95, seed=1)
    phy2log = placed(history[0], cluster)[0]
    for load in history[1:]:
        previous, phy2log = phy2log, placed(load, cluster, previous=phy2log)[0]
        assert (phy2log != previous).sum(1).max() <= 28
    assert torch.equal(placed(history[-1], cluster, previous=phy2log)[0], phy2log)
    next_batches = [Case(None, 32, (load * 1e4).astype(int)) for load in last]
    near, fresh = (
        mean_imbalance(placement, next_batches)
        for placement in (phy2log, placed(history[-1], cluster)[0])
    )
    assert near <= fresh + 0.02


@pytest.mark.parametrize("cluster", [(160, 1, 1, 16), (160, 4, 2, 16), (160, 4, 2, 16, 4)], ids=str)
@pytest.mark.parametrize("max_moves", [None, 5])
def test_room_keeps_the_promises(cluster, max_moves):
    """The placements of the property test above are too small to get much room."""
    cluster = Cluster(*cluster)
    first, *others = drifting(run_pair(None)[0][:4, :128], steps=5, memory=0.7)
    phy2log = placed(first, cluster)[0]
    for load in others:
        previous, counts = phy2log, (load * 1e5).astype(int)
        results = placed(counts, cluster, previous=previous, max_moves=max_moves)
        phy2log = results[0]
        assert_valid(results, 128, 16)
        assert max_moves is None or (phy2log != previous).sum(1).max() <= max_moves
        for old, new, picks in zip(previous, phy2log, counts, strict=True):
            assert_groups_stay_home(new, 128, cluster)
            before, after = (best_integer_peak(Case(p.numpy(), 16, picks)) for p in (old, new))
            assert after <= before


def test_another_task_takes_few_moves(data):
    intent, law = (trace_totals(data, task) for task in ("intent", "law"))
    previous = placed(intent, cluster := Cluster(80, 1, 1, 16))[0]
    phy2log = placed(law, cluster, previous=previous)[0]
    assert (phy2log != previous).sum(1).max() <= 20
    assert mean_imbalance(phy2log, [Case(None, 16, draw(w, 65536, 0)) for w in law]) <= 1.02


def test_groups_change_nodes_without_moving_the_rest():
    cluster, weight = Cluster(72, 8, 4, 8), np.ones((1, 64))
    previous = placed(weight, cluster)[0]
    weight[0, previous[0, :18].numpy()] = 3  # both groups of the first node
    phy2log = placed(weight, cluster, previous=previous)[0]
    assert_groups_stay_home(phy2log, 64, cluster)
    assert mean_imbalance(phy2log, [Case(None, 8, (weight[0] * 100).astype(int))]) < 1.34
    assert (phy2log != previous).sum() <= 28


def test_a_servers_first_placement_gets_its_groups_into_nodes():
    cluster, previous = Cluster(288, 8, 4, 32), torch.arange(288)[None] % 256
    phy2log = placed(run_pair(None)[0][:1], cluster, previous=previous)[0]
    assert_groups_stay_home(phy2log, 256, cluster)


def test_a_layer_with_no_load_stays():
    previous = [[3, 2, 1, 0, 0, 0]]
    assert placed([[0] * 4], Cluster(6, 1, 1, 2), previous=previous)[0].tolist() == previous


def test_a_few_crossing_copies_win_back_most_of_the_balance(data):
    cluster = Cluster(288, 8, 4, 32, max_crossing=8)
    phy2log = placed(run_pair(data)[0], cluster)[0]
    assert crossing_slots(phy2log, 256, cluster).sum(1).tolist() == [8] * 58
    assert mean_imbalance(phy2log, cases(data, 32, 32)) <= 1.12


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_moves": 1}, "needs the previous placement"),
        ({"previous": [[0, 1, 2, 3]], "max_moves": -1}, "the most moves is -1"),
        ({"previous": [0, 1, 2, 3]}, r"shape \(4,\), but needs \(layers, slots\), \(1, 4\)"),
        ({"previous": [[0, 1, 2, 2]]}, "in layer 0 of previous, expert 3 has no slot"),
        ({"previous": [[0.0, 1, 2, 3]]}, "needs an integer dtype"),
        ({"max_crossing": 1}, "that needs groups"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        rebalance_experts(torch.ones(1, 4), 4, None, 1, 2, **options)
