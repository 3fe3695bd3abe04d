"""Puts `BalancedExperts` into torchtitan's routed experts; see docs/torchtitan.md.

A token dispatcher never sees the weights, so this replaces the module around it. The parameters
stay torchtitan's, with their names, sharding and initialization.
"""

import inspect
from dataclasses import dataclass, field
from typing import Any

import spmd_types
import torch
import torch_remat
from torch import Tensor
from torchtitan.config.transform.base import ModelConfigTransform, convert_config_type
from torchtitan.config.transform.dist_moe import DistMoeTransform
from torchtitan.config.transform.lora import LoRATransform
from torchtitan.config.transform.token_dispatcher import TokenDispatcherTransform
from torchtitan.distributed.spmd_types import maybe_set_sparse_mesh, spmd_sparse_mesh
from torchtitan.models.common.activation import SwiGLU
from torchtitan.models.common.linear import GroupedLinear
from torchtitan.models.common.moe import RoutedExperts
from torchtitan.models.common.moe.token_dispatcher import (
    AllToAllTokenDispatcher,
    LocalTokenDispatcher,
)

from lplb_ext.parallel.balanced import BalancedExperts
from lplb_ext.parallel.swiglu import swiglu


class BalancedRoutedExperts(RoutedExperts):  # type: ignore[misc]
    """Rows that `padding_mask_T` marks are not sent, and their outputs are zeros."""

    @dataclass(kw_only=True, slots=True)
    class Config(RoutedExperts.Config):  # type: ignore[misc]
        balancing: dict[str, Any] = field(default_factory=dict)
        """Keyword arguments of `BalancedExperts`."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._num_experts, self._options = config.w13.group_size, config.balancing
        self._is_swiglu = (
            type(self.w13) is type(self.w2) is GroupedLinear
            and type(self.activation_fn) is SwiGLU
            and self.output_postprocess is None
        )
        self._layers: dict[object, BalancedExperts] = {}

    @property
    def balanced(self) -> BalancedExperts:
        """The layer for the current mesh, which the model does not know when it is built."""
        with spmd_types.no_typecheck():
            mesh = spmd_sparse_mesh()
            group = None if mesh is None else mesh.get_group("ep")
        if group not in self._layers:
            compute = swiglu if self._is_swiglu else self._run_own_modules
            self._layers[group] = BalancedExperts(
                self._num_experts, compute, group, **self._options
            )
        return self._layers[group]

    def forward(
        self,
        x_TD: Tensor,
        topk_scores_TK: Tensor,
        topk_expert_ids_TK: Tensor,
        num_local_tokens_per_expert_E: Tensor,
        *,
        padding_mask_T: Tensor | None = None,
    ) -> Tensor:
        # As one region that is not recomputed, so that backward repeats no all-to-all.
        run = torch_remat.region(self._run, self.remat_region_name("balanced"), recompute=False)
        y: Tensor = run(x_TD, topk_expert_ids_TK, topk_scores_TK, padding_mask_T)
        torch_remat.recompute_needs_tensor(y)
        return y

    def _run(self, x: Tensor, ids: Tensor, gates: Tensor, is_padding: Tensor | None) -> Tensor:
        if is_padding is not None:
            ids = ids.masked_fill(is_padding[:, None], -1)
        if self._is_swiglu:  # in bfloat16, as torchtitan's own products
            gate_up, down = self.w13.weight.flatten(1, -2), self.w2.weight
            weights = {"gate_up": gate_up.bfloat16(), "down": down.bfloat16()}
            y: Tensor = self.balanced(x.bfloat16(), ids, gates, weights)
            return y.type_as(x)
        weights = {**dict(self.w13.named_parameters("w13")), **dict(self.w2.named_parameters("w2"))}
        y = self.balanced(x, ids, gates, weights)
        return y

    def _run_own_modules(self, rows: Tensor, ends: Tensor, /, **weights: Tensor) -> Tensor:
        def project(name: str, inputs: Tensor) -> Any:
            prefix = f"{name}."
            own = {k.removeprefix(prefix): w for k, w in weights.items() if k.startswith(prefix)}
            return torch.func.functional_call(getattr(self, name), own, (inputs, ends))

        with maybe_set_sparse_mesh():
            activated = self.activation_fn(project("w13", rows.bfloat16()), offsets=ends)
            outputs: Tensor = project("w2", activated).type_as(rows)
            if self.output_postprocess is not None:
                outputs = self.output_postprocess(outputs)
        return outputs


class BalanceTransform(ModelConfigTransform):  # type: ignore[misc]
    """Balances every MoE layer of a model for each batch.

    Args:
        options: Keyword arguments of `BalancedExperts`.
    """

    def __init__(self, **options: Any) -> None:
        inspect.signature(BalancedExperts).bind(1, swiglu, None, **options)
        self.options = options

    @classmethod
    def contribute_relations(cls, relations: Any) -> None:
        relations.add_precedence(before=cls, after=LoRATransform)
        for other in DistMoeTransform, TokenDispatcherTransform:  # they move the tokens themselves
            relations.add_conflict(cls, other)

    def transform(self, model: Any) -> Any:
        found = list(model.traverse(RoutedExperts.Config))
        if not found:
            raise ValueError("the model has no RoutedExperts, so there is nothing to balance")
        for path, config, _, _ in found:  # all of them first, so that an error changes nothing
            _check_is_stock(path, config)
        for _, config, parent, key in found:
            balanced = convert_config_type(config, BalancedRoutedExperts)
            balanced.balancing = dict(self.options)
            if parent is None:
                return balanced
            if isinstance(parent, list):
                parent[key] = balanced
            else:
                setattr(parent, key, balanced)
        return model


def _check_is_stock(path: str, config: Any) -> None:
    if type(config) is not RoutedExperts.Config:
        raise ValueError(
            f"{path} is a {type(config).__qualname__}, whose own forward would be lost. Only "
            "RoutedExperts itself can be balanced"
        )
    dispatcher = type(config.token_dispatcher)
    if dispatcher not in (AllToAllTokenDispatcher.Config, LocalTokenDispatcher.Config):
        raise ValueError(
            f"{path} has a {dispatcher.__qualname__}, but balancing moves the tokens itself, and "
            "does not pad them as quantized experts need. Use the standard dispatcher"
        )
