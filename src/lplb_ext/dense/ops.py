"""Schemas and fakes of the dense solves. The compiled kernels check the arguments."""

import torch
from torch import Tensor

from lplb_ext._library import check_same_device, op


def _like_solution(name: str, A: Tensor, B: Tensor) -> Tensor:
    check_same_device(name, A=A, B=B)
    return A.new_empty((*torch.broadcast_shapes(A.shape[:-2], B.shape[:-2]), *B.shape[-2:]))


@op("solve_triangular(Tensor A, Tensor B, bool upper, bool unitriangular=False) -> Tensor")
def _solve_triangular(A: Tensor, B: Tensor, upper: bool, unitriangular: bool = False) -> Tensor:
    return _like_solution("solve_triangular", A, B)


@op("solve_spd_ex(Tensor A, Tensor B) -> (Tensor X, Tensor info)")
def _solve_spd_ex(A: Tensor, B: Tensor) -> tuple[Tensor, Tensor]:
    X = _like_solution("solve_spd", A, B)
    return X, X.new_empty(X.shape[: -min(B.dim(), 2)], dtype=torch.int32)
