"""However phy2log changes, the next call routes by it."""

import pytest
import torch
import torch.distributed.checkpoint as checkpoint

from lplb_ext import Balancer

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
