"""The steps of training, for a whole model with `ExpertParallel` layers.

Each rank has its own batch and a copy of every other parameter, so the model needs no
`DistributedDataParallel`. All ranks must make each call together.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from lplb_ext.balance.checks import EMPTY_SLOT
from lplb_ext.balance.load_file import recording_of
from lplb_ext.parallel.layer import ExpertParallel
from lplb_ext.parallel.optimizer_state import is_by_slot
from lplb_ext.placement.rebalance import rebalance_experts

__all__ = [
    "clip_grad_norm_",
    "load_optimizer_state_dict",
    "optimizer_state_dict",
    "rebalance",
    "sync_gradients",
]

_BUCKET_ELEMENTS = 2**24  # of one all-reduce


@torch.no_grad()
def sync_gradients(model: nn.Module, *, average: bool = True) -> None:
    """Makes every gradient that of the mean of the ranks' losses, or else of their sum.

    Call it once a step, after the last backward pass.
    """
    layers, shared = _parts(model)
    for layer in layers:
        layer.sync_gradients()
    if (group := layers[0].balancer.exchange_group) is None:
        return
    # A parameter that no rank has used keeps no gradient, as in one process.
    users = layers[0].balancer.phy2log.new_tensor([p.grad is not None for p in shared])
    dist.all_reduce(users, group=group)
    for parameter, used in zip(shared, users.tolist(), strict=True):
        if used and parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
    for bucket in _buckets(_gradients(shared)):
        flat = torch.cat([gradient.flatten() for gradient in bucket])
        dist.all_reduce(flat, group=group)
        for gradient, summed in zip(bucket, flat.split([g.numel() for g in bucket]), strict=True):
            gradient.copy_(summed.view(gradient.shape))
    for gradient in _gradients(list(model.parameters())) if average else []:
        gradient /= dist.get_world_size(group)


@torch.no_grad()
def clip_grad_norm_(model: nn.Module, max_norm: float) -> Tensor:
    """As torch's, after `sync_gradients`. Each expert counts once in the 2-norm."""
    layers, shared = _parts(model)
    norms = [layer.gradient_norm() for layer in layers]
    norms += [
        torch.linalg.vector_norm(g, dtype=torch.promote_types(g.dtype, norms[0].dtype))
        for g in _gradients(shared)
    ]
    total: Tensor = torch.linalg.vector_norm(torch.stack(norms))
    nn.utils.clip_grads_with_norm_(model.parameters(), max_norm, total)
    return total


def rebalance(
    model: nn.Module,
    optimizer: Optimizer | None = None,
    *,
    max_moves: int | None = None,
    num_groups: int | None = None,
    num_nodes: int = 1,
    max_crossing: int = 0,
) -> int:
    """Moves each layer's experts for the load that its balancer has recorded, and clears that.

    It returns the number of slots that changed. The options are those of `rebalance_experts`.
    """
    layers = _parts(model)[0]
    recordings = [recording_of(layer.balancer) for layer in layers]
    placements = [layer.balancer.phy2log.to("cpu", copy=True) for layer in layers]
    for layer, recording, phy2log in zip(layers, recordings, placements, strict=True):
        ranks = layer.balancer.num_ranks
        is_placed = (phy2log != EMPTY_SLOT) | (not layer.balancer.fill_empty)
        if len(is_placed.view(ranks, -1).sum(1).unique()) > 1:
            raise ValueError(
                "with fill_empty, rebalance needs equally many empty slots on each rank"
            )
        previous = phy2log[is_placed][None]
        sizes = previous.shape[1], num_groups, num_nodes, ranks
        phy2log[is_placed] = rebalance_experts(
            recording.total[None],
            *sizes,
            previous=previous,
            max_moves=max_moves,
            max_crossing=max_crossing,
        )[0][0]
    moves = sum(layer.move(new, optimizer) for layer, new in zip(layers, placements, strict=True))
    for recording in recordings:
        recording.clear()
    return moves


def optimizer_state_dict(model: nn.Module, optimizer: Optimizer) -> dict[str, Any]:
    """`optimizer.state_dict()` by expert, so that it fits any placement and number of ranks."""

    def by_expert(layer: ExpertParallel, weight: Tensor, key: str, value: Tensor) -> object:
        return layer._by_expert(value) if is_by_slot(key, value, weight) else value

    return _converted(model, optimizer, optimizer.state_dict(), by_expert)


def load_optimizer_state_dict(
    model: nn.Module, optimizer: Optimizer, state_dict: dict[str, Any]
) -> None:
    """Loads what `optimizer_state_dict` gave."""

    def by_slot(layer: ExpertParallel, weight: Tensor, key: str, value: Tensor) -> object:
        return layer._own_rows(f"the optimizer's {key!r}", value) if value.dim() else value

    optimizer.load_state_dict(_converted(model, optimizer, state_dict, by_slot))


def _converted(
    model: nn.Module,
    optimizer: Optimizer,
    state_dict: dict[str, Any],
    convert: Callable[[ExpertParallel, Tensor, str, Tensor], object],
) -> dict[str, Any]:
    owners = {id(w): layer for layer in _parts(model)[0] for w in layer.weights.parameters()}
    weights, numbers = (
        [entry for group in groups for entry in group["params"]]
        for groups in (optimizer.param_groups, state_dict["param_groups"])
    )
    if len(weights) != len(numbers):
        raise ValueError(f"state_dict has {len(numbers)} parameters, but optimizer {len(weights)}")
    state = dict(state_dict["state"])
    for weight, number in zip(weights, numbers, strict=True):
        if id(weight) in owners and number in state:
            state[number] = {
                key: convert(owners[id(weight)], weight, key, value)
                if isinstance(value, Tensor)
                else value
                for key, value in state[number].items()
            }
    return {**state_dict, "state": state}


def _parts(model: nn.Module) -> tuple[list[ExpertParallel], list[nn.Parameter]]:
    """The layers, and the trained parameters that are not their experts' weights."""
    layers = [module for module in model.modules() if isinstance(module, ExpertParallel)]
    if not layers:
        raise ValueError("the model has no ExpertParallel layer, but needs one")
    if len({layer.balancer.exchange_group for layer in layers}) > 1:
        raise ValueError("the model's layers have different groups, but need the same")
    experts = {id(weight) for layer in layers for weight in layer.weights.parameters()}
    return layers, [p for p in model.parameters() if p.requires_grad and id(p) not in experts]


def _gradients(parameters: list[nn.Parameter]) -> list[Tensor]:
    return [parameter.grad for parameter in parameters if parameter.grad is not None]


def _buckets(gradients: list[Tensor]) -> Iterator[list[Tensor]]:
    bucket: list[Tensor] = []
    size = 0
    for gradient in gradients:
        if bucket and (size >= _BUCKET_ELEMENTS or gradient.dtype != bucket[0].dtype):
            yield bucket
            bucket, size = [], 0
        bucket.append(gradient)
        size += gradient.numel()
    if bucket:
        yield bucket
