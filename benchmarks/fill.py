"""Copies that are chosen for each batch: the imbalance that they leave, and the route's time."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks.balance import mean_and_worst, route
from benchmarks.layer import as_tensors
from benchmarks.measure import data_folder, print_table
from lplb_ext import Balancer
from lplb_ext.balance.splits import exact_quotas, imbalance
from tests.judge.copies import copies_sent, fill_from_one_giver, fill_greedily, least_imbalance
from tests.judge.loads import EXPERTS, Case, trace_batches, unplaced_layers, with_empty_slots

SETUPS = (8, 1), (8, 2), (32, 1), (32, 2), (64, 1), (64, 2), (128, 1)  # ranks, empty slots a rank


def loads(data: Path | None) -> Iterator[tuple[str, list[Case]]]:
    for setup in SETUPS:
        yield "{}, {}".format(*setup), unplaced_layers(data, *setup)
    for setup in [(8, 1), (16, 1), (16, 2)] if data else []:
        cases = [with_empty_slots(counts, *setup) for counts in trace_batches(data, "law")]
        yield "ESFT; {}, {}".format(*setup), cases


def fill(case: Case, **options: object) -> Case:
    balancer = Balancer(case.phy2log, case.ranks, fill_empty=True, **options)
    return case._replace(phy2log=balancer.place(torch.tensor(case.counts)).numpy())


def imbalances(cases: list[Case]) -> np.ndarray:
    return np.array([imbalance(exact_quotas(*as_tensors(c)), c.ranks).item() for c in cases])


def summary(cases: list[Case]) -> str:
    """The mean (worst) imbalance, and the mean number of copies."""
    found = imbalances(cases)
    copies = np.mean([(case.phy2log >= 0).sum() - len(case.counts) for case in cases])
    return f"{found.mean():.3f} ({found.max():.3f}); {copies:.1f}"


def balance_row(name: str, cases: list[Case]) -> list[object]:
    methods = (
        fill_greedily,
        fill,
        partial(fill, target_imbalance=1.1),
        partial(fill, ranks_per_node=8),
    )
    return [name, f"{imbalances(cases).mean():.3f}", *(summary([*map(m, cases)]) for m in methods)]


def optimum_row(data: Path | None, setup: tuple[int, int]) -> list[object]:
    cases = unplaced_layers(data, *setup)
    ours = imbalances([*map(fill, cases)])
    least = np.array([least_imbalance(case)[1] for case in cases])
    figures = ours.mean(), least.mean(), (ours - least).max()
    reached = f"{(ours <= 1.06).sum()} of {(least <= 1.06).sum()}"
    return ["{}, {}".format(*setup), *(f"{figure:.3f}" for figure in figures), reached]


def time_routes(data: Path | None) -> None:
    work = partial(route, tokens=4096, whole=True, fill_empty=True)
    print_table(
        ["ranks, empty slots a rank", "route, 4,096 tokens"],
        (["{}, {}".format(*s), mean_and_worst(work, unplaced_layers(data, *s))] for s in SETUPS),
    )


def roomy_row(data: Path | None, ranks: int) -> list[object]:
    """With as many empty slots as home ones."""
    cases = unplaced_layers(data, ranks, EXPERTS // ranks)
    cells: list[object] = [ranks]
    for method in fill_from_one_giver, fill, partial(fill, target_imbalance=1.05):
        sent = np.array([copies_sent(case, method(case)) for case in cases])
        cells.append(f"{sent.sum(1).mean():.1f}; {sent.max(1).mean():.1f}")
    for target in (1, 1.05) if torch.cuda.is_available() else ():
        options = {"fill_empty": True, "target_imbalance": target}
        cells.append(mean_and_worst(partial(route, tokens=4096, whole=True, **options), cases))
    return cells


def main() -> None:
    data = data_folder(__doc__)
    header = ["ranks", "Megatron's method", "ours", "target 1.05", "route", "route, target 1.05"]
    print_table(header, (roomy_row(data, ranks) for ranks in (8, 16, 32, 64, 128)))
    if torch.cuda.is_available():
        time_routes(data)
    print_table(
        ["ranks, empty slots a rank", "none", "plain greedy", "ours", "target 1.1", "nodes of 8"],
        (balance_row(*load) for load in loads(data)),
    )
    print_table(
        ["ranks, empty slots a rank", "ours", "proven least", "largest gap", "layers at 1.06"],
        (optimum_row(data, setup) for setup in SETUPS[:2]),
    )


if __name__ == "__main__":
    main()
