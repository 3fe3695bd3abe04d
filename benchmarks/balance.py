"""Times Balancer on the GPU. A route is `count` and `dispatch` on one rank, with no exchange."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from benchmarks.measure import Call, data_folder, device_us, host_us, print_table, scratch_bytes
from lplb_ext import Balancer, Statistics
from lplb_ext.balance.ops import WITH_CHECKSUMS
from tests.judge.loads import (
    SETUPS,
    TIMED_LAYER,
    TOP_K,
    Case,
    cases,
    chain,
    greedy_placement,
    on_our_placement,
    recorded_counts,
    ring,
)

# Recorded on an H100 80GB HBM3 with `device_us`: SGLang's route at 128 and at 4,096 tokens, as its
# servers run it.
SGLANG = {
    (8, 16): (192, 247),
    (16, 16): (282, 336),
    (16, 32): (477, 539),
    (32, 32): (677, 751),
    (32, 64): (1083, 1177),
    (64, 64): (2256, 2396),
    (144, 32): (None, None),
}


def plan(case: Case, device: str = "cuda") -> Call:
    counts = torch.tensor(case.counts, dtype=torch.int32, device=device)
    return partial(Balancer(case.phy2log, case.ranks).to(device).plan, counts)


def batch(case: Case, tokens: int) -> tuple[Tensor, Tensor]:
    """Every rank draws `tokens` tokens from the case's load: the last one's ids, and all counts."""
    rng = np.random.default_rng(0)
    counts = rng.multinomial(tokens * TOP_K, case.counts / case.counts.sum(), size=case.ranks)
    ids = rng.permutation(np.repeat(np.arange(len(case.counts)), counts[-1])).reshape(-1, TOP_K)
    return tuple(torch.tensor(v, dtype=torch.int32, device="cuda") for v in (ids, counts))


def route(
    case: Case, tokens: int, *, whole: bool = False, record: bool = False, **options: object
) -> Call:
    """The launches of a call of the module on the last rank, or with `whole` those of `route`."""
    balancer = Balancer(case.phy2log, case.ranks, **options).cuda()
    return _route_on(balancer, case, tokens, whole=whole, record=record)


def _route_on(
    balancer: Balancer, case: Case, tokens: int, *, whole: bool = False, record: bool = False
) -> Call:
    (ids, counts), rank = batch(case, tokens), case.ranks - 1
    gathered = torch.cat([counts, counts.new_zeros(case.ranks, 1)], 1)
    op, rows = torch.ops.lplb._route_picks if whole else torch.ops.lplb._dispatch_picks, []
    if record:
        balancer.record()
        op, rows = torch.ops.lplb._route_and_record, [balancer.recording.rows]
    return lambda: (
        balancer.count(ids, checksum=True),
        op(
            ids, gathered, WITH_CHECKSUMS, *balancer._setup(records=record), rank, None, None, *rows
        ),
    )


def lookup(case: Case, tokens: int) -> Call:
    """After `expect`, and with a framework's statistics."""
    balancer, ids = Balancer(case.phy2log, case.ranks, tile=128).cuda(), batch(case, tokens)[0]
    balancer.expect(case.counts)
    enabled, rows = torch.tensor(True, device="cuda"), ids.new_tensor(tokens)
    statistics = Statistics(ids.new_zeros(len(case.phy2log)), enabled, rows)
    return partial(balancer.lookup, ids, statistics=statistics)


def route_with_stale_index(case: Case, tokens: int) -> Call:
    """After a write to `phy2log` in place."""
    balancer = Balancer(np.roll(case.phy2log, 1), case.ranks).cuda()
    balancer.phy2log.copy_(torch.tensor(case.phy2log))
    return _route_on(balancer, case, tokens)


def mean_and_worst(work: Callable[[Case], Call], layers: list[Case]) -> str:
    times = [device_us(work(case), 20, 5) for case in layers]
    return f"{np.mean(times):,.1f} ({max(times):,.1f})"


def timings(layers: list[Case]) -> list[str]:
    """Of the plan, and of routes of 128 and 4,096 tokens."""
    works = plan, partial(route, tokens=128), partial(route, tokens=4096)
    return [mean_and_worst(work, layers) for work in works]


def hard_cases(data: Path | None) -> Iterator[tuple[str, list[Case]]]:
    if data:
        layers = recorded_counts(data, "dsr1_skewed")[3:]
        for ranks, spare in (32, 32), (64, 64), (320, 64):
            placed = [
                Case(greedy_placement(counts, ranks, spare), ranks, counts) for counts in layers
            ]
            yield f"skewed DeepSeek-R1; {ranks}, {spare}", placed
    for ranks in 64, 320:
        yield f"ring of {ranks} ranks", [ring(ranks, seed) for seed in range(5)]


def main() -> None:
    data = data_folder(__doc__)
    chains = [host_us(plan(chain(512, slope), "cpu"), 3, 3) for slope in (-900, 10, 900, 50_000)]
    print(f"A chain of 512 ranks takes at most {max(chains):,.0f} on the CPU.")
    if not torch.cuda.is_available():
        return
    ours = ["plan", "route, 128 tokens", "4,096 tokens"]

    def row(setup: tuple[int, int]) -> list[object]:
        layers, short = on_our_placement(data, *setup), partial(route, tokens=128)
        others = partial(short, whole=True), partial(short, tile=256), partial(lookup, tokens=128)
        return [*timings(layers), *(mean_and_worst(work, layers) for work in others)]

    print_table(
        ["our placement", *ours, "128, with sizes", "128, tile 256", "128, lookup"],
        (["{}, {}".format(*s), *row(s)] for s in SETUPS),
    )
    print_table(
        ["EPLB's placement", *ours, "SGLang, 128", "SGLang, 4,096"],
        (["{}, {}".format(*s), *timings(cases(data, *s)), *SGLANG[s]] for s in SETUPS),
    )
    print_table(["hard case", *ours], ([name, *timings(c)] for name, c in hard_cases(data)))
    variants = {
        "with sizes and recording": partial(route, tokens=128, whole=True, record=True),
        "stale index": partial(route_with_stale_index, tokens=128),
        "lookup, 4,096 tokens": partial(lookup, tokens=4096),
    }
    layers = on_our_placement(data, 32, 32)
    print_table(
        ["32, 32", "time"], ([name, mean_and_worst(w, layers)] for name, w in variants.items())
    )
    routes = {n: route(cases(data, 32, 32)[TIMED_LAYER], n) for n in (4096, 40960)}
    print_table(
        ["tokens; 32, 32", "route", "scratch bytes"],
        ([f"{n:,}", device_us(call), scratch_bytes(call)] for n, call in routes.items()),
    )


if __name__ == "__main__":
    main()
