"""The load that a balancer has seen. `Recording` in include/lplb/balance/inputs.h writes it."""

from typing import NamedTuple

import torch
from torch import Tensor

from lplb_ext._checks import check_int

_TOTAL, _NEXT, _RING = range(3)  # rows
_MAX_BATCHES = 2**16


class Recording(NamedTuple):
    """Each expert's picks over all ranks, as int64 on the balancer's device."""

    rows: Tensor

    @classmethod
    def allocate(cls, batches: int, experts: int, device: torch.device) -> "Recording":
        check_int("batches", batches, 1, _MAX_BATCHES)
        return cls(torch.zeros(_RING + batches, experts, dtype=torch.int64, device=device))

    @property
    def batches(self) -> int:
        """The most that `recent` gives."""
        return len(self.rows) - _RING

    @property
    def total(self) -> Tensor:
        """(experts,), since the start or the last `clear`. Later batches change it in place."""
        return self.rows[_TOTAL]

    def recent(self) -> Tensor:
        """(batches, experts): the last batches that had picks, oldest first. It synchronizes."""
        ring = self.rows[_RING:].roll(-int(self.rows[_NEXT, 0]), 0)
        return ring[ring.any(1)]

    def clear(self) -> None:
        with torch.inference_mode():  # in which the rows may have been made
            self.rows.zero_()


def is_recomputing() -> bool:
    """Whether activation checkpointing runs a batch again, which must not be recorded twice.

    The ops that record take this as an argument. Selective checkpointing needs the same op twice.
    """
    return not torch.compiler.is_compiling() and torch._C._current_graph_task_id() != -1
