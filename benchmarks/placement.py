"""The imbalance that each placement leaves with the exact plan, and the time to place. CPU only."""

from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks.measure import data_folder, host_us, print_table
from lplb_ext import rebalance_experts
from lplb_ext.balance.splits import exact_imbalance
from lplb_ext.placement.rebalance import Cluster, place_like_eplb
from tests.judge.loads import EXPERTS, SETUPS, TOP_K, draw, run_pair


def row(data: Path | None, ranks: int, spare: int, nodes: int) -> list[object]:
    history, current = run_pair(data)
    cluster = Cluster(EXPERTS + spare, 8 if nodes > 1 else 1, nodes, ranks)
    weight = torch.tensor(history)
    placements = place_like_eplb(weight, cluster), rebalance_experts(weight, *cluster)[0]
    cells: list[object] = [f"{ranks}, {spare}" + (f"; {nodes} nodes" if nodes > 1 else "")]
    for load in current, history:
        counts = np.array([draw(w, ranks * 512 * TOP_K, layer) for layer, w in enumerate(load)])
        cells += [
            f"{exact_imbalance(p, ranks, torch.tensor(counts)).mean():.3f}" for p in placements
        ]
    all_layers = torch.cat([weight[:3] * 0, weight])
    return [
        *cells,
        host_us(partial(rebalance_experts, all_layers, *cluster), calls=1, runs=5) / 1000,
    ]


def main() -> None:
    data = data_folder(__doc__)
    torch.set_num_threads(1)
    setups = [(*setup, 1) for setup in SETUPS] + [(16, 32, 2), (32, 32, 4), (32, 64, 4)]
    header = ["ranks, spare slots", "EPLB", "ours", "EPLB, same load", "ours, same load"]
    print_table([*header, "ms for 61 layers"], (row(data, *setup) for setup in setups))


if __name__ == "__main__":
    main()
