"""The balance of a plan made ahead on real batches, which vary more than sampled ones. CPU only.

The first half of an ESFT trace gives the placement and the expected load. The second is cut, in
order, into batches.
"""

import numpy as np
import torch
from torch import Tensor

from benchmarks.layer import quotas_by_lookup
from benchmarks.measure import data_folder, print_table
from lplb_ext import Balancer, rebalance_experts
from lplb_ext.balance.splits import even_quotas, exact_quotas, imbalance
from lplb_ext.placement.cluster import Cluster
from lplb_ext.placement.fresh import place_like_eplb
from tests.judge.experts import BFLOAT16
from tests.judge.loads import trace

EXPERTS, RANKS, SPARE = 64, 16, 16
MOST_BATCHES = 8  # of each layer


def counts_of(ids: Tensor) -> Tensor:
    return ids.flatten().bincount(minlength=EXPERTS)


def quotas_by_method(ids: Tensor, tokens: int, tile: int) -> Tensor:
    """For one layer's (tokens, picks): (methods, batches, slots)."""
    earlier, later = ids.chunk(2)
    load, cluster = counts_of(earlier)[None], Cluster(EXPERTS + SPARE, 1, 1, RANKS)
    eplb, ours = place_like_eplb(load, cluster)[0], rebalance_experts(load, *cluster[:4])[0][0]
    balancer = Balancer(ours, RANKS, tile=tile)
    balancer.expect(load[0])
    size = RANKS * tokens
    batches = later[: min(len(later) // size, MOST_BATCHES) * size].unflatten(0, (-1, size))
    counts = torch.stack([counts_of(batch) for batch in batches])
    ahead = [quotas_by_lookup(balancer, batch.unflatten(0, (RANKS, -1))) for batch in batches]
    exact = exact_quotas(ours, RANKS, counts, tile)
    return torch.stack([even_quotas(eplb, RANKS, counts), torch.stack(ahead), exact])


def row(layers: Tensor, tokens: int) -> list[str]:
    by_picks, by_tiles = (
        torch.cat([quotas_by_method(ids, tokens, tile) for ids in layers], dim=1)
        for tile in (1, BFLOAT16.tile)
    )
    even, *ours = (
        np.mean([BFLOAT16.slowest(quotas, RANKS) for quotas in method])
        for method in by_tiles.numpy()
    )
    imbalances = (f"{mean:.3f}" for mean in imbalance(by_picks, RANKS).mean(1))
    return [*imbalances, *(f"{time / even - 1:+.1%}" for time in ours)]


def main() -> None:
    data = data_folder(__doc__)
    if data is None:
        return
    traces = {task: torch.tensor(trace(data, task)).long() for task in ("intent", "law")}
    header = ["task, tokens a rank", "imbalance: EPLB, even", "planned ahead", "exact"]
    print_table(
        [*header, "modelled time: planned ahead", "exact"],
        (
            [f"{task}, {tokens}", *row(layers, tokens)]
            for task, layers in traces.items()
            for tokens in (4, 16, 64, 256)
        ),
    )


if __name__ == "__main__":
    main()
