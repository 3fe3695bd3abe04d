"""One rank: the rows stay where scatter puts them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lplb_ext.parallel.layout import Layout, widened
from lplb_ext.parallel.transport.base import Experts, Transport, Weights


class LocalTransport(Transport):
    """`num_rows` may be more than the picks need, so that the host need not know how many do."""

    def __init__(self, layout: Layout, num_rows: int) -> None:
        self._layout, self._num_rows = layout, num_rows
        self.ends = [layout.ends]

    def run(self, experts: Experts, x: Tensor, gates: Tensor, weights: Weights) -> Tensor:
        rows = self._layout.scatter(x, self._num_rows)
        return self._layout.combine(experts(rows, self._layout.ends, weights), gates)

    def scatter(self, x: Tensor) -> Sequence[Tensor]:
        return [self._layout.scatter(x, self._num_rows)]

    def combine(self, parts: Sequence[Tensor]) -> Tensor:
        return self._layout.combine(parts[0])

    def scatter_gates(self, gates: Tensor, dtype_of_rows: torch.dtype) -> Sequence[Tensor]:
        if gates.dtype != dtype_of_rows:
            gates = widened(gates, dtype_of_rows)
        return [self._layout.by_pick().scatter(gates.reshape(-1, 1), self._num_rows)]

    def gather_gates(self, parts: Sequence[Tensor]) -> Tensor:
        return self._layout.by_pick().combine(parts[0]).view(self._layout.rows.shape)
