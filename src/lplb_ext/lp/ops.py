"""Schema, fake and gradient of solve_lp. The compiled kernels check the arguments."""

import torch
from torch import Tensor

from lplb_ext._library import Context, batch_of_programs, op, register_gradient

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


def _keep(ctx: Context, inputs: tuple[Tensor, ...], output: _Results) -> None:
    x, y, _, status, _ = output
    ctx.mark_non_differentiable(x, y)
    ctx.save_for_backward(x, y, status)
    ctx.shapes = [tensor.shape for tensor in inputs[:3]]


def _gradient(ctx: Context, *of_results: Tensor) -> tuple[Tensor | None, ...]:
    """A program that is not optimal gives zeros, so it cannot spoil inputs that a batch shares."""
    x, y, status = ctx.saved_tensors
    optimal, of_objective = (status == 0).unsqueeze(-1), of_results[2].unsqueeze(-1)
    of_b, of_c = (torch.where(optimal, of_objective * values, 0) for values in (y, x))
    a_shape, b_shape, c_shape = ctx.shapes
    of_a = None
    if ctx.needs_input_grad[0]:
        of_a = (-of_b.unsqueeze(-1) * torch.where(optimal, x, 0).unsqueeze(-2)).sum_to_size(a_shape)
    return of_a, of_b.sum_to_size(b_shape), of_c.sum_to_size(c_shape), None, None


register_gradient("solve_lp", _keep, _gradient)
