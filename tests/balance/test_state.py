"""However phy2log changes, the next call routes by it."""

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as checkpoint
from hypothesis import given
from hypothesis import strategies as st

from lplb_ext import Balancer
from tests.balance.checks import balancer_for, random_cases
from tests.judge.loads import Case, deal

OLD, NEW = [0, 1, 0, 2], [0, 2, 0, 1]


def assert_routes_by_new(call, device):
    assert call(torch.tensor([[1, 2]], device=device)).tolist() == [[3, 1]]


def load_checkpoint(balancer, new, folder):
    checkpoint.save({"phy2log": new}, checkpoint_id=folder, no_dist=True)
    checkpoint.load(balancer.state_dict(), checkpoint_id=folder, no_dist=True)


WRITES = {
    "a distributed checkpoint": load_checkpoint,
    "into state_dict": lambda b, new, _: b.state_dict()["phy2log"].copy_(new),
    "into the buffers, as a broadcast": lambda b, new, _: [t.data.copy_(new) for t in b.buffers()],
    "assignment": lambda b, new, _: setattr(b, "phy2log", new),
}


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("write", WRITES)
def test_a_write_in_place(device, tmp_path, write):
    balancer = Balancer(OLD, 2).to(device)
    balancer(torch.tensor([[1, 2]], device=device))
    WRITES[write](balancer, torch.tensor(NEW, device=device), tmp_path)
    assert_routes_by_new(balancer, device)


def test_functional_call(device):
    balancer, state = Balancer(OLD, 2).to(device), {"phy2log": torch.tensor(NEW, device=device)}
    assert_routes_by_new(lambda ids: torch.func.functional_call(balancer, state, ids), device)
    assert balancer.phy2log.tolist() == OLD


@pytest.mark.parametrize("state", ["none", "copied", "assigned"])
def test_a_module_made_on_meta(device, state):
    with torch.device("meta"):
        balancer = Balancer(NEW if state == "none" else OLD, 2)
        assert balancer(torch.zeros(3, 2, dtype=torch.int32)).shape == (3, 2)
    with pytest.raises(RuntimeError, match="needs to be on meta, like the balancer"):
        balancer(torch.tensor([[1, 2]], device=device))
    if state != "assigned":
        balancer.to_empty(device=device)
    stored = {} if state == "none" else {"phy2log": torch.tensor(NEW, device=device).int()}
    balancer.load_state_dict(stored, strict=False, assign=state == "assigned")
    assert_routes_by_new(balancer, device)


@pytest.mark.parametrize("written", [[0, 1, 0, 0], [0, 1, 2**40, -7]])
def test_a_bad_placement_that_was_written_in_place_is_an_error(written):
    """tests/balance/test_peers.py has the GPU's case."""
    balancer = Balancer(OLD, 2)
    balancer.phy2log.copy_(torch.tensor(written))
    with pytest.raises(RuntimeError, match="phy2log"):
        balancer(torch.tensor([[1, 2]]))


def results_of(balancer, ids):
    counts = balancer.count(ids)
    return balancer.lookup(ids), balancer.route(ids), balancer.plan(counts), balancer.place(counts)


def assert_a_stale_index_changes_nothing(case, device, written, **options):
    ids = torch.tensor(np.concatenate(deal(case, seed=0))[:3000], device=device)
    stale, fresh = (
        balancer_for(case._replace(phy2log=phy2log), device, **options)
        for phy2log in (case.phy2log, written)
    )
    for balancer in stale, fresh:
        balancer.expect(case.counts)
    stale.phy2log.copy_(torch.tensor(written))
    expected = results_of(fresh, ids)
    torch.testing.assert_close(results_of(stale, ids), expected)
    np.testing.assert_array_equal(written[expected[0].cpu()], ids.cpu())
    stale.expect(case.counts)
    torch.testing.assert_close(results_of(stale, ids), expected)


@given(random_cases(), st.sampled_from([1, 16]), st.booleans())
def test_a_stale_index_changes_no_result(device, case, tile, fills):
    written = np.random.default_rng(0).permutation(case.phy2log)
    fills &= bool((written < 0).any())
    assert_a_stale_index_changes_nothing(case, device, written, tile=tile, fill_empty=fills)


@pytest.mark.sanitize
@pytest.mark.parametrize(("ranks", "per_rank", "spare"), [(4, 4, 3), (32, 9, 64), (64, 24, 20)])
@pytest.mark.parametrize("first", [0, -2])
def test_two_slots_that_differ_are_seen_at_either_end(device, ranks, per_rank, spare, first):
    experts = ranks * per_rank - spare
    phy2log = np.append(np.arange(experts), np.arange(spare) * 3)
    written = phy2log.copy()
    written[[first, first + 1]] = written[[first + 1, first]]
    case = Case(phy2log, ranks, np.full(experts, 3000 // experts))
    assert_a_stale_index_changes_nothing(case, device, written)


def test_a_placement_that_went_to_the_device_past_the_module(device):
    """FSDP moves buffers so."""
    balancer = Balancer(NEW, 2)
    balancer.phy2log = balancer.phy2log.to(device)
    assert_routes_by_new(balancer, device)
    assert_routes_by_new(balancer.lookup, device)
    balancer.expect([1, 0, 9])
    assert balancer.lookup(torch.zeros(50, dtype=torch.int32, device=device)).unique().tolist() == [
        2
    ]
