"""solve_ipm in plain torch."""

import torch
from torch import Tensor

from lplb_ext._library import without_autocast


@torch.no_grad()
def solve_ipm_torch_reference(A: Tensor, b: Tensor, c: Tensor, num_iters: int = 5) -> Tensor:
    """The iteration of `solve_ipm` in the inputs' precision, for comparison.

    Compare in float64: in float32 this version can fail after five steps.
    """
    with without_autocast():
        return _iterate(A, b, c, num_iters)


def _iterate(A: Tensor, b: Tensor, c: Tensor, num_iters: int) -> Tensor:
    nc, nv = A.shape[-2:]
    batch = torch.broadcast_shapes(A.shape[:-2], b.shape[:-1], c.shape[:-1])
    ridge = 1e-12 * torch.eye(nc, dtype=A.dtype, device=A.device)
    x = A.new_ones((*batch, nv))
    merit = A.new_zeros(batch)
    accepted = stopped = A.new_zeros(batch, dtype=torch.bool)
    for done in range(num_iters):
        weighted = A * x.square().unsqueeze(-2)
        y, _ = torch.linalg.solve_ex(weighted @ A.mT + ridge, weighted @ c.unsqueeze(-1))
        step = x * (c - (y.mT @ A).squeeze(-2))
        top = step.amax(-1)
        new = x * (1 - step * torch.where(top > 1e-9, 0.999 / top, 1.0).unsqueeze(-1))
        residual = ((A @ new.unsqueeze(-1)).squeeze(-1) - b).abs().amax(-1)
        artificial = new[..., -1]
        new_accepted = (top < 0.1) & (artificial >= 0) & (artificial < 1e-4) & (residual < 0.05)
        new_merit = (c * new).sum(-1) + 2 * residual
        if done >= 5:
            stopped = stopped | (accepted & ~(new_accepted & (new_merit < merit)))
            new = torch.where(stopped.unsqueeze(-1), x, new)
        x, accepted, merit = new, new_accepted | stopped, new_merit
    return torch.where(accepted.unsqueeze(-1), x, 0.5)
