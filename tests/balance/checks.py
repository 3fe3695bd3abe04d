"""What a right plan and a right dispatch are, and placements to try them on."""

from unittest.mock import patch

import numpy as np
import torch
from hypothesis import strategies as st

from lplb_ext import Balancer
from tests.judge.flow import can_meet
from tests.judge.loads import Case, deal, draw


def balancer_for(case, device, **options):
    return Balancer(case.phy2log, case.ranks, num_experts=len(case.counts), **options).to(device)


def picks_by_expert(case, quotas):
    used = case.phy2log >= 0
    assert (quotas >= 0).all()
    assert not quotas[~used].any()
    return np.bincount(case.phy2log[used], quotas[used], len(case.counts))


def assert_optimal(case, quotas, tile=1):
    """The quotas prove that their peak can be met; a maximum flow, that no lower one can."""
    np.testing.assert_array_equal(picks_by_expert(case, quotas), case.counts)
    tiles, in_tiles = -(-quotas // tile), case._replace(counts=-(-case.counts // tile))
    np.testing.assert_array_equal(picks_by_expert(case, tiles), in_tiles.counts)
    peak = tiles.reshape(case.ranks, -1).sum(axis=1).max()
    assert peak == 0 or not can_meet(in_tiles, peak - 1)


def assert_plans_optimally(case, device, tile=1):
    counts = torch.tensor(case.counts, dtype=torch.int32)
    quotas = balancer_for(case, device, tile=tile).plan(counts.to(device)).cpu()
    assert quotas.dtype == torch.int32
    assert_optimal(case, quotas.numpy(), tile)
    if device != "cpu":
        assert torch.equal(quotas, balancer_for(case, "cpu", tile=tile).plan(counts))
    return quotas.numpy()


def route_as(rank, balancer, ids, counts_by_rank):
    """What `route` gives in one process of a group."""
    with patch.object(balancer, "rank", rank):
        return balancer.route(ids, counts_by_rank=counts_by_rank)


def expected_routes(case, ids_by_rank, **options):
    balancer = balancer_for(case, "cpu", **options)
    counts = torch.stack([balancer.count(ids) for ids in ids_by_rank])
    return [route_as(rank, balancer, ids, counts) for rank, ids in enumerate(ids_by_rank)]


def assert_traffic_is_right(balancer, ids_by_rank, counts, slots_by_rank, phy2log):
    traffic = np.stack([np.bincount(s.ravel(), minlength=len(phy2log)) for s in slots_by_rank])
    ranks = len(ids_by_rank)
    for rank in {0, 1 % ranks, ranks // 2, ranks - 1}:
        route = route_as(rank, balancer, ids_by_rank[rank], counts)
        expected = slots_by_rank[rank], traffic[rank], np.hsplit(traffic, ranks)[rank], phy2log
        for found, right in zip(route, expected, strict=True):
            np.testing.assert_array_equal(found.cpu(), right)


def assert_routes_exactly(case, device, ids_by_rank=None, dtype=torch.int32, tile=1):
    """Every rank counts and dispatches on its own."""
    ids_by_rank = deal(case, seed=0) if ids_by_rank is None else ids_by_rank
    quotas = assert_plans_optimally(case, device, tile)
    balancer = balancer_for(case, device, tile=tile)
    sizes = [len(ids) for ids in ids_by_rank]
    on_device = torch.tensor(np.concatenate(ids_by_rank), dtype=dtype, device=device).split(sizes)
    counts = torch.stack([balancer.count(ids) for ids in on_device])
    expected = np.stack(
        [np.bincount(ids.ravel(), minlength=len(case.counts)) for ids in ids_by_rank]
    )
    np.testing.assert_array_equal(counts.cpu(), expected)

    slots = torch.cat([balancer.dispatch(ids, counts, rank) for rank, ids in enumerate(on_device)])
    assert slots.dtype == dtype
    slots = slots.cpu().numpy()
    np.testing.assert_array_equal(case.phy2log[slots], np.concatenate(ids_by_rank))
    np.testing.assert_array_equal(np.bincount(slots.ravel(), minlength=len(quotas)), quotas)

    sender = np.repeat(np.arange(case.ranks), [ids.size for ids in ids_by_rank])
    kept = slots.ravel()[case.rank_of_slot[slots.ravel()] == sender]
    could_keep = np.minimum(quotas, expected[case.rank_of_slot, case.phy2log])
    np.testing.assert_array_equal(np.bincount(kept, minlength=len(quotas)), could_keep)
    slots_by_rank = np.split(slots, np.cumsum(sizes)[:-1])
    assert_traffic_is_right(balancer, on_device, counts, slots_by_rank, case.phy2log)
    return slots


def random_case(ranks, per_rank, experts, picks, seed, empty_share=0.0, hot_share=0.0):
    """Of the spare slots, some are empty, some hold expert 0, and the others any expert."""
    rng = np.random.default_rng(seed)
    spare = rng.integers(experts, size=ranks * per_rank - experts)
    spare[rng.random(len(spare)) < hot_share] = 0
    spare[rng.random(len(spare)) < empty_share] = -1
    phy2log = rng.permutation(np.append(np.arange(experts), spare))
    weights = rng.lognormal(size=experts) * np.bincount(phy2log[phy2log >= 0]) ** 1.5
    return Case(phy2log, ranks, draw(weights, picks, seed))


def forest_case(ranks, picks, seed):
    """Trees of ranks. Most get one further split, which closes a cycle, and some get two."""
    rng = np.random.default_rng(seed)
    splits = []
    for tree in np.array_split(rng.permutation(ranks), rng.integers(1, min(ranks, 3) + 1)):
        joined, reach = 1, rng.choice([1, 3, ranks])
        while joined < len(tree):
            new = tree[joined : joined + rng.choice([1, 1, 2, 5])]
            splits.append([rng.choice(tree[:joined][-reach:]), *new])
            joined += len(new)
        splits += [rng.choice(tree, 2) for _ in range(rng.choice([0, 1, 1, 1, 2]))]
    held = [[len(splits) + rank] for rank in range(ranks)]
    for expert, holders in enumerate(splits):
        for rank in holders:
            held[rank].append(expert)
    per_rank = max(map(len, held))
    phy2log = np.ravel([rng.permutation(row + [-1] * (per_rank - len(row))) for row in held])
    weights = rng.lognormal(sigma=rng.choice([0.01, 0.3, 2]), size=len(splits) + ranks)
    weights[: len(splits)] *= rng.choice([0.1, 1, 10, 1000])
    return Case(phy2log, ranks, draw(weights, picks, seed))


@st.composite
def random_cases(draw, max_ranks=100):
    ranks, per_rank = draw(st.integers(1, max_ranks)), draw(st.integers(1, 7))
    return random_case(
        ranks,
        per_rank,
        experts=draw(st.integers(1, ranks * per_rank)),
        picks=draw(st.sampled_from([0, 1, 50, 1000, 30_000])),
        seed=draw(st.integers(0, 999)),
        empty_share=draw(st.sampled_from([0, 0.2])),
        hot_share=draw(st.sampled_from([0, 0.5])),
    )
