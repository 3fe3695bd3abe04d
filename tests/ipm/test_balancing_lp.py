import re

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import lplb_ext
from tests.judge.barrier import build_lp, split_slots
from tests.judge.loads import SETUPS, Case, cases


def assert_equals_the_judge(case, device):
    phy2log, counts = (torch.tensor(v, device=device) for v in (case.phy2log, case.counts))
    lp = lplb_ext.balancing_lp(phy2log, case.ranks, counts)
    assert {t.device for t in lp} == {counts.device}
    assert lp.slots.tolist() == split_slots(case).tolist()
    for ours, expected in zip(lp[:3], build_lp(case), strict=True):
        torch.testing.assert_close(ours.cpu(), torch.tensor(expected).float())


@pytest.mark.parametrize("setup", SETUPS, ids=str)
def test_layers(device, source, setup):
    for case in cases(source, *setup)[::10]:
        assert_equals_the_judge(case, device)


@given(st.integers(1, 9), st.integers(1, 6), st.integers(0, 3), st.integers(0, 999))
def test_random_placements(device, ranks, per_rank, most_picks, seed):
    rng = np.random.default_rng(seed)
    experts = rng.integers(1, ranks * per_rank + 1)
    spare = rng.integers(experts, size=ranks * per_rank - experts)
    phy2log = rng.permutation(np.append(np.arange(experts), spare))
    assert_equals_the_judge(
        Case(phy2log, ranks, rng.integers(most_picks + 1, size=experts)), device
    )


def test_a_batch_of_counts_in_float64():
    counts = torch.tensor([[90, 10, 20], [5, 40, 30]], dtype=torch.float64)
    lp = lplb_ext.balancing_lp([0, 1, 0, 2], 2, counts)
    for A, b, row in zip(lp.A, lp.b, counts, strict=True):
        expected = build_lp(Case(np.array([0, 1, 0, 2]), 2, row.numpy()))
        np.testing.assert_allclose(A, expected[0], atol=1e-15)
        np.testing.assert_allclose(b, expected[1], atol=1e-15)
    shares = lplb_ext.solve_ipm(*lp[:3], num_iters=20)[0, : len(lp.slots)]
    assert (shares * 120).tolist() == pytest.approx([50, 40], abs=0.01)


def test_empty_slots_and_negative_counts():
    lp = lplb_ext.balancing_lp([0, -1, 1, 0, 2, -1], 2, [6, 2, -5])
    assert lp.slots.tolist() == [0, 3]
    assert lp.b.tolist() == [0.75, -0.25, 0]


@pytest.mark.parametrize(
    ("phy2log", "ranks", "experts", "message"),
    [
        ([0, 2, 0, 2], 2, 3, "expert 1 has no slot"),
        ([0, 1, 2], 2, 3, "phy2log has 3 slots, but needs a multiple of num_ranks, 2"),
        ([0, 1, 2, 3], 2, 3, "phy2log[3] is 3, but needs to be an expert from 0 to 2"),
        ([0, -2], 2, 1, "phy2log[1] is -2"),
        ([[0, 1]], 1, 2, "phy2log has shape (1, 2), but needs (slots,)"),
        ([0.0, 1.0], 1, 2, "phy2log has dtype torch.float32, but needs an integer dtype"),
        ([0], 0, 1, "num_ranks is 0, but needs to be from 1 to 512"),
        ([0] * 513, 513, 1, "num_ranks is 513, but needs to be from 1 to 512"),
        ([0] * 4097, 1, 1, "slots in phy2log is 4097, but needs to be from 1 to 4096"),
        (list(range(2049)), 1, 2049, "experts is 2049, but needs to be from 1 to 2048"),
    ],
)
def test_a_bad_placement(phy2log, ranks, experts, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        lplb_ext.balancing_lp(phy2log, ranks, torch.ones(experts))
