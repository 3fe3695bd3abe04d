"""The modelled time of our plan by tiles, over that of the best that HiGHS finds. On the CPU."""

from pathlib import Path

from benchmarks.layer import LAYERS, SETUPS, TOKENS, as_tensors
from benchmarks.measure import data_folder, print_table
from lplb_ext.balance.splits import exact_quotas
from tests.judge.experts import BFLOAT16, FLOAT8, Cost, best_quotas
from tests.judge.loads import on_our_placement


def ratio(data: Path | None, setup: tuple[int, int], cost: Cost, tokens: int) -> str:
    ours = least = 0
    for case in on_our_placement(data, *setup, tokens)[LAYERS]:
        ours += cost.slowest(exact_quotas(*as_tensors(case), cost.tile).numpy(), case.ranks)
        least += cost.slowest(best_quotas(case, cost), case.ranks)
    return f"{ours / least:.3f}"


def main() -> None:
    data = data_folder(__doc__)
    rows = (
        ["{}, {}; {}".format(*setup, name), *(ratio(data, setup, cost, n) for n in TOKENS)]
        for name, cost in (("bfloat16", BFLOAT16), ("float8", FLOAT8))
        for setup in SETUPS
    )
    print_table(["tokens a rank", *(f"{tokens:,}" for tokens in TOKENS)], rows)


if __name__ == "__main__":
    main()
