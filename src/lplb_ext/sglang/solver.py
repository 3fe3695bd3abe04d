"""Balancer behind the two calls that SGLang makes in each layer."""

from dataclasses import dataclass
from typing import Protocol

import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from lplb_ext.balance.balancer import Balancer, NumValid, all_gather


class GroupCoordinator(Protocol):
    world_size: int
    rank_in_group: int

    def all_gather_into_tensor(self, output: Tensor, input: Tensor) -> None: ...


@dataclass(frozen=True)
class ExchangedCounts:
    """What `solve` hands to `dispatch_probability`, in the place of SGLang's probabilities."""

    balancer: Balancer
    counts_by_rank: Tensor
    rank: int
    num_valid: NumValid


# By the address and sizes of a layer's phy2log. An entry holds that tensor, so that its address is
# not used again, and is never dropped: nothing says when the last graph that replays it is gone.
_balancers: dict[tuple[object, ...], tuple[Tensor, Balancer]] = {}


class LPLBSolver:
    """Takes the arguments of SGLang's class of this name.

    SGLang builds every solver anew after a rebalance, while captured graphs still replay the old
    ones. So solvers that are built from the same memory share one `Balancer`, which follows the
    newest.
    """

    def __init__(
        self,
        phy2log: Tensor,
        log2phy: Tensor,
        num_gpus: int,
        ep_group: GroupCoordinator | None = None,
        logical_to_all_physical_map_num_valid: Tensor | None = None,
        allreduce_group: "dist.ProcessGroup | None" = None,
    ) -> None:
        experts = len(log2phy)  # its rows may be cut down to the nearest copy
        key = phy2log.device, phy2log.data_ptr(), phy2log.shape, experts, num_gpus
        if key in _balancers:
            _balancers[key][1].update(phy2log)
        else:
            _balancers[key] = phy2log, Balancer(phy2log, num_gpus, num_experts=experts)
        self.balancer = _balancers[key][1]
        self.ep_group, self.allreduce_group = ep_group, allreduce_group
        self._rank, self._members = 0, 1
        if allreduce_group is not None:
            self._rank = dist.get_rank(allreduce_group)
            self._members = dist.get_world_size(allreduce_group)
        elif ep_group is not None:
            self._rank, self._members = ep_group.rank_in_group, ep_group.world_size

    def solve(self, topk_ids: Tensor, num_valid: NumValid = None) -> ExchangedCounts:
        """Counts and exchanges. Every rank must call, also with no rows."""
        counts = self.balancer.count(topk_ids, num_valid)
        by_rank = self._exchange(counts).view(self._members, -1)
        # Without a group, or after elastic scaling, the members are not the placement's ranks.
        if missing := self.balancer.num_ranks - self._members:
            by_rank = pad(by_rank, (0, 0, 0, missing))
        return ExchangedCounts(self.balancer, by_rank, self._rank, num_valid)

    def _exchange(self, counts: Tensor) -> Tensor:
        gathered = counts.new_empty(self._members * len(counts))
        if self.allreduce_group is not None:
            all_gather(gathered, counts, group=self.allreduce_group)
        elif self.ep_group is not None:
            # Plain torch.distributed is off while SGLang captures a graph.
            self.ep_group.all_gather_into_tensor(gathered, counts)
        else:
            return counts
        return gathered


def dispatch_probability(
    topk_ids: Tensor,
    log2phy_prob: ExchangedCounts,
    log2phy_map: Tensor | None = None,
    random_vals: Tensor | None = None,
) -> Tensor:
    """The slots for the ids that `LPLBSolver.solve` counted. The last two arguments are unused."""
    solved = log2phy_prob
    if not isinstance(solved, ExchangedCounts):
        raise TypeError(
            f"log2phy_prob is a {type(solved).__name__}, but needs to be the result of "
            "lplb_ext.sglang.LPLBSolver.solve"
        )
    return solved.balancer.dispatch(topk_ids, solved.counts_by_rank, solved.rank, solved.num_valid)
