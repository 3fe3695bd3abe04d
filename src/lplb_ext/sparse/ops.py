"""The sparse op, with its fake."""

from contextlib import nullcontext

import torch
from torch import Tensor

from lplb_ext._derivatives import register_derivatives
from lplb_ext._library import library, op
from lplb_ext.sparse import derivatives
from lplb_ext.sparse.cache import borrowed_solver
from lplb_ext.sparse.csr import Csr, check_kind_and_view, check_right_side, csr_of


def solve(A: Tensor, B: Tensor, *, kind: str = "general", view: str = "full") -> Tensor:
    """X with A X = B, checked as by `Solver`, with gradients for A's values and for B.

    The analysis is kept for later calls with the same pattern. Under `torch.compile`, which refuses
    sparse tensors, call `torch.ops.lplb.solve_sparse` with the row offsets, columns and values.
    """
    check_kind_and_view(kind, view)
    # torch.func cannot wrap a CSR tensor, and would fail even on one that it does not follow.
    is_followed = isinstance(A, Tensor) and torch._C._functorch.is_functorch_wrapped_tensor(A)
    with nullcontext() if is_followed else torch._C._DisableFuncTorch():
        given = csr_of(A)
    derivatives.guard_second_order(A, given.values)
    check_right_side(B, given.n, given.values)
    X: Tensor = torch.ops.lplb.solve_sparse.default(*given, B, kind, view)
    return X


@op(
    "solve_sparse(Tensor offsets, Tensor columns, Tensor values, Tensor B, str kind='general', "
    "str view='full') -> Tensor",
    torch.Tag.cudagraph_unsafe,  # it waits for the GPU
)
def _fake(
    offsets: Tensor,
    columns: Tensor,
    values: Tensor,
    B: Tensor,
    kind: str = "general",
    view: str = "full",
) -> Tensor:
    return B.new_empty(B.shape)


def _kernel(
    offsets: Tensor,
    columns: Tensor,
    values: Tensor,
    B: Tensor,
    kind: str = "general",
    view: str = "full",
) -> Tensor:
    given = Csr(offsets, columns, values)
    with borrowed_solver(given, kind, view) as solver:
        solver.factorize(given)
        return solver.solve(B)


library.impl("solve_sparse", _kernel, "CompositeExplicitAutograd")
register_derivatives("solve_sparse", derivatives.gradient, derivatives.tangent)
torch.library.register_vmap("lplb::solve_sparse", derivatives.mapped, lib=library)
