"""How the ranks learn each other's counts."""

from typing import NoReturn

import torch.distributed as dist
from torch import Tensor

from lplb_ext._checks import check_int

# Newer releases of torch warn about the older name.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor


class CollectiveExchange:
    """One all-gather over a process group."""

    def __init__(self, group: "dist.ProcessGroup") -> None:
        self.group = group
        self.rank, self.members = dist.get_rank(group), dist.get_world_size(group)

    def gather(self, counts: Tensor) -> Tensor:
        """A row for each member."""
        rows = counts.new_empty(self.members * len(counts))
        _all_gather(rows, counts, group=self.group)
        return rows.view(self.members, -1)

    def __deepcopy__(self, memo: object) -> "CollectiveExchange":
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "A Balancer with an exchange_group cannot be pickled, since the group lives only in "
            "this process. Save the model's state_dict() instead."
        )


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
