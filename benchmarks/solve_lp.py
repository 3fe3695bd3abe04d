"""Times solve_lp on random LPs and on Netlib, beside SciPy's HiGHS on one core."""

from functools import partial

import torch
from scipy.sparse import csc_array

import lplb_ext
from benchmarks.measure import data_folder, device_us, host_us, print_table, scratch_bytes
from tests.ipm.problems import stacked, tensors
from tests.judge.netlib import netlib
from tests.judge.programs import highs, solvable


def random_row(shape: tuple[int, int], batch: int, dtype: torch.dtype) -> list[object]:
    """Every program of a batch is another one."""
    inputs = tensors(stacked([solvable(*shape, seed) for seed in range(batch)]), "cuda", dtype)
    call = partial(lplb_ext.solve_lp, *inputs)
    solved = call()
    name = "{} × {}, {}".format(*shape, str(dtype).removeprefix("torch."))
    optimal = f"{int((solved.status == 0).sum()):,} of {batch:,}"
    return [
        name,
        optimal,
        float(solved.iterations.float().mean()),
        device_us(call, calls=3),
        scratch_bytes(call),
    ]


def netlib_row(name: str, lp: list) -> list[object]:
    A, b, c = lp
    calls = [
        partial(highs, csc_array(A), b, c),
        partial(lplb_ext.solve_lp, *tensors(lp, "cpu", torch.float64)),
    ]
    times = [host_us(call, calls=1, runs=3) for call in calls]
    if torch.cuda.is_available():
        times.append(
            device_us(
                partial(lplb_ext.solve_lp, *tensors(lp, "cuda", torch.float64)), calls=1, replays=1
            )
        )
    return [name, "{} × {}".format(*A.shape), *(time / 1000 for time in times)]


def main() -> None:
    data = data_folder(__doc__)
    torch.set_num_threads(1)
    if torch.cuda.is_available():
        works = [
            ((30, 48), n, dtype) for dtype in (torch.float32, torch.float64) for n in (1, 4096)
        ]
        works += [((100, 250), n, torch.float32) for n in (1, 256)] + [
            ((512, 2048), 1, torch.float32)
        ]
        print_table(
            ["random LP", "optimal", "iterations", "time", "scratch bytes"],
            (random_row(*work) for work in works),
        )
    lp = solvable(30, 48)
    ours = host_us(partial(lplb_ext.solve_lp, *tensors(lp, "cpu", torch.float64)), calls=50)
    theirs = host_us(partial(highs, *lp), calls=5)
    print(
        f"\nCPU, 30 × 48, float64: {ours:.0f}; HiGHS {theirs:,.0f}, {theirs / ours:.1f} times that"
    )
    if data:
        print_table(
            ["Netlib, float64", "NC × NV", "HiGHS, ms", "ours on the CPU, ms", "on the GPU, ms"],
            (netlib_row(name, lp) for name, lp, _, _ in netlib(data)),
        )


if __name__ == "__main__":
    main()
