"""How often linprog gives up in float32, and how often it is wrong. HiGHS is the judge."""

from collections.abc import Sequence

import numpy as np
import scipy.optimize
import torch

from benchmarks.measure import data_folder, print_table
from benchmarks.solve_lp import Program, completed, ours, random_program, stacked
from tests.judge.netlib import netlib, with_bounds
from tests.judge.programs import general

_PROGRAMS = 2000  # of each kind
_SIZES = 30, 5, 20  # inequalities, equations, columns


def with_free_variables(seed: int) -> Program:
    return {**general(*_SIZES, seed), "bounds": np.tile([-np.inf, np.inf], (_SIZES[2], 1))}


def with_close_rows(seed: int) -> Program:
    """The first equation becomes the second, but for the fifth digit. The solution stays."""
    lp = random_program(30, 48, seed)
    for side in lp["A_eq"], lp["b_eq"]:
        side[0] = side[1] + 1e-4 * side[0]
    return lp


def verdicts(lps: Sequence[Program], device: str) -> list[str]:
    found = ours(stacked([*map(completed, lps)]), device, torch.float32)()

    def verdict(lp: Program, status: int, objective: float) -> str:
        if status in (1, 4):
            return "gives up"
        # HiGHS gets the rounded data too. Its presolve may not tell unbounded from infeasible.
        rounded = {name: np.float32(part).astype(float) for name, part in lp.items()}
        right = scipy.optimize.linprog(**rounded, options={"presolve": False})
        if right.status in (1, 4):
            return "HiGHS gives up"
        is_off = right.status == 0 and abs(objective - right.fun) > 1e-3 * max(1, abs(right.fun))
        return "wrong status" if status != right.status else "off by 0.1%" if is_off else "right"

    return [*map(verdict, lps, found.status.tolist(), found.fun.tolist())]


def main() -> None:
    data = data_folder(__doc__)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    kinds = {
        "random, 30 × 48": lambda seed: random_program(30, 48, seed),
        "every kind of bound, 35 × 20": lambda seed: general(*_SIZES, seed),
        "free variables, 35 × 20": with_free_variables,
        "two close rows, 30 × 48": with_close_rows,
    }
    found = {kind: verdicts([*map(make, range(_PROGRAMS))], device) for kind, make in kinds.items()}
    if data:
        found["Netlib"] = [verdicts([lp], device)[0] for _, lp, _, _ in netlib(data, with_bounds)]
    header = ["right", "gives up", "off by 0.1%", "wrong status", "HiGHS gives up"]
    print_table(["programs", *header], ([kind, *map(found[kind].count, header)] for kind in found))


if __name__ == "__main__":
    main()
