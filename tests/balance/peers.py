"""Peers that are streams of one process."""

import torch

from lplb_ext import Balancer
from lplb_ext.balance.exchange import Counts, inbox_words
from lplb_ext.balance.ops import PEERS


class LocalPeers:
    """The inboxes are plain memory of one GPU."""

    def __init__(self, ranks, experts, timeout=20):
        self.ranks, self.timeout_ms = ranks, round(1000 * timeout)
        words = inbox_words(ranks, experts)
        self.inboxes = [torch.zeros(words, dtype=torch.int32, device="cuda") for _ in range(ranks)]
        self.addresses = torch.tensor([inbox.data_ptr() for inbox in self.inboxes], device="cuda")
        self.streams = [torch.cuda.Stream() for _ in range(ranks)]

    def balancer(self, phy2log, rank, **options):
        balancer = Balancer(phy2log, self.ranks, rank=rank, **options).cuda()
        counts = Counts(self.addresses, PEERS, self.inboxes[rank].data_ptr(), self.timeout_ms)
        balancer._exchanged, balancer.inboxes = lambda *_: counts, self.inboxes
        return balancer

    def capture(self, work):
        """A graph of `work(rank)` for each rank, and what that returned."""
        graphs, results = [torch.cuda.CUDAGraph() for _ in self.streams], []
        for rank, graph in enumerate(graphs):
            with torch.cuda.graph(graph):
                results.append(work(rank))
        return graphs, results
