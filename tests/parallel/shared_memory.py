"""Peer memory without NVLink, so that the transport's own code runs everywhere."""

import itertools
import tempfile
from contextlib import contextmanager
from unittest.mock import patch

import torch
import torch.distributed as dist

from lplb_ext import _symmetric
from lplb_ext._collectives import all_gather_object
from lplb_ext.parallel.transport.peer_layer import Peers
from lplb_ext.parallel.transport.peer_memory import PeerMemory
from tests.balance.peers import LocalPeers


def _map_files(group, size, device, option):
    """Each rank's area is a file, which all ranks map."""
    with tempfile.NamedTemporaryFile() as own:
        names = all_gather_object(own.name, group, device)
        areas = [torch.from_file(name, True, size, dtype=torch.uint8) for name in names]
        dist.barrier(group)
    addresses = torch.tensor([area.data_ptr() for area in areas])
    return _symmetric.Area(areas[dist.get_rank(group)], addresses, areas)


@contextmanager
def peer_memory_on(device):
    """On a GPU it is torch's own. On a CPU, mapped files stand in for it."""
    if device == "cuda":
        yield
        return
    on_cpu = {"allocate": _map_files, "gpu_for": lambda *_: torch.device("cpu")}
    with patch.multiple(_symmetric, **on_cpu):
        yield


class StreamsAsRanks(LocalPeers):
    """Ranks that are streams of one process. Their areas are plain memory of one GPU."""

    def __init__(self, ranks, experts):
        super().__init__(ranks, experts)
        self._areas, device = [], torch.device("cuda", torch.cuda.current_device())
        self.memories = [PeerMemory(r, ranks, device, self._allocator(r)) for r in range(ranks)]

    def _allocator(self, rank):
        """The first rank to ask for its n-th area makes that of every rank."""
        numbers = itertools.count()

        def allocate(size):
            if (number := next(numbers)) == len(self._areas):
                areas = [torch.zeros(size, dtype=torch.uint8, device="cuda") for _ in self.streams]
                self._areas.append((areas, torch.tensor([a.data_ptr() for a in areas]).cuda()))
            areas, addresses = self._areas[number]
            return _symmetric.Area(areas[rank], addresses)

        return allocate

    def layer(self, phy2log, rank, max_tokens, number=0):
        """From ids, and all ranks' counts if they are not to be exchanged, to a `PeerBatch`."""
        balancer = self.balancer(phy2log, rank, fill_empty=True, shared_experts=False)
        peers = Peers(self.memories[rank], number, max_tokens)
        peers.size_for(balancer, phy2log)
        own_slots = sum(expert >= 0 for expert in phy2log) // self.ranks
        return lambda ids, counts=None: peers.plan(
            balancer, balancer.route(ids, counts_by_rank=counts), own_slots
        )

    def warm_up(self, work):
        """Loads the kernels and makes the areas, with the barriers left out.

        Neither can be done while a kernel waits for a rank that this thread has yet to start.
        """
        for rank in range(self.ranks):
            with patch.object(PeerMemory, "barrier"):
                work(rank)
        zero = self.inboxes[0].new_zeros(1)
        torch.cuda._sleep(1), torch.cuda.synchronize()
        for rank, memory in enumerate(self.memories):  # and now the barrier's own kernel
            with torch.cuda.stream(self.streams[rank]):
                memory.barrier(zero)
        torch.cuda.synchronize()

    def replay(self, graphs, delays=None):
        for graph, stream, delay in zip(
            graphs, self.streams, delays or [0] * len(graphs), strict=True
        ):
            with torch.cuda.stream(stream):
                if delay:
                    torch.cuda._sleep(delay)
                graph.replay()
