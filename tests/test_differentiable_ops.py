"""What the LP solvers and the dense solves promise as torch ops."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import lplb_ext
from tests.ipm.problems import stacked, tensors
from tests.judge.programs import solvable

OPS = {"linprog": (None, 100, 0.1), "solve_lp": (), "solve_triangular": (True,), "solve_spd_ex": ()}
each_op = pytest.mark.parametrize("name", OPS)
in_shared_memory_or_not = pytest.mark.parametrize("n", [9, 250])


def inputs(name, device, n=9, batch=2, seed=0):
    A, b, c = stacked([solvable(n, n + 7, seed + index) for index in range(batch)])
    if name == "linprog":
        boxes = np.zeros_like(c), np.full_like(c, 2)
        return tensors((c, A[:, :4], b[:, :4], A[:, 4:], b[:, 4:], *boxes), device)
    if name == "solve_lp":
        return tensors((A, b, c), device)
    return tensors((A @ A.swapaxes(1, 2) + n * np.eye(n), A[..., :5]), device)


def call(name, *given):
    results = getattr(torch.ops.lplb, name)(*given, *OPS[name])
    return results if isinstance(results, tuple) else (results,)


def assert_same(results, expected):
    assert_close(results, expected, rtol=0, atol=0)


@each_op
def test_opcheck(device, name):
    given = [t.requires_grad_() for t in inputs(name, device)]
    report = torch.library.opcheck(getattr(torch.ops.lplb, name).default, (*given, *OPS[name]))
    assert set(report.values()) == {"SUCCESS"}


@pytest.mark.usefixtures("fresh_compiler")
def test_one_compiled_graph_serves_every_shape_and_the_gradients(device):
    def model(A, B, *lp):
        X = lplb_ext.solve_triangular(A, lplb_ext.solve_spd(A, B), upper=False)
        return X.sum((1, 2)) + lplb_ext.solve_lp(*lp).objective

    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for n, batch in (9, 2), (40, 3):
            given = [
                t.requires_grad_()
                for name in ("solve_spd_ex", "solve_lp")
                for t in inputs(name, device, n, batch)
            ]
            results = [f(*given) for f in (compiled, model)]
            assert_close(*([r, *torch.autograd.grad(r.sum(), given)] for r in results))


@pytest.mark.usefixtures("fresh_compiler")
def test_a_compiled_solve_spd_still_checks():
    with pytest.raises(RuntimeError, match="not positive definite"):
        torch.compile(lplb_ext.solve_spd, fullgraph=True, backend="aot_eager")(
            -torch.eye(2), torch.ones(2)
        )


@pytest.mark.usefixtures("fresh_compiler")
@each_op
def test_reduce_overhead(device, name):
    compiled = torch.compile(call, fullgraph=True, mode="reduce-overhead")
    for seed in range(3):
        given = inputs(name, device, seed=seed)
        assert_same(compiled(name, *given), call(name, *given))


@each_op
@in_shared_memory_or_not
def test_graph_capture(cuda, name, n):
    """Capture also fails on another stream than the current one, or if the host waits."""
    given, graph = inputs(name, cuda, n), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = call(name, *given)
    for static, new in zip(given, inputs(name, cuda, n, seed=5), strict=True):
        static.copy_(new)
    graph.replay()
    assert_same(results, call(name, *given))


@each_op
@in_shared_memory_or_not
def test_equal_bits_in_any_batch_and_layout(device, name, n):
    first, *others = inputs(name, device, n, batch=1)
    copies = 300 if device == "cuda" else 3
    expected = [t.expand(copies, *t.shape[1:]) for t in call(name, first, *others)]
    assert_same(
        call(name, first.mT.contiguous().mT.expand(copies, *first.shape[1:]), *others), expected
    )


@each_op
@pytest.mark.parametrize("where", ["here", "meta"])
def test_an_empty_batch(device, name, where):
    first, *others = inputs(name, device if where == "here" else where)
    assert {t.shape[:2] for t in call(name, first.expand(0, *first.shape), *others)} == {(0, 2)}


@each_op
def test_mixed_devices(cuda, name):
    first, *others = inputs(name, "cpu")
    with pytest.raises(RuntimeError, match=r"is on cpu, but needs to be on cuda:0, like [Ac]"):
        call(name, first.to(cuda), *others)
