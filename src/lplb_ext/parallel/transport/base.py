"""What a layer needs of a transport."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from lplb_ext.parallel.copies import Copies

Weights = Mapping[str, Tensor]
Experts = Callable[[Tensor, Tensor, Weights], Tensor]
"""From rows, ends and weights to a row for each row."""


class Transport(ABC):
    """One batch's way to the experts and back. All ranks call its methods in the same order.

    A rank's rows come in one or two parts: those of its own experts, and then those of its copies.
    """

    ends: Sequence[Tensor]
    """For each part."""
    copies: Copies | None = None
    """None on one rank."""

    @abstractmethod
    def run(self, experts: Experts, x: Tensor, gates: Tensor, weights: Weights) -> Tensor:
        """The layer's output for any experts, with gradients."""

    # The methods below have no gradient. They serve experts that bring their own backward.

    @abstractmethod
    def scatter(self, x: Tensor) -> Sequence[Tensor]:
        """From this rank's tokens to each part's rows."""

    @abstractmethod
    def combine(self, parts: Sequence[Tensor]) -> Tensor:
        """From each part's rows to this rank's tokens, as plain sums."""

    @abstractmethod
    def scatter_gates(self, gates: Tensor, dtype_of_rows: torch.dtype) -> Sequence[Tensor]:
        """From (tokens, k) to each part's (rows, 1)."""

    @abstractmethod
    def gather_gates(self, parts: Sequence[Tensor]) -> Tensor:
        """The way back. A pick with no row gets 0."""

    def weights_by_part(self, weight: Tensor) -> Sequence[Tensor]:
        """This rank's own weight, and its copies if it has any."""
        if self.copies is None:
            return [weight]
        return [weight, self.copies.fetch(weight)][: len(self.ends)]

    def gradient_at_home(self, by_part: Sequence[Tensor]) -> Tensor:
        """The way back. It adds to the first part in place."""
        own, *of_copies = by_part
        if self.copies is not None:
            self.copies.return_gradients(of_copies[0] if of_copies else own[:0], own)
        return own
