"""`lplb bench`, and the training step that `lplb replay` models."""

import contextlib
import io
import json
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch.distributed as dist

from lplb_ext.cli.main import main
from lplb_ext.parallel.transport.collective import CollectiveTransport
from tests.parallel.shared_memory import peer_memory_on
from tests.processes import on_ranks, torchrun

SMALL = [
    "bench",
    "--hidden",
    "16",
    "--intermediate",
    "8",
    "--tokens",
    "256",
    "--top-k",
    "2",
    "--repeats",
    "1",
]


def rows_of(printed):
    """By transport and whether it is balanced: the imbalance, the copies and two times."""
    rows = [line.split() for line in printed.splitlines() if " no " in line or " yes " in line]
    return {tuple(row[:2]): list(map(float, row[2:])) for row in rows if len(row) == 6}


def test_under_torchrun_on_a_recorded_load(monkeypatch, counts):
    printed = torchrun(
        monkeypatch, 2, "-m", "lplb_ext", *SMALL, "--load", Path("load.json").resolve()
    )
    assert "collective: outputs and gradients equal one process's" in printed
    assert "peer: not available" in printed
    plain, balanced = rows_of(printed).values()
    assert plain[0] == pytest.approx(
        counts[1].reshape(2, -1).sum(1).max() / counts[1].sum() * 2, abs=0.1
    )
    assert plain[1] == 0 < balanced[1]
    assert balanced[0] <= 1.05 < plain[0]


@on_ranks(2, 4)
def test_both_transports_are_checked_and_timed(device):
    with peer_memory_on(device), contextlib.redirect_stdout(io.StringIO()) as printed:
        main([*SMALL, "--experts=8", "--skew=2"])
    if dist.get_rank() > 0:
        assert not printed.getvalue()
        return
    rows = rows_of(printed.getvalue())
    assert printed.getvalue().count("equal one process's") == 2
    assert rows["peer", "yes"][:2] == rows["collective", "yes"][:2]
    assert rows["peer", "yes"][0] <= 1.05 < rows["peer", "no"][0]


@on_ranks(2)
def test_a_transport_that_is_wrong_on_one_rank_fails_on_all(device):
    right = CollectiveTransport.gradient_at_home

    def wrong(transport, by_part):
        return right(transport, by_part) * (1 + 1e-6 * dist.get_rank())

    failure = pytest.raises(SystemExit, match="collective: the results differ")
    with patch.object(CollectiveTransport, "gradient_at_home", wrong), failure:
        main([*SMALL, "--experts=8"])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ([], "start it as: torchrun"),
        (["--tokens=0"], "--tokens is 0"),
        (["--load=load.json", "--layer=0"], r"layer 0 has no load; these have: \[1, 2, 3\]"),
    ],
)
def test_bad_arguments(options, cause):
    with pytest.raises(SystemExit, match=cause):
        main(["bench", *options])


def test_the_baseline_is_the_experts_in_order(lplb, counts):
    by_rank = counts[1:].reshape(3, 4, -1).sum(2)
    found = lplb("replay load.json --json")["imbalance"]["in_order"]["by_layer"]
    assert found == pytest.approx(by_rank.max(1) / by_rank.mean(1), abs=1e-6)
    assert "in_order" not in lplb("replay load.json --ranks 5 --redundant 3 --json")["imbalance"]


def test_a_step_by_hand(lplb):
    """Expert 0 has all 8,000 picks. With copies, rank 0 lends it to the three others."""
    np.save("hot.npy", np.eye(4)[0] * 8000)
    prices = {"tile": 1, "base_us": 0, "per_copy_us": 0, "per_tile_us": 0, "per_pick_us": 1}
    Path("cost.json").write_text(json.dumps({"format": 1, **prices}))
    line = "replay hot.npy --hidden 1000 --intermediate 500 --bandwidth 100 --cost cost.json"
    steps = lplb(line + " --json")["modelled_step"]
    us_for_a_row, us_for_an_expert = 2000 / 100e3, 3e6 / 100e3
    expected = {
        "in_order": [3 * 8000, 4 * 6000 * us_for_a_row, 0, 0],
        "filled": [3 * 2000, 5 * 1500 * us_for_a_row, 3 * 3 * us_for_an_expert, 3e6 / 2**20],
    }
    for method, figures in expected.items():
        assert list(steps[method].values()) == pytest.approx([*figures, sum(figures[:3])])
    assert f"{24480 / 6420:.2f}" in lplb(line)


def test_the_shipped_calibration_needs_no_gpu_and_says_that_it_is_a_model(lplb):
    line = "replay load.json --hidden 7168 --intermediate 2048 --redundant 0,12 --tokens 16,4096"
    assert "modelled, from an H100's times in bfloat16 and links of 450 GB/s" in lplb(line)
    _, _, small, large = (run["modelled_step"] for run in lplb(line + " --json")["runs"])
    assert small["filled"]["total_us"] > small["in_order"]["total_us"]
    assert large["filled"]["total_us"] < large["in_order"]["total_us"]
    # A row takes 18 × hidden × inner operations, and an H100 does at most 989 a picosecond.
    least_us = 4096 * 8 * 18 * 7168 * 2048 / 989e6
    assert least_us < large["filled"]["experts_us"] < 2.5 * least_us


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--hidden 8", "both --hidden and --intermediate"),
        ("--hidden 8 --intermediate 8 --bandwidth 0", "--bandwidth is 0"),
        ("--hidden 8 --intermediate 8 --ranks 5 --redundant 3", "12 experts to divide"),
    ],
)
def test_a_step_with_bad_arguments(refusal, options, cause):
    assert cause in refusal(f"replay load.json {options}")
