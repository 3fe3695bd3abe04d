"""Makes an op differentiable to any order, in both modes and under `torch.func`.

`torch.library.register_autograd` drops tangents, and an `autograd.Function` drops those of a nested
forward mode. So each op gets an Autograd kernel that works as those of torch's own ops do: on one
level of the transforms, with the other levels left to the dispatcher.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch._library.utils import fill_defaults
from torch.autograd.forward_ad import _set_fwd_grad_enabled

from lplb_ext._library import Context, library

Rule = Callable[..., Any]
Arguments = tuple[Any, ...]


def register_derivatives(
    name: str, gradient: Rule, tangent: Rule, *, detached_for_backward: Sequence[int] = ()
) -> None:
    """Both rules get a context, the op's arguments and then its results as tuples.

    `gradient` then gets the results' gradients, and gives those of the tensor arguments, which come
    first. `tangent` gets those arguments' tangents, and gives the results'. None stands for zeros.
    `detached_for_backward` are results that `Tensor.backward` does not reach.
    """
    op = getattr(torch.ops.lplb, name).default
    tensors = sum(isinstance(a.type, torch.TensorType) for a in op._schema.arguments)

    def below_autograd(keys: torch.DispatchKeySet, *arguments: object) -> object:
        with torch._C._AutoDispatchBelowAutograd():
            return op.redispatch(keys & torch._C._after_autograd_keyset, *arguments)

    def forward(*given: Any) -> object:  # noqa: ANN401
        with torch.enable_grad(), _set_fwd_grad_enabled(True):  # for the levels below
            return below_autograd(given[-1], *given[:-1])

    def setup_context(ctx: Context, inputs: tuple[Any, ...], output: Any) -> None:  # noqa: ANN401
        kept = *inputs[:tensors], *(output if isinstance(output, tuple) else [output])
        ctx.save_for_backward(*kept)
        ctx.save_for_forward(*kept)
        ctx.set_materialize_grads(False)
        ctx.options = inputs[tensors:-1]

    def backward(ctx: Context, *of_results: Tensor | None) -> tuple[Tensor | None, ...]:
        found = [None] * tensors
        if any(given is not None for given in of_results):
            kept = ctx.saved_tensors
            found = gradient(ctx, (*kept[:tensors], *ctx.options), kept[tensors:], *of_results)
        return *found, *[None] * (len(ctx.options) + 1)

    def jvp(ctx: Context, *tangents: Tensor | None) -> object:
        with _set_fwd_grad_enabled(True):
            kept = [torch._unpack_dual(tensor, 0)[0] for tensor in ctx.saved_tensors]
            return tangent(
                ctx, (*kept[:tensors], *ctx.options), kept[tensors:], *tangents[:tensors]
            )

    methods: list[Rule] = [forward, setup_context, backward, jvp]
    rules = {method.__name__: staticmethod(method) for method in methods}
    function: Any = type(name, (torch.autograd.function._SingleLevelFunction,), rules)

    def kernel(keys: torch.DispatchKeySet, *arguments: Any) -> object:  # noqa: ANN401
        has_tangent = _has_tangent(arguments[:tensors])
        if not (
            has_tangent or (torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments))
        ):
            return below_autograd(keys, *arguments)
        with enable_single_level_autograd_function():
            results = function.apply(*fill_defaults(op._schema, arguments, {})[0], keys)
        if not detached_for_backward or has_tangent or torch._C._are_functorch_transforms_active():
            return results
        return tuple(r.detach() if i in detached_for_backward else r for i, r in enumerate(results))

    library.impl(name, kernel, "Autograd", with_keyset=True)


def _has_tangent(tensors: Sequence[Tensor]) -> bool:
    """Asks each tensor: a compiled graph can enter forward mode without telling Python."""
    return any(torch._unpack_dual(tensor, 0)[1] is not None for tensor in tensors)


def batch_first(
    tensors: Sequence[Tensor], mapped: Sequence[int | None], core_dims: Sequence[int]
) -> list[Tensor]:
    """For `vmap` over an op whose leading dimensions broadcast. The mapped one comes first."""
    moved = [
        t[None] if d is None else t.movedim(d, 0) for t, d in zip(tensors, mapped, strict=False)
    ]
    leading = [tensor.dim() - core for tensor, core in zip(moved, core_dims, strict=True)]
    if min(leading) < 1:
        shapes = ", ".join(str(tuple(tensor.shape[1:])) for tensor in moved)
        raise RuntimeError(f"the shapes inside vmap are {shapes}, but need {core_dims} dimensions")
    return [
        t[(slice(None), *[None] * (max(leading) - n))] for t, n in zip(moved, leading, strict=True)
    ]
