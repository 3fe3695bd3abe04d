"""The Python face of the dense solves.

A is (..., n, n) with n up to 512, in float32 or float64. B is (..., n, k), or (n,) alone. Leading
dimensions broadcast.
"""

import torch
from torch import Tensor

import lplb_ext.dense.derivatives  # noqa: F401 (defines the ops)
from lplb_ext._library import LinAlgError


def solve_triangular(A: Tensor, B: Tensor, *, upper: bool, unitriangular: bool = False) -> Tensor:
    """X with A X = B. Reads one triangle of A, and its diagonal unless that is taken to be 1."""
    X: Tensor = torch.ops.lplb.solve_triangular.default(A, B, upper, unitriangular)
    return X


def solve_spd_ex(A: Tensor, B: Tensor) -> tuple[Tensor, Tensor]:
    """X with A X = B for a positive definite A, of which the lower triangle is read, and `info`.

    `info` is int32, with one entry for each system: 0, or the order of the first leading minor that
    is not positive definite. That system's X is NaN.
    """
    X, info = torch.ops.lplb.solve_spd_ex.default(A, B)
    return X, info


def solve_spd(A: Tensor, B: Tensor) -> Tensor:
    """As `solve_spd_ex`, but waits for the result and raises `LinAlgError` if a system failed.

    Inside a compiled graph the check is an assertion, as in `torch.linalg.cholesky`.
    """
    X, info = solve_spd_ex(A, B)
    if torch.compiler.is_compiling():
        torch._assert_async((info == 0).all(), "solve_spd: A is not positive definite")
    elif (info := torch.func.debug_unwrap(info)).any():  # under vmap, of all that it maps
        index = tuple((info != 0).nonzero()[0].tolist())
        which = f"system {list(index)} of the batch" if index else "A"
        raise LinAlgError(
            f"solve_spd: {which} is not positive definite, "
            f"from its leading minor of order {info[index]}"
        )
    return X
