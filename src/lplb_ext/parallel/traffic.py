"""One batch's way to the experts and back, and the gradients' way in the other direction.

Every rank must run the same collectives in the same order, whatever its share of the batch. So
each direction is one node of autograd's graph, and the way back depends on the way there even
where the experts ignore their input.
"""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from lplb_ext._library import Context
from lplb_ext.balance.balancer import Route
from lplb_ext.balance.checks import EMPTY_SLOT
from lplb_ext.parallel.slots import Placement, Ranks, backwards


class Traffic:
    """Reads a route on the host: the one synchronization of a batch."""

    def __init__(self, route: Route, ranks: Ranks, home: Placement) -> None:
        self.ranks = ranks
        sent = route.sent.view(ranks.size, -1).sum(1)
        parts = sent, route.received.sum(1), route.received.sum(0), route.phy2log
        on_host = torch.cat(parts).cpu().split([len(part) for part in parts])
        self._sent, self._received, picks, phy2log = (part.tolist() for part in on_host)
        if any(old not in (new, EMPTY_SLOT) for old, new in zip(home, phy2log, strict=True)):
            raise RuntimeError(
                "the balancer's placement is not that of the layer's weights: change it with "
                "ExpertParallel.move, and give each layer its own balancer"
            )
        self.fetches = ranks.trips(home, phy2log) if phy2log != home else []
        fetched = ranks.arriving(self.fetches)
        self.home_picks = [0 if slot in fetched else n for slot, n in enumerate(picks)]
        self.fetched_picks = [picks[slot] for slot in fetched]

        slots = route.slots.flatten()
        self.is_routed = (slots >= 0) & (slots < len(home))
        self.picks = slots.where(self.is_routed, len(home)).argsort(stable=True)[: sum(self._sent)]
        # Rows arrive by rank, and the experts want them by slot, with the fetched slots last.
        turns = [slot + ranks.per_rank * (slot in fetched) for slot in range(ranks.per_rank)]
        turn_of_row = slots.new_tensor(turns * ranks.size).repeat_interleave(
            route.received.flatten(), output_size=sum(picks)
        )
        self._by_slot = turn_of_row.argsort(stable=True)

    def to_experts(self, rows: Tensor) -> Tensor:
        """From a row for each of `picks`."""
        return self._all_to_all(rows, self._sent, self._received)[self._by_slot]

    def from_experts(self, rows: Tensor) -> Tensor:
        """To a row for each entry of the ids. It is 0 for one that went nowhere."""
        by_rank = rows.new_empty(rows.shape).index_copy_(0, self._by_slot, rows)
        returned = self._all_to_all(by_rank, self._received, self._sent)
        is_full = len(self.picks) == len(self.is_routed)
        by_pick = (rows.new_empty if is_full else rows.new_zeros)(
            len(self.is_routed), *rows.shape[1:]
        )
        return by_pick.index_copy_(0, self.picks, returned)

    def _all_to_all(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        if self.ranks.group is None:
            return rows
        arrived = rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(arrived, rows.contiguous(), received, sent, self.ranks.group)
        return arrived


class Dispatch(torch.autograd.Function):
    """This rank's rows, and of each weight the copies that it fetches for this batch."""

    @staticmethod
    def forward(
        ctx: Context, traffic: Traffic, top_k: int, x: Tensor, *weights: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.traffic, ctx.picks_shape = traffic, (len(x), top_k, x.shape[1])
        fetched = [traffic.ranks.send(traffic.fetches, weight) for weight in weights]
        is_trained = ctx.needs_input_grad[3:]
        ctx.mark_non_differentiable(*(f for f, t in zip(fetched, is_trained, strict=True) if not t))
        return traffic.to_experts(x[traffic.picks // max(top_k, 1)]), *fetched

    @staticmethod
    @once_differentiable
    def backward(ctx: Context, rows: Tensor, *fetched: Tensor) -> Sequence[Tensor | None]:
        # Also where x needs no gradient, since another rank's may.
        x = ctx.traffic.from_experts(rows).view(ctx.picks_shape).sum(1)
        weights = zip(fetched, ctx.needs_input_grad[3:], strict=True)
        return (
            None,
            None,
            x,
            *(_returned(ctx.traffic, g) if needed else None for g, needed in weights),
        )


def _returned(traffic: Traffic, gradients: Tensor) -> Tensor | None:
    ranks, trips = traffic.ranks, backwards(traffic.fetches)
    arrived = ranks.send(trips, gradients, range(len(gradients)))
    if not len(arrived):
        return None
    at_home = arrived.new_zeros(ranks.per_rank, *arrived.shape[1:])
    ranks.add(trips, arrived, at_home)
    return at_home


class Combine(torch.autograd.Function):
    """A row for each pick. `inputs` are the rows that `Dispatch` gave."""

    @staticmethod
    def forward(ctx: Context, traffic: Traffic, outputs: Tensor, inputs: Tensor) -> Tensor:
        ctx.traffic = traffic
        return traffic.from_experts(outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Context, by_pick: Tensor) -> Sequence[Tensor | None]:
        return None, ctx.traffic.to_experts(by_pick[ctx.traffic.picks]), None
