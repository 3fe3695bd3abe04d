"""Both layers on one rank: fused experts, fixed shapes, the compiler and CUDA graphs."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import silu

from lplb_ext import BalancedExperts, Balancer, ExpertParallel, swiglu
from tests.parallel.borrowing import EXPERTS, HIDDEN, plain_experts, random_weights
from tests.parallel.models import CHECKPOINTING, assert_close, recomputed

TOLERANCES = {torch.float64: 1e-10, torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 0.03}


def by_indexing(x, ends, gate_up, down):
    """The experts of `swiglu` with no read on the host. It takes rows after the last end."""
    slots = (torch.arange(len(x), device=x.device)[:, None] >= ends[:-1]).sum(1)
    left, right = (gate_up[slots] * x[:, None]).sum(2).chunk(2, 1)
    return (down[slots] * (silu(left) * right)[:, None]).sum(2)


FIXED_SHAPES = {"swiglu": (swiglu, None), "max_tokens": (by_indexing, 64)}
each_way = pytest.mark.parametrize("way", FIXED_SHAPES)
each_layer = pytest.mark.parametrize(
    "owns",
    [None, [*range(EXPERTS), 2, -1], [3, -1, *range(EXPERTS)]],
    ids=["balanced", "in order", "shuffled"],
)


def make_layer(owns, way, device, dtype, **sizes):
    """A function of x, ids and gates, and its weights. `owns` is a placement, or None."""
    compute, max_tokens = FIXED_SHAPES[way]
    weights = {name: w.to(device, dtype) for name, w in random_weights(**sizes).items()}
    if owns:
        balancer = Balancer(owns, 1).to(device)
        balancer.record()
        layer = ExpertParallel(weights, compute, balancer, max_tokens=max_tokens)
        return layer, dict(layer.weights.named_parameters())
    layer = BalancedExperts(EXPERTS, compute, max_tokens=max_tokens)
    weights = {name: weight.requires_grad_() for name, weight in weights.items()}
    return lambda *batch: layer(*batch, weights), weights


def random_batch(tokens, device, dtype, seed=0, top_k=3, hidden=HIDDEN):
    """One expert gets no rows. A token with no pick, and the gate of no pick, hold NaN."""
    torch.manual_seed(seed)
    idle = seed % EXPERTS
    ids = torch.randint(-3, EXPERTS, (tokens, top_k)).clamp(min=-1)
    ids[ids == idle] = -1
    x = torch.randn(tokens, hidden).where((ids >= 0).any(1, keepdim=True), torch.nan)
    gates = torch.rand(tokens, top_k).where(ids >= 0, torch.nan)
    x, gates = (tensor.to(device, dtype).requires_grad_() for tensor in (x, gates))
    return x, ids.to(device), gates


def results_of(layer, weights, x, ids, gates):
    y = layer(x, ids, gates)
    return y, *torch.autograd.grad(y.sin().sum(), [x, gates, *weights.values()])


def assert_right(results, weights, x, ids, gates, owns=None):
    if owns:  # from slots to experts
        holds = (
            torch.tensor(owns, device=x.device) == torch.arange(EXPERTS, device=x.device)[:, None]
        )
        weights = {name: weight[holds.int().argmax(1)] for name, weight in weights.items()}
        sums = [
            torch.stack([gradient[slots].sum(0) for slots in holds]) for gradient in results[3:]
        ]
        results = *results[:3], *sums

    def exact(tensor):
        return tensor.detach().double().nan_to_num().requires_grad_()

    plain = {name: exact(weight) for name, weight in weights.items()}
    batch = exact(x), ids, exact(gates)
    expected = results_of(lambda *given: plain_experts(*given, plain), plain, *batch)
    for ours, right in zip(results, expected, strict=True):
        scale = max(right.abs().max().item(), 1) if right.numel() else 1
        assert ours.dtype == x.dtype
        assert_close(ours.double() / scale, right / scale, TOLERANCES[x.dtype])
    is_idle = ~torch.isin(torch.arange(EXPERTS, device=ids.device), ids)
    assert not any(gradient[is_idle].any() for gradient in results[3:])


def fill_free_memory_with_nan(device):
    """torch hands it out again, so that a result which is left unwritten shows."""
    blocks = [torch.full((2**power,), torch.nan, device=device) for power in [*range(7, 19)] * 8]
    del blocks


@each_layer
@each_way
@given(tokens=st.integers(0, 40), top_k=st.integers(0, 4), seed=st.integers(0, 99))
def test_any_batch_in_float64(device, owns, way, tokens, top_k, seed):
    layer, weights = make_layer(owns, way, device, torch.float64)
    batch = random_batch(tokens, device, torch.float64, seed, top_k)
    assert_right(results_of(layer, weights, *batch), weights, *batch, owns)


@pytest.mark.sanitize
@pytest.mark.parametrize(
    "dtype",
    [
        torch.float64,
        torch.float32,
        pytest.param(torch.float16, marks=pytest.mark.half_products),
        pytest.param(torch.bfloat16, marks=pytest.mark.half_products),
    ],
)
@pytest.mark.parametrize(("hidden", "inner"), [(64, 1040), (7, 5)])
def test_swiglu_in_each_type(device, dtype, hidden, inner):
    layer, weights = make_layer(None, "swiglu", device, dtype, hidden=hidden, inner=inner)
    for seed, tokens in [(0, 50), (7, 1), (3, 0), (4, 21)]:
        batch = random_batch(tokens, device, dtype, seed, hidden=hidden)
        fill_free_memory_with_nan(device)
        results = results_of(layer, weights, *batch)
        assert_right(results, weights, *batch)
        assert_close(results_of(layer, weights, *batch), results, 0)


def test_no_pick_at_all(device):
    layer, weights = make_layer(None, "swiglu", device, torch.bfloat16)
    x, ids, gates = random_batch(9, device, torch.bfloat16)
    fill_free_memory_with_nan(device)
    assert not any(result.any() for result in results_of(layer, weights, x, ids * 0 - 1, gates))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_strided_inputs_and_weights(device, dtype):
    weights = {name: w.to(device, dtype) for name, w in random_weights().items()}
    weights["gate_up"] = weights["gate_up"].mT.contiguous().mT.requires_grad_()
    weights["down"] = weights["down"].repeat(1, 1, 2)[..., 1:9].requires_grad_()
    batch = [tensor.T.contiguous().T for tensor in random_batch(30, device, dtype)]
    layer = BalancedExperts(EXPERTS, swiglu)
    assert_right(
        results_of(lambda *given: layer(*given, weights), weights, *batch), weights, *batch
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_swiglu_inside_another_compute(device, dtype):
    weights = {name: w.to(device, dtype).requires_grad_() for name, w in random_weights().items()}
    layer = BalancedExperts(EXPERTS, lambda x, ends, **given: swiglu(x, ends, **given))
    batch = random_batch(30, device, dtype)
    assert_right(
        results_of(lambda *given: layer(*given, weights), weights, *batch), weights, *batch
    )


def test_backward_keeps_x_and_the_first_product_alone(device):
    layer, weights = make_layer(None, "swiglu", device, torch.bfloat16)
    x, ids, gates = random_batch(30, device, torch.bfloat16)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        layer(x, ids, gates)
    given = {tensor.data_ptr() for tensor in (x, *weights.values())}
    shapes = [tuple(tensor.shape) for tensor in saved if tensor.data_ptr() not in given]
    assert shapes == [(90, 1), (90, weights["gate_up"].shape[1])]


@pytest.mark.usefixtures("fresh_compiler")
@each_layer
@each_way
def test_one_compiled_graph_serves_every_batch(device, owns, way):
    dtype = torch.bfloat16 if way == "swiglu" else torch.float32
    layer, weights = make_layer(owns, way, device, dtype)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for seed, tokens in enumerate([20, 33, 64]):
            batch = random_batch(tokens, device, dtype, seed)
            assert_right(results_of(compiled, weights, *batch), weights, *batch, owns)


@pytest.mark.usefixtures("fresh_compiler")
def test_exact_rows_break_the_graph_and_are_right(device):
    weights = {name: w.to(device).requires_grad_() for name, w in random_weights().items()}
    layer, batch = BalancedExperts(EXPERTS, by_indexing), random_batch(9, device, torch.float64)
    compiled = torch.compile(lambda *given: layer(*given, weights), backend="aot_eager")
    assert_right(results_of(compiled, weights, *batch), weights, *batch)


@pytest.mark.usefixtures("fresh_compiler")
@each_layer
@each_way
@pytest.mark.parametrize("compiles", [False, True])
def test_a_captured_step_replays_with_other_ids(cuda, owns, way, compiles):
    dtype = torch.bfloat16 if way == "swiglu" else torch.float32
    layer, weights = make_layer(owns, way, cuda, dtype)
    layer = torch.compile(layer, fullgraph=True) if compiles else layer
    static, stream = random_batch(40, cuda, dtype), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        results_of(layer, weights, *static)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        results = results_of(layer, weights, *static)
    for seed in 1, 2, 3:
        batch = random_batch(40, cuda, dtype, seed)
        for old, new in zip(static, batch, strict=True):
            old.data.copy_(new)
        graph.replay()
        assert_right(results, weights, *batch, owns)


@pytest.mark.sanitize
@pytest.mark.parametrize("checkpointing", CHECKPOINTING[1:])
@pytest.mark.parametrize("phy2log", [[*range(EXPERTS), 0], [1, *range(EXPERTS)]])
def test_a_batch_is_recorded_once(device, phy2log, checkpointing):
    layer, _ = make_layer(phy2log, "swiglu", device, torch.float32)
    x, ids, gates = random_batch(400, device, torch.float32)
    ids[0] = EXPERTS  # a slot, but no expert
    recomputed(checkpointing, layer, x, ids, gates).sum().backward()
    expected = ids[1:][ids[1:] >= 0].bincount(minlength=EXPERTS)
    assert_close(layer.balancer.recording.recent(), expected[None])
    assert not x.grad[0].any()


@each_layer
def test_too_many_tokens(owns):
    layer, _ = make_layer(owns, "max_tokens", "cpu", torch.float32)
    with pytest.raises(ValueError, match="x has 65 tokens, but max_tokens is 64"):
        layer(*random_batch(65, "cpu", torch.float32))
