"""Counting and dispatching."""

import numpy as np
import pytest
import torch
from hypothesis import given

from lplb_ext import Balancer
from tests.balance.checks import (
    assert_routes_exactly,
    balancer_for,
    random_case,
    random_cases,
)
from tests.judge.loads import SETUPS, Case, cases, deal, greedy_placement, ring

each_dtype = pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)


@pytest.mark.parametrize("setup", SETUPS, ids=str)
@pytest.mark.parametrize("tokens", [1, 16, 512])
def test_layers(device, source, setup, tokens):
    for case in cases(source, *setup, tokens):
        assert_routes_exactly(case, device)


@given(random_cases())
def test_random_placements_with_uneven_ranks(device, case):
    rng = np.random.default_rng(0)
    sizes = rng.multinomial(case.counts.sum(), rng.dirichlet(np.full(case.ranks, 0.3)))
    assert_routes_exactly(case, device, deal(case, 0, sizes), torch.int64)


@pytest.mark.parametrize("ranks", [5, 64, 320])
def test_rings(device, ranks):
    assert_routes_exactly(ring(ranks, seed=0, tokens_per_rank=16), device)


@pytest.mark.sanitize
@each_dtype
@pytest.mark.parametrize("picks", [1, 31, 769, 3072, 3073, 5000, 8192, 8193, 100_001])
def test_sizes_around_each_change_of_grid(device, dtype, picks):
    case = random_case(3, 20, 40, picks + 100, seed=picks)
    assert_routes_exactly(case, device, deal(case, 0, [60, picks, 40]), dtype)


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("ranks", "per_rank", "experts"), [(2, 90, 120), (2, 160, 160), (4, 1024, 2048)]
)
def test_many_splits(device, ranks, per_rank, experts):
    assert_routes_exactly(random_case(ranks, per_rank, experts, 20_000, seed=0), device)


@pytest.mark.parametrize(
    ("ranks", "per_rank", "experts"),
    [(512, 8, 2048), (512, 8, 1), (512, 8, 40), (1, 4096, 2048), (512, 4, 2048)],
)
def test_the_limits(device, ranks, per_rank, experts):
    assert_routes_exactly(random_case(ranks, per_rank, experts, 300_000, seed=0), device)


def test_every_expert_split_at_the_limits(device):
    case = random_case(512, 8, 2048, 300_000, seed=0)
    case = case._replace(phy2log=np.random.default_rng(0).permutation(4096) // 2)
    assert_routes_exactly(case, device, deal(case, 0, [200_000, *[0] * 510, 100_000]))


def test_one_expert_picked_499_times(device):
    case = Case(np.array([0, 1, 0, 2, 0, 3]), 3, np.array([499, 10, 50, 1]))
    assert_routes_exactly(case, device)


def test_one_expert_always_in_the_same_column(device):
    ids = np.random.default_rng(0).integers(1, 5, size=(4, 300, 8))
    ids[:, :, 3] = 0
    case = Case(np.array([0, 1, 0, 2, 0, 3, 0, 4]), 4, np.bincount(ids.ravel()))
    assert_routes_exactly(case, device, list(ids))


def test_real_router_output(device, data):
    ids = np.load(data / "moe" / "qwen15_topk_ids.npz")["topk_ids"].astype(np.int64)
    counts = np.bincount(ids.ravel(), minlength=60)
    case = Case(greedy_placement(counts, 8, 12), 8, counts)
    assert_routes_exactly(case, device, np.array_split(ids, 8))


def test_the_gpu_gives_the_cpus_slots(cuda):
    for case in cases(None, 16, 32, tokens_per_rank=2048)[:3]:
        np.testing.assert_array_equal(*(assert_routes_exactly(case, d) for d in (cuda, "cpu")))


@each_dtype
@pytest.mark.parametrize("shared_experts", [True, False])
def test_ids_that_name_no_routed_expert(device, dtype, shared_experts):
    balancer = balancer_for(cases(None, 16, 32)[0], device, shared_experts=shared_experts)
    limits = torch.iinfo(dtype)
    ids = [-1, -7, limits.min, 256, 257, 511, 512, limits.max, limits.max // 2 + 4, limits.min + 3]
    ids = torch.tensor(ids, dtype=dtype, device=device)
    assert not balancer.count(ids).any()
    shared = [288, 289, 543] if shared_experts else [-1] * 3
    for call in balancer, balancer.lookup:
        assert call(ids).tolist() == [-1, -1, -1, *shared, -1, -1, -1, -1]
    assert not balancer.route(ids).sent.any()


@pytest.mark.sanitize
@pytest.mark.parametrize("kind", [int, torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize(("rows", "valid"), [(8, 3), (8, 0), (8, 8), (8, 99), (3000, 1777)])
def test_padding(device, kind, rows, valid):
    balancer = balancer_for(cases(None, 16, 32)[0], device)
    ids = torch.tensor(np.random.default_rng(0).integers(-5, 600, size=(rows, 8)), device=device)
    num_valid = valid if kind is int else torch.tensor([valid], dtype=kind, device=device)
    assert torch.equal(balancer.count(ids, num_valid), balancer.count(ids[:valid]))
    slots = balancer(ids, num_valid)
    assert torch.equal(slots[:valid], balancer(ids[:valid]))
    assert (slots[valid:] == -1).all()
    assert torch.equal(balancer.route(ids, num_valid).sent, balancer.route(ids[:valid]).sent)
    assert torch.equal(balancer.lookup(ids, num_valid) < 0, slots < 0)


def test_a_negative_num_valid_on_the_device_is_read_as_zero(device):
    ids = torch.zeros(2, 2, dtype=torch.int32, device=device)
    assert (Balancer([0], 1).to(device)(ids, torch.tensor(-3, device=device)) == -1).all()


@pytest.mark.parametrize(
    "view",
    [
        lambda t: t.permute(2, 0, 1),
        lambda t: t[:, ::2, 1:],
        lambda t: t[0, 0].expand(9, -1),
        lambda t: t[1, 2, 3],
        lambda t: t[0, :0],
        lambda t: t[0, :, :0],
    ],
    ids=["permuted", "sliced", "expanded", "one number", "no rows", "no columns"],
)
def test_shapes_and_strides(device, view):
    balancer = Balancer([0, 1, 0, 2], 2).to(device)
    ids = view(torch.tensor(np.random.default_rng(0).integers(3, size=(4, 6, 8)), device=device))
    assert balancer.count(ids).tolist() == ids.flatten().bincount(minlength=3).tolist()
    assert torch.equal(balancer(ids), balancer(ids.flatten().clone()).view(ids.shape))


@pytest.mark.parametrize("rank", range(4))
def test_without_a_group_the_other_ranks_have_no_picks(device, rank):
    case = random_case(4, 5, 12, 1000, seed=0)
    ids_by_rank = deal(case, 0, 1000 * (np.arange(4) == rank))
    balancer = Balancer(case.phy2log, 4, rank=rank).to(device)
    ids = torch.tensor(ids_by_rank[rank], device=device)
    slots, route = balancer(ids), balancer.route(ids)
    np.testing.assert_array_equal(slots.cpu(), assert_routes_exactly(case, device, ids_by_rank))
    assert torch.equal(route.slots, slots)
    assert route.sent.tolist() == slots.bincount(minlength=20).tolist()
    assert torch.equal(route.received[rank], route.sent.view(4, 5)[rank])
    assert route.received.sum() == route.received[rank].sum()


@pytest.mark.sanitize
@pytest.mark.parametrize("ranks", [8, 100])
@pytest.mark.parametrize(
    ("least", "most"), [(0, 0), (-50, 5), (0, 2**22), (2**31 - 1, 2**31 - 1), (-(2**62), 2**62)]
)
def test_wrong_counts_still_give_each_pick_a_slot_of_its_expert(device, ranks, least, most):
    case = random_case(ranks, 4, 3 * ranks, 5000, seed=0)
    ids = np.concatenate(deal(case, seed=0))
    counts = np.random.default_rng(0).integers(least, most, (3 * ranks, ranks), endpoint=True)
    on_device = torch.tensor(ids, device=device), torch.tensor(counts, device=device).T
    slots = balancer_for(case, device).dispatch(*on_device, rank=3).cpu()
    assert (slots >= 0).all()
    np.testing.assert_array_equal(case.phy2log[slots], ids)
