"""What a balancer works out ahead of its calls, from the placement and the expected load.

Each kernel compares the index with `phy2log`. If they differ, it indexes and plans by itself, from
the expected counts, and gives the same result. The tables are not buffers of the module, so that no
checkpoint or broadcast writes into them.
"""

import torch
from torch import Tensor

import lplb_ext.balance.ops  # noqa: F401

# The picks, over all ranks, for which `lookup` has a plan.
BATCH_SIZES = torch.tensor(torch.ops.lplb._batch_sizes(), dtype=torch.float64, device="cpu")


def make_tables(
    placement: Tensor,
    num_experts: int,
    load: Tensor | None,
    options: list[int],
    device: torch.device,
) -> tuple[Tensor, Tensor]:
    """With no `load`, each expert is expected to get one pick, whatever the batch.

    Returns:
        The index: the bytes of `Copies` in include/lplb/balance/copies.h.
        The plans, (batch sizes, experts + slots) int32: the expected counts, and then their quotas.
    """
    placement = placement.to("cpu", torch.int64)
    index = torch.ops.lplb._index_placement(placement, options).to(device)
    if load is None:
        counts = torch.ones(1, num_experts, dtype=torch.int32, device=device)
    else:
        counts = expected_counts(load).to(device)
    quotas = torch.ops.lplb._plan_quotas(counts, placement.to(device), index, options)
    plans = torch.cat([counts, quotas], dim=1).expand(len(BATCH_SIZES), -1).contiguous()
    return index, plans


def expected_counts(load: Tensor) -> Tensor:
    """(batch sizes, experts) int32. Every expert gets a pick, so that it has a copy in use."""
    load = (load / load.max()).nan_to_num(1.0)  # no sum overflows, and zeros count as even
    # Whole numbers add up exactly, so the counts do not depend on how this CPU orders a sum.
    load = (load * 2**40).round()
    return (BATCH_SIZES[:, None] * load / load.sum()).ceil().clamp(min=1).int()
