"""The steps of training, for a whole model with `ExpertParallel` layers.

Each rank has its own batch and a copy of every other parameter, so the model needs no
`DistributedDataParallel`. All ranks must make each call together. `group` is the ranks that train
this model, by default all of the job. They may be several of the layers' groups, which are then
replicas of each other.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from lplb_ext._collectives import Group, all_gather_object, whole_job
from lplb_ext.balance.checks import EMPTY_SLOT
from lplb_ext.balance.load_file import recording_of
from lplb_ext.parallel.agreement import check_alike
from lplb_ext.parallel.owner import optimizer_state
from lplb_ext.parallel.owner.checkpoints import wait_for_all_ranks
from lplb_ext.parallel.owner.drift import SAME_START, fingerprint
from lplb_ext.parallel.owner.gradients import BeforeBackward
from lplb_ext.parallel.owner.layer import ExpertParallel
from lplb_ext.parallel.owner.replicas import NAME_THE_GROUP, replicas_of
from lplb_ext.parallel.owner.weights import SlotWeights
from lplb_ext.placement.rebalance import rebalance_experts

__all__ = [
    "clip_grad_norm_",
    "load_optimizer_state_dict",
    "optimizer_state_dict",
    "rebalance",
    "sync_gradients",
]

_BUCKET_ELEMENTS = 2**24  # of one all-reduce
_COMPARED = "_lplb_compared"  # marks a parameter that has been found equal on all ranks


@torch.no_grad()
def sync_gradients(model: nn.Module, *, average: bool = True, group: Group = None) -> None:
    """Makes every gradient that of the mean of the ranks' losses, or else of their sum.

    Call it after the last backward pass of a step, and before a `GradScaler` unscales. More calls,
    also between backward passes, do no harm.
    """
    (layers, shared), job = _parts(model), group or whole_job()
    replicas = replicas_of([layer._slots for layer in layers], job)
    ranks = 1 if job is None else dist.get_world_size(job)
    if job is not None and ranks > 1:
        _check_same_start(model, layers, job, replicas)
        _sync_shared(shared, layers[0], job, average)
    for layer in layers:
        layer._gradients.sync(replicas, ranks if average else 1)


@torch.no_grad()
def clip_grad_norm_(model: nn.Module, max_norm: float, *, group: Group = None) -> Tensor:
    """As torch's, after `sync_gradients`. Each expert counts once in the 2-norm."""
    (layers, shared), job = _parts(model), group or whole_job()
    ranks = 1 if job is None else dist.get_world_size(job)
    needs_more_than_layers = ranks > 1 and (shared or ranks > layers[0].balancer.num_ranks)
    if needs_more_than_layers and any(layer._gradients.awaits_sync for layer in layers):
        raise RuntimeError("the gradients are this rank's alone: call sync_gradients(model) first")
    norms = [layer.gradient_norm() for layer in layers]
    norms += [
        torch.linalg.vector_norm(g, dtype=torch.promote_types(g.dtype, norms[0].dtype))
        for g in _gradients(shared)
    ]
    total: Tensor = torch.linalg.vector_norm(torch.stack(norms))
    if ranks > layers[0].balancer.num_ranks:  # replicas may have added in different orders
        dist.all_reduce(total, dist.ReduceOp.MAX, group=job)
    for layer in layers:
        layer._gradients.allow_scaling()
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
    group: Group = None,
) -> int:
    """Moves each layer's experts for the load that its balancer has recorded, and clears that.

    The load is summed over the replicas, so all get the same placement. It returns the number of
    slots that changed in one replica. The options are those of `rebalance_experts`.
    """
    layers = _parts(model)[0]
    recordings = [recording_of(layer.balancer) for layer in layers]
    replicas = replicas_of([layer._slots for layer in layers], group or whole_job())
    placements = [layer.balancer.phy2log.to("cpu", copy=True) for layer in layers]
    for layer, recording, phy2log in zip(layers, recordings, placements, strict=True):
        ranks = layer.balancer.num_ranks
        is_placed = (phy2log != EMPTY_SLOT) | (not layer.balancer.fill_empty)
        if len(is_placed.view(ranks, -1).sum(1).unique()) > 1:
            raise ValueError(
                "with fill_empty, rebalance needs equally many empty slots on each rank"
            )
        load = recording.total.clone()
        if replicas is not None:
            dist.all_reduce(load, group=replicas)
        previous = phy2log[is_placed][None]
        sizes = previous.shape[1], num_groups, num_nodes, ranks
        phy2log[is_placed] = rebalance_experts(
            load[None],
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

    def by_expert(slots: SlotWeights, weight: Tensor, key: str, value: Tensor) -> object:
        return slots.by_expert(value) if optimizer_state.is_by_slot(key, value, weight) else value

    wait_for_all_ranks(_parts(model)[0][0]._slots)
    for slots in _trained_by(model, optimizer):
        optimizer_state.follow(slots, optimizer)
    state_dict = optimizer.state_dict()
    state_dict["state"] = {n: optimizer_state.unlabelled(s) for n, s in state_dict["state"].items()}
    return _converted(model, optimizer, state_dict, by_expert)


def load_optimizer_state_dict(
    model: nn.Module, optimizer: Optimizer, state_dict: dict[str, Any]
) -> None:
    """Loads what `optimizer_state_dict` gave."""

    def by_slot(slots: SlotWeights, weight: Tensor, key: str, value: Tensor) -> object:
        return slots.own_rows(f"the optimizer's {key!r}", value) if value.dim() else value

    optimizer.load_state_dict(_converted(model, optimizer, state_dict, by_slot))
    for slots in _trained_by(model, optimizer):
        optimizer_state.mark_as_current(slots, optimizer)


def _trained_by(model: nn.Module, optimizer: Optimizer) -> list[SlotWeights]:
    held = set(map(id, optimizer_state.parameters_of(optimizer)))
    layers = [layer._slots for layer in _parts(model)[0]]
    return [slots for slots in layers if not held.isdisjoint(map(id, slots.trained()))]


def _converted(
    model: nn.Module,
    optimizer: Optimizer,
    state_dict: dict[str, Any],
    convert: Callable[[SlotWeights, Tensor, str, Tensor], object],
) -> dict[str, Any]:
    owners = _slots_by_weight(_parts(model)[0])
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
    experts = _slots_by_weight(layers)
    return layers, [p for p in model.parameters() if p.requires_grad and id(p) not in experts]


def _slots_by_weight(layers: list[ExpertParallel]) -> dict[int, SlotWeights]:
    """By the `id` of each of the layers' weights."""
    return {id(weight): layer._slots for layer in layers for weight in layer.weights.parameters()}


def _check_same_start(
    model: nn.Module, layers: list[ExpertParallel], job: "dist.ProcessGroup", replicas: Group
) -> None:
    """Compares each parameter once. From then on, equal gradients keep it equal."""
    new = {name: p for name, p in model.named_parameters() if _COMPARED not in vars(p)}
    if not new:
        return
    experts = _slots_by_weight(layers)
    shared: dict[str, int] = {}  # alike on all ranks
    own: dict[str, int] = {}  # alike among replicas
    for name, parameter in new.items():
        hashes = own if id(parameter) in experts else shared
        hashes[f"a hash of {name}"] = fingerprint(parameter)
    device = layers[0]._slots.device
    # Every rank learns of a difference between any two replicas, so that all raise.
    by_rank = all_gather_object((shared, all_gather_object(own, replicas, device)), job, device)
    try:
        check_alike([of_shared for of_shared, _ in by_rank])
        for _, of_replicas in by_rank:
            check_alike(of_replicas)
    except ValueError as error:
        raise ValueError(f"{error}. {SAME_START}. {NAME_THE_GROUP}") from None
    for parameter in new.values():
        vars(parameter)[_COMPARED] = True


def _sync_shared(
    shared: list[nn.Parameter], first: ExpertParallel, job: "dist.ProcessGroup", average: bool
) -> None:
    if first._gradients.of_shared is not None:
        first._gradients.of_shared()
    # A parameter that no rank has used keeps no gradient, as in one process.
    users = first.balancer.phy2log.new_tensor([p.grad is not None for p in shared])
    dist.all_reduce(users, group=job)
    for parameter, used in zip(shared, users.tolist(), strict=True):
        if used and parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
    for bucket in _buckets(_gradients(shared)):
        flat = torch.cat([gradient.flatten() for gradient in bucket])
        dist.all_reduce(flat, group=job)
        if average:
            flat /= dist.get_world_size(job)
        for gradient, summed in zip(bucket, flat.split([g.numel() for g in bucket]), strict=True):
            gradient.copy_(summed.view(gradient.shape))
    # The mean of equal gradients is that gradient. But a sum must be kept by one rank alone.
    if not average and dist.get_rank(job) > 0:
        first._gradients.of_shared = BeforeBackward(shared, partial(_clear_gradients, shared))


def _clear_gradients(parameters: list[nn.Parameter]) -> None:
    for gradient in _gradients(parameters):
        gradient.zero_()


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
