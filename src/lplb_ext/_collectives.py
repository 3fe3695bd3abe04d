"""What several subjects need of torch.distributed."""

from contextlib import nullcontext
from typing import TypeAlias, TypeVar

import torch
import torch.distributed as dist

Group: TypeAlias = "dist.ProcessGroup | None"  # None is this process alone
_Object = TypeVar("_Object")


def all_gather_object(own: _Object, group: Group, device: torch.device) -> list[_Object]:
    """Every member's object. NCCL sends them through `device`, not through the current GPU."""
    if group is None:
        return [own]
    everyone = [own] * dist.get_world_size(group)
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        dist.all_gather_object(everyone, own, group)
    return everyone


def whole_job() -> Group:
    return dist.group.WORLD if dist.is_initialized() else None
