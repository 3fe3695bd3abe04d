import re

import pytest

from tests.processes import output_of


def test_the_demo_lowers_the_imbalance():
    even, solved, exact = map(
        float, re.findall(r"imbalance (\S+\d)", output_of("examples/demo.py"))
    )
    assert 1 <= exact <= solved < even - 0.05


def test_the_expert_parallel_layer_is_balanced_and_unchanged():
    output = output_of("examples/expert_parallel.py")
    loads = re.findall(r"(\d+) picks before, (\d+) after", output)
    before, after = ([int(load) for load in column] for column in zip(*loads, strict=True))
    assert sum(before) == sum(after) == 2048
    assert max(after) == 512 < max(before)
    assert "output equals" in output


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
