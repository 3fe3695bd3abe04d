"""The built-in gated experts, and the layer's fused form of them.

    projected = rows @ gate_up.T                 (rows, 2 * inner)
    activated = silu(left) * right * gate        (rows, inner), from the halves of `projected`
    y = each token's sum of activated @ down.T

The router's weight, `gate`, goes in before the second product. So backward needs neither that
product's result nor `activated`. It keeps x and `projected`, and scatters x once more.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

import lplb_ext.parallel.ops  # noqa: F401 (it defines the ops)
from lplb_ext._library import Context
from lplb_ext.parallel.products import linear, weight_gradient
from lplb_ext.parallel.transport.base import Parts, Transport, Weights

_DTYPES = torch.bfloat16, torch.float16, torch.float32, torch.float64
_activate = torch.ops.lplb._activate_rows.default
_activate_backward = torch.ops.lplb._activate_rows_backward.default


def swiglu(x: Tensor, ends: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    """A `compute` for gated experts: `(silu(x @ gate.T) * (x @ up.T)) @ down.T` for each slot.

    A layer that is given this very function runs a fused form of it, which is faster and keeps
    less memory for backward.

    Args:
        x: (rows, hidden), grouped by slot. The results of rows past `ends[-1]` are undefined.
        ends: (slots,) int32, where each slot's rows end.
        gate_up: (slots, 2 * inner, hidden): the rows of `gate`, and then those of `up`.
        down: (slots, hidden, inner).
    """
    x, weights = checked_operands(x, {"gate_up": gate_up, "down": down})
    if ends.shape != gate_up.shape[:1] or ends.dtype != torch.int32:
        raise ValueError(
            f"ends is {ends.dtype} of shape {tuple(ends.shape)}, but needs to be torch.int32 of "
            f"shape ({len(gate_up)},)"
        )
    left, right = linear(x, weights["gate_up"], ends).chunk(2, dim=1)
    return linear(torch.nn.functional.silu(left) * right, weights["down"], ends)


@dataclass(frozen=True)
class RenamedSwiGLU:
    """`swiglu` for a framework's own names of the two weights. A layer fuses this too."""

    gate_up: str
    down: str
    transposed: bool = False  # whether they are (experts, inputs, outputs)

    def __call__(self, x: Tensor, ends: Tensor, **weights: Tensor) -> Tensor:
        return swiglu(x, ends, **self.renamed(weights))

    def renamed(self, weights: Weights) -> Weights:
        gate_up, down = weights[self.gate_up], weights[self.down]
        if self.transposed:
            gate_up, down = gate_up.mT, down.mT
        return {"gate_up": gate_up, "down": down}


def is_swiglu(compute: object) -> bool:
    return compute is swiglu or isinstance(compute, RenamedSwiGLU)


def checked_operands(x: Tensor, weights: Weights) -> tuple[Tensor, Weights]:
    """Under autocast they are converted, as those of a linear layer are."""
    if len(weights) != 2 or "gate_up" not in weights or "down" not in weights:
        raise ValueError(f"the weights are {list(weights)}, but swiglu needs gate_up and down")
    gate_up, down = weights["gate_up"], weights["down"]
    if (
        x.dim() != 2
        or down.dim() != 3
        or gate_up.shape != (down.shape[0], 2 * down.shape[2], x.shape[1])
    ):
        raise ValueError(
            f"x, gate_up and down have shapes {tuple(x.shape)}, {tuple(gate_up.shape)} and "
            f"{tuple(down.shape)}, but need (rows, hidden), (experts, 2 * inner, hidden) and "
            "(experts, hidden, inner)"
        )
    device = "cuda" if x.is_cuda else "cpu"
    if torch.is_autocast_enabled(device) and x.dtype != torch.float64:
        x, gate_up, down = (t.to(torch.get_autocast_dtype(device)) for t in (x, gate_up, down))
    if not x.dtype == gate_up.dtype == down.dtype or x.dtype not in _DTYPES:
        raise ValueError(
            f"x, gate_up and down are {x.dtype}, {gate_up.dtype} and {down.dtype}, but need to be "
            "all bfloat16, float16, float32 or float64"
        )
    return x, {"gate_up": gate_up, "down": down}


def run_fused(transport: Transport, x: Tensor, gates: Tensor, weights: Weights) -> Tensor:
    """The layer's output, for operands from `checked_operands`."""
    operands = transport, x, gates, weights["gate_up"], weights["down"]
    if not torch.is_grad_enabled():
        return _forward(*operands)[0]
    y: Tensor = _Fused.apply(*operands)  # type: ignore[no-untyped-call]
    return y


def _forward(
    transport: Transport, x: Tensor, gates: Tensor, gate_up: Tensor, down: Tensor
) -> tuple[Tensor, Parts, Parts]:
    """y, and each part's gates and `projected`."""
    ends = transport.ends
    rows, gates_by_row = transport.scatter_with_gates(x, gates)
    projected = list(map(linear, rows, transport.weights_by_part(gate_up), ends))
    del rows  # before the outputs are made, which are as large
    activated = map(_activate, projected, gates_by_row, ends)
    outputs = list(map(linear, activated, transport.weights_by_part(down), ends))
    return transport.combine(outputs), gates_by_row, projected


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Context, transport: Transport, x: Tensor, gates: Tensor, gate_up: Tensor, down: Tensor
    ) -> Tensor:
        y, gates_by_row, projected = _forward(transport, x, gates, gate_up, down)
        ctx.transport = transport
        ctx.save_for_backward(x, gate_up, down, *gates_by_row, *projected)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Context, d_y: Tensor) -> tuple[Tensor | None, ...]:
        transport, ends = ctx.transport, ctx.transport.ends
        x, gate_up, down, *by_part = ctx.saved_tensors
        gates, projected = by_part[: len(ends)], by_part[len(ends) :]
        _, needs_x, needs_gates, needs_gate_up, needs_down = ctx.needs_input_grad
        if transport.copies is not None:  # the other ranks' tokens may need them
            needs_x = needs_gates = True
        d_x = d_gates = d_gate_up = d_down = None

        d_outputs = transport.scatter(d_y)
        d_activated = map(_input_gradient, d_outputs, transport.weights_by_part(down), ends)
        activated, d_projected, d_gates_by_row = zip(
            *map(_activate_backward, d_activated, projected, gates, ends), strict=True
        )
        if needs_down:
            by_part = list(map(weight_gradient, d_outputs, activated, ends))
            d_down = transport.gradient_at_home(by_part)
        del d_outputs, d_activated, activated  # before the next buffer of rows is made
        if needs_gate_up:
            by_part = list(map(weight_gradient, d_projected, transport.scatter(x), ends))
            d_gate_up = transport.gradient_at_home(by_part)
        if needs_x:
            d_rows = map(_input_gradient, d_projected, transport.weights_by_part(gate_up), ends)
            d_x = transport.combine(list(d_rows))
        if needs_gates:
            d_gates = transport.gather_gates(d_gates_by_row)
        return None, d_x, d_gates, d_gate_up, d_down


def _input_gradient(d_product: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    return linear(d_product, weight.mT, ends)
