"""Times solve_ipm, 5 iterations, on one layer of each set-up."""

import statistics
from functools import partial
from pathlib import Path

import numpy as np
import torch

import lplb_ext
from benchmarks.measure import Call, data_folder, device_us, host_us, print_table, scratch_bytes
from tests.ipm.problems import balancing_problem, tensors
from tests.judge.barrier import affine_scaling, build_lp, peak_of, rotated
from tests.judge.loads import SETUPS, TIMED_LAYER, cases

LP = tuple[np.ndarray, np.ndarray, np.ndarray]


# SGLang 1.0.1, recorded on an H100 80GB HBM3 with `device_us`. 144 ranks do not fit its kernel.
SGLANG = {
    (8, 16): 102.5,
    (16, 16): 187.8,
    (16, 32): 352.8,
    (32, 32): 541.2,
    (32, 64): 935.3,
    (64, 64): 2091.4,
}


def solver(lp: LP, device: str = "cuda", batch: tuple[int, ...] = ()) -> Call:
    """Each problem of a batch has its own copy of the inputs."""
    inputs = [t.expand(*batch, *t.shape).contiguous() for t in tensors(lp, device)]
    if not torch.ops.lplb.solve_ipm_ex(*inputs)[1].all():
        raise SystemExit("The solver did not accept a problem, so its time would mean nothing.")
    return partial(torch.ops.lplb.solve_ipm, *inputs)


def between_us(call: Call) -> float:
    """What a call adds between two of torch's kernels, which do not overlap it as our own do."""
    other = torch.zeros(32, device="cuda").neg_
    return device_us(lambda: (call(), other())) - device_us(other)


def speed_table(lps: dict[tuple[int, int], LP]) -> None:
    rows, speedups = [], []
    for setup, lp in lps.items():
        peer, call = SGLANG.get(setup), solver(lp)
        ours, between = device_us(call), between_us(call)
        speedups += [(peer / ours, peer / between)] if peer else []
        dense = device_us(solver(rotated(lp, seed=0)))
        batch = device_us(solver(lp, batch=(4096,)), calls=5)
        names = "{}, {}".format(*setup), "{} × {}".format(*lp[0].shape)
        rows.append([*names, peer, ours, peer and peer / ours, between, dense, batch])
        rows[-1].append(scratch_bytes(call))
    header = ["ranks, spare slots", "NC × NV", "SGLang", "ours", "SGLang / ours"]
    header += ["between torch's kernels", "dense A", "batch of 4,096", "scratch bytes"]
    print_table(header, rows)
    means = map(statistics.geometric_mean, zip(*speedups, strict=True))
    print("\nGeometric mean: {:.1f} times SGLang's speed, and {:.1f} between".format(*means))


def accuracy_row(data: Path | None, setup: tuple[int, int], device: str) -> list[str]:
    compiled = torch.compile(lplb_ext.solve_ipm, fullgraph=True, dynamic=True)
    even, solved, errors, dense_errors = [], [], [], []
    for layer, case in enumerate(cases(data, *setup)):
        lp = build_lp(case)
        expected = affine_scaling(*lp)[0]
        x, dense_x = (compiled(*tensors(p, device)).cpu().numpy() for p in (lp, rotated(lp, layer)))
        even.append(case.imbalance(peak_of(case)))
        solved.append(case.imbalance(peak_of(case, x)))
        errors.append(np.abs(x - expected).max())
        dense_errors.append(np.abs(dense_x - expected).max())
    imbalances = [f"{np.mean(values):.3f}" for values in (even, solved)]
    return ["{}, {}".format(*setup), *imbalances, f"{max(errors):.1e}", f"{max(dense_errors):.1e}"]


def cpu_line(lp: LP) -> None:
    torch.set_num_threads(1)
    ours = host_us(solver(lp, "cpu"))
    plain = host_us(partial(lplb_ext.solve_ipm_torch_reference, *tensors(lp, "cpu")), calls=20)
    shape = "{} × {}".format(*lp[0].shape)
    print(f"CPU, {shape}, one thread: {ours:.1f}; torch {plain:.1f}, {plain / ours:.1f} times that")


def main() -> None:
    data = data_folder(__doc__)
    lps = {setup: build_lp(cases(data, *setup)[TIMED_LAYER]) for setup in SETUPS}
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        speed_table(lps)
        largest = balancing_problem(512, 2048)
        times = (device_us(solver(largest, batch=(size,)), 1, 3) for size in (1, 132))
        print("512 × 2048: {:,.0f}, and {:,.0f} for a batch of 132".format(*times))
        print(f"Host time of an eager call: {host_us(solver(lps[16, 16])):.1f}")
    cpu_line(lps[16, 16])
    print_table(
        ["ranks, spare slots", "even split", "solve_ipm", "worst error in x", "with a dense A"],
        (accuracy_row(data, setup, device) for setup in SETUPS),
    )


if __name__ == "__main__":
    main()
