import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse.csgraph import connected_components

from lplb_ext import rebalance_experts
from lplb_ext.placement.cluster import Cluster
from lplb_ext.placement.fresh import place_like_eplb
from tests.judge.flow import best_integer_peak
from tests.judge.loads import HISTORY, SETUPS, Case, cases, recorded_counts, run_counts, run_pair

# The most that the mean imbalance on DeepSeek-V3's loads may be, with the optimal split.
GOALS = dict(zip(SETUPS, [1.009, 1.033, 1.010, 1.062, 1.025, 1.144, 1.870], strict=True))
BY_NODE = [(16, 32), (32, 32), (32, 64)]


def assert_valid(results, experts, ranks, nodes=1):
    phy2log, log2phy, copies = results
    assert {t.dtype for t in results} == {torch.int64}
    assert log2phy.shape == (len(phy2log), experts, copies.max())
    for row, slots_of, counts in zip(*(t.numpy() for t in results), strict=True):
        assert counts.min() >= 1
        np.testing.assert_array_equal(np.bincount(row), counts)
        for expert, slots in enumerate(slots_of):
            padding = [-1] * (len(slots) - counts[expert])
            assert slots.tolist() == [*np.flatnonzero(row == expert), *padding]
        for held in row.reshape(ranks, -1):
            assert len(set(held)) == min(len(held), experts // nodes)


def mean_imbalance(placements, layers):
    moved = [
        case._replace(phy2log=np.asarray(p)) for p, case in zip(placements, layers, strict=True)
    ]
    return np.mean([case.imbalance(best_integer_peak(case)) for case in moved])


@given(
    nodes=st.integers(1, 3),
    groups_a_node=st.integers(1, 3),
    group_size=st.integers(1, 6),
    ranks_a_node=st.integers(1, 7),
    extra=st.integers(0, 4),
    sigma=st.sampled_from([0, 0.5, 4]),
    seed=st.integers(0, 99),
)
def test_any_cluster(nodes, groups_a_node, group_size, ranks_a_node, extra, sigma, seed):
    groups, ranks = nodes * groups_a_node, nodes * ranks_a_node
    experts = groups * group_size
    slots = ranks * (-(-experts // ranks) + extra)
    rng = np.random.default_rng(seed)
    weight = rng.lognormal(sigma=sigma, size=(3, experts)) * (rng.random((3, experts)) < 0.8)
    weight[0] = 0
    results = rebalance_experts(torch.tensor(weight), slots, groups, nodes, ranks)
    assert_valid(results, experts, ranks, nodes)
    for row in results[0]:
        assert {len((node // group_size).unique()) for node in row.view(nodes, -1)} == {
            groups_a_node
        }
    again = rebalance_experts(torch.tensor(weight), slots, groups, nodes, ranks, True)
    assert all(map(torch.equal, results, again))


@given(
    ranks=st.integers(2, 24),
    spare=st.integers(0, 2),
    sigma=st.sampled_from([0.3, 1, 2]),
    seed=st.integers(0, 99),
)
def test_it_keeps_up_with_eplb_if_the_load_stays(ranks, spare, sigma, seed):
    counts = (np.random.default_rng(seed).lognormal(sigma=sigma, size=3 * ranks) * 1e4).astype(int)
    weight, slots = torch.tensor(counts)[None], (3 + spare) * ranks
    layers = [Case(None, ranks, counts)]
    ours = mean_imbalance(rebalance_experts(weight, slots, None, 1, ranks)[0], layers)
    assert (
        ours <= mean_imbalance(place_like_eplb(weight, Cluster(slots, 1, 1, ranks)), layers) + 0.005
    )


@pytest.mark.parametrize("setup", SETUPS, ids=str)
def test_it_meets_a_changed_load_better_than_eplb(source, setup):
    ranks, spare = setup
    layers = cases(source, *setup)
    phy2log, *_ = rebalance_experts(torch.tensor(run_pair(source)[0]), 256 + spare, 1, 1, ranks)
    ours, theirs = (mean_imbalance(p, layers) for p in (phy2log, [c.phy2log for c in layers]))
    if spare < ranks:  # most ranks share no expert, so there is nothing to link
        assert ours == pytest.approx(theirs, abs=0.002)
    else:
        assert ours - 1 < 0.7 * (theirs - 1)
    assert not source or ours <= GOALS[setup]


@pytest.mark.parametrize("setup", BY_NODE, ids=str)
def test_groups_inside_nodes_keep_up_with_eplb(data, setup):
    ranks, spare = setup
    history = run_counts(data, HISTORY)
    ours, *_ = rebalance_experts(torch.tensor(history), 256 + spare, 8, ranks // 8, ranks)
    theirs = np.load(data / "moe" / "eplb_placements.npz")[f"ep{ranks}_r{spare}_by_node"]
    for layers in cases(data, *setup), [Case(None, ranks, row // 100) for row in history]:
        assert mean_imbalance(ours, layers) <= mean_imbalance(theirs, layers) + 0.005


@pytest.mark.parametrize("setup", SETUPS, ids=str)
def test_eplbs_method_gives_eplbs_balance(data, setup):
    ranks, spare = setup
    layers = cases(data, *setup)
    made = place_like_eplb(
        torch.tensor(run_counts(data, HISTORY)), Cluster(256 + spare, 1, 1, ranks)
    )
    expected = mean_imbalance([case.phy2log for case in layers], layers)
    assert mean_imbalance(made, layers) == pytest.approx(expected, abs=0.001)


def test_one_spare_slot_a_rank_links_all_ranks():
    phy2log, *_ = rebalance_experts(torch.tensor(run_pair(None)[0]), 288, None, 4, 32)
    for held in torch.nn.functional.one_hot(phy2log.view(-1, 32, 9)).sum(2):
        assert connected_components((held @ held.T).numpy())[0] == 1


@pytest.mark.parametrize("name", ["dsr1_all_zero", "dsr1_skewed"])
def test_recorded_loads(data, name):
    assert_valid(
        rebalance_experts(torch.tensor(recorded_counts(data, name)), 320, 8, 5, 40), 256, 40
    )


def test_groups_cross_nodes_when_asked_or_when_they_do_not_divide(device):
    weight = torch.arange(1, 25, device=device)[None]
    free = rebalance_experts(weight, 30, None, 1, 6)[0]
    assert torch.equal(rebalance_experts(weight, 30, 4, 3, 6)[0], free)
    assert torch.equal(rebalance_experts(weight, 30, 4, 2, 6, False)[0], free)
    assert not torch.equal(rebalance_experts(weight, 30, 4, 2, 6)[0], free)


def test_the_scale_of_the_weights_does_not_matter():
    weight = torch.tensor(run_pair(None)[0][:2])
    expected = rebalance_experts(weight, 272, None, 1, 16)[0]
    for scale in 2.0**-900, 2.0**1018:
        assert torch.equal(rebalance_experts(weight * scale, 272, None, 1, 16)[0], expected)


def test_the_limits_and_no_layers():
    weight = torch.rand(1, 2048, generator=torch.Generator().manual_seed(0)) ** 4
    assert_valid(rebalance_experts(weight, 4096, None, 1, 512), 2048, 512)
    shapes = [t.shape for t in rebalance_experts(torch.ones(0, 4), 6, None, 1, 2)]
    assert shapes == [(0, 6), (0, 4, 1), (0, 4)]


@pytest.mark.parametrize(
    ("weight", "sizes", "message"),
    [
        (torch.ones(4), (4, 1, 1, 2), r"shape \(4,\), but needs \(layers, experts\)"),
        (torch.tensor([[1, -1]]), (4, 1, 1, 2), r"weight\[0, 1\] is -1"),
        (torch.tensor([[torch.nan, 1]]), (4, 1, 1, 2), r"weight\[0, 0\] is nan"),
        (torch.ones(1, 2049), (4096, 1, 1, 2), "experts is 2049, but .* 2048"),
        (torch.ones(1, 4), (4098, 1, 1, 2), "slots is 4098, but .* 4096"),
        (torch.ones(1, 4), (513, 1, 1, 513), "ranks is 513, but .* 512"),
        (torch.ones(1, 4), (2, 1, 1, 2), "slots is 2, but needs to be from 4"),
        (torch.ones(1, 4), (5, 1, 1, 2), "5 slots .* among 2 ranks"),
        (torch.ones(1, 4), (6, 3, 1, 2), "4 experts .* among 3 groups"),
        (torch.ones(1, 4), (6, 2, 2, 3), "3 ranks .* among 2 nodes"),
        (torch.ones(1, 4), (6, 2, 3, 3, True), "2 groups .* among 3 nodes"),
        (torch.ones(1, 4), (6, None, 1, 3, True), "num_groups is None"),
    ],
)
def test_bad_arguments(weight, sizes, message):
    with pytest.raises(ValueError, match=message):
        rebalance_experts(weight, *sizes)
