"""The derivatives of solve_lp.

The objective's follow from x and y alone. Those of x and y, and so the objective's second ones, are
those of the vertex: A x = b and Aᵀy = c stay true on the columns where x is positive.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import lplb_ext.lp.ops  # noqa: F401 (defines the op)
from lplb_ext._derivatives import Arguments, batch_first, register_derivatives
from lplb_ext._library import Context, library


def _times(A: Tensor, v: Tensor) -> Tensor:
    """With no matmul, autocast has nothing to change."""
    return (A * v.unsqueeze(-2)).sum(-1)


def _outer(u: Tensor, v: Tensor) -> Tensor:
    return u.unsqueeze(-1) * v.unsqueeze(-2)


class _Solution:
    """A program that is not optimal counts as zeros, so it cannot spoil what a batch shares."""

    def __init__(self, given: Arguments, results: Sequence[Tensor]) -> None:
        self.A, _, self.c = given[:3]
        self.is_optimal = (results[3] == 0).unsqueeze(-1)
        self.x, self.y = map(self.masked, results[:2])

    def masked(self, vector: Tensor) -> Tensor:
        return vector.where(self.is_optimal, 0)

    def inverse_of_basis(self) -> Tensor:
        """(..., NV, NC). A pseudo-inverse, since rows may be dependent."""
        x, A = self.x, self.A.where(self.is_optimal.unsqueeze(-1), 0)
        slack, size = self.c - _times(A.mT, self.y), self.c.abs() + _times(A.mT.abs(), self.y.abs())
        is_basic = x * size.amax(-1, keepdim=True) >= slack * x.amax(-1, keepdim=True)
        # Autocast leaves float64 alone, and under torch.func it cannot be turned off from here.
        basis = A.where(is_basic.unsqueeze(-2), 0).double()
        rounding = torch.finfo(A.dtype).eps * max(A.shape[-2:])
        inverse: Tensor = torch.linalg.pinv(basis, rtol=rounding).to(A.dtype)
        return inverse.where(is_basic.unsqueeze(-1), 0)


def _gradient(
    ctx: Context, given: Arguments, results: Sequence[Tensor], *of_results: Tensor | None
) -> tuple[Tensor | None, ...]:
    at, (of_x, of_y, of_objective, *_) = _Solution(given, results), of_results
    weight = 0 if of_objective is None else at.masked(of_objective.unsqueeze(-1))
    of_b, of_c = weight * at.y, weight * at.x
    of_a = -_outer(of_b, at.x) if ctx.needs_input_grad[0] else None
    if of_x is not None or of_y is not None:
        inverse = at.inverse_of_basis()
        by_x = torch.zeros_like(at.y) if of_x is None else _times(inverse.mT, at.masked(of_x))
        by_y = torch.zeros_like(at.x) if of_y is None else _times(inverse, at.masked(of_y))
        of_b, of_c = of_b + by_x, of_c + by_y
        of_a = None if of_a is None else of_a - _outer(by_x, at.x) - _outer(at.y, by_y)
    pairs = zip((of_a, of_b, of_c), given, strict=False)
    return tuple(None if of is None else of.sum_to_size(tensor.shape) for of, tensor in pairs)


def _tangent(
    ctx: Context, given: Arguments, results: Sequence[Tensor], *tangents: Tensor | None
) -> tuple[Tensor | None, ...]:
    at = _Solution(given, results)
    dA, db, dc = (
        torch.zeros_like(g) if t is None else t for t, g in zip(tangents, given, strict=False)
    )
    primal, dual = at.masked(db - _times(dA, at.x)), at.masked(dc - _times(dA.mT, at.y))
    of_objective = (at.y * primal).sum(-1) + (at.x * at.masked(dc)).sum(-1)
    inverse = at.inverse_of_basis()
    return _times(inverse, primal), _times(inverse.mT, dual), of_objective, None, None


def _mapped(_: object, dims: Sequence[int | None], *given: Any) -> tuple[object, object]:  # noqa: ANN401
    programs = batch_first(given[:3], dims, (2, 1, 1))
    return torch.ops.lplb.solve_lp.default(*programs, *given[3:]), (0,) * 5


register_derivatives("solve_lp", _gradient, _tangent, detached_for_backward=(0, 1))
torch.library.register_vmap("lplb::solve_lp", _mapped, lib=library)
