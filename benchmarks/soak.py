"""Long runs on the GPU. Fails if a result is wrong or memory grows."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Barrier

import numpy as np
import torch
from torch import Tensor

import lplb_ext
from benchmarks.measure import data_folder, print_table
from tests.ipm.problems import tensors
from tests.judge.barrier import build_lp
from tests.judge.loads import Case, cases, deal, on_our_placement
from tests.judge.programs import solvable

UPDATES, REPLAYS_AN_UPDATE = 1000, 100
THREADS, ROUNDS = 4, 1000


def memory_in_use() -> np.ndarray:
    """As torch sees it, and as the driver does. Nothing else may use the GPU."""
    torch.cuda.synchronize()
    free, total = torch.cuda.mem_get_info()
    return np.array([torch.cuda.memory_allocated(), total - free])


def growth(work: Callable[[int], None], rounds: int) -> int:
    """In bytes. The first round loads the kernels and fills torch's pool."""
    work(1)
    before = memory_in_use()
    work(rounds)
    return int((memory_in_use() - before).max())


def ids_of(case: Case) -> Tensor:
    return torch.tensor(deal(case, seed=0)[0], dtype=torch.int32)


def replays(data: Path | None) -> list[object]:
    """One graph meets each layer's placement and ids in turn. The CPU gives the right slots."""
    layers = cases(data, 32, 32) + on_our_placement(data, 32, 32)
    turns = [(c.phy2log, ids_of(c), lplb_ext.Balancer(c.phy2log, 32)(ids_of(c))) for c in layers]
    balancer = lplb_ext.Balancer(layers[0].phy2log, 32).cuda()
    ids, expected = (tensor.cuda() for tensor in turns[0][1:])
    wrong, graph = (balancer(ids) != expected).sum(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        wrong += (balancer(ids) != expected).sum()

    def work(updates: int) -> None:
        for update in range(updates):
            placement, new_ids, slots = turns[update % len(turns)]
            balancer.update(placement)
            ids.copy_(new_ids)
            expected.copy_(slots)
            for _ in range(REPLAYS_AN_UPDATE):
                graph.replay()

    grown = growth(work, UPDATES)
    return [f"{UPDATES * REPLAYS_AN_UPDATE:,} replays, {UPDATES:,} updates", int(wrong), grown]


def every_op(case: Case, seed: int) -> Callable[[], list[Tensor]]:
    balancer, ids = lplb_ext.Balancer(case.phy2log, case.ranks).cuda(), ids_of(case).cuda()
    barrier_lp, lp = tensors(build_lp(case), "cuda"), tensors(solvable(30, 48, seed), "cuda")
    A = lp[0] @ lp[0].T
    return lambda: [
        balancer(ids),
        lplb_ext.solve_ipm(*barrier_lp),
        lplb_ext.solve_lp(*lp).x,
        lplb_ext.solve_triangular(A, lplb_ext.solve_spd_ex(A, lp[0])[0], upper=False),
    ]


def threads(data: Path | None) -> list[object]:
    """Each thread must get the bits that it gets alone."""
    calls = [every_op(case, seed) for seed, case in enumerate(cases(data, 32, 32)[:THREADS])]
    expected, streams = [call() for call in calls], [torch.cuda.Stream() for _ in calls]
    wrong, start = torch.zeros(THREADS, dtype=torch.int64, device="cuda"), Barrier(THREADS)
    torch.cuda.synchronize()

    def run(thread: int, rounds: int) -> None:
        start.wait()
        with torch.cuda.stream(streams[thread]):
            for _ in range(rounds):
                pairs = zip(calls[thread](), expected[thread], strict=True)
                wrong[thread].add_(sum((result != right).sum() for result, right in pairs))

    with ThreadPoolExecutor(THREADS) as pool:
        grown = growth(lambda n: list(pool.map(run, range(THREADS), [n] * THREADS)), ROUNDS)
    return [f"{THREADS} threads and streams, {ROUNDS:,} rounds each", int(wrong.sum()), grown]


def main() -> None:
    data = data_folder(__doc__)
    if not torch.cuda.is_available():
        return
    rows = [replays(data), threads(data)]
    print_table(["work", "wrong values", "bytes of growth"], rows)
    if any(wrong or grown > 0 for _, wrong, grown in rows):
        raise SystemExit("The soak failed.")


if __name__ == "__main__":
    main()
