"""Fits a planar pose graph by Levenberg-Marquardt, with one analysis for all steps.

It uses the exact Hessian. Far from the optimum that is not positive definite, so a factorization
fails, and the loop raises the damping and tries again.
"""

import math

import torch
from torch import Tensor
from torch.func import grad, jacrev, vmap

from lplb_ext import sparse

POSES, LAP, NOISE = 120, 40, 0.02


def relative(pair: Tensor) -> Tensor:
    """The second of two poses (x, y, heading), as the first sees it."""
    dx, dy, turn = pair[3:] - pair[:3]
    cos, sin = pair[2].cos(), pair[2].sin()
    return torch.stack([cos * dx + sin * dy, cos * dy - sin * dx, turn])


def edge_cost(pair: Tensor, measured: Tensor) -> Tensor:
    return (relative(pair) - measured).square().sum() / 2


def main() -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    angles = torch.arange(POSES, dtype=torch.float64) * 2 * math.pi / LAP
    truth = torch.stack([8 * angles.cos(), 8 * angles.sin(), angles], 1).flatten()
    # Each pose is tied to the next one, and to the same place one lap later.
    edges = torch.tensor([(i, i + step) for step in (1, LAP) for i in range(POSES - step)])
    unknowns = (3 * edges[..., None] + torch.arange(3)).flatten(1)
    measured = vmap(relative)(truth[unknowns]) + NOISE * torch.randn(len(edges), 3)
    poses = truth + 0.7 * torch.randn(len(truth))
    poses, unknowns, measured = (t.to(device) for t in (poses, unknowns, measured))
    entries = torch.stack(
        [unknowns.repeat_interleave(6, 1).flatten(), unknowns.repeat(1, 6).flatten()]
    )

    def cost(poses: Tensor) -> float:
        return float(vmap(edge_cost)(poses[unknowns], measured).sum())

    def linearize(poses: Tensor) -> tuple[Tensor, Tensor]:
        """The edges' blocks overlap. The solver sums duplicate entries."""
        slopes = vmap(grad(edge_cost))(poses[unknowns], measured)
        blocks = vmap(jacrev(grad(edge_cost)))(poses[unknowns], measured)
        gradient = torch.zeros_like(poses).index_add(0, unknowns.flatten(), slopes.flatten())
        return torch.sparse_coo_tensor(entries, blocks.flatten(), check_invariants=True), gradient

    start, damping, failures = cost(poses), 1e-3, 0
    with sparse.Solver(linearize(poses)[0], kind="spd", view="lower") as solver:
        for _ in range(80):
            hessian, gradient = linearize(poses)
            if gradient.abs().max() < 1e-6:
                break
            try:
                solver.factorize(hessian, damping=damping)
                moved = poses - solver.solve(gradient)
            except torch.linalg.LinAlgError:
                damping, failures = damping * 10, failures + 1
                continue
            poses, damping = (
                (moved, damping / 4) if cost(moved) < cost(poses) else (poses, damping * 4)
            )

    expected = 3 * (len(edges) - POSES + 1) * NOISE**2 / 2
    print(f"cost {start:.3f} before, {cost(poses):.3f} after; the noise explains {expected:.3f}")
    print(f"recovered from {failures} failed factorizations")


if __name__ == "__main__":
    main()
