"""The module that turns a layer's picks into slots."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

import lplb_ext.balance.ops  # noqa: F401 (defines the ops)
from lplb_ext._checks import check_int
from lplb_ext.placement.checks import checked_placement

NumValid = Tensor | int | None

# Newer releases of torch warn about the older name.
all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor


class Balancer(nn.Module):
    """Sends each pick to a copy of its expert, so that the busiest rank gets as few as possible.

    Args:
        phy2log: (slots,), the expert in each slot, or -1 for an empty one. It is copied, and the
            module starts on its device.
        num_ranks: Each rank owns an equal, contiguous run of slots.
        num_experts: By default, the highest expert in `phy2log` is the last one.
        rank: By default this process's rank in `exchange_group`, else 0.
        exchange_group: The `num_ranks` processes that exchange their counts in each call. Without
            it, a call balances this rank's picks as if no other rank had any.
    """

    phy2log: Tensor
    _tables: Tensor

    def __init__(
        self,
        phy2log: Tensor | Sequence[int],
        num_ranks: int,
        *,
        num_experts: int | None = None,
        rank: int | None = None,
        exchange_group: "dist.ProcessGroup | None" = None,
    ) -> None:
        super().__init__()
        device = phy2log.device if isinstance(phy2log, Tensor) else torch.get_default_device()
        placement, copies = checked_placement(phy2log, num_ranks, num_experts)
        self.num_ranks, self.num_slots, self.num_experts = (
            int(num_ranks),
            len(placement),
            len(copies),
        )
        self.rank = _checked_rank(rank, self.num_ranks, exchange_group)
        self.exchange_group = exchange_group
        self.register_buffer("phy2log", placement.to(device, copy=True))
        # Not saved: it follows from phy2log, and its layout is free to change.
        self.register_buffer("_tables", self._tables_of(placement).to(device), persistent=False)

    def forward(self, topk_ids: Tensor, num_valid: NumValid = None) -> Tensor:
        """Counts, exchanges, plans and dispatches. Every rank must call, also with no tokens."""
        counts = self.count(topk_ids, num_valid)
        if self.exchange_group is None:
            return self._dispatch(topk_ids, counts, self.rank, num_valid, alone=True)
        gathered = counts.new_empty(self.num_ranks * self.num_experts)
        all_gather(gathered, counts, group=self.exchange_group)
        return self.dispatch(topk_ids, gathered.view(self.num_ranks, -1), self.rank, num_valid)

    def count(self, topk_ids: Tensor, num_valid: NumValid = None) -> Tensor:
        """The picks of each expert, (experts,) int32.

        Args:
            topk_ids: int32 or int64, in any shape. Ids that name no routed expert are not counted.
            num_valid: Only `topk_ids[:num_valid]` is real. An int, or a one-element int32 or int64
                tensor on the ids' device.
        """
        counts: Tensor = torch.ops.lplb._count_picks.default(
            topk_ids, self.num_experts, *_on_device_and_host(num_valid)
        )
        return counts

    def plan(self, counts: Tensor) -> Tensor:
        """Quotas with the least possible peak: (..., experts) -> (..., slots) int32."""
        quotas: Tensor = torch.ops.lplb._plan_quotas.default(
            counts, self._tables, self.num_ranks, self.num_slots, self.num_experts
        )
        return quotas

    def dispatch(
        self, topk_ids: Tensor, counts_by_rank: Tensor, rank: int, num_valid: NumValid = None
    ) -> Tensor:
        """A slot for each of one rank's picks, in the ids' shape and dtype.

        `counts_by_rank` is (ranks, experts): every rank's `count`. When all ranks dispatch with it,
        each slot gets exactly its quota of `plan(counts_by_rank.sum(0))`.

        Padding and negative ids give -1. An id from `experts` to `2 * experts - 1` is a fused
        shared expert, and gives `slots + id - experts`. A larger one gives -1.
        """
        return self._dispatch(topk_ids, counts_by_rank, rank, num_valid, alone=False)

    def update(self, phy2log: Tensor | Sequence[int]) -> None:
        """Installs a placement of the same size in place, on the current stream.

        Captured graphs use it from their next replay. A refused placement changes nothing.
        """
        placement = self._checked(phy2log)
        tables = self._tables_of(placement)
        with torch.inference_mode():  # in which the buffers may have been made
            self._tables.copy_(tables)
            self.phy2log.copy_(placement)

    def extra_repr(self) -> str:
        sizes = f"num_ranks={self.num_ranks}, num_slots={self.num_slots}"
        return f"{sizes}, num_experts={self.num_experts}, rank={self.rank}"

    def _dispatch(
        self, topk_ids: Tensor, counts: Tensor, rank: int, num_valid: NumValid, *, alone: bool
    ) -> Tensor:
        placement = self._tables, self.num_ranks, self.num_slots, self.num_experts
        slots: Tensor = torch.ops.lplb._dispatch_picks.default(
            topk_ids, counts, *placement, rank, alone, *_on_device_and_host(num_valid)
        )
        return slots

    def _checked(self, phy2log: Tensor | Sequence[int]) -> Tensor:
        return checked_placement(phy2log, self.num_ranks, self.num_experts, self.num_slots)[0]

    def _tables_of(self, placement: Tensor) -> Tensor:
        tables: Tensor = torch.ops.lplb._placement_tables(
            placement, self.num_ranks, self.num_experts
        )
        return tables

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:  # noqa: ANN401
        if (stored := state_dict.get(prefix + "phy2log")) is not None:
            self._checked(stored)  # before anything is overwritten
        with torch.inference_mode(self.phy2log.is_inference()):
            super()._load_from_state_dict(state_dict, prefix, *args)
        if stored is None:
            return
        if self._tables.device != self.phy2log.device:  # after assign=True
            self._tables = torch.empty_like(self._tables, device=self.phy2log.device)
        self.update(stored)


def _on_device_and_host(num_valid: NumValid) -> tuple[Tensor | None, int | None]:
    return (num_valid, None) if isinstance(num_valid, Tensor) else (None, num_valid)


def _checked_rank(rank: int | None, num_ranks: int, group: "dist.ProcessGroup | None") -> int:
    if rank is not None:
        check_int("rank", rank, 0, num_ranks - 1)
    if group is None:
        return int(rank or 0)
    members, mine = dist.get_world_size(group), dist.get_rank(group)
    if mine < 0:
        raise ValueError("exchange_group does not hold this process, but needs to")
    if members != num_ranks:
        raise ValueError(f"exchange_group has {members} members, but needs num_ranks, {num_ranks}")
    if rank not in (None, mine):
        # This process's counts land in row `mine`; any other row would break the quotas.
        raise ValueError(
            f"rank is {rank}, but needs to be this process's in exchange_group, {mine}"
        )
    return mine
