"""What a layer needs of a transport."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence

from torch import Tensor

Parts = Sequence[Tensor]
Weights = Mapping[str, Tensor]
Experts = Callable[[Tensor, Tensor, Weights], Tensor]
"""From rows, ends and weights to a row for each row."""


class Transport(ABC):
    """One batch's way to the experts and back. All ranks call its methods in the same order.

    A rank's rows come in one or two parts: those of its own experts, and then those of its copies.
    The methods have no gradient. Each transport's `run` adds that, for any experts.
    """

    ends: Parts
    """For each part."""
    spans_ranks: bool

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

    @abstractmethod
    def fetch(self, weights: Parts) -> Iterable[Parts]:
        """Each part's weights: these, and then the copies. Only reaching those waits for them."""

    @abstractmethod
    def gradient_at_home(self, by_part: Parts) -> Tensor:
        """Of one weight, once its copies are no longer needed. It adds to the first part."""
