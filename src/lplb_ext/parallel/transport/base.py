"""What a layer needs of a transport."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence

from torch import Tensor

from lplb_ext.parallel.copies import Copies

Parts = Sequence[Tensor]
Weights = Mapping[str, Tensor]
Experts = Callable[[Tensor, Tensor, Weights], Tensor]
"""From rows, ends and weights to a row for each row."""


class Transport(ABC):
    """One batch's way to the experts and back. All ranks call its methods in the same order.

    A rank's rows come in one or two parts: those of its own experts, and then those of its copies.
    """

    ends: Parts
    """For each part."""
    copies: Copies | None = None
    """None on one rank."""

    @abstractmethod
    def run(self, experts: Experts, x: Tensor, gates: Tensor, weights: Weights) -> Tensor:
        """The layer's output for any experts, with gradients."""

    # The methods below have no gradient. They serve experts that bring their own backward.

    @abstractmethod
    def scatter(self, x: Tensor) -> Parts:
        """From this rank's tokens to each part's rows."""

    @abstractmethod
    def combine(self, parts: Parts) -> Tensor:
        """From each part's rows to this rank's tokens, as plain sums."""

    @abstractmethod
    def scatter_with_gates(self, x: Tensor, gates: Tensor) -> tuple[Parts, Parts]:
        """Also each part's gates, as (rows, 1)."""

    @abstractmethod
    def gather_gates(self, parts: Parts) -> Tensor:
        """From each part's (rows, 1) to (tokens, k). A pick with no row gets 0."""

    def weights_by_part(self, weight: Tensor) -> Parts:
        """This rank's own weight, and its copies if it has any."""
        if self.copies is None:
            return [weight]
        return [weight, self.copies.fetch(weight)][: len(self.ends)]

    def gradient_at_home(self, by_part: Parts) -> Tensor:
        """The way back. It adds to the first part in place."""
        own, *of_copies = by_part
        if self.copies is not None:
            self.copies.return_gradients(of_copies[0] if of_copies else own[:0], own)
        return own
