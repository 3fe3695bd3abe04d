"""What the plug-ins for vLLM and SGLang decide alike: the tile, and how to route a batch."""

import torch
from torch import Tensor

from lplb_ext._checks import is_capturing
from lplb_ext.balance.balancer import Balancer

# The most rows that a kernel works on at a time, by a word in its name, under both frameworks'
# default configurations. The first that matches counts. Triton is a fallback in some names.
_TILES = {"deepgemm": 128, "cutlass": 128, "triton": 64, "marlin": 64}
_DEFAULT_TILE = 128

DEEPSEEK_V3_EXPERT = 7168 * 2048  # hidden size times intermediate size
# With those experts, the exact plan repays its route and its exchange from this many picks a rank.
_PICKS_THAT_PAY = 512 * 8


def tile_for(backend: str) -> int:
    name = backend.lower().replace("_", "")
    return next((tile for word, tile in _TILES.items() if word in name), _DEFAULT_TILE)


def exact_plan_pays(balancer: Balancer, total_picks: int, expert_size: int) -> bool:
    """Its cost is fixed, and its gain over a plan made ahead is a share of the experts' time."""
    has_copies = balancer.num_slots > balancer.num_experts
    work_a_rank = total_picks * expert_size / balancer.num_ranks
    return has_copies and work_a_rank >= _PICKS_THAT_PAY * DEEPSEEK_V3_EXPERT


def is_building_a_graph(device: torch.device) -> bool:
    """A graph must hold no collective of ours: one rank may replay it while another does not."""
    return torch.compiler.is_compiling() or is_capturing(device)


def expect_recent_load(balancer: Balancer, load: Tensor | None) -> None:
    """With none recorded, each slot is taken to be as busy as any other, which is EPLB's aim."""
    if load is None or not load.any():
        load = torch.bincount(balancer.phy2log[balancer.phy2log >= 0])
    balancer.expect(load)
