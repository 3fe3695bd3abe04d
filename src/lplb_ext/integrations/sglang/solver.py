"""Balancer behind the two calls that SGLang makes in each layer."""

from dataclasses import dataclass
from typing import Protocol

import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from lplb_ext.balance.balancer import Balancer, NumValid
from lplb_ext.balance.exchange import CollectiveExchange, gathered_rows
from lplb_ext.integrations.hooks import int_from_environment


class GroupCoordinator(Protocol):
    world_size: int
    rank_in_group: int

    def all_gather_into_tensor(self, output: Tensor, input: Tensor) -> None: ...


@dataclass(frozen=True)
class ExchangedCounts:
    """What `solve` hands to `dispatch_probability`, in the place of SGLang's probabilities."""

    balancer: Balancer
    gathered: Tensor  # each member's counts with a checksum
    rank: int
    num_valid: NumValid

    @property
    def counts_by_rank(self) -> Tensor:
        """(ranks, experts). Without a group, the other ranks have no picks."""
        missing = self.balancer.num_ranks - len(self.gathered)
        return pad(self.gathered, (0, -1, 0, missing))


@dataclass(frozen=True)
class PlannedAhead:
    """What the plug-in hands to `dispatch_probability` for a batch that exchanges nothing."""

    balancer: Balancer
    num_valid: NumValid
    total_picks: int


class _CoordinatorExchange:
    """Plain torch.distributed is off while SGLang captures a graph."""

    def __init__(self, group: GroupCoordinator) -> None:
        self.group, self.rank = group, group.rank_in_group

    def gather(self, own: Tensor) -> Tensor:
        return gathered_rows(own, self.group.world_size, self.group.all_gather_into_tensor)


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
        *,
        default_tile: int = 1,
    ) -> None:
        experts = len(log2phy)  # its rows may be cut down to the nearest copy
        tile = int_from_environment("LPLB_SGLANG_TILE", 1) or default_tile
        key = phy2log.device, phy2log.data_ptr(), phy2log.shape, experts, num_gpus, tile
        if key in _balancers:
            _balancers[key][1].update(phy2log)
        else:
            _balancers[key] = phy2log, Balancer(phy2log, num_gpus, num_experts=experts, tile=tile)
        self.balancer = _balancers[key][1]
        self.ep_group, self.allreduce_group = ep_group, allreduce_group
        self._exchange: CollectiveExchange | _CoordinatorExchange | None = None
        if allreduce_group is not None:
            self._exchange = CollectiveExchange(allreduce_group)
        elif ep_group is not None:
            self._exchange = _CoordinatorExchange(ep_group)
        self.balancer.rank = 0 if self._exchange is None else self._exchange.rank

    def solve(self, topk_ids: Tensor, num_valid: NumValid = None) -> ExchangedCounts:
        """Counts and exchanges. Every rank must call, also with no rows."""
        counts = self.balancer.count(topk_ids, num_valid, checksum=True)
        if self._exchange is None:
            return ExchangedCounts(self.balancer, counts[None], 0, num_valid)
        rows = self._exchange.gather(counts)
        return ExchangedCounts(self.balancer, rows, self._exchange.rank, num_valid)


def dispatch_probability(
    topk_ids: Tensor,
    log2phy_prob: ExchangedCounts | PlannedAhead,
    log2phy_map: Tensor | None = None,
    random_vals: Tensor | None = None,
) -> Tensor:
    """The slots for the ids that `LPLBSolver.solve` counted. The last two arguments are unused."""
    solved = log2phy_prob
    if isinstance(solved, PlannedAhead):
        return solved.balancer.lookup(topk_ids, solved.num_valid, total_picks=solved.total_picks)
    if not isinstance(solved, ExchangedCounts):
        raise TypeError(
            f"log2phy_prob is a {type(solved).__name__}, but needs to be the result of "
            "lplb_ext.sglang.LPLBSolver.solve"
        )
    counts, rank = solved.gathered, solved.rank
    return solved.balancer.dispatch(topk_ids, counts, rank, solved.num_valid, checksum=True)
