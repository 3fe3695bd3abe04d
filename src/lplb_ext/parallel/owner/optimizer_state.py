"""Keeps an optimizer's state in the slots of its experts.

A layer notes which placement each optimizer's state follows. If the layer has moved since, the
state follows before its next use. The optimizer's own `state_dict` names that placement too, and
puts the rank into each key, so that a distributed checkpoint keeps every rank's state.
"""

import weakref
from functools import partial
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lplb_ext.parallel.owner.weights import SlotWeights

_PLACEMENT_KEY = "lplb_phy2log"
_RANK_MARK = "@rank"


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def is_by_slot(key: str, value: object, weight: Tensor) -> bool:
    """Numbers, such as the step, hold for all of a weight's slots."""
    if not isinstance(value, Tensor) or value.dim() == 0:
        return False
    if len(value) != len(weight) or value.device != weight.device:
        raise ValueError(
            f"the optimizer's {key!r} has shape {tuple(value.shape)} on {value.device}, but needs "
            f"a row for each slot, ({len(weight)}, ...) on {weight.device}"
        )
    return True


def tensors_by_slot(slots: SlotWeights, optimizer: Optimizer) -> list[Tensor]:
    weights = slots.trained()
    if weights and set(map(id, parameters_of(optimizer))).isdisjoint(map(id, weights)):
        raise ValueError("optimizer holds none of this layer's weights, but needs to")
    return [
        value
        for weight in weights
        for key, value in sorted(optimizer.state.get(weight, {}).items())
        if is_by_slot(key, value, weight)
    ]


def follow(slots: SlotWeights, optimizer: Optimizer) -> None:
    """Brings the state to the layer's placement. All ranks call it together."""
    old = _adopt_loaded_state(slots, optimizer) or slots.optimizers.get(optimizer)
    if old is not None and old != slots.phy2log:
        slots.ranks.rearrange(old, slots.phy2log, tensors_by_slot(slots, optimizer))
    mark_as_current(slots, optimizer)


def mark_as_current(slots: SlotWeights, optimizer: Optimizer) -> None:
    if optimizer not in slots.optimizers:
        optimizer.register_state_dict_post_hook(partial(_label_saved_state, weakref.ref(slots)))
    slots.optimizers[optimizer] = slots.phy2log


def unlabelled(state: dict[str, Any]) -> dict[str, Any]:
    """One parameter's state, under the optimizer's own keys."""
    if _PLACEMENT_KEY not in state:
        return state
    return {key.split(_RANK_MARK)[0]: state[key] for key in state if key != _PLACEMENT_KEY}


def _label_saved_state(
    layer: "weakref.ref[SlotWeights]", optimizer: Optimizer, state_dict: dict[str, Any]
) -> None:
    if (slots := layer()) is None:
        return
    own, saved = set(map(id, slots.trained())), state_dict["state"]
    for number, weight in enumerate(parameters_of(optimizer)):
        if id(weight) in own and saved.get(number) and _PLACEMENT_KEY not in saved[number]:
            saved[number] = {
                key + _mark(slots) if _differs_by_rank(value) else key: value
                for key, value in saved[number].items()
            }
            saved[number][_PLACEMENT_KEY] = tuple(slots.optimizers[optimizer])


def _adopt_loaded_state(slots: SlotWeights, optimizer: Optimizer) -> list[int] | None:
    """Removes the labels that `load_state_dict` has brought, and returns their placement."""
    states = [optimizer.state.get(weight, {}) for weight in slots.trained()]
    states = [state for state in states if _PLACEMENT_KEY in state]
    if not states:
        return None
    placement, mark = list(states[0][_PLACEMENT_KEY]), _mark(slots)
    keys = [key for state in states for key, value in state.items() if _differs_by_rank(value)]
    fits = len(placement) == len(slots.phy2log) and all(key.endswith(mark) for key in keys)
    if not all(slots.from_all_ranks(fits)):
        raise RuntimeError(
            "the optimizer has loaded the state of another rank, or of other slots. Save and load "
            "it by expert, with training.optimizer_state_dict and load_optimizer_state_dict"
        )
    for state in states:
        plain = unlabelled(state)
        state.clear()
        state.update(plain)
    return placement


def _mark(slots: SlotWeights) -> str:
    ranks = slots.ranks
    return f"{_RANK_MARK}{ranks.own}of{ranks.size}" if ranks.size > 1 else ""


def _differs_by_rank(value: object) -> bool:
    return isinstance(value, Tensor) and value.dim() > 0
