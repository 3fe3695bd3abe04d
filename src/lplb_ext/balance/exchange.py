"""How the ranks learn each other's counts."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from lplb_ext import _symmetric
from lplb_ext._checks import check_int, check_number
from lplb_ext.balance.ops import PEERS, WITH_CHECKSUMS

# Newer releases of torch warn about the older name.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_HEADER_WORDS = 32  # of an inbox; include/lplb/balance/inputs.h has the same


class Counts(NamedTuple):
    """Where a dispatch finds the ranks' counts."""

    tensor: Tensor
    source: int  # one of those in ops.py
    own_inbox: int = 0
    timeout_ms: int = 0


class Exchange(ABC):
    """Copies of a module share theirs."""

    def __init__(self, group: "dist.ProcessGroup") -> None:
        self.group = group
        self.rank, self.members = dist.get_rank(group), dist.get_world_size(group)

    @abstractmethod
    def start(self, count: Callable[[], Tensor]) -> Counts:
        """`count` gives this rank's counts with a checksum. The result goes to one dispatch."""

    def __deepcopy__(self, memo: object) -> "Exchange":
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "A Balancer with an exchange_group cannot be pickled, since the group lives only in "
            "this process. Save the model's state_dict() instead."
        )


class CollectiveExchange(Exchange):
    """One all-gather."""

    def start(self, count: Callable[[], Tensor]) -> Counts:
        return Counts(self.gather(count()), WITH_CHECKSUMS)

    def gather(self, own: Tensor) -> Tensor:
        return gathered_rows(own, self.members, _all_gather, group=self.group)


def gathered_rows(
    own: Tensor, members: int, all_gather: Callable[..., object], **options: object
) -> Tensor:
    """(members, len(own))."""
    rows = own.new_empty(members * len(own))
    all_gather(rows, own, **options)
    return rows.view(members, -1)


class PeerExchange(Exchange):
    """Inside the kernels; see include/lplb/balance/inbox.cuh. All members make theirs together."""

    def __init__(
        self, group: "dist.ProcessGroup", experts: int, device: torch.device, timeout: float
    ) -> None:
        super().__init__(group)
        inbox = _shared_inboxes(group, experts, _symmetric.gpu_for(device, "exchange"))
        self._addresses, self._own_inbox = inbox.addresses, inbox.own.data_ptr()
        self._timeout_ms = round(1000 * timeout)

    def start(self, count: Callable[[], Tensor]) -> Counts:
        return Counts(self._addresses, PEERS, self._own_inbox, self._timeout_ms)


def inbox_words(ranks: int, experts: int) -> int:
    return _HEADER_WORDS + 2 * ranks * (experts + 1)


# Never dropped: a captured graph may still use them, and ranks would not drop theirs together.
@functools.cache
def _shared_inboxes(group: "dist.ProcessGroup", experts: int, gpu: torch.device) -> _symmetric.Area:
    words = inbox_words(dist.get_world_size(group), experts)
    return _symmetric.allocate(group, words * torch.int32.itemsize, gpu, "exchange")


def check_exchange(kind: str, group: "dist.ProcessGroup | None", timeout: float) -> None:
    if kind not in ("collective", "peer"):
        raise ValueError(f'exchange is {kind!r}, but needs to be "collective" or "peer"')
    if kind == "peer" and group is None:
        raise ValueError('exchange is "peer", but that needs an exchange_group')
    check_number("peer_timeout", timeout, 0.001, 10**6)


def checked_rank(rank: int | None, num_ranks: int, group: "dist.ProcessGroup | None") -> int:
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
