"""What peer memory adds to a route, and to scatter and combine. Ranks are streams on one GPU."""

import os
import statistics
from functools import partial
from itertools import product
from unittest.mock import patch

import numpy as np
import torch

from benchmarks.balance import batch
from benchmarks.measure import Call, data_folder, print_table
from lplb_ext import Balancer
from lplb_ext.parallel.layout import Layout
from lplb_ext.parallel.transport.peer import PeerTransport, Plan
from tests.balance.peers import LocalPeers
from tests.judge.loads import EXPERTS, TOP_K, Case, on_our_placement, with_empty_slots
from tests.parallel.shared_memory import StreamsAsRanks

CALLS, TOKENS = 100, 128


def together_us(peers: LocalPeers, calls: list[Call]) -> float:
    """Median microseconds a call, when each rank replays a graph of its calls on its own stream."""

    def repeat(rank: int) -> None:
        for _ in range(CALLS):
            calls[rank]()

    graphs, _ = peers.capture(repeat)
    times, main_stream = [], torch.cuda.current_stream()
    for _ in range(7):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda._sleep(10_000_000)  # until all graphs are launched
        start.record()
        for graph, stream in zip(graphs, peers.streams, strict=True):
            stream.wait_event(start)
            with torch.cuda.stream(stream):
                graph.replay()
        for stream in peers.streams:
            main_stream.wait_stream(stream)
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1000 / CALLS)
    return statistics.median(times)


def both_us(case: Case, peers: LocalPeers) -> tuple[float, float]:
    """With the same rows already in place, and with the exchange."""
    counts = batch(case, TOKENS)[1]
    experts = torch.arange(EXPERTS, dtype=torch.int32, device="cuda")
    mixed = torch.randperm(TOKENS * TOP_K, generator=torch.Generator().manual_seed(0))
    ids = [experts.repeat_interleave(row)[mixed] for row in counts]
    rows = torch.nn.functional.pad(counts, (0, 1))
    plain = Balancer(case.phy2log, case.ranks).cuda()

    def alone(rank: int) -> Call:
        own = ids[rank]
        return lambda: (
            plain.count(own, checksum=True),
            plain.dispatch(own, rows, rank, checksum=True),
        )

    def exchanging(rank: int) -> Call:
        balancer = peers.balancer(case.phy2log, rank)
        return lambda: balancer(ids[rank])

    return tuple(together_us(peers, [*map(w, range(case.ranks))]) for w in (alone, exchanging))


@torch.no_grad()
def rows_us(ranks: int, hidden: int) -> tuple[float, float, float]:
    """A scatter and a combine: on each rank alone, and among peers with their barriers.

    The last time includes copying the experts' outputs into shared memory, as the layer must.
    """
    peers, own = StreamsAsRanks(ranks, EXPERTS), EXPERTS // ranks
    home = with_empty_slots(np.zeros(EXPERTS), ranks, own).phy2log.tolist()
    ids = torch.rand(ranks, TOKENS, EXPERTS, device="cuda").topk(TOP_K).indices
    counts = torch.stack([own_ids.flatten().bincount(minlength=EXPERTS) for own_ids in ids]).int()
    x = torch.randn(ranks, TOKENS, hidden, dtype=torch.bfloat16, device="cuda")
    layers = [peers.layer(home, rank, TOKENS) for rank in range(ranks)]
    batches = {}

    def plan(rank: int) -> None:
        batches[rank] = layers[rank](ids[rank], counts)

    def among_peers(rank: int) -> None:
        plan, _, capacity = batches[rank]
        with PeerTransport(peers.memories[rank], Plan(*plan), capacity) as transport:
            transport.combine(transport.scatter(x[rank]))

    def alone(rank: int) -> Call:
        layout = Layout.of(ids[rank], EXPERTS)
        return lambda: layout.combine(layout.scatter(x[rank], TOKENS * TOP_K))

    for _ in range(2):  # in the second round, every rank has heard from all others
        peers.warm_up(plan)
    peers.warm_up(among_peers)
    local = [alone(rank) for rank in range(ranks)]
    local[0]()
    spread = [partial(among_peers, rank) for rank in range(ranks)]
    with patch.object(PeerTransport, "copy_rows"):
        without_copy = together_us(peers, spread)
    return together_us(peers, local), without_copy, together_us(peers, spread)


def main() -> None:
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "32"  # so that no two streams share a queue
    data = data_folder(__doc__)
    if not torch.cuda.is_available():
        return
    rows = []
    for ranks in 2, 4, 8:
        peers, layers = LocalPeers(ranks, EXPERTS), on_our_placement(data, ranks, 2 * ranks)[::10]
        alone, exchanging = np.mean([both_us(case, peers) for case in layers], axis=0)
        rows.append([f"{ranks}, {2 * ranks}", alone, exchanging, exchanging - alone])
    print_table(["ranks, spare slots", "no exchange", "peer memory", "added"], rows)
    rows = []
    for ranks, hidden in product((2, 4, 8), (2048, 7168)):
        local, *among_peers = rows_us(ranks, hidden)
        rows.append([ranks, hidden, local, *(time - local for time in among_peers)])
    print_table(["ranks", "hidden", "scatter and combine", "peers add", "with the copy"], rows)


if __name__ == "__main__":
    main()
