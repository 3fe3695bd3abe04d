"""Walks all layers as a server does, with other work between them. Mean time a layer."""

from pathlib import Path

import torch
from torch.cuda import jiterator

from benchmarks.balance import lookup, route
from benchmarks.measure import Call, data_folder, device_us, print_table
from benchmarks.solve_ipm import solver
from tests.judge.barrier import build_lp
from tests.judge.loads import SETUPS, cases, on_our_placement

# Their number of ranks is not their bucket's usual one, so their code lies far back in the kernel.
OTHER_SETUPS = [(8, 32), (16, 64), (48, 32), (72, 32)]


def reading(size: int) -> Call:
    """A kernel that reads this many bytes, as a matrix product reads its weights."""
    weights = torch.zeros(size // 4096, 1024, device="cuda")
    return lambda: weights.amax(1)


def evicting() -> Call:
    """Runs 256 KiB of code on each multiprocessor, and then reads four times the L2 cache.

    Reading alone would leave our kernels in the instruction caches.
    """
    gpu = torch.cuda.get_device_properties()
    steps = "x = fmaf(x, x, x);" * 2**14  # 16 bytes each; the compiler limits unrolling
    long_kernel = jiterator._create_jit_fn(
        f"template <typename T> __attribute__((noinline)) T chain(T x) {{ {steps} return x; }}"
        "template <typename T> T long_kernel(T x) { return x == 0 ? x : chain(x); }"
    )
    # One value in 1,024 takes the chain, which keeps the kernel short.
    values = torch.zeros(4 * gpu.multi_processor_count, 1024, device="cuda")
    values[:, 0] = 1
    read = reading(4 * gpu.L2_cache_size)
    return lambda: (long_kernel(values), read())


def added_us(layers: list[Call], other_work: Call) -> float:
    """The time that each layer's call adds to that of the other work."""

    def walk(calls: list[Call]) -> float:
        def one_step() -> None:
            for call in calls:
                other_work()
                call()

        return device_us(one_step, calls=1) / len(calls)

    return walk(layers) - walk([lambda: None] * len(layers))


def row(data: Path | None, setup: tuple[int, int], warm: Call, cold: Call) -> list[object]:
    works = (
        [solver(build_lp(case)) for case in cases(data, *setup)],
        [route(case, 128) for case in cases(data, *setup)],
        [route(case, 128) for case in on_our_placement(data, *setup)],
        [lookup(case, 128) for case in on_our_placement(data, *setup)],
    )
    times = (added_us(layers, other_work) for layers in works for other_work in (warm, cold))
    return ["{}, {}".format(*setup), *times]


def other_row(data: Path | None, setup: tuple[int, int], warm: Call, cold: Call) -> list[object]:
    layers = [solver(build_lp(case)) for case in on_our_placement(data, *setup)]
    return ["{}, {}".format(*setup), added_us(layers, warm), added_us(layers, cold)]


def main() -> None:
    data = data_folder(__doc__)
    if not torch.cuda.is_available():
        return
    warm, cold = reading(4096), evicting()
    works = "solve_ipm", "route", "on our placement", "lookup"
    header = [title for work in works for title in (f"{work}, warm", "cold")]
    print_table(["ranks, spare slots", *header], (row(data, s, warm, cold) for s in SETUPS))
    print_table(
        ["ranks, spare slots", "solve_ipm on our placement, warm", "cold"],
        (other_row(data, setup, warm, cold) for setup in OTHER_SETUPS),
    )


if __name__ == "__main__":
    main()
