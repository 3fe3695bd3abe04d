"""A whole expert-parallel layer around a balancer."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._compile import _disable_dynamo  # the public one imports dynamo at once
from torch.optim import Optimizer

from lplb_ext._checks import check_int
from lplb_ext.balance.balancer import Balancer, NumValid
from lplb_ext.balance.checks import EMPTY_SLOT
from lplb_ext.parallel.optimizer_state import tensors_by_slot
from lplb_ext.parallel.slots import Ranks, backwards, holders_of, to_first_copies
from lplb_ext.parallel.traffic import Combine, Dispatch, Traffic

_PLACEMENT = "balancer.phy2log"


class ExpertParallel(nn.Module):
    """Routes, sends each pick to its slot, runs the experts, and adds up their weighted outputs.

    All ranks must make each call together, also those with no tokens. So too `state_dict`, which
    holds the weights by expert and no placement.

    Args:
        weights: Tensors or arrays of (experts, ...), which may be memory-mapped. The rows for this
            rank's slots become parameters of the same names in `self.weights`, on the balancer's
            device.
        compute: `compute(x, ends, **weights)` gives a row for each row of `x`. Those are sorted by
            slot, and `ends` is where each slot's rows end, as int32. It is called once more for the
            copies that `fill_empty` fetches, with their weights alone.
        balancer: This layer's own, with an `exchange_group` unless there is one rank.
    """

    def __init__(
        self, weights: Mapping[str, Tensor], compute: Callable[..., Tensor], balancer: Balancer
    ) -> None:
        super().__init__()
        if balancer.exchange_group is None and balancer.num_ranks > 1:
            raise ValueError(
                f"balancer has {balancer.num_ranks} ranks, so it needs an exchange_group"
            )
        if not weights:
            raise ValueError("weights is empty, but needs a tensor of (experts, ...)")
        self.compute, self.balancer = compute, balancer
        self._phy2log: list[int] = balancer.phy2log.tolist()  # that the weights follow
        self.weights = nn.Module()
        for name, given in weights.items():
            own = self._own_rows(f"weights[{name!r}]", given).to(balancer.phy2log.device)
            is_frozen = isinstance(given, nn.Parameter) and not given.requires_grad
            is_trained = own.is_floating_point() and not is_frozen
            self.weights.register_parameter(name, nn.Parameter(own, is_trained))
        self._is_synced = False  # whether each copy holds the whole gradient, or only its part
        self._versions_at_backward: list[int] | None = None

    @_disable_dynamo  # the sizes of each batch are read on the host
    def forward(
        self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor, num_valid: NumValid = None
    ) -> Tensor:
        """(tokens, hidden), (tokens, k) and (tokens, k) to (tokens, the width of `compute`).

        Rows past `num_valid`, and ids that name no routed expert, add nothing.
        """
        _check_batch(x, topk_ids, topk_weights)
        self._warn_if_copies_drifted()
        traffic = Traffic(self.balancer.route(topk_ids, num_valid), self._ranks, self._phy2log)
        weights = dict(self.weights.named_parameters())
        inputs, *fetched = Dispatch.apply(traffic, topk_ids.shape[1], x, *weights.values())  # type: ignore[no-untyped-call]
        if traffic.fetched_picks:
            at_home, away = inputs.split([sum(traffic.home_picks), sum(traffic.fetched_picks)])
            copies = dict(zip(weights, fetched, strict=True))
            parts = (at_home, traffic.home_picks, weights), (away, traffic.fetched_picks, copies)
            outputs = torch.cat([self._run_experts(*part) for part in parts])
        else:
            outputs = self._run_experts(inputs, traffic.home_picks, weights)
        by_pick: Tensor = Combine.apply(traffic, outputs, inputs)  # type: ignore[no-untyped-call]
        if by_pick.requires_grad:
            by_pick.register_hook(lambda _: self._before_backward())
        gates = topk_weights.where(traffic.is_routed.view(topk_ids.shape), 0)
        by_token = by_pick.view(*topk_ids.shape, by_pick.shape[1])
        return (by_token * gates[..., None]).sum(1).to(by_pick.dtype)

    @torch.no_grad()
    def sync_gradients(self) -> None:
        """Gives each copy the sum of the gradients of its expert's copies, with the same bits.

        Call it before the optimizer's step. More calls, also between backward passes, do no harm.
        """
        self._keep_one_gradient()
        ranks, trips = self._ranks, to_first_copies(self._phy2log)
        for weight in self._trained():
            if weight.grad is None:  # an optimizer would skip it, on this rank alone
                weight.grad = torch.zeros_like(weight)
            ranks.add(trips, ranks.send(trips, weight.grad), weight.grad)
            ranks.overwrite(backwards(trips), weight.grad)
        self._is_synced, self._versions_at_backward = True, None

    @torch.no_grad()
    def gradient_norm(self) -> Tensor:
        """The 2-norm over all ranks, in which each expert counts once. It syncs if need be."""
        if not self._is_synced:
            self.sync_gradients()
        ranks, holders = self._ranks, holders_of(self._phy2log).values()
        firsts = [slots[0] % ranks.per_rank for slots in holders if ranks.holds(slots[0])]
        weights = list(self.weights.parameters())
        dtype = torch.float64 if any(w.dtype == torch.float64 for w in weights) else torch.float32
        squares = weights[0].new_zeros((), dtype=dtype)
        for gradient in (weight.grad for weight in weights if weight.grad is not None):
            norms = torch.linalg.vector_norm(
                gradient.reshape(len(gradient), -1), dim=1, dtype=dtype
            )
            squares += norms[firsts].square().sum()
        if ranks.group is not None:
            dist.all_reduce(squares, group=ranks.group)
        return squares.sqrt()

    @torch.no_grad()
    def move(self, phy2log: Tensor | Sequence[int], optimizer: Optimizer | None = None) -> int:
        """Takes a new placement, and returns the number of slots that changed, over all ranks.

        Those get their weights, gradients and optimizer state in place. If any rank refuses the
        placement, or gives another one, all raise `ValueError` and nothing changes.
        """
        new, states, must_sync = self._agree_on_move(phy2log, optimizer)
        ranks, old = self._ranks, self._phy2log
        if must_sync:
            self.sync_gradients()  # or the part of a copy that is dropped would be lost
        gradients = [weight.grad for weight in self._trained() if weight.grad is not None]
        trips = ranks.trips(old, new)
        emptied = [row for row, expert in enumerate(ranks.of(new)) if expert == EMPTY_SLOT]
        for tensor in *self.weights.parameters(), *gradients, *states:
            ranks.overwrite(trips, tensor)
            for row in emptied:
                tensor[row] = 0
        self.balancer.update(new)
        self._phy2log, self._versions_at_backward = new, None
        return sum(before != after for before, after in zip(old, new, strict=True))

    def gather_weights(self, rank: int | None = None) -> dict[str, Tensor]:
        """The weights as (experts, ...) on the CPU. With `rank`, the other ranks get nothing."""
        if rank is not None:
            check_int("rank", rank, 0, self.balancer.num_ranks - 1)
        found = {n: self._by_expert(w, rank) for n, w in self.weights.named_parameters()}
        return {name: weight for name, weight in found.items() if weight is not None}

    def state_dict(self, *args: Any, **kwargs: Any) -> dict[str, Any]:  # type: ignore[override]  # noqa: ANN401
        state: dict[str, Any] = super().state_dict(*args, **kwargs)
        prefix = kwargs.get("prefix", "")
        del state[prefix + _PLACEMENT]
        state.update({f"{prefix}weights.{n}": w for n, w in self.gather_weights().items()})
        return state

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:  # noqa: ANN401
        for name, weight in self.weights.named_parameters():
            if (key := f"{prefix}weights.{name}") in state_dict:
                state_dict[key] = self._own_rows(key, state_dict[key]).to(weight.device)
        state_dict[prefix + _PLACEMENT] = self.balancer.phy2log.new_tensor(self._phy2log)
        self._versions_at_backward = None
        super()._load_from_state_dict(state_dict, prefix, *args)

    @property
    def _ranks(self) -> Ranks:
        balancer = self.balancer
        count, per_rank = balancer.num_ranks, balancer.num_slots // balancer.num_ranks
        per_node = per_rank * (balancer.ranks_per_node or count)
        return Ranks(balancer.exchange_group, balancer.rank, count, per_rank, per_node)

    def _trained(self) -> list[nn.Parameter]:
        return [weight for weight in self.weights.parameters() if weight.requires_grad]

    @torch.no_grad()
    def _own_rows(self, name: str, by_expert: Tensor) -> Tensor:
        """Reads no other row. An empty slot holds zeros."""
        shape, experts = tuple(by_expert.shape), self.balancer.num_experts
        if shape[:1] != (experts,):
            raise ValueError(f"{name} has shape {shape}, but needs ({experts}, ...): by expert")
        held = list(self._ranks.of(self._phy2log))
        rows = torch.as_tensor(by_expert[held]).contiguous()
        for row in (row for row, expert in enumerate(held) if expert == EMPTY_SLOT):
            rows[row] = 0
        return rows

    def _by_expert(self, by_slot: Tensor, rank: int | None = None) -> Tensor | None:
        return self._ranks.gather(self._phy2log, by_slot.detach(), rank)

    def _run_experts(self, x: Tensor, picks: list[int], weights: Mapping[str, Tensor]) -> Tensor:
        rows = len(x)
        if not rows:  # many kernels cannot take none, and the other ranks need the width
            x, picks = x.new_ones(1, x.shape[1]), [1, *picks[1:]]
        ends = x.new_tensor(list(accumulate(picks)), dtype=torch.int32)
        outputs = self.compute(x, ends, **weights)
        if outputs.dim() != 2 or len(outputs) != len(x):
            raise ValueError(
                f"compute gave shape {tuple(outputs.shape)}, but needs ({len(x)}, width)"
            )
        return outputs if rows else outputs[:0].detach()

    def _before_backward(self) -> None:
        self._keep_one_gradient()
        self._versions_at_backward = [weight._version for weight in self._trained()]

    @torch.no_grad()
    def _keep_one_gradient(self) -> None:
        """Makes the gradients of an expert's copies add up to its own again."""
        if self._is_synced:
            rows = self._ranks.leaving(to_first_copies(self._phy2log))
            for gradient in (weight.grad for weight in self._trained() if weight.grad is not None):
                gradient[rows] = 0
        self._is_synced = False

    def _warn_if_copies_drifted(self) -> None:
        versions = self._versions_at_backward
        if versions not in (None, [w._version for w in self._trained()]) and to_first_copies(
            self._phy2log
        ):
            warnings.warn(
                "The experts' weights changed after a backward pass with no sync_gradients(), so "
                "the copies of an expert may now differ.",
                stacklevel=1,
            )

    def _agree_on_move(
        self, phy2log: Tensor | Sequence[int], optimizer: Optimizer | None
    ) -> tuple[list[int], list[Tensor], bool]:
        """The placement, the optimizer's tensors, and whether the gradients must be synced."""
        refusal, placement, states = None, [], []
        try:
            placement = self.balancer._checked(phy2log).tolist()
            states = [] if optimizer is None else tensors_by_slot(optimizer, self._trained())
        except (ValueError, TypeError, RuntimeError) as error:
            refusal = str(error)
        common = {
            "phy2log": placement,
            "the optimizer's state": [(t.shape, t.dtype) for t in states],
        }
        has = [weight.grad is not None for weight in self._trained()]
        gradients = "none" if not any(has) else "whole" if all(has) and self._is_synced else "parts"
        everyone = self._ranks.opinions((refusal, common, gradients))
        for rank, (refusal, theirs, _) in enumerate(everyone):
            if refusal:
                raise ValueError(f"on rank {rank}, {refusal}")
            for name in (name for name in common if theirs[name] != everyone[0][1][name]):
                raise ValueError(
                    f"{name} differs between ranks 0 and {rank}, but needs to be alike"
                )
        return placement, states, {opinion[2] for opinion in everyone} not in ({"none"}, {"whole"})


def _check_batch(x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> None:
    if x.dim() != 2:
        raise ValueError(f"x has shape {tuple(x.shape)}, but needs (tokens, hidden)")
    if topk_ids.dim() != 2 or len(topk_ids) != len(x):
        raise ValueError(f"topk_ids has shape {tuple(topk_ids.shape)}, but needs ({len(x)}, k)")
    if topk_weights.shape != topk_ids.shape:
        raise ValueError(
            f"topk_weights has shape {tuple(topk_weights.shape)}, but needs that of topk_ids, "
            f"{tuple(topk_ids.shape)}"
        )
