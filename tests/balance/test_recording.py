import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lplb_ext import Balancer
from tests.balance.checks import balancer_for, random_case, route_as


def recorder(batches, device="cpu", **options):
    balancer = Balancer([0, 1, -1, 0, 2, 3], 2, **options)
    balancer.record(batches)
    return balancer.to(device)


@given(
    sizes=st.lists(st.integers(0, 30), max_size=9),
    kept=st.integers(1, 4),
    options=st.sampled_from([{}, {"tile": 4}, {"fill_empty": True}]),
)
def test_the_total_and_the_last_batches(device, sizes, kept, options):
    balancer, rng, seen = recorder(kept, device, **options), np.random.default_rng(0), [[0] * 4]
    for number, size in enumerate(sizes):
        ids = rng.integers(-1, 6, size)
        seen.append(np.bincount(ids[ids >= 0], minlength=4)[:4].tolist())
        (balancer.route if number % 2 else balancer)(torch.tensor(ids, device=device))
    assert balancer.recording.total.tolist() == np.sum(seen, 0).tolist()
    assert balancer.recording.recent().tolist() == [row for row in seen[-kept:] if any(row)]
    assert list(balancer.state_dict()) == ["phy2log"]


@pytest.mark.sanitize
@pytest.mark.parametrize(("ranks", "experts", "picks"), [(4, 12, 900), (64, 2048, 90_000)])
@pytest.mark.parametrize("fill_empty", [False, True])
def test_recording_changes_no_route(device, ranks, experts, picks, fill_empty):
    case = random_case(ranks, experts // ranks + 2, experts, picks, seed=0, empty_share=0.5)
    balancer = balancer_for(case, device, fill_empty=fill_empty)
    ids = torch.arange(experts).repeat_interleave(torch.tensor(case.counts)).to(device)
    counts = torch.zeros(ranks, experts, dtype=torch.int32, device=device)
    counts[0] = balancer.count(ids)
    expected = route_as(0, balancer, ids, counts)
    balancer.record(2)
    balancer.recording.rows[1] = -(2**40)  # memory that was never set must do no harm
    for _ in range(3):
        torch.testing.assert_close(balancer.route(ids), expected)
    assert balancer.recording.total.tolist() == (3 * case.counts).tolist()
    assert balancer.recording.recent().tolist() == [case.counts.tolist()] * 2


def test_compiled_and_captured_calls_record(device, fresh_compiler):
    balancer, ids = recorder(8, device), torch.tensor([0, 0, 3], device=device)
    arguments = balancer._arguments(ids, balancer._exchanged(ids, None), 0, None, records=True)
    torch.library.opcheck(torch.ops.lplb._route_and_record, (*arguments, balancer.recording.rows))
    balancer.recording.clear()
    calls = [torch.compile(balancer, fullgraph=True)]
    if device == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            balancer(ids)
        calls += [lambda _: graph.replay(), torch.compile(balancer, mode="reduce-overhead")]
    for call in calls * 4:
        call(ids)
    assert balancer.recording.total.tolist() == [8 * len(calls), 0, 0, 4 * len(calls)]


def test_it_starts_at_zero_after_the_meta_device():
    balancer = recorder(2, "meta").to_empty(device="cpu")
    assert not balancer.recording.rows.any()


def test_its_size_is_checked_and_stays():
    with pytest.raises(ValueError, match="batches is 0"):
        recorder(0)
    (balancer := recorder(2)).record(2)
    with pytest.raises(ValueError, match="2 are being kept"):
        balancer.record(3)
