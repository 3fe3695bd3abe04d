"""Times the batched dense solves on the GPU in float32, beside torch."""

import statistics
from functools import partial

import torch
from torch import Tensor

import lplb_ext
from benchmarks.measure import data_folder, device_us, print_table

# By (n, right-hand sides, batch). Recorded on an H100 80GB HBM3 with `device_us`.
LLAMA_CPP = {
    (64, 32, 16): 18.1,
    (64, 32, 1024): 110.7,
    (64, 1, 1024): 16.8,
    (32, 32, 4096): 242.6,
    (128, 32, 8): None,
    (64, 64, 256): None,
    (128, 128, 128): None,
    (256, 128, 8): None,
}
PAST_THE_CACHE = [(32, 32, 65536), (64, 32, 32768), (64, 1, 65536), (128, 128, 4096)]
SPD = [(32, 1, 1), (32, 1, 4096), (64, 1, 1024), (128, 1, 256)]


def system(n: int, k: int, batch: int) -> tuple[Tensor, Tensor]:
    G = torch.randn(batch, n, n, device="cuda")
    return G @ G.mT / n + torch.eye(n, device="cuda"), torch.randn(batch, n, k, device="cuda")


def torch_spd(A: Tensor, B: Tensor) -> Tensor:
    L, _ = torch.linalg.cholesky_ex(A)
    return torch.linalg.solve_triangular(
        L.mT, torch.linalg.solve_triangular(L, B, upper=False), upper=True
    )


def triangular_row(sizes: tuple[int, int, int]) -> list:
    A, B = system(*sizes)
    solvers = torch.linalg.solve_triangular, lplb_ext.solve_triangular
    theirs, ours = (partial(solve, A.tril(), B, upper=False) for solve in solvers)
    torch.testing.assert_close(ours(), theirs(), atol=1e-4, rtol=1e-4)
    plain, time = device_us(theirs), device_us(ours)
    return [
        str(sizes)[1:-1],
        LLAMA_CPP[sizes],
        plain,
        time,
        min(plain, LLAMA_CPP[sizes] or plain) / time,
    ]


def spd_row(sizes: tuple[int, int, int]) -> list:
    A, B = system(*sizes)
    torch.testing.assert_close(lplb_ext.solve_spd(A, B), torch_spd(A, B), atol=1e-4, rtol=1e-4)
    plain, time = (device_us(partial(solve, A, B)) for solve in (torch_spd, lplb_ext.solve_spd_ex))
    return [str(sizes)[1:-1], plain, time, plain / time]


def bandwidth_row(sizes: tuple[int, int, int]) -> list:
    """Counts the bytes that must move: the triangle, B and X. The copy moves as many."""
    n, k, batch = sizes
    moved = 4 * batch * (n * (n + 1) // 2 + 2 * n * k)
    source = torch.empty(moved // 2, dtype=torch.uint8, device="cuda")
    copy = device_us(source.clone, calls=5)
    time = device_us(partial(lplb_ext.solve_triangular, *system(*sizes), upper=False), calls=5)
    return [str(sizes)[1:-1], time, f"{moved / time / 1e3:,.0f}", f"{copy / time:.0%}"]


def main() -> None:
    data_folder(__doc__)
    if not torch.cuda.is_available():
        return
    torch.manual_seed(0)
    tables = {
        ("triangular: n, k, batch", "llama.cpp", "torch", "ours", "faster peer / ours"): map(
            triangular_row, LLAMA_CPP
        ),
        ("solve_spd_ex: n, k, batch", "torch", "ours", "torch / ours"): map(spd_row, SPD),
    }
    for header, lazy_rows in tables.items():
        print_table(header, rows := list(lazy_rows))
        print(f"\nGeometric mean: {statistics.geometric_mean(row[-1] for row in rows):.1f}")
    print_table(
        ["triangular: n, k, batch", "ours", "GB/s", "of a copy's speed"],
        map(bandwidth_row, PAST_THE_CACHE),
    )


if __name__ == "__main__":
    main()
