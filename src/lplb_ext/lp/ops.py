"""Schema and fake of solve_lp. The compiled kernels check the arguments."""

import torch
from torch import Tensor

from lplb_ext._library import batch_of_programs, op

_Results = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]


@op(
    "solve_lp(Tensor A, Tensor b, Tensor c, float? tol=None, int max_iters=100)"
    " -> (Tensor x, Tensor y, Tensor objective, Tensor status, Tensor iterations)"
)
def _solve_lp(
    A: Tensor, b: Tensor, c: Tensor, tol: float | None = None, max_iters: int = 100
) -> _Results:
    batch = batch_of_programs("solve_lp", A, b, c)
    x, y = A.new_empty((*batch, A.shape[-1])), A.new_empty((*batch, A.shape[-2]))
    status = A.new_empty(batch, dtype=torch.int32)
    return x, y, A.new_empty(batch), status, torch.empty_like(status)
