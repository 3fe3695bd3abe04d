"""What the ops promise as torch ops."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close

import lplb_ext
from tests.ipm.problems import balancing_problem, stacked, tensors
from tests.judge.barrier import affine_scaling, rotated

ops = torch.ops.lplb
small_and_large = pytest.mark.parametrize("shape", [(30, 48), (140, 220)], ids=str)


def problem(device, shape=(30, 48), seed=0):
    return tensors(balancing_problem(*shape, seed), device)


def batch_of(count, device, shape=(30, 48)):
    return tensors(stacked([balancing_problem(*shape, seed) for seed in range(count)]), device)


def assert_same_solution(x, expected):
    assert (expected != 0.5).any()
    assert_close(x, expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["solve_ipm", "solve_ipm_ex", "_solve_ipm_into"])
@small_and_large
def test_opcheck(device, name, shape):
    A, b, c = batch_of(2, device, shape)
    extra = (5, torch.zeros_like(c)) if name == "_solve_ipm_into" else ()
    report = torch.library.opcheck(getattr(ops, name).default, (A, b, c[0], *extra))
    assert set(report.values()) == {"SUCCESS"}


@pytest.mark.usefixtures("fresh_compiler")
def test_one_compiled_graph_serves_every_shape(device):
    def model(A, b, c, result):
        x, accepted = ops.solve_ipm_ex(A * 1, b, c)
        return x + lplb_ext.solve_ipm(A, b, c, result=result) * accepted[:, None]

    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for count, shape in [(2, (22, 40)), (3, (61, 95)), (5, (140, 220))]:
            A, b, c = batch_of(count, device, shape)
            result = torch.empty_like(c)
            assert_same_solution(compiled(A, b, c, result) / 2, ops.solve_ipm(A, b, c))
            assert_same_solution(result, ops.solve_ipm(A, b, c))


@pytest.mark.usefixtures("fresh_compiler")
@small_and_large
def test_reduce_overhead(device, shape):
    compiled = torch.compile(lplb_ext.solve_ipm, fullgraph=True, mode="reduce-overhead")
    for seed in range(4):
        lp = problem(device, shape, seed)
        assert_same_solution(compiled(*lp), ops.solve_ipm(*lp))


@small_and_large
def test_graph_capture(cuda, shape):
    inputs = problem(cuda, shape)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        x = ops.solve_ipm(*inputs)
    for lp in (balancing_problem(*shape, 1), rotated(balancing_problem(*shape, 2), seed=0)):
        for static, new in zip(inputs, tensors(lp, cuda), strict=True):
            static.copy_(new)
        graph.replay()
        assert_same_solution(x, ops.solve_ipm(*inputs))


@small_and_large
def test_runs_on_the_current_stream_and_does_not_wait(cuda, shape):
    A, b, c = problem(cuda, shape)
    late, stream = torch.zeros_like(A), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        expected = ops.solve_ipm(A, b, c)
        ops.solve_ipm(A, b, c)  # leaves freed blocks, so that the allocator need not wait either
        torch.cuda._sleep(1_000_000_000)
        late.copy_(A)
        x = ops.solve_ipm(late, b, c)
        assert not stream.query()
    stream.synchronize()
    assert_same_solution(x, expected)


def test_calls_from_several_threads(device):
    lps = [problem(device, seed=seed) for seed in range(8)]
    with ThreadPoolExecutor(4) as pool:
        for lp, x in zip(lps, pool.map(lambda lp: ops.solve_ipm(*lp), lps), strict=True):
            assert_same_solution(x, ops.solve_ipm(*lp))


@pytest.mark.parametrize("shape", [(22, 40), (80, 146), (173, 207)], ids=str)
@pytest.mark.parametrize("dense", [False, True])
def test_equal_bits(device, shape, dense):
    lp = balancing_problem(*shape)
    A, b, c = tensors(rotated(lp, seed=0) if dense else lp, device)
    copies = 500 if device == "cuda" else 4
    x = ops.solve_ipm(A.expand(copies, -1, -1), b, c, 9)
    assert_same_solution(x, ops.solve_ipm(A, b, c, 9).expand(copies, -1))


LAYOUTS = {
    "transposed": lambda t: t.mT.contiguous().mT,
    "every other": lambda t: t.repeat_interleave(2, -1)[..., ::2],
    "gaps between problems": lambda t: t.repeat_interleave(2, 0)[::2],
    "unaligned": lambda t: torch.cat([t.new_zeros(1), t.flatten()])[1:].view_as(t),
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_strides(device, layout):
    lp = batch_of(3, device)
    assert_same_solution(ops.solve_ipm(*map(layout, lp)), ops.solve_ipm(*lp))


@pytest.mark.parametrize(
    ("a_batch", "c_batch"), [((), (6,)), ((2, 1), (3,)), ((3,), (2, 1)), ((2, 3), ()), ((1, 1), ())]
)
def test_broadcasting(device, a_batch, c_batch):
    A, b, c = batch_of(6, device)
    c[:, -2] += torch.arange(6, device=device) / 10

    def some(t, batch):
        return t[: torch.Size(batch).numel()].view(*batch, *t.shape[1:])

    A, b, c = some(A, a_batch), some(b, a_batch), some(c, c_batch)
    batch = torch.broadcast_shapes(a_batch, c_batch)
    x, accepted = ops.solve_ipm_ex(A, b, c)
    assert accepted.shape == batch
    full = (A.expand(*batch, 30, 48), b.expand(*batch, 30), c.expand(*batch, 48))
    assert_same_solution(x, ops.solve_ipm(*(t.contiguous() for t in full)))


@small_and_large
@pytest.mark.parametrize("batch", [(0,), (2, 0)])
def test_an_empty_batch(device, shape, batch):
    A, b, c = problem(device, shape)
    x, accepted = ops.solve_ipm_ex(A.expand(*batch, -1, -1), b, c)
    assert (x.shape, accepted.shape) == ((*batch, shape[1]), batch)
    assert (x.device, accepted.dtype) == (A.device, torch.bool)


def test_results_need_no_gradient(device):
    assert not ops.solve_ipm(*(t.requires_grad_() for t in problem(device))).requires_grad


def test_meta_tensors():
    x, accepted = ops.solve_ipm_ex(*batch_of(2, "meta"))
    assert (x.shape, accepted.shape) == ((2, 48), (2,))


@pytest.mark.parametrize("layout", [torch.clone, *LAYOUTS.values()], ids=["plain", *LAYOUTS])
def test_result_is_filled_and_returned(device, layout):
    A, b, c = batch_of(3, device)
    result = layout(torch.zeros_like(c))
    assert lplb_ext.solve_ipm(A, b, c, result=result) is result
    assert_same_solution(result, ops.solve_ipm(A, b, c))


def test_result_may_overlap_an_input(device):
    A, b, c = batch_of(3, device)
    expected = ops.solve_ipm(A, b, c[0])
    assert_same_solution(lplb_ext.solve_ipm(A, b, c[0], result=c), expected)


@pytest.mark.parametrize("num_iters", [0, 1, 5, 8])
def test_torch_reference(device, num_iters):
    lps = [balancing_problem(30, 48, seed) for seed in range(3)]
    A, b, c = tensors(stacked(lps), device, torch.float64)
    x = lplb_ext.solve_ipm_torch_reference(A, b, c[0], num_iters)
    for row, lp in zip(x.cpu(), lps, strict=True):
        assert_close(row, torch.tensor(affine_scaling(*lp, num_iters)[0]), rtol=0, atol=1e-7)


@pytest.mark.parametrize("shape", [(30, 48), (512, 2048)], ids=str)
def test_warmup_runs_the_op(device, shape):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        lplb_ext.warmup(*shape, device=device)
    assert "lplb::solve_ipm" in {event.name for event in profile.events()}
