import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lplb_ext import Balancer, ExpertParallel, training
from lplb_ext.parallel.transfers import Ranks
from tests.parallel.models import (
    EXPERTS,
    WIDTH,
    PlainExperts,
    assert_close,
    feed_forward,
    placement,
    weights_of,
)

PHY2LOG = [3, -1, 0, 1, 5, 2, 4, 0]


def layer_of(weights=None, compute=feed_forward, **options):
    return ExpertParallel(weights or weights_of(0), compute, Balancer(PHY2LOG, 1, **options))


@given(
    tokens=st.integers(0, 9),
    top_k=st.integers(0, 3),
    valid=st.integers(0, 9),
    seed=st.integers(0, 99),
)
def test_padding_and_foreign_ids_add_nothing(device, tokens, top_k, valid, seed):
    torch.manual_seed(seed)
    x, gates = torch.randn(tokens, WIDTH).double(), torch.rand(tokens, top_k).double()
    ids = torch.randint(-2, 2 * EXPERTS + 2, (tokens, top_k))
    expected = torch.zeros_like(x)
    expected[:valid] = PlainExperts(weights_of(0))(x[:valid], ids[:valid], gates[:valid])
    x[valid:], gates[valid:], gates[ids < 0] = torch.nan, torch.nan, torch.nan
    layer = layer_of().to(device)
    x, gates = x.to(device).requires_grad_(), gates.to(device).requires_grad_()
    y = layer(x, ids.to(device), gates, valid)
    assert_close(y, expected)
    y.sum().backward()
    assert all(t.isfinite().all() for t in (x.grad, gates.grad, layer.gradient_norm()))


def test_memory_mapped_frozen_and_integer_weights(tmp_path):
    np.save(tmp_path / "up.npy", up := np.arange(EXPERTS * 2.0).reshape(-1, 2))
    weights = {
        "up": np.load(tmp_path / "up.npy", mmap_mode="r"),
        "frozen": torch.nn.Parameter(torch.ones(EXPERTS), requires_grad=False),
        "codes": torch.arange(EXPERTS, dtype=torch.int8),
        "short": torch.arange(EXPERTS).to(torch.float8_e4m3fn),
    }
    layer = layer_of(weights)
    assert [w.requires_grad for w in layer.parameters()] == [True, False, False, True]
    assert layer.move(PHY2LOG[::-1]) == 8
    assert layer.weights.codes.tolist() == layer.weights.short.tolist() == [0, 4, 2, 5, 1, 0, 0, 3]
    np.testing.assert_array_equal(layer.gather_weights()["up"], up)


def test_copied_and_under_autocast(device):
    layer = layer_of(weights_of(0, torch.float32)).to(device)
    batch = torch.randn(4, WIDTH), torch.tensor([[0, 1], [2, 3], [4, 5], [0, 5]]), torch.rand(4, 2)
    expected = PlainExperts(weights_of(0, torch.float32))(*batch)
    batch = [t.to(device) for t in batch]
    assert_close(copy.deepcopy(layer)(*batch), expected, 1e-5)
    with torch.autocast(device, torch.bfloat16):
        y = layer(*batch)
    assert_close(y, expected, 0.1)
    y.sum().backward()
    assert layer.weights.up.grad.dtype == torch.float32


def test_rebalance_keeps_the_slots_that_are_filled_for_each_batch():
    layer = layer_of(fill_empty=True)
    with pytest.raises(ValueError, match=r"call its record\(\)"):
        training.rebalance(layer)
    layer.balancer.record()
    layer(torch.ones(1, WIDTH).double(), torch.tensor([[2]]), torch.ones(1, 1))
    assert training.rebalance(layer) == 0
    assert layer.balancer.phy2log.tolist() == PHY2LOG
    assert not layer.balancer.recording.total.any()


@given(old=st.integers(0, 99), new=st.integers(0, 99))
def test_a_slot_comes_from_the_nearest_holder(old, new):
    old, new = placement(4, old), placement(4, new)
    transfers = Ranks(None, 0, 4, per_rank=3, per_node=6).transfers(old, new)
    assert [t.target for t in transfers] == [s for s in range(12) if new[s] not in (old[s], -1)]
    for source, target in transfers:
        assert old[source] == new[target]
        for run in 3, 6:
            has_one = new[target] in old[target // run * run :][:run]
            assert (source // run == target // run) == has_one


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ExpertParallel({}, feed_forward, Balancer([0], 1)), "weights is empty"),
        (lambda: ExpertParallel({}, feed_forward, Balancer([0, 0], 2)), "needs an exchange_group"),
        (lambda: layer_of({"up": torch.ones(8, 2)}), r"\(8, 2\), but needs \(6, ...\)"),
        (lambda: layer_of()(*[torch.ones(2, 3, 4)] * 3), r"needs \(tokens, hidden\)"),
        (lambda: layer_of()(torch.ones(3, 5), *[torch.ones(2, 1)] * 2), r"needs \(3, k\)"),
        (lambda: layer_of()(*[torch.ones(2, 1)] * 2, torch.ones(2)), "topk_weights has shape"),
        (
            lambda: layer_of(compute=lambda x, ends, **_: x[1:])(*[torch.ones(2, 1).long()] * 3),
            r"compute gave shape \(1, 1\)",
        ),
        (
            lambda: layer_of().load_state_dict({"weights.up": torch.ones(8, 5, 7)}),
            "weights.up has shape .* by expert",
        ),
        (lambda: training.sync_gradients(torch.nn.Linear(1, 1)), "no ExpertParallel layer"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()
