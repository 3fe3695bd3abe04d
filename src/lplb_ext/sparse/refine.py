"""Iterative refinement, and the checks that its result must pass."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from lplb_ext._library import LinAlgError
from lplb_ext.sparse.pattern import Pattern

_MAX_STEPS = 40


def refined_solution(
    pattern: Pattern, values: Tensor, solve: Callable[[Tensor], Tensor], B: Tensor, tol: float
) -> Tensor:
    """Refines while that halves the backward error. Each column of B is judged on its own."""
    info = torch.finfo(values.dtype)
    A, magnitudes = pattern.matrix(values), values.abs()
    a_norm = magnitudes.new_zeros(pattern.n).index_add_(0, pattern.rows, magnitudes).amax()
    b_norm = _norms(B).clamp(min=info.tiny)

    X, best, error = solve(B), None, math.inf
    for _ in range(_MAX_STEPS):
        residual = B - A @ X
        r_norm, product_norm = _norms(residual), a_norm * _norms(X)
        errors = r_norm / (product_norm + b_norm), (r_norm + info.eps * product_norm) / b_norm
        previous, (backward, relative) = error, torch.stack(errors).amax(1).tolist()
        if backward < error and math.isfinite(relative):
            best, error = (X, r_norm, relative), backward
        if not 4 * info.eps < error < previous / 2:
            break
        X = X + solve(residual)

    if best is None:
        cause = "A is singular to working precision" if B.isfinite().all() else "B is not finite"
        raise LinAlgError(f"the solve failed: {cause}")
    X, r_norm, relative = best
    # A singular system gets a huge x, and so a small backward error. Its residual is as large as B,
    # or else lost in the rounding of A x, which the norms above only bound.
    most = 1e-3 if info.bits == 64 else 0.1
    if relative > most:
        rounding = info.eps * _norms(pattern.matrix(magnitudes) @ X.abs())
        relative = float(((r_norm + rounding) / b_norm).amax())
    if error > tol:
        raise LinAlgError(
            f"the solve failed: its backward error is {error:.1e}, above tol, {tol:.1e}"
        )
    if relative > most:
        raise LinAlgError(
            f"the solve failed: A is singular to working precision, "
            f"and the residual may be {relative:.1e} times B"
        )
    return X


def _norms(columns: Tensor) -> Tensor:
    return columns.abs().amax(0)
