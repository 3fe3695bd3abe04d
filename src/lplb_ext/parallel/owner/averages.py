"""Notices a deep copy that is updated slot by slot after its original has moved.

That is what an exponential moving average of a model does, and it would mix different experts.
"""

import copy
import weakref
from typing import Any

import torch

from lplb_ext._checks import is_capturing
from lplb_ext.parallel.owner.drift import fingerprint
from lplb_ext.parallel.owner.weights import SlotWeights


class Lineage:
    """Of one layer. A deep copy of the layer gets one that the original knows."""

    def __init__(self, slots: SlotWeights) -> None:
        self._slots = slots
        self._copies: weakref.WeakSet[Lineage] = weakref.WeakSet()
        # The weights' fingerprints when the original moved away from this copy's placement.
        self._when_left: dict[tuple[str, torch.dtype], int] | None = None
        self._is_trained = False

    def __deepcopy__(self, memo: dict[int, Any]) -> "Lineage":
        self._copies.add(lineage := Lineage(copy.deepcopy(self._slots, memo)))
        return lineage

    def __reduce__(self) -> tuple[Any, ...]:
        return Lineage, (self._slots,)

    def after_move(self) -> None:
        self._when_left = None
        for other in self._copies:
            if not other._was_written():
                is_left = other._slots.phy2log != self._slots.phy2log
                other._when_left = other._fingerprints() if is_left else None

    def after_load(self) -> None:
        self._when_left = None

    def after_backward(self) -> None:
        """A copy that is trained is no average."""
        self._is_trained = True

    def check(self) -> None:
        if self._was_written():
            raise RuntimeError(
                "this copy of an ExpertParallel was written to after its original had moved, so "
                "its slots may mix different experts. Move an average together with its original: "
                "copy.move(original.balancer.phy2log) after each move"
            )

    def _was_written(self) -> bool:
        before = self._when_left
        if self._is_trained or before is None or is_capturing(self._slots.device):
            return False
        return any(before.get(key, now) != now for key, now in self._fingerprints().items())

    def _fingerprints(self) -> dict[tuple[str, torch.dtype], int]:
        """By dtype, since a conversion is no write. A write to `.data` would escape a version."""
        weights = self._slots.named().items()
        return {(name, w.dtype): fingerprint(w) for name, w in weights if not w.is_meta}
