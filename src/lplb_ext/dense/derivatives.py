"""The dense solves' derivatives. A column of X that is not finite adds nothing to a gradient."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

import lplb_ext.dense.ops  # noqa: F401 (defines the ops)
from lplb_ext._derivatives import Arguments, batch_first, register_derivatives
from lplb_ext._library import Context, library, op, without_autocast

_Pair = tuple[Tensor | None, Tensor | None]


@op("_product(Tensor A, Tensor B) -> Tensor")
def _product(A: Tensor, B: Tensor) -> Tensor:
    """As an op, it keeps autocast out of the higher derivatives too."""
    with without_autocast():
        return (A @ B).contiguous()


def _times(A: Tensor, B: Tensor) -> Tensor:
    product: Tensor = torch.ops.lplb._product.default(A, B)
    return product


def _product_gradient(ctx: Context, given: Arguments, _: object, of_product: Tensor) -> _Pair:
    A, B = given
    return _times(of_product, B.mT).sum_to_size(A.shape), _times(A.mT, of_product).sum_to_size(
        B.shape
    )


def _product_tangent(ctx: Context, given: Arguments, _: object, *tangents: Tensor | None) -> object:
    pairs = (tangents[0], given[1]), (given[0], tangents[1])
    return sum(_times(A, B) for A, B in pairs if A is not None and B is not None)


class _System(ABC):
    """A X = B, with X and B as columns."""

    def __init__(self, given: Arguments, results: Sequence[Tensor]) -> None:
        self.A, self.B, *self.options = given
        X = self.columns(results[0])
        self.is_finite = X.isfinite().all(-2, keepdim=True)
        self.X = X.where(self.is_finite, 0)

    def columns(self, values: Tensor) -> Tensor:
        return values.unsqueeze(-1) if self.B.dim() == 1 else values

    def like_b(self, columns: Tensor) -> Tensor:
        return columns.squeeze(-1) if self.B.dim() == 1 else columns

    @abstractmethod
    def solve(self, B: Tensor, *, transposed: bool) -> Tensor: ...

    @abstractmethod
    def as_read(self, A: Tensor) -> Tensor:
        """The whole matrix that the entries stand for."""

    def of_entries(self, of_whole: Tensor) -> Tensor:
        """The adjoint of `as_read`."""
        return self.as_read(of_whole)


class _Triangular(_System):
    def solve(self, B: Tensor, *, transposed: bool) -> Tensor:
        upper, unit = self.options
        A = self.A.mT if transposed else self.A
        X: Tensor = torch.ops.lplb.solve_triangular.default(A, B, upper != transposed, unit)
        return X

    def as_read(self, A: Tensor) -> Tensor:
        upper, unit = self.options
        return A.triu(int(unit)) if upper else A.tril(-int(unit))


class _Spd(_System):
    def solve(self, B: Tensor, *, transposed: bool) -> Tensor:
        X: Tensor = torch.ops.lplb.solve_spd_ex.default(self.A, B)[0]
        return X

    def as_read(self, A: Tensor) -> Tensor:
        return A.tril() + A.tril(-1).mT

    def of_entries(self, of_whole: Tensor) -> Tensor:
        return of_whole.tril() + of_whole.mT.tril(-1)


def _gradient(
    kind: type[_System], ctx: Context, given: Arguments, results: Arguments, *of: Tensor
) -> _Pair:
    system, of_a = kind(given, results), None
    of_b = system.solve(system.columns(of[0]), transposed=True).where(system.is_finite, 0)
    if ctx.needs_input_grad[0]:
        of_a = system.of_entries(-_times(of_b, system.X.mT).sum_to_size(system.A.shape))
    return of_a, system.like_b(of_b).sum_to_size(system.B.shape)


def _tangent(
    kind: type[_System],
    ctx: Context,
    given: Arguments,
    results: Arguments,
    *tangents: Tensor | None,
) -> Tensor | _Pair:
    system, (dA, dB) = kind(given, results), tangents
    change = system.columns(torch.zeros_like(system.B) if dB is None else dB)
    if dA is not None:
        change = change - _times(system.as_read(dA), system.X)
    dX = system.like_b(system.solve(change, transposed=False))
    return dX if len(results) == 1 else (dX, None)


def _mapped(
    solve: Callable[..., Any],
    _: object,
    dims: Sequence[int | None],
    *given: Any,  # noqa: ANN401
) -> tuple[object, object]:
    A, B, *options = given
    is_vector = B.dim() - (dims[1] is not None) == 1
    results = solve(*batch_first([A, B.unsqueeze(-1) if is_vector else B], dims, (2, 2)), *options)
    X, *info = results if isinstance(results, tuple) else [results]
    X = X.squeeze(-1) if is_vector else X
    return ((X, *info), (0, 0)) if info else (X, 0)


library.impl("_product", _product, "CompositeExplicitAutograd")
register_derivatives("_product", _product_gradient, _product_tangent)
for _name, _kind in ("solve_triangular", _Triangular), ("solve_spd_ex", _Spd):
    register_derivatives(_name, partial(_gradient, _kind), partial(_tangent, _kind))
for _name in "_product", "solve_triangular", "solve_spd_ex":
    _op = getattr(torch.ops.lplb, _name).default
    torch.library.register_vmap(_op, partial(_mapped, _op), lib=library)
