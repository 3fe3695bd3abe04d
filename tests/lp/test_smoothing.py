"""The central path, and the derivatives of x."""

import numpy as np
import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

import lplb_ext
from tests.judge.programs import general
from tests.lp.test_linprog import INF, KINDS, linprog, parts_of
from tests.lp.test_solve import TRANSPORT, each_dtype


def program():
    """Variables with one bound, two and none, and a row that is switched off."""
    lp = general(7, 1, 5, seed=1)
    x = np.random.default_rng(0).random(5)
    lp["bounds"] = np.array([[0, INF], [-INF, 1], [0, 1], [-INF, INF], [-1, 2]])
    lp["A_ub"][:5] = np.diag([1, -1, 0.5, 1, 0.5]) + lp["A_ub"][:5] / 20
    lp["A_ub"][5] = -np.eye(5)[3]
    lp["b_ub"], lp["b_eq"] = np.r_[lp["A_ub"][:6] @ x + 1, INF], lp["A_eq"] @ x
    return lp


@each_dtype
@pytest.mark.parametrize("smoothing", [0.01, 0.3, 20])
def test_it_is_the_point_of_the_central_path(device, dtype, smoothing):
    lp = program()
    found = linprog(lp, device, dtype, smoothing=smoothing)
    x, y_ub, y_eq, z_lower, z_upper = parts_of(found)
    slacks = np.r_[lp["b_ub"] - lp["A_ub"] @ x, x - lp["bounds"][:, 0], lp["bounds"][:, 1] - x]
    products = slacks[np.isfinite(slacks)] * np.r_[-y_ub, z_lower, -z_upper][np.isfinite(slacks)]
    tol = 1e-6 if dtype == torch.float64 else 0.02
    assert found.status == 0
    assert products == pytest.approx(smoothing, rel=tol)
    assert y_ub @ lp["A_ub"] + y_eq @ lp["A_eq"] + z_lower + z_upper == pytest.approx(
        lp["c"], abs=tol
    )
    assert lp["A_eq"] @ x == pytest.approx(lp["b_eq"], abs=tol)
    assert found.fun.item() == pytest.approx(lp["c"] @ x, abs=tol)


@pytest.mark.parametrize("smoothing", [None, 0.05])
def test_every_derivative(device, smoothing):
    lp = {name: torch.tensor(part, device=device) for name, part in program().items()}
    lp["c"] = torch.stack([lp["c"], lp["c"].flip(0)])

    def solved(*changes):
        changed = [part + change for part, change in zip(lp.values(), changes, strict=True)]
        found = lplb_ext.linprog(*changed, tol=1e-12, smoothing=smoothing)
        assert not found.status.any()
        return found.x, found.fun, *(getattr(found, kind).marginals for kind in KINDS)

    zeros = [torch.zeros_like(part, requires_grad=True) for part in lp.values()]
    options = {"eps": 1e-5, "atol": 1e-4, "fast_mode": device == "cuda"}
    assert gradcheck(solved, zeros, check_forward_ad=True, **options)
    assert gradgradcheck(solved, zeros, **{**options, "fast_mode": True})


def test_dependent_rows_and_a_fixed_variable(device):
    A, b = torch.tensor(TRANSPORT, device=device), torch.ones(6, device=device).double()
    bounds = [(0.25, 0.25), *[(0, None)] * 8]
    c = torch.linspace(0, 1, 9, device=device).double().square().requires_grad_()

    def solved(c):
        return lplb_ext.linprog(c, A_eq=A.to(c), b_eq=b.to(c), bounds=bounds, smoothing=0.1).x

    assert gradcheck(solved, [c], eps=1e-4, atol=1e-3)
    narrow, wide = (torch.func.jacrev(solved)(c.to(t)) for t in (torch.float32, torch.float64))
    torch.testing.assert_close(narrow.double(), wide, atol=1e-3, rtol=1e-2)


def test_a_program_without_an_optimum_keeps_its_status_and_adds_no_gradient(device):
    c = torch.tensor([-1.0, -1], device=device, requires_grad=True)
    b = torch.tensor([[1], [-1], [INF], [np.nan]], device=device)

    def gradient(b):
        found = lplb_ext.linprog(c, [[1, 1]], b, smoothing=0.1)
        return found.status.tolist(), torch.autograd.grad(found.x[:, 0].sum(), c)[0]

    status, found = gradient(b)
    assert status == [0, 2, 3, 4]
    torch.testing.assert_close(found, gradient(b[:1])[1])
    assert found[0] < 0


def test_the_backward_pass_can_be_captured(cuda):
    c, A, b = (torch.ones(shape, device=cuda) for shape in ((2,), (1, 2), (1,)))

    def gradient():
        return torch.func.grad(lambda c: lplb_ext.linprog(c, A_eq=A, b_eq=b, smoothing=0.5).x[0])(c)

    expected = gradient()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = gradient()
    graph.replay()
    assert torch.equal(found, expected)
