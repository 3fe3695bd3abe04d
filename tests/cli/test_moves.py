"""From a model's balancers to a file, and from there to a placement near the one in use."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch

from lplb_ext import Balancer, rebalance_experts, save_loads
from tests.judge.flow import best_integer_peak
from tests.judge.loads import Case

IN_USE = [*range(12), 8, 9, 10, 11]


def placement_in(name):
    return np.array(json.loads(Path(name).read_text())["physical_to_logical_map"])


@pytest.fixture
def model():
    model = torch.nn.Sequential(*(Balancer(IN_USE, 4) for _ in range(2)))
    for balancer, kept in zip(model, (2, 3), strict=True):
        balancer.record(kept)
    return model


def test_the_total_places_and_the_recent_batches_are_replayed(lplb, model, counts):
    for layer, balancer in enumerate(model):
        for step in 1, 2, 3, 3:
            balancer(torch.arange(12).repeat_interleave(torch.tensor(counts[step]).roll(layer)))
    save_loads(model, "loads.npz")
    lplb("place loads.npz --output out.json")
    totals = torch.stack([balancer.recording.total for balancer in model])
    np.testing.assert_array_equal(
        placement_in("out.json"), rebalance_experts(totals, 16, None, 1, 4)[0]
    )

    Path("used.json").write_text(json.dumps([IN_USE] * 2))
    found = lplb("replay loads.npz --placement used.json --json")["imbalance"]["exact"]["by_layer"]
    for layer, steps in enumerate([[3, 3], [2, 3, 3]]):
        cases = [Case(np.array(IN_USE), 4, np.roll(counts[step], layer)) for step in steps]
        expected = np.mean([case.imbalance(best_integer_peak(case)) for case in cases])
        assert found[layer] == pytest.approx(expected, abs=1e-6)


def test_a_file_with_no_batch_and_one_from_a_later_release(lplb, refusal, model):
    save_loads(list(model), "loads.npz")
    assert "holds no load" in lplb("replay loads.npz")
    np.savez("later.npz", **{**np.load("loads.npz"), "lplb_loads_format": 2})
    assert "has format 2, but this lplb-ext reads 1" in refusal("replay later.npz")


def test_what_cannot_be_saved(model):
    (other := Balancer([0], 1)).record()
    for balancers, name, message in [
        (model, "loads.pt", "needs to end in .npz"),
        (model, "missing/loads.npz", "there is no folder"),
        (torch.nn.Linear(1, 1), "loads.npz", "has no Balancer"),
        ([Balancer([0], 1)], "loads.npz", r"call its record\(\)"),
        ([*model, other], "loads.npz", r"have \[1, 12\] experts"),
    ]:
        with pytest.raises(ValueError, match=message):
            save_loads(balancers, name)
    assert not Path("loads.npz").exists()


@pytest.mark.parametrize("layers", [4, 3], ids=["all layers", "without the dense one"])
def test_place_stays_near_the_previous_placement(lplb, layers):
    Path("used.json").write_text(json.dumps({"phy2log": [IN_USE] * layers}))
    printed = lplb("place load.json --previous used.json --max-moves 2 --output out.json")
    moves = (placement_in("out.json") != IN_USE).sum(1)[1:]
    assert f"{moves.sum()} of 48 slots move, at most 2 in a layer" in printed
    before, after = map(float, re.search(r"from (\S+) to (\S+)\.", printed).groups())
    assert after < before - 0.1
    assert set(placement_in("out.json")[0]) == set(range(12))


def test_bad_moves(refusal):
    assert "needs the previous placement" in refusal(
        "place load.json --max-moves 1 --output o.json"
    )
    Path("used.json").write_text(json.dumps([IN_USE] * 4))
    assert "is also an input" in refusal("place load.json --previous used.json --output used.json")
    assert "that needs groups" in refusal("place load.json --max-crossing 1 --output o.json")


def test_both_commands_report_the_picks_that_leave_their_node(lplb):
    sizes = "load.json --groups 4 --nodes 2 --max-crossing 2"
    found = lplb(f"replay {sizes} --json")["imbalance"]
    share = found["placed_exact"]["picks_leaving_node"]
    assert found["exact"]["picks_leaving_node"] == 0 < share
    assert f"{share:.1%} of picks leave their node" in lplb(f"replay {sizes}")
    printed = re.search(r"(\S+)% of picks leave", lplb(f"place {sizes} --output out.json"))
    assert float(printed[1]) == pytest.approx(100 * share, abs=1)
