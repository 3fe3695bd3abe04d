"""The parts of an optimizer's state that belong to slots."""

from collections.abc import Sequence

from torch import Tensor
from torch.optim import Optimizer


def tensors_by_slot(optimizer: Optimizer, weights: Sequence[Tensor]) -> list[Tensor]:
    known = {id(weight) for group in optimizer.param_groups for weight in group["params"]}
    if weights and known.isdisjoint(map(id, weights)):
        raise ValueError("optimizer holds none of this layer's weights, but needs to")
    return [
        value
        for weight in weights
        for key, value in sorted(optimizer.state.get(weight, {}).items())
        if is_by_slot(key, value, weight)
    ]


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
