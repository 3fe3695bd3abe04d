"""Times a layer of DeepSeek-V3's experts: its slowest rank, plus our route. No exchange."""

from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from benchmarks.balance import lookup, route
from benchmarks.measure import data_folder, device_us, print_table
from lplb_ext import Balancer
from lplb_ext.balance.splits import even_quotas, exact_quotas
from lplb_ext.cli.experts import DTYPES, ExpertTimer
from tests.judge.loads import Case, cases, on_our_placement

HIDDEN, INTERMEDIATE = 7168, 2048
TILES = {"bfloat16": 256, "float8": 128}
SETUPS = (16, 32), (32, 32), (64, 64)
TOKENS = 1, 4, 16, 64, 128, 256, 512, 2048
LAYERS = slice(None, None, 5)
MOST_FOR_LOOKUP = 128


@cache
def timer(slots: int, dtype: str) -> ExpertTimer:
    return ExpertTimer(slots, HIDDEN, INTERMEDIATE, DTYPES[dtype])


def slowest_us(quotas: Tensor, ranks: int, dtype: str) -> float:
    """One run of each rank finds the three slowest, and those are then timed with care."""
    by_rank = quotas.view(ranks, -1)
    measure = timer(by_rank.shape[1], dtype).microseconds
    return measure(by_rank[measure(by_rank, replays=1).topk(3).indices]).max().item()


def as_tensors(case: Case) -> tuple[Tensor, int, Tensor]:
    return torch.tensor(case.phy2log), case.ranks, torch.tensor(case.counts)


def lookup_quotas(phy2log: Tensor, ranks: int, counts: Tensor) -> Tensor:
    slots = Balancer(phy2log, ranks).lookup(torch.arange(len(counts)))
    return torch.zeros_like(phy2log).index_add_(0, slots, counts)


def row(data: Path | None, ranks: int, spare: int, dtype: str, tokens: int) -> list[object]:
    ours, tile = on_our_placement(data, ranks, spare, tokens)[LAYERS], TILES[dtype]
    methods = [
        (on_our_placement(data, ranks, 0, tokens)[LAYERS], even_quotas),
        (cases(data, ranks, spare, tokens)[LAYERS], even_quotas),
        (ours, exact_quotas),
        (ours, partial(exact_quotas, tile=tile)),
    ]
    routes = [partial(route, tile=1, whole=True), partial(route, tile=tile, whole=True)]
    if tokens <= MOST_FOR_LOOKUP:
        methods.append((ours, lookup_quotas))
        routes.append(lookup)
    # The methods take turns, since the clock drifts as the GPU warms.
    times = [
        [slowest_us(split(*as_tensors(layers[i])), ranks, dtype) for layers, split in methods]
        for i in range(len(ours))
    ]
    no_spare, even, *by_us = np.mean(times, axis=0)
    added = [np.mean([device_us(work(case, tokens), 20, 3) for case in ours]) for work in routes]
    cells = [f"{experts:,.0f} + {more:.0f}" for experts, more in zip(by_us, added, strict=True)]
    ratios = by_us[1] / min(no_spare, even, by_us[0]), (by_us[1] + added[1]) / min(no_spare, even)
    baselines = f"{no_spare:,.0f}", f"{even:,.0f}"
    return [f"{tokens:,}", *baselines, *[*cells, None][:3], *(f"{r:.3f}" for r in ratios)]


def main() -> None:
    data = data_folder(__doc__)
    if not torch.cuda.is_available():
        return
    methods = "no spare slots", "EPLB, even", "by picks", "by tiles", "lookup"
    ratios = "tiles / best other, experts alone", "tiles and route / best without a route"
    for ranks, spare in SETUPS:
        for dtype in TILES:
            rows = (row(data, ranks, spare, dtype, tokens) for tokens in TOKENS)
            print_table([f"tokens; {ranks}, {spare}; {dtype}", *methods, *ratios], rows)
        timer.cache_clear()


if __name__ == "__main__":
    main()
