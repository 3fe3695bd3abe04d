"""Schemas and fakes of the balancer's ops. The compiled kernels check the arguments.

`tables` is what `_placement_tables` made for the same numbers of ranks, slots and experts. The
kernels trust its content, and its layout may change, so `Balancer` is the public way in.
"""

import torch
from torch import Tensor

from lplb_ext._library import check_same_device, library, op_without_gradient

_TABLES = "Tensor tables, int num_ranks, int num_slots, int num_experts"
_VALID = "Tensor? num_valid=None, SymInt? max_valid=None"

library.define("_placement_tables(Tensor phy2log, int num_ranks, int num_experts) -> Tensor")


@op_without_gradient(f"_count_picks(Tensor topk_ids, int num_experts, {_VALID}) -> Tensor")
def _count_picks(
    topk_ids: Tensor,
    num_experts: int,
    num_valid: Tensor | None = None,
    max_valid: int | None = None,
) -> Tensor:
    check_same_device("Balancer.count", topk_ids=topk_ids, num_valid=num_valid)
    return topk_ids.new_empty(num_experts, dtype=torch.int32)


@op_without_gradient(f"_plan_quotas(Tensor counts, {_TABLES}) -> Tensor")
def _plan_quotas(
    counts: Tensor, tables: Tensor, num_ranks: int, num_slots: int, num_experts: int
) -> Tensor:
    check_same_device("Balancer.plan", **{"the balancer": tables}, counts=counts)
    return counts.new_empty((*counts.shape[:-1], num_slots), dtype=torch.int32)


@op_without_gradient(
    f"_dispatch_picks(Tensor topk_ids, Tensor counts, {_TABLES}, SymInt rank, bool alone, {_VALID})"
    " -> Tensor"
)
def _dispatch_picks(
    topk_ids: Tensor,
    counts: Tensor,
    tables: Tensor,
    num_ranks: int,
    num_slots: int,
    num_experts: int,
    rank: int,
    alone: bool,
    num_valid: Tensor | None = None,
    max_valid: int | None = None,
) -> Tensor:
    inputs = {"topk_ids": topk_ids, "counts_by_rank": counts, "num_valid": num_valid}
    check_same_device("Balancer.dispatch", **{"the balancer": tables}, **inputs)
    return topk_ids.new_empty(topk_ids.shape)
