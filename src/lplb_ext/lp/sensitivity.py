"""How a solution of `linprog` changes with its program, in both modes.

With H the barrier's curvature in x and D its inverse in the rows, the optimality conditions give

    H e + Aᵀw = g,   A e - D w = r

for the step e of x away from its bounds, and the step -w of the rows' marginals. A vertex is the
limit in which H is infinite at an active bound and else 0, and D is 0 in an active row and else
infinite. All of this is in float64, which autocast leaves alone, and nothing waits for the GPU.
"""

from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from lplb_ext.dense.solve import solve_spd_ex

# The normal equations need a finite weight for each variable, and no dependent rows. Refinement
# removes the effect of both remedies.
_HEAVIEST, _RIDGE, _ROUNDS = 1e3, 1e-12, 4
_SURELY_ACTIVE = 0.01  # a marginal this large, relative to the costs


class Program(NamedTuple):
    """Or its tangents or gradients. The inequalities come first."""

    c: Tensor
    A: Tensor
    b: Tensor
    lower: Tensor
    upper: Tensor


class Solution(NamedTuple):
    """Or its tangents or gradients. The last three are marginals."""

    x: Tensor
    rows: Tensor
    lower: Tensor
    upper: Tensor


def _times(A: Tensor, v: Tensor) -> Tensor:
    return (A * v.unsqueeze(-2)).sum(-1)


def _outer(u: Tensor, v: Tensor) -> Tensor:
    return u.unsqueeze(-1) * v.unsqueeze(-2)


def _largest(values: Tensor) -> Tensor:
    """Along the last dimension, which may be empty. Never 0."""
    return torch.nn.functional.pad(values.abs(), (0, 1), value=1e-30).amax(-1, keepdim=True)


class Sensitivity:
    """A program that is not optimal counts as zeros, so it cannot spoil what a batch shares."""

    def __init__(
        self,
        program: Program,
        solution: Solution,
        status: Tensor,
        inequalities: int,
        smoothing: float | None,
    ) -> None:
        self._given, self._inequalities, self._smoothing = program, inequalities, smoothing
        self._is_optimal = (status == 0).unsqueeze(-1)
        self._at = Solution(*map(self._masked, solution))

    def gradient(
        self, of_objective: Tensor | None, of: Solution | None, needs_matrix: bool
    ) -> Program:
        at = self._at
        weight = 0 if of_objective is None else self._masked(of_objective.unsqueeze(-1))
        of_c = weight * at.x
        if self._smoothing is None:
            of_b, of_lower, of_upper = (weight * marginal for marginal in at[1:])
        else:
            of_b, of_lower, of_upper = map(torch.zeros_like, at[1:])
            of = of or Solution(*map(torch.zeros_like, at))
            of = of._replace(x=of.x + weight * self._masked(self._given.c))
        of_a = -_outer(of_b, at.x) if needs_matrix else self._given.A
        if of is not None:
            by_cost, by_rows, by_lower, by_upper = self._system.times(self._wide(of), at.x.dtype)
            of_c, of_b = of_c + by_cost, of_b + by_rows
            of_lower, of_upper = of_lower + by_lower, of_upper + by_upper
            if needs_matrix:
                of_a = of_a - _outer(by_rows, at.x) - _outer(at.rows, by_cost)
        return Program(of_c, of_a, of_b, of_lower, of_upper)

    def tangent(self, of: Program) -> tuple[Tensor, Solution]:
        """Of the objective, and of the rest."""
        at = self._at
        # A change of A acts as these changes of c and b.
        changes = of.c - _times(of.A.mT, at.rows), of.b - _times(of.A, at.x), of.lower, of.upper
        change = self._system.times(self._wide(changes), at.x.dtype)
        of_objective = (at.x * self._masked(of.c)).sum(-1)
        if self._smoothing is None:
            pairs = zip(at[1:], changes[1:], strict=True)
            return of_objective + sum((m * self._masked(d)).sum(-1) for m, d in pairs), change
        return of_objective + (self._masked(self._given.c) * change.x).sum(-1), change

    def _masked(self, vector: Tensor) -> Tensor:
        return vector.where(self._is_optimal, 0)

    def _wide(self, vectors: tuple[Tensor, ...]) -> Solution:
        return Solution(*(self._masked(vector).double() for vector in vectors))

    @cached_property
    def _system(self) -> "_System":
        c, A, b, lower, upper = self._given
        A = A.where(self._is_optimal.unsqueeze(-1), 0).double()
        c, b, lower, upper = self._wide((c, b, lower, upper))
        program = Program(c, A, b, lower, upper)
        return _System(program, self._wide(self._at), self._inequalities, self._smoothing)


class _System:
    """The derivative of x and the marginals by c, b and the bounds.

    Those four are the gradient of one function, the barrier's least value. So this is its Hessian,
    and being symmetric it serves both modes.
    """

    def __init__(
        self, program: Program, at: Solution, inequalities: int, smoothing: float | None
    ) -> None:
        is_equation = torch.arange(at.rows.shape[-1], device=at.x.device) >= inequalities
        is_fixed, x_size = program.lower == program.upper, _largest(at.x)
        if smoothing is None:
            at_lower, at_upper, is_tight = _active(program, at)
            is_held = is_fixed | at_lower | at_upper
            at_upper = at_upper.where(~is_fixed, at.upper < 0)
            self._shares = (is_held & ~at_upper).double(), at_upper.double()
            self._curvature, self._give = torch.zeros_like(at.x), torch.zeros_like(at.rows)
            self._weights = (~is_held).double()
        else:
            is_tight = at.rows < 0
            below, above = (marginal.square() / smoothing for marginal in at[2:])
            self._curvature = below + above
            safe = self._curvature.where(self._curvature > 0, 1)
            self._shares = below / safe, above / safe
            self._give = (smoothing / at.rows.where(is_tight, 1).square()).where(~is_equation, 0)
            slacks = (program.b - _times(program.A, at.x)).where(is_tight & ~is_equation, 0)
            size = (
                x_size
                + _largest(slacks).clamp(max=1e3 * x_size)
                + smoothing / _largest(program.c).clamp(min=smoothing)
            )
            lightest = (smoothing / _HEAVIEST / size.square()).detach()
            self._weights = (1 / self._curvature.maximum(lightest)).where(~is_fixed, 0)
        self._between = (self._curvature * self._shares[0] * self._shares[1]).where(~is_fixed, 0)
        self._is_used = (is_equation | is_tight) & program.b.isfinite()
        self._A = program.A.where(self._is_used.unsqueeze(-1), 0)
        normal = (self._A * self._weights.unsqueeze(-2)) @ self._A.mT
        diagonal = normal.diagonal(dim1=-2, dim2=-1) + self._give
        self._normal = normal + torch.diag_embed(
            self._give + (_RIDGE * diagonal).where(diagonal > 0, 1)
        )

    def times(self, change: Solution, dtype: torch.dtype) -> Solution:
        """From changes of c, b and the bounds, which stand in the places of x and the marginals."""
        of_c, of_b, of_lower, of_upper = change
        carried = self._shares[0] * of_lower + self._shares[1] * of_upper
        e, w = self._solve(-of_c, (of_b - _times(self._A, carried)).where(self._is_used, 0))
        reduced, squeeze = of_c + _times(self._A.mT, w), self._between * (of_lower - of_upper)
        parts = (
            carried + e,
            -w,
            self._shares[0] * reduced + squeeze,
            self._shares[1] * reduced - squeeze,
        )
        return Solution(*(part.to(dtype) for part in parts))

    def _solve(self, g: Tensor, r: Tensor) -> tuple[Tensor, Tensor]:
        A, e, w = self._A, torch.zeros_like(g), torch.zeros_like(r)
        for _ in range(_ROUNDS):
            step = self._weights * (g - self._curvature * e - _times(A.mT, w))
            excess = _times(A, e + step) - self._give * w - r
            if A.shape[-2]:
                excess = solve_spd_ex(self._normal, excess.unsqueeze(-1))[0].squeeze(-1)
            e, w = e + step - self._weights * _times(A.mT, excess), w + excess
        return e, w


def _active(program: Program, at: Solution) -> tuple[Tensor, Tensor, Tensor]:
    """Of the lower and upper bounds and the rows: those with more marginal than slack."""
    row_sizes = _largest(program.A).squeeze(-1)
    x_size = _largest(at.x)
    cost_size = _largest(program.c.abs() + _times(program.A.mT.abs(), at.rows.abs()))

    def is_active(marginal: Tensor, slack: Tensor) -> Tensor:
        return marginal / cost_size > (slack / x_size).clamp(0, _SURELY_ACTIVE)

    at_lower = is_active(at.lower, at.x - program.lower)
    at_upper = is_active(-at.upper, program.upper - at.x) & ~at_lower
    slacks = (program.b - _times(program.A, at.x)) / row_sizes
    return at_lower, at_upper, is_active(-at.rows * row_sizes, slacks)
