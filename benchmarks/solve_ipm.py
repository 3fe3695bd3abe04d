"""Times solve_ipm, 5 iterations, on one layer of each set-up."""

import statistics
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

import lplb_ext
from benchmarks.measure import Call, data_folder, device_us, host_us, print_table, scratch_bytes
from tests.ipm.problems import balancing_problem, tensors
from tests.judge.barrier import affine_scaling, build_lp, peak_of, rotated
from tests.judge.loads import SETUPS, TIMED_LAYER, cases

LP = tuple[np.ndarray, np.ndarray, np.ndarray]


class Peers(NamedTuple):
    """Recorded on an H100 80GB HBM3 with `device_us`. The prototype is this project's baseline."""

    sglang: float | None = None
    prototype: float | None = None
    prototype_dense: float | None = None
    prototype_batch: float | None = None


PEERS = {
    (8, 16): Peers(102.5, 13.1, 14.6, 170.0),
    (16, 16): Peers(187.8, 16.4, 16.9, 221.0),
    (16, 32): Peers(352.8, 18.3, 30.2, 332.0),
    (32, 32): Peers(541.2, 26.1, 40.3, 843.0),
    (32, 64): Peers(935.3, 37.7, 87.7, 1227.0),
    (64, 64): Peers(2091.4, 80.3, 149.7, 2651.0),
    (144, 32): Peers(),
}


def solver(lp: LP, device: str = "cuda", batch: tuple[int, ...] = ()) -> Call:
    """Each problem of a batch has its own copy of the inputs."""
    inputs = [t.expand(*batch, *t.shape).contiguous() for t in tensors(lp, device)]
    if not torch.ops.lplb.solve_ipm_ex(*inputs)[1].all():
        raise SystemExit("The solver did not accept a problem, so its time would mean nothing.")
    return partial(torch.ops.lplb.solve_ipm, *inputs)


def speed_table(lps: dict[tuple[int, int], LP]) -> None:
    rows, speedups = [], []
    for setup, lp in lps.items():
        peers, ours = PEERS[setup], device_us(solver(lp))
        speedup = peers.sglang and peers.sglang / ours
        speedups += [speedup] if speedup else []
        dense = device_us(solver(rotated(lp, seed=0)))
        batch = device_us(solver(lp, batch=(4096,)), calls=5)
        name, shape = "{}, {}".format(*setup), "{} × {}".format(*lp[0].shape)
        rows.append([name, shape, peers.sglang, peers.prototype, ours, speedup, dense])
        rows[-1] += [peers.prototype_dense, batch, peers.prototype_batch, scratch_bytes(solver(lp))]
    header = ["ranks, spare slots", "NC × NV", "SGLang", "prototype", "ours", "SGLang / ours"]
    header += ["dense A", "prototype", "batch of 4,096", "prototype", "scratch bytes"]
    print_table(header, rows)
    print(f"\nGeometric mean: {statistics.geometric_mean(speedups):.1f} times SGLang's speed")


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
        print(f"512 × 2048: {device_us(solver(balancing_problem(512, 2048)), calls=2):,.0f}")
        print(f"Host time of an eager call: {host_us(solver(lps[16, 16])):.1f}")
    cpu_line(lps[16, 16])
    print_table(
        ["ranks, spare slots", "even split", "solve_ipm", "worst error in x", "with a dense A"],
        (accuracy_row(data, setup, device) for setup in SETUPS),
    )


if __name__ == "__main__":
    main()
