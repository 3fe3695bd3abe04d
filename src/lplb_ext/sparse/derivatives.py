"""The derivatives of the sparse op."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lplb_ext._derivatives import Arguments
from lplb_ext._library import Context
from lplb_ext.sparse.csr import Csr, offsets_of
from lplb_ext.sparse.pattern import in_view


def _solve(*arguments: object) -> Tensor:
    X: Tensor = torch.ops.lplb.solve_sparse.default(*arguments)
    return X


def _adjoint(given: Csr, kind: str) -> Csr:
    """cuDSS 0.8 has no transposed solve."""
    if kind == "spd":
        return given
    if kind == "symmetric":
        return given._replace(values=given.values.conj())
    columns, order = given.columns.long().sort(stable=True)
    return Csr(offsets_of(columns, given.n), given.rows()[order], given.values[order].conj())


def _mirrored(values: Tensor, kind: str) -> Tensor:
    return values.conj() if kind == "spd" else values


def _half_of_triangle(values: Tensor, rows: Tensor, columns: Tensor, view: str) -> Tensor:
    """These entries and their mirrors add up to the matrix."""
    return torch.where(rows == columns, values / 2, values).where(in_view(rows, columns, view), 0)


def gradient(
    ctx: Context, arguments: Arguments, results: Sequence[Tensor], of_x: Tensor
) -> tuple[Tensor | None, ...]:
    given, (kind, view), X = Csr(*arguments[:3]), arguments[4:], results[0]
    of_b = _solve(*_adjoint(given, kind), of_x, kind, view)
    if not ctx.needs_input_grad[2]:
        return None, None, None, of_b

    def of_entries(rows: Tensor, columns: Tensor) -> Tensor:
        products = -of_b[rows] * X[columns].conj()
        return products.sum(1) if X.dim() == 2 else products

    rows, columns = given.rows(), given.columns
    of_values = of_entries(rows, columns)
    if view != "full":
        of_both = of_values + _mirrored(of_entries(columns, rows), kind)
        of_values = _half_of_triangle(of_both, rows, columns, view)
    return None, None, of_values, of_b


def tangent(
    ctx: Context, arguments: Arguments, results: Sequence[Tensor], *tangents: Tensor | None
) -> Tensor:
    given, (kind, view), X = Csr(*arguments[:3]), arguments[4:], results[0]
    values, dB = tangents[2:]
    change = torch.zeros_like(X) if dB is None else dB
    if values is not None:
        rows, columns = given.rows(), given.columns.long()
        if view != "full":
            half = _half_of_triangle(values, rows, columns, view)
            values = torch.cat([half, _mirrored(half, kind)])
            rows, columns = torch.cat([rows, columns]), torch.cat([columns, rows])
        products = (values[:, None] if X.dim() == 2 else values) * X[columns]
        change = change.index_put((rows,), -products, accumulate=True)
    return _solve(*given, change, kind, view)


def guard_second_order(A: Tensor, values: Tensor) -> None:
    """The backward of torch's sparse constructors drops its graph, and so gives Hessians of 0."""
    node = A.grad_fn
    while node is not None and node.name().startswith(("Coalesce", "ToCopy")):
        node = node.next_functions[0][0]
    if node is None or not node.name().startswith(("SparseCompressedTensor", "SparseCooTensor")):
        return
    is_first_order = len(torch._C._functorch.get_interpreter_stack() or []) == 1

    def refuse(_: Tensor) -> None:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "sparse.solve: torch has no second derivative for the values that A was built "
                "from; give them to torch.ops.lplb.solve_sparse"
            )

    if values.requires_grad and not is_first_order:  # func.grad always builds a graph
        values.register_hook(refuse)


def mapped(_: object, dims: Sequence[int | None], *arguments: Any) -> tuple[Tensor, int]:  # noqa: ANN401
    """More right sides are more columns."""
    if dims[3] is None or any(dim is not None for dim in dims[:3]):
        raise RuntimeError("solve_sparse: vmap can map B but not A, since the op has no batch")
    B = arguments[3].movedim(dims[3], -1)
    return _solve(*arguments[:3], B.flatten(1), *arguments[4:]).reshape(B.shape), B.dim() - 1
