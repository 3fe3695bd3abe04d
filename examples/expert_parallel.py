"""A small expert-parallel MoE layer on four CPU processes, with and without the balancer."""

import os
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import Tensor

import lplb_ext

RANKS, EXPERTS, TOP_K, WIDTH, TOKENS = 4, 8, 2, 16, 256

# Each rank has two experts of its own, and a spare slot with a copy of a popular one.
PHY2LOG = torch.tensor([[0, 4, 1], [1, 5, 0], [2, 6, 0], [3, 7, 1]]).flatten()
SLOTS_PER_RANK = len(PHY2LOG) // RANKS
WITHOUT_COPIES = PHY2LOG.where(torch.arange(len(PHY2LOG)) % SLOTS_PER_RANK < 2, -1)


def all_to_all(rows: Tensor, send: list[int], receive: list[int]) -> Tensor:
    received = rows.new_empty(sum(receive), *rows.shape[1:])
    dist.all_to_all_single(received, rows, receive, send)
    return received


def moe_layer(
    tokens: Tensor, route: lplb_ext.Route, gates: Tensor, my_weights: Tensor
) -> tuple[Tensor, int]:
    """The layer's output for this rank's tokens, and the picks that this rank worked on."""
    order = route.slots.flatten().argsort()
    send, receive = route.sent.view(RANKS, -1).sum(1).tolist(), route.received.sum(1).tolist()

    inputs = all_to_all(tokens[order // TOP_K], send, receive)
    my_slots = (
        torch.arange(SLOTS_PER_RANK).repeat(RANKS).repeat_interleave(route.received.flatten())
    )
    outputs = torch.einsum("pi,pio->po", inputs, my_weights[my_slots]).tanh()
    outputs = all_to_all(outputs, receive, send)[order.argsort()]
    return (outputs.view(-1, TOP_K, WIDTH) * gates[..., None]).sum(1), len(inputs)


def run_rank(rank: int, store_path: str) -> None:
    dist.init_process_group(
        "gloo", store=dist.FileStore(store_path, RANKS), rank=rank, world_size=RANKS
    )
    torch.manual_seed(0)  # the same model on every rank
    router, weights = torch.randn(WIDTH, EXPERTS), torch.randn(EXPERTS, WIDTH, WIDTH)
    my_weights = weights[PHY2LOG.view(RANKS, -1)[rank]]
    favour = torch.tensor([6.0, 3, 0, 0, 0, 0, 0, 0])

    torch.manual_seed(1 + rank)
    tokens = torch.randn(TOKENS, WIDTH)
    gates, topk_ids = (tokens @ router + favour).softmax(-1).topk(TOP_K)

    def run_layer(phy2log: Tensor) -> tuple[Tensor, int]:
        balancer = lplb_ext.Balancer(phy2log, RANKS, exchange_group=dist.group.WORLD)
        return moe_layer(tokens, balancer.route(topk_ids), gates, my_weights)

    plain, load_before = run_layer(WITHOUT_COPIES)
    balanced, load_after = run_layer(PHY2LOG)
    alone = torch.einsum("ti,tkio->tko", tokens, weights[topk_ids]).tanh()
    torch.testing.assert_close(plain, (alone * gates[..., None]).sum(1))
    torch.testing.assert_close(balanced, plain)

    for turn in range(RANKS):
        if turn == rank:
            print(f"rank {rank}: {load_before} picks before, {load_after} after", flush=True)
        dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"  # all four are on this machine
    with tempfile.TemporaryDirectory() as folder:
        mp.spawn(run_rank, args=(str(Path(folder) / "store"),), nprocs=RANKS)
    print("The balanced layer's output equals the unbalanced one's.")
