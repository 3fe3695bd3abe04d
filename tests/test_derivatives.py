"""Every mode of differentiation, against finite differences and torch's dense solve."""

from functools import partial

import pytest
import torch
from torch import func
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.testing import assert_close

import lplb_ext

VERTEX = [0, 2, 3]  # the columns of the program's optimal basis


def random(*shape, seed, dtype=torch.float64):
    return torch.rand(shape, dtype=dtype, generator=torch.Generator().manual_seed(seed))


def symmetric(A):
    return A.tril() + A.tril(-1).mT


def system(b_shape):
    return random(3, 3, seed=0) + 3 * torch.eye(3), random(*b_shape, seed=1)


def program():
    A, basic = random(3, 5, seed=2) + torch.eye(5)[VERTEX], torch.eye(5)[VERTEX].sum(0)
    return A, A @ (basic * (1 + random(5, seed=3))), A.T @ random(3, seed=4) + 1 - basic


def at_the_vertex(A, b, c):
    return (c[VERTEX] * torch.linalg.solve(A[:, VERTEX], b)).sum()


def sparse(kind, view, A, B):
    columns = torch.arange(3, device=A.device)
    offsets = 3 * torch.arange(4, device=A.device)
    return torch.ops.lplb.solve_sparse(offsets, columns.repeat(3), A.flatten(), B, kind, view)


def dense(read):
    return lambda A, B: read(A).inverse() @ B


# Ours, the same in torch's ops, and the inputs.
CASES = {
    "spd": (lplb_ext.solve_spd, dense(symmetric), system((2, 3, 2))),
    "spd, vector": (lplb_ext.solve_spd, dense(symmetric), system((3,))),
    "upper": (partial(lplb_ext.solve_triangular, upper=True), dense(torch.triu), system((3, 2))),
    "unit lower": (
        partial(lplb_ext.solve_triangular, upper=False, unitriangular=True),
        dense(lambda A: A.tril(-1) + torch.eye(3)),
        system((3,)),
    ),
    "lp": (lambda *lp: lplb_ext.solve_lp(*lp).objective, at_the_vertex, program()),
    "sparse": (partial(sparse, "general", "full"), torch.linalg.solve, system((3, 2))),
    "sparse, lower": (partial(sparse, "spd", "lower"), dense(symmetric), system((3,))),
}


@pytest.fixture(params=CASES)
def case(request, device):
    ours, judge, inputs = CASES[request.param]
    return ours, judge, inputs, tuple(tensor.to(device, copy=True) for tensor in inputs)


def test_against_finite_differences(case):
    ours, _, _, given = case
    given, step = [tensor.requires_grad_() for tensor in given], {"eps": 1e-4, "nondet_tol": 1e-12}
    assert gradcheck(ours, given, check_forward_ad=True, **step, atol=1e-4)
    assert gradgradcheck(ours, given, check_fwd_over_rev=True, **step, atol=1e-4)


def loss_of(solve):
    return lambda *given: solve(*given).sin().sum()


@pytest.mark.parametrize("outer", [None, func.jacfwd, func.jacrev])
@pytest.mark.parametrize("inner", [func.jacfwd, func.grad])
def test_transforms_agree_with_torch(case, outer, inner):
    ours, judge, inputs, given = case
    every = tuple(range(len(given)))
    found, expected = inner(loss_of(ours), every), func.grad(loss_of(judge), every)
    if outer:
        found, expected = outer(found, every), func.jacrev(expected, every)
    assert_close(found(*given), expected(*inputs), atol=1e-6, rtol=0, check_device=False)


def test_vmap_over_each_argument(case):
    ours, _, _, given = case
    for index, tensor in enumerate(given):

        def of_one(value, index=index):
            return ours(*given[:index], value, *given[index + 1 :])

        values = torch.stack([tensor, 1.01 * tensor], -1)
        if getattr(ours, "func", None) is sparse and index == 0:
            with pytest.raises(RuntimeError, match="vmap can map B but not A"):
                func.vmap(of_one, -1)(values)
            continue
        for f in of_one, func.grad(loss_of(of_one)):
            assert_close(func.vmap(f, -1)(values), torch.stack([f(v) for v in values.unbind(-1)]))


@pytest.mark.parametrize("outer", [func.jacfwd, func.jacrev])
def test_autocast_changes_nothing(case, device, outer):
    ours, _, _, given = case

    def results():
        floats = [tensor.float() for tensor in given]
        return ours(*floats), outer(func.grad(loss_of(ours)))(*floats)

    with torch.autocast(device):
        found = results()
    assert_close(found, results())


def test_autocast_leaves_the_reference_alone(device):
    lp = [t.to(device) for t in lplb_ext.balancing_lp([0, 1, 0, 2], 2, [5, 1, 2])[:3]]
    with torch.autocast(device):
        found = lplb_ext.solve_ipm_torch_reference(*lp)
    assert torch.equal(found, lplb_ext.solve_ipm_torch_reference(*lp))


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("backend", [None, "eager", "inductor"])
def test_a_known_tangent(device, backend):
    A, B = torch.tensor([[5.0, 2], [2, 7]], device=device), torch.ones(2, device=device)

    def tangents(B):
        with forward_ad.dual_level():
            X = lplb_ext.solve_spd_ex(A, forward_ad.make_dual(B, torch.ones_like(B)))[0]
            plain = forward_ad.unpack_dual(X).tangent
        return plain, func.jvp(partial(lplb_ext.solve_spd, A), (B,), (torch.ones_like(B),))[1]

    for found in (torch.compile(tangents, backend=backend) if backend else tangents)(B):
        assert found.tolist() == pytest.approx([5 / 31, 3 / 31])


def test_a_programs_solution_has_derivatives_but_not_for_backward(device):
    A, b, c = (tensor.to(device) for tensor in program())
    for jacobian in func.jacfwd, func.jacrev:
        found = jacobian(lambda b: lplb_ext.solve_lp(A, b, c).x)(b)
        assert_close(A @ found, torch.eye(3).to(A))
    assert not lplb_ext.solve_lp(A, b.requires_grad_(), c).x.requires_grad


def test_vmap_still_checks():
    with pytest.raises(torch.linalg.LinAlgError, match=r"system \[1\] of the batch"):
        func.vmap(lplb_ext.solve_spd)(torch.tensor([[[1.0]], [[-1.0]]]), torch.ones(2, 1))


@pytest.mark.parametrize("name", ["spd", "upper", "lp"])
@pytest.mark.parametrize("spoiled", [0, torch.nan])
def test_a_failed_problem_that_is_masked_out_adds_nothing(device, name, spoiled):
    ours, _, inputs = CASES[name]
    solve = (lambda *given: lplb_ext.solve_spd_ex(*given)[0]) if name == "spd" else ours
    A, *shared = (t[0].to(device) if t.dim() == 3 else t.to(device) for t in inputs)

    def masked(A, *shared):
        # Squaring first sends a NaN back to the failed problem.
        return solve(torch.stack([A, A.detach() * spoiled]), *shared).square()[0].sum()

    def alone(*given):
        return solve(*given).square().sum()

    every = tuple(range(len(inputs)))
    for derivative in func.grad, func.hessian:
        assert_close(derivative(masked, every)(A, *shared), derivative(alone, every)(A, *shared))


@pytest.mark.parametrize("kind", ["symmetric", "spd"])
def test_complex_sparse_tangents(kind):
    A, B = (random(*shape, seed=0, dtype=torch.complex128) for shape in ((3, 3), (3,)))
    given = (A + 4 * torch.eye(3)).requires_grad_(), B.requires_grad_()
    assert gradcheck(partial(sparse, kind, "upper"), given, check_forward_ad=True)


@pytest.mark.parametrize("layout", [torch.sparse_csr, torch.sparse_coo])
def test_the_right_side_of_a_sparse_tensor(layout):
    A, B = system((3,))
    solve = partial(lplb_ext.sparse.solve, A.to_sparse(layout=layout))
    for jacobian in func.jacfwd, func.jacrev:
        assert_close(jacobian(solve)(B), A.inverse())
    assert_close(func.hessian(loss_of(solve))(B), func.hessian(loss_of(A.inverse().mv))(B))


@pytest.mark.parametrize("layout", ["csr", "coo"])
def test_a_second_derivative_that_torch_would_drop_raises(layout):
    def loss(values):
        indices = {"csr": ([0, 1], [0]), "coo": ([[0], [0]],)}[layout]
        A = getattr(torch, f"sparse_{layout}_tensor")(*indices, values, (1, 1))
        return lplb_ext.sparse.solve(A, torch.ones(1)).sum()

    assert torch.autograd.functional.jacobian(loss, torch.tensor([2.0])) == -0.25
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.functional.hessian(loss, torch.tensor([2.0]))
