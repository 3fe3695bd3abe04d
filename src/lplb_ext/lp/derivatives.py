"""Registers the derivatives of linprog and solve_lp, which sensitivity.py works out."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import lplb_ext.lp.ops  # noqa: F401 (defines the ops)
from lplb_ext._derivatives import Arguments, batch_first, register_derivatives
from lplb_ext._library import Context, library
from lplb_ext.lp.sensitivity import Program, Sensitivity, Solution


def _or_zeros(tensors: Sequence[Tensor | None], like: Sequence[Tensor]) -> list[Tensor]:
    return [torch.zeros_like(x) if t is None else t for t, x in zip(tensors, like, strict=False)]


def _summed(
    gradients: Sequence[Tensor], given: Arguments, ctx: Context
) -> tuple[Tensor | None, ...]:
    triples = zip(gradients, given, ctx.needs_input_grad, strict=False)
    return tuple(of.sum_to_size(tensor.shape) if needed else None for of, tensor, needed in triples)


def _stacked(first: Tensor, second: Tensor, core_dims: int) -> Tensor:
    """One's rows after the other's."""
    batch = torch.broadcast_shapes(first.shape[:-core_dims], second.shape[:-core_dims])
    return torch.cat([t.expand(*batch, *t.shape[-core_dims:]) for t in (first, second)], -core_dims)


def _program(tensors: Sequence[Tensor]) -> Program:
    c, A_ub, b_ub, A_eq, b_eq, lower, upper = tensors[:7]
    return Program(c, _stacked(A_ub, A_eq, 2), _stacked(b_ub, b_eq, 1), lower, upper)


def _solution(results: Sequence[Tensor]) -> Solution:
    return Solution(results[0], torch.cat(list(results[4:6]), -1), *results[6:])


def _of_linprog(given: Arguments, results: Sequence[Tensor]) -> tuple[Sensitivity, list[int]]:
    """And the numbers of both kinds of rows."""
    rows = [marginals.shape[-1] for marginals in results[4:6]]
    return Sensitivity(_program(given), _solution(results), results[2], rows[0], given[9]), rows


def _linprog_gradient(
    ctx: Context, given: Arguments, results: Sequence[Tensor], *of_results: Tensor | None
) -> tuple[Tensor | None, ...]:
    sensitivity, rows = _of_linprog(given, results)
    is_wanted = any(of is not None for of in (of_results[0], *of_results[4:]))
    of_solution = _solution(_or_zeros(of_results, results)) if is_wanted else None
    of = sensitivity.gradient(of_results[1], of_solution, any(ctx.needs_input_grad[1:4:2]))
    (A_ub, A_eq), (b_ub, b_eq) = of.A.split(rows, -2), of.b.split(rows, -1)
    return _summed((of.c, A_ub, b_ub, A_eq, b_eq, of.lower, of.upper), given, ctx)


def _linprog_tangent(
    ctx: Context, given: Arguments, results: Sequence[Tensor], *tangents: Tensor | None
) -> tuple[Tensor | None, ...]:
    sensitivity, rows = _of_linprog(given, results)
    of_objective, of = sensitivity.tangent(_program(_or_zeros(tangents, given)))
    return of.x, of_objective, None, None, *of.rows.split(rows, -1), of.lower, of.upper


def _of_standard_form(given: Arguments, results: Sequence[Tensor]) -> Sensitivity:
    (A, b, c), (x, y, _, status, _) = given[:3], results
    # The objective's first derivatives do not depend on the reduced costs.
    reduced, zeros = (c - (A * y.unsqueeze(-1)).sum(-2)).detach(), torch.zeros_like(x)
    program = Program(c, A, b, zeros, zeros + torch.inf)
    return Sensitivity(program, Solution(x, y, reduced, zeros), status, 0, None)


def _solve_lp_gradient(
    ctx: Context, given: Arguments, results: Sequence[Tensor], *of_results: Tensor | None
) -> tuple[Tensor | None, ...]:
    of_solution = None
    if any(of is not None for of in of_results[:2]):
        of_solution = Solution(
            *_or_zeros((*of_results[:2], None, None), (*results[:2], *[results[0]] * 2))
        )
    of = _of_standard_form(given, results).gradient(
        of_results[2], of_solution, ctx.needs_input_grad[0]
    )
    return _summed((of.A, of.b, of.c), given, ctx)


def _solve_lp_tangent(
    ctx: Context, given: Arguments, results: Sequence[Tensor], *tangents: Tensor | None
) -> tuple[Tensor | None, ...]:
    A, b, c = _or_zeros(tangents, given)
    still = torch.zeros_like(c)
    of_objective, of = _of_standard_form(given, results).tangent(Program(c, A, b, still, still))
    return of.x, of.rows, of_objective, None, None


def _register_vmap(name: str, core_dims: Sequence[int], results: int) -> None:
    def mapped(_: object, dims: Sequence[int | None], *given: Any) -> tuple[object, object]:  # noqa: ANN401
        tensors, options = given[: len(core_dims)], given[len(core_dims) :]
        op = getattr(torch.ops.lplb, name).default
        return op(*batch_first(tensors, dims, core_dims), *options), (0,) * results

    torch.library.register_vmap(f"lplb::{name}", mapped, lib=library)


register_derivatives("linprog", _linprog_gradient, _linprog_tangent)
register_derivatives(
    "solve_lp", _solve_lp_gradient, _solve_lp_tangent, detached_for_backward=(0, 1)
)
_register_vmap("linprog", (1, 2, 1, 2, 1, 1, 1), 8)
_register_vmap("solve_lp", (2, 1, 1), 5)
