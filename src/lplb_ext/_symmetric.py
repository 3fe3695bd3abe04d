"""Memory that every rank of a group can address, from torch's symmetric memory."""

from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from lplb_ext._collectives import all_gather_object


class Area(NamedTuple):
    """The same number of bytes on each rank. It starts as zeros."""

    own: Tensor  # uint8
    addresses: Tensor  # of every rank's, as int64 on this rank's device
    mapping: object = None  # what keeps those valid


class NoPeerMemoryError(RuntimeError):
    def __init__(self, option: str, need: str) -> None:
        super().__init__(f'{option}="peer" {need}. Use {option}="collective" instead')


def gpu_for(device: torch.device, option: str) -> torch.device:
    """That device if it is a GPU, and else the current one. `option` is what asked for peers."""
    if not torch.cuda.is_available():
        raise NoPeerMemoryError(option, "needs a GPU, but torch sees none")
    index = device.index if device.type == "cuda" else None
    return torch.device("cuda", torch.cuda.current_device() if index is None else index)


def allocate(group: "dist.ProcessGroup", size: int, device: torch.device, option: str) -> Area:
    """All members call it together."""
    from torch.distributed import _symmetric_memory  # it takes a while to import

    try:
        own = _symmetric_memory.empty(size, dtype=torch.uint8, device=device).zero_()
        torch.cuda.synchronize(device)  # a peer may write as soon as it has the address
        handle = _symmetric_memory.rendezvous(own, group)
    except RuntimeError as error:
        need = f"needs GPUs that can map each other's memory: {error}"
        raise NoPeerMemoryError(option, need) from error
    if not all(handle.buffer_ptrs):  # null for a rank on another node
        raise NoPeerMemoryError(option, "cannot reach the memory of every rank in the group")
    # torch may put an area anywhere in a larger buffer.
    offsets = all_gather_object(own.data_ptr() - handle.buffer_ptrs[handle.rank], group, device)
    addresses = [start + offset for start, offset in zip(handle.buffer_ptrs, offsets, strict=True)]
    return Area(own, torch.tensor(addresses, device=device), handle)
