"""The gradients of weights by slot.

After backward each copy of an expert holds a part of its gradient. A sync gives each the whole.
Before backward adds to that, it is turned into parts again. So syncs and backward passes may come
in any order.
"""

import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lplb_ext._collectives import Group
from lplb_ext.parallel.owner.drift import check_copies
from lplb_ext.parallel.owner.tensor_subclass import ObservedTensor
from lplb_ext.parallel.owner.weights import SlotWeights
from lplb_ext.parallel.transfers import backwards, holders_of, to_first_copies


class BeforeBackward:
    """Runs an action once: just before backward adds to one of the gradients, or when called."""

    def __init__(self, parameters: Iterable[Tensor], action: Callable[[], None]) -> None:
        self._action: Callable[[], None] | None = action
        this = weakref.ref(self)  # or the parameters would keep themselves alive

        def hook(gradient: Tensor) -> None:
            if (alive := this()) is not None:
                alive()

        self._hooks = [parameter.register_hook(hook) for parameter in parameters]

    @property
    def is_waiting(self) -> bool:
        return self._action is not None

    def __call__(self) -> None:
        action, self._action = self._action, None
        if action is not None:
            for hook in self._hooks:
                hook.remove()
            with torch.no_grad():
                action()


class WholeGradient(ObservedTensor):
    """A gradient between its sync and the step. It refuses torch's clipping by norm.

    That takes the norm of this rank's slots, which misses experts and counts copies twice.
    """

    _norm_was_taken = False

    @classmethod
    def __torch_function__(
        cls,
        function: Any,
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Any = None,
    ) -> Any:
        first = args[0] if args else None
        given = [t for t in (first if isinstance(first, list) else [first]) if isinstance(t, cls)]
        if function in (torch.linalg.vector_norm, torch._foreach_norm):
            for gradient in given:
                gradient._norm_was_taken = True
        elif (
            function in (Tensor.mul_, torch._foreach_mul_)
            and isinstance(args[-1], Tensor)  # a factor that was computed, and no plain number
            and any(gradient._norm_was_taken for gradient in given)
        ):
            raise RuntimeError(
                "torch's clip_grad_norm_ sees only this rank's slots of an ExpertParallel. Call "
                "lplb_ext.training.clip_grad_norm_(model, max_norm) instead"
            )
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **(kwargs or {}))


class Gradients:
    """Of one layer. All ranks call `sync` and `norm` together."""

    def __init__(self, slots: SlotWeights, syncs: int = 0) -> None:
        self.slots = slots
        self.awaits_sync = False
        """Whether a backward pass has gone through the layer since the last sync."""
        self.of_shared: BeforeBackward | None = None
        """Where `training.sync_gradients` keeps the same state for the model's other parameters."""
        self._syncs = syncs
        self._to_parts: BeforeBackward | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Gradients, (self.slots, self._syncs)  # a copy of a parameter has no gradient

    @property
    def are_whole(self) -> bool:
        return self._to_parts is not None and self._to_parts.is_waiting

    @property
    def are_whole_and_present(self) -> bool:
        """`zero_grad` may have dropped some since the sync."""
        return self.are_whole and len(self.present()) == len(self.slots.trained())

    def present(self) -> list[Tensor]:
        return _gradients_of(self.slots)

    def to_parts(self) -> None:
        if self._to_parts is not None:
            self._to_parts()

    @torch.no_grad()
    def sync(self, replicas: Group = None, divisor: int = 1) -> None:
        """Sums over each expert's copies, and over `replicas`, which hold the same slots."""
        self.to_parts()
        slots, ranks = self.slots, self.slots.ranks
        self._syncs += 1
        if self._syncs.bit_count() == 1:  # ever more rarely, since the host waits for it
            check_copies(slots)
        transfers = to_first_copies(slots.phy2log)
        for weight in slots.trained():
            if weight.grad is None:  # an optimizer would skip it, on this rank alone
                weight.grad = torch.zeros_like(weight)
            ranks.add(transfers, ranks.send(transfers, weight.grad), weight.grad)
            if replicas is not None:
                dist.all_reduce(weight.grad, group=replicas)
            ranks.overwrite(backwards(transfers), weight.grad)
            for row in ranks.empty_rows(slots.phy2log):
                weight.grad[row] = 0
            if divisor > 1:
                weight.grad /= divisor
        if ranks.group is not None:
            _share_overflow(self.present(), ranks.group)
        is_first_replica = replicas is None or dist.get_rank(replicas) == 0
        undo = partial(_keep_one_part, slots, divisor if is_first_replica else 0)
        self._to_parts, self.awaits_sync = BeforeBackward(slots.trained(), undo), False
        if not slots.is_plain:
            for gradient in self.present():
                gradient.__class__ = WholeGradient

    def allow_scaling(self) -> None:
        _make_plain(self.present())

    @torch.no_grad()
    def norm(self) -> Tensor:
        """Of whole gradients, over all ranks. Each expert counts once."""
        ranks, holders = self.slots.ranks, holders_of(self.slots.phy2log).values()
        firsts = [slots[0] % ranks.per_rank for slots in holders if ranks.holds(slots[0])]
        is_double = any(weight.dtype == torch.float64 for weight in self.slots.named().values())
        dtype = torch.float64 if is_double else torch.float32
        squares = torch.zeros((), dtype=dtype, device=self.slots.device)
        for gradient in self.present():
            by_slot = gradient.reshape(len(gradient), -1)
            squares += torch.linalg.vector_norm(by_slot, dim=1, dtype=dtype)[firsts].square().sum()
        if ranks.group is not None:
            dist.all_reduce(squares, group=ranks.group)
        return squares.sqrt()


def _gradients_of(slots: SlotWeights) -> list[Tensor]:
    return [weight.grad for weight in slots.trained() if weight.grad is not None]


def _make_plain(gradients: list[Tensor]) -> None:
    for gradient in gradients:
        if isinstance(gradient, WholeGradient):
            vars(gradient).clear()
            gradient.__class__ = Tensor  # type: ignore[assignment]


def _keep_one_part(slots: SlotWeights, factor: int) -> None:
    """Undoes a sync: the first copy's part is the whole sum, and every other part is zero."""
    _make_plain(gradients := _gradients_of(slots))
    later_copies = slots.ranks.leaving(to_first_copies(slots.phy2log))
    for gradient in gradients:
        if factor == 0:
            gradient.zero_()
        elif factor > 1:
            gradient *= factor
        for row in later_copies:
            gradient[row] = 0


def _share_overflow(gradients: list[Tensor], group: "dist.ProcessGroup") -> None:
    """If any rank's gradients are not finite, none are. So every `GradScaler` skips the step."""
    if not gradients:
        return
    largest = torch.stack([torch.linalg.vector_norm(g, torch.inf).float() for g in gradients])
    overflows = (~largest.isfinite()).sum()
    dist.all_reduce(overflows, group=group)
    first_of_each_slot = gradients[0].as_strided(gradients[0].shape[:1], gradients[0].stride()[:1])
    first_of_each_slot.masked_fill_(overflows > 0, torch.inf)
