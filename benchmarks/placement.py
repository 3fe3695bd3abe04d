"""The imbalance that each placement leaves with the exact plan, and the time to place. CPU only."""

from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from benchmarks.measure import data_folder, host_us, print_table
from lplb_ext import rebalance_experts
from lplb_ext.balance.splits import exact_imbalance
from lplb_ext.placement.cluster import Cluster, share_leaving
from lplb_ext.placement.fresh import as_counts, place_like_eplb, scaled
from tests.judge.loads import (
    EXPERTS,
    RUNS,
    SETUPS,
    TOP_K,
    draw,
    drifting,
    run_counts,
    run_pair,
    trace_totals,
)

DRIFT_STEPS = 40


def batches(load: np.ndarray, ranks: int) -> Tensor:
    """One of 512 tokens a rank for each layer."""
    return torch.tensor(np.array([draw(w, ranks * 512 * TOP_K, i) for i, w in enumerate(load)]))


def left(phy2log: Tensor, ranks: int, load: np.ndarray) -> str:
    return f"{exact_imbalance(phy2log, ranks, batches(load, ranks)).mean():.3f}"


def placed(load: np.ndarray, cluster: Cluster, previous: Tensor | None = None) -> Tensor:
    options = {"previous": previous, "max_crossing": cluster.max_crossing}
    return rebalance_experts(torch.tensor(load), *cluster[:4], **options)[0]


def milliseconds(load: np.ndarray, cluster: Cluster, previous: Tensor | None = None) -> float:
    """For 61 layers: the first ones stand in twice."""
    layers = np.arange(61) % len(load)
    call = partial(placed, load[layers], cluster, None if previous is None else previous[layers])
    return host_us(call, calls=1, runs=5) / 1000


def cluster_of(ranks: int, spare: int, nodes: int = 1, max_crossing: int = 0) -> Cluster:
    return Cluster(EXPERTS + spare, 8 if nodes > 1 else 1, nodes, ranks, max_crossing)


def fresh_row(data: Path | None, ranks: int, spare: int, nodes: int = 1) -> list[object]:
    (history, current), cluster = run_pair(data), cluster_of(ranks, spare, nodes)
    placements = place_like_eplb(torch.tensor(history), cluster), placed(history, cluster)
    return [
        f"{ranks}, {spare}" + (f"; {nodes} nodes" if nodes > 1 else ""),
        *(left(phy2log, ranks, load) for load in (current, history) for phy2log in placements),
        milliseconds(history, cluster),
    ]


def crossing_row(data: Path | None, max_crossing: int) -> list[object]:
    (history, current), cluster = run_pair(data), cluster_of(32, 32, 4, max_crossing)
    phy2log = placed(history, cluster)
    leaving = share_leaving(phy2log, batches(current, 32), cluster)
    return [max_crossing, left(phy2log, 32, current), f"{leaving:.1%}"]


def moves_rows(data: Path | None) -> Iterator[list[object]]:
    history, current = run_pair(data)
    noisy = history * np.random.default_rng(0).normal(1, 0.001, history.shape)
    changes = [
        ("0.1% noise; 32, 32", history, noisy, cluster_of(32, 32)),
        ("the other run; 32, 32", history, current, cluster_of(32, 32)),
        ("the other run; 64, 64", history, current, cluster_of(64, 64)),
        ("the other run; 32, 32; 4 nodes", history, current, cluster_of(32, 32, 4)),
    ]
    if data:
        tasks = (trace_totals(data, task) for task in ("intent", "law"))
        changes.append(("ESFT, intent to law; 16, 16", *tasks, Cluster(80, 1, 1, 16)))
    for name, old, new, cluster in changes:
        previous = placed(old, cluster)
        near, fresh = placed(new, cluster, previous), placed(new, cluster)
        moved = [(phy2log != previous).double().mean(1) for phy2log in (near, fresh)]
        later = run_counts(data, "decode_in1000out1000") if data and new is current else None
        yield [
            name,
            *(f"{share.mean():.1%} ({share.max():.1%})" for share in moved),
            *(left(phy2log, cluster.ranks, new) for phy2log in (previous, near, fresh)),
            ""
            if later is None
            else ", ".join(left(p, cluster.ranks, later) for p in (near, fresh)),
            milliseconds(new, cluster, previous),
        ]


def drift_row(name: str, loads: list[np.ndarray], cluster: Cluster) -> list[object]:
    """Places for each load in turn. The next one meets that placement, and a fresh one."""
    phy2log, moved, on_next = placed(loads[0], cluster), [], []
    for load, following in pairwise(loads[1:]):
        previous, phy2log = phy2log, placed(load, cluster, phy2log)
        moved.append((phy2log != previous).double().mean(1))
        counts = as_counts(scaled(torch.tensor(following)))
        both = phy2log, placed(load, cluster)
        on_next.append([exact_imbalance(p, cluster.ranks, counts).mean() for p in both])
    shares = torch.stack(moved)
    near, fresh = np.mean(on_next[len(on_next) // 2 :], axis=0)
    sizes = f"{cluster.ranks}, {cluster.slots - EXPERTS}"
    return [
        f"{name}; {sizes}",
        f"{shares.mean():.1%} ({shares.max():.1%})",
        f"{near:.3f}",
        f"{fresh:.3f}",
    ]


def drift_rows(data: Path | None) -> Iterator[list[object]]:
    first = run_pair(data)[1]
    drifts = {f"correlation {m}": drifting(first, DRIFT_STEPS, m) for m in (0.98, 0.95, 0.85)}
    if data:
        drifts["the four runs in turn"] = [run_counts(data, run) for run in RUNS] * 4
    for name, loads in drifts.items():
        for sizes in (32, 32), (64, 64):
            yield drift_row(name, loads, cluster_of(*sizes))


def main() -> None:
    data = data_folder(__doc__)
    torch.set_num_threads(1)
    setups = [*SETUPS, (16, 32, 2), (32, 32, 4), (32, 64, 4)]
    header = ["ranks, spare slots", "EPLB", "ours", "EPLB, same load", "ours, same load"]
    print_table([*header, "ms for 61 layers"], (fresh_row(data, *setup) for setup in setups))
    print_table(
        ["copies that may cross", "imbalance", "picks that leave their node"],
        (crossing_row(data, copies) for copies in (0, 4, 8, 16, 32)),
    )
    header = ["change of load", "slots moved", "afresh", "imbalance before", "after", "afresh"]
    print_table([*header, "on a third run: after, afresh", "ms for 61 layers"], moves_rows(data))
    print_table(["drift", "slots moved", "imbalance on the next load", "afresh"], drift_rows(data))


if __name__ == "__main__":
    main()
