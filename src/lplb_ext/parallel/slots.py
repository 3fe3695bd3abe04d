"""Sends slots between ranks. Every rank derives the same list of trips from the placements."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from lplb_ext.balance.checks import EMPTY_SLOT

Placement = Sequence[int]
_Opinion = TypeVar("_Opinion")


class Trip(NamedTuple):
    source: int
    target: int


def holders_of(phy2log: Placement) -> dict[int, list[int]]:
    holders = defaultdict(list)
    for slot, expert in enumerate(phy2log):
        if expert != EMPTY_SLOT:
            holders[expert].append(slot)
    return holders


def to_first_copies(phy2log: Placement) -> list[Trip]:
    return [Trip(copy, first) for first, *rest in holders_of(phy2log).values() for copy in rest]


def backwards(trips: Sequence[Trip]) -> list[Trip]:
    return [Trip(target, source) for source, target in trips]


class Ranks(NamedTuple):
    """The ranks of one layer. Tensors have a row for each slot of this one."""

    group: "dist.ProcessGroup | None"
    own: int
    size: int
    per_rank: int  # slots
    per_node: int  # slots

    def of(self, phy2log: Placement) -> Placement:
        return phy2log[self.own * self.per_rank : (self.own + 1) * self.per_rank]

    def holds(self, slot: int) -> bool:
        return slot // self.per_rank == self.own

    def trips(self, old: Placement, new: Placement) -> list[Trip]:
        """One for each slot that gets another expert, from the nearest and least busy holder."""
        holders, sent = holders_of(old), [0] * self.size
        trips = []
        for target, (before, expert) in enumerate(zip(old, new, strict=True)):
            if expert not in (before, EMPTY_SLOT):
                *_, source = min(
                    (
                        slot // self.per_rank != target // self.per_rank,
                        slot // self.per_node != target // self.per_node,
                        sent[slot // self.per_rank],
                        slot,
                    )
                    for slot in holders[expert]
                )
                sent[source // self.per_rank] += 1
                trips.append(Trip(source, target))
        return trips

    def leaving(self, trips: Sequence[Trip]) -> list[int]:
        return [source % self.per_rank for source, _ in trips if self.holds(source)]

    def arriving(self, trips: Sequence[Trip]) -> list[int]:
        return [target % self.per_rank for _, target in trips if self.holds(target)]

    def send(
        self, trips: Sequence[Trip], tensor: Tensor, rows: Sequence[int] | None = None
    ) -> Tensor:
        """A row for each trip that ends here. Those that start here take `rows` of `tensor`."""
        arrived = tensor.new_empty(len(self.arriving(trips)), *tensor.shape[1:])
        outgoing = (tensor[row] for row in (self.leaving(trips) if rows is None else rows))
        incoming = iter(arrived)
        messages = []
        for source, target in trips:
            if self.holds(source) and self.holds(target):
                next(incoming).copy_(next(outgoing))
            elif self.holds(source):
                messages.append(self._message(dist.isend, next(outgoing), target))
            elif self.holds(target):
                messages.append(self._message(dist.irecv, next(incoming), source))
        for request in dist.batch_isend_irecv(messages) if messages else []:
            request.wait()
        return arrived

    def overwrite(self, trips: Sequence[Trip], tensor: Tensor) -> None:
        for row, arrived in zip(self.arriving(trips), self.send(trips, tensor), strict=True):
            tensor[row] = arrived

    def add(self, trips: Sequence[Trip], arrived: Tensor, tensor: Tensor) -> None:
        """In the order of the trips, so that a sum has the same bits on every run."""
        for row, part in zip(self.arriving(trips), arrived, strict=True):
            tensor[row] += part

    def gather(self, phy2log: Placement, tensor: Tensor, on: int | None) -> Tensor | None:
        """By expert, on the CPU of one rank or of all. The device holds one more slot at a time."""
        firsts = [slots[0] for _, slots in sorted(holders_of(phy2log).items())]
        experts = None
        if on in (None, self.own):
            experts = tensor.new_empty(len(firsts), *tensor.shape[1:], device="cpu")
        for expert, slot in enumerate(firsts):
            if on is None:
                row = tensor[slot % self.per_rank].clone(memory_format=torch.contiguous_format)
                if self.group is not None:
                    dist.broadcast(
                        _as_bytes(row), group=self.group, group_src=slot // self.per_rank
                    )
            else:
                row = self.send([Trip(slot, on * self.per_rank)], tensor)
            if experts is not None:
                experts[expert] = row
        return experts

    def opinions(self, own: _Opinion) -> list[_Opinion]:
        if self.group is None:
            return [own]
        everyone = [own] * self.size
        dist.all_gather_object(everyone, own, self.group)
        return everyone

    def _message(self, kind: Callable[..., Any], row: Tensor, peers_slot: int) -> dist.P2POp:
        return dist.P2POp(
            kind, _as_bytes(row), group=self.group, group_peer=peers_slot // self.per_rank
        )


def _as_bytes(row: Tensor) -> Tensor:
    """Backends lack some dtypes, such as float8."""
    return row.reshape(-1).view(torch.uint8)
