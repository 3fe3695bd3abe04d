"""`lookup`, with and without an expected load."""

import copy
import io
import re

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lplb_ext import Balancer, Statistics
from tests.balance.checks import assert_optimal, balancer_for, random_case, random_cases
from tests.judge.flow import best_integer_peak
from tests.judge.loads import deal

# Expert 0 is on both ranks, beside expert 1 on the first and expert 2 on the second.
PLACEMENT = [0, 1, 0, 2]
FIRST_IS_BUSY, SECOND_IS_BUSY = [1, 9, 0], [1, 0, 9]


def expecting(load, device, **options):
    balancer = Balancer(PLACEMENT, 2, **options).to(device)
    balancer.expect(load)
    return balancer


def zeros(device, tokens=64):
    return torch.zeros(tokens, 1, dtype=torch.int32, device=device)


def slots_of(case, device, ids, load=None, **options):
    balancer = balancer_for(case, device, **options)
    balancer.expect(case.counts if load is None else load)
    return balancer.lookup(ids.to(device)).cpu()


def random_ids(case, tokens, seed=0):
    return torch.tensor(np.random.default_rng(seed).integers(len(case.counts), size=(tokens, 4)))


@given(random_cases(), st.sampled_from([1, 128]))
def test_without_a_load_each_expert_has_one_slot_on_all_ranks(device, case, tile):
    experts = torch.arange(len(case.counts), device=device)
    first, last = (balancer_for(case, device, rank=r, tile=tile) for r in (0, case.ranks - 1))
    slots = first.lookup(experts)
    assert torch.equal(last.lookup(experts.repeat(300)), slots.repeat(300))
    in_use = np.bincount(slots.cpu(), minlength=len(case.phy2log))
    assert_optimal(case._replace(counts=np.ones_like(case.counts)), in_use)


@given(random_cases(), st.sampled_from([1, 16, 128]), st.sampled_from([1, 7, 300, 5000]))
def test_any_load_gives_each_pick_its_expert_on_both_devices(device, case, tile, tokens):
    ids = random_ids(case, tokens)  # they have nothing to do with the load
    slots = slots_of(case, device, ids, tile=tile, rank=case.ranks - 1)
    np.testing.assert_array_equal(case.phy2log[slots], ids)
    assert torch.equal(slots, slots_of(case, "cpu", ids, tile=tile, rank=case.ranks - 1))


@given(random_cases(), st.sampled_from([1, 16]))
def test_a_slot_depends_on_no_other_pick_nor_on_their_order(device, case, tile):
    ids, others = random_ids(case, 200), random_ids(case, 200, seed=1)
    slots = slots_of(case, device, ids, tile=tile)
    is_kept = others % 2 == 0
    changed = slots_of(case, device, ids.where(is_kept, others - 1), tile=tile)
    assert torch.equal(changed[is_kept], slots[is_kept])
    assert torch.equal(slots_of(case, device, ids.flip(1), tile=tile), slots.flip(1))


@pytest.mark.parametrize("seed", range(3))
def test_all_ranks_together_come_near_the_least_peak(device, seed):
    case = random_case(8, 5, 24, picks=2**19, seed=seed)
    ids_by_rank = [torch.tensor(ids).view(-1, 8) for ids in deal(case, seed)]
    slots = torch.cat([slots_of(case, device, ids, rank=r) for r, ids in enumerate(ids_by_rank)])
    assert (slots.flatten() // 5).bincount().max() <= 1.01 * best_integer_peak(case)


@pytest.mark.parametrize(("tokens", "on_each"), [(32, [0, 32]), (1024, [512, 512])])
def test_only_an_expert_with_more_than_a_tile_is_split(device, tokens, on_each):
    slots = expecting([6, 1, 1], device, tile=128).lookup(zeros(device, tokens))
    assert sorted((slots == slot).sum().item() for slot in (0, 2)) == pytest.approx(on_each, abs=2)


def test_the_size_is_that_of_the_real_rows_or_the_one_given(device):
    balancer, ids = expecting([6, 1, 1], device, tile=128), zeros(device, 1024)
    small, large = balancer.lookup(ids[:32]), balancer.lookup(ids)
    assert not torch.equal(small, large[:32])
    for num_valid in 32, torch.tensor(32, device=device):
        padded = balancer.lookup(ids, num_valid)
        assert torch.equal(padded[:32], small)
        assert (padded[32:] == -1).all()
    assert torch.equal(balancer.lookup(ids[:32], total_picks=2048), large[:32])
    assert len(balancer.lookup(ids, total_picks=0).unique()) == 1
    assert len(balancer.lookup(ids, total_picks=2**40).unique()) == 2
    assert balancer.lookup(ids[:0]).shape == (0, 1)


def test_the_first_tokens_of_many_ranks_do_not_all_choose_alike(device):
    slots = []
    for rank in range(32):
        balancer = Balancer([0] * 32, 32, rank=rank).to(device)
        balancer.expect([1])
        slots.append(balancer.lookup(zeros(device, 1)).item())
    assert np.bincount(slots).max() <= 2


@pytest.mark.parametrize("scale", [1e-300, 1, 1e307])
def test_the_unit_does_not_matter(device, scale):
    balancer = expecting([scale * weight for weight in (8, 2, 6)], device)
    slots = balancer.lookup(zeros(device, 1024))
    assert (slots == 0).sum().item() == pytest.approx(768, abs=2)


def test_zeros_count_as_even(device):
    ids = zeros(device)
    slots = expecting([0, 0, 0], device).lookup(ids)
    assert torch.equal(slots, expecting(torch.ones(3, device=device), device).lookup(ids))
    assert slots.unique().tolist() == [0, 2]


@pytest.mark.parametrize(
    ("load", "message"),
    [
        ([1, float("nan"), 1], "load[1] is nan, but needs to be finite and not negative"),
        ([1, 1, float("inf")], "load[2] is inf"),
        ([-1, 1, 1], "load[0] is -1.0"),
        ([1, 1, 1, 1], "load has shape (4,), but needs (3,)"),
        ([[1, 1, 1]], "load has shape (1, 3), but needs (3,)"),
        (torch.ones(3, dtype=torch.complex64), "needs a real dtype"),
        (torch.ones(3, device="meta"), "load is on meta"),
    ],
)
def test_a_refused_load_leaves_the_old_one(device, load, message):
    balancer = expecting(FIRST_IS_BUSY, device)
    with pytest.raises(ValueError, match=re.escape(message)):
        balancer.expect(load)
    balancer.update(PLACEMENT)
    assert balancer.lookup(zeros(device)).unique().tolist() == [2]


def test_the_load_lasts_through_updates_moves_and_copies(device):
    load = torch.tensor(FIRST_IS_BUSY, dtype=torch.float64)
    with torch.device("meta"):
        balancer = Balancer(PLACEMENT, 2)
        balancer.expect(load)
    load.fill_(1)  # the balancer has its own
    balancer.to_empty(device=device)
    torch.save(balancer, file := io.BytesIO())
    with torch.serialization.safe_globals([Balancer, set]):
        loaded = torch.load(io.BytesIO(file.getvalue()))
    for one in balancer, copy.deepcopy(balancer), loaded:
        assert one.lookup(zeros(device)).unique().tolist() == [2]
        one.update([0, 2, 0, 1])
        assert one.lookup(zeros(device)).unique().tolist() == [0]
        assert list(one.state_dict()) == ["phy2log"]


def test_a_balancer_that_was_made_in_inference_mode(device):
    with torch.inference_mode():
        balancer = expecting(FIRST_IS_BUSY, device)
    balancer.expect(SECOND_IS_BUSY)
    assert balancer.lookup(zeros(device)).unique().tolist() == [0]


def test_empty_slots_stay_empty(device):
    balancer = Balancer([0, -1, 1, -1], 2, fill_empty=True).to(device)
    balancer.expect([100, 1])
    assert balancer.lookup(zeros(device)).unique().tolist() == [0]


def statistics_on(device, slots=4, rows=2**40):
    counts = torch.zeros(slots, dtype=torch.int32, device=device)
    return Statistics(counts, torch.tensor(True, device=device), torch.tensor(rows, device=device))


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize(("tokens", "rows"), [(5, 3), (5, -1), (40_000, 39_000), (300, 2**62)])
def test_the_statistics_count_the_real_rows_of_routed_experts(device, dtype, tokens, rows):
    case = random_case(8, 5, 24, picks=1000, seed=0)
    balancer = balancer_for(case, device)
    balancer.expect(case.counts)
    # Some are padding, and some are shared experts.
    ids = torch.tensor(np.random.default_rng(0).integers(-2, 30, (tokens, 4))).to(device, dtype)
    statistics, slots = statistics_on(device, 40, rows), balancer.lookup(ids)
    for enabled in True, False, True:
        statistics.enabled.fill_(enabled)
        assert torch.equal(balancer.lookup(ids, statistics=statistics), slots)
    real = slots[: max(rows, 0)].flatten()
    once = real[(real >= 0) & (real < 40)].bincount(minlength=40)
    assert statistics.counts.tolist() == (2 * once).tolist()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"counts": torch.zeros(3, dtype=torch.int32)}, "statistics.counts has shape"),
        ({"counts": torch.zeros(4)}, "statistics.counts has dtype"),
        ({"counts": torch.zeros(8, dtype=torch.int32)[::2]}, "needs to be contiguous"),
        ({"enabled": torch.tensor(1)}, "statistics.enabled has dtype"),
        ({"num_valid": torch.tensor([1, 2])}, "needs one element"),
    ],
)
def test_bad_statistics(change, message):
    with pytest.raises(RuntimeError, match=message):
        Balancer(PLACEMENT, 2).lookup(
            zeros("cpu"), statistics=statistics_on("cpu")._replace(**change)
        )


def test_a_negative_total():
    with pytest.raises(RuntimeError, match="total_picks is -1"):
        Balancer(PLACEMENT, 2).lookup(zeros("cpu"), total_picks=-1)


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_one_compiled_graph_follows_every_load(device, mode):
    balancer, statistics = Balancer(PLACEMENT, 2).to(device), statistics_on(device)

    @torch.compile(fullgraph=True, dynamic=True, mode=mode)
    def look_up(ids):
        return balancer.lookup(ids, total_picks=2 * ids.numel(), statistics=statistics)

    look_up(zeros(device, 5))
    statistics.counts.zero_()
    with torch._dynamo.config.patch(error_on_recompile=True):
        for load, slot, tokens in [(FIRST_IS_BUSY, 2, 64), (SECOND_IS_BUSY, 0, 70)] * 3:
            balancer.expect(load)
            assert look_up(zeros(device, tokens)).unique().tolist() == [slot]
    assert statistics.counts.tolist() == [210, 0, 192, 0]


def test_a_graph_that_was_captured_before_any_load_follows(cuda):
    balancer, ids = Balancer(PLACEMENT, 2).to(cuda), zeros(cuda)
    balancer.lookup(ids)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        slots = balancer.lookup(ids)
    for change, slot in [
        (lambda: balancer.expect(FIRST_IS_BUSY), 2),
        (lambda: balancer.expect(SECOND_IS_BUSY), 0),
        (lambda: balancer.update([0, 2, 0, 1]), 2),
        (lambda: balancer.phy2log.copy_(torch.tensor([1, 0, 2, 0])), 1),
    ]:
        change()
        graph.replay()
        assert slots.unique().tolist() == [slot]
