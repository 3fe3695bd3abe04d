import re

import numpy as np
import pytest

from tests.processes import output_of


def test_the_demo_lowers_the_imbalance():
    even, solved, exact = map(
        float, re.findall(r"imbalance (\S+\d)", output_of("examples/demo.py"))
    )
    assert 1 <= exact <= solved < even - 0.05


def test_training_learns_and_follows_the_load(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    torchrun = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
    output = output_of(*torchrun, "--nproc-per-node=4", "examples/train_moe.py")
    pattern = r"loss (\S+) .* imbalance (\S+), then (\S+) after moving (\d+)"
    loss, before, after, moves = np.array(re.findall(pattern, output), float).T
    assert loss[-1] < loss[0] / 3
    assert after.max() < 1.05 < 1.1 < before.max()
    assert 0 < moves.max() <= 10


def test_unequal_gpus_finish_together():
    even, balanced = map(
        float, re.findall(r"ends after (\S+) ms", output_of("examples/unequal_gpus.py"))
    )
    assert balanced == pytest.approx(4800 / 300, rel=1e-3)
    assert even > 1.2 * balanced


def test_the_pose_graph_is_fitted_after_failed_factorizations():
    before, after, noise, failures = map(
        float, re.findall(r"\d[\d.]*", output_of("examples/pose_graph.py"))
    )
    assert after < 1.5 * noise < before / 100
    assert failures >= 1


def test_the_costs_of_a_shortest_path_are_learned():
    first, *_, last = map(int, re.findall(r"(\d+)% of new", output_of("examples/shortest_path.py")))
    assert first < 50 < 85 < last
