"""A model's modules of experts: finding them, and running their code on a layer's rows."""

import functools
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from lplb_ext.integrations.hooks import require
from lplb_ext.parallel.swiglu import RenamedSwiGLU

CHILD = "balanced"  # the name of the layer in a module of experts
_STYLE, _WEIGHT_STYLE = "ep_dispatch_experts", "grouped_gemm"
_GATE_UP, _DOWN = "gate_up_proj", "down_proj"


def expert_modules(model: Any) -> dict[nn.Module, dict[str, Tensor]]:
    """Those that the model's `ep_plan` names, in order, each with its weights of (experts, ...)."""
    require("transformers.distributed.expert_parallel", "transformers")
    if not hasattr(model, "ep_plan"):
        raise TypeError(f"model is a {type(model).__name__}, but needs to be a PreTrainedModel")
    plan = model._expand_parallel_plan(model.ep_plan)
    found = {
        module: {
            name: weight
            for name, weight in module.named_parameters()
            if plan.get(f"{path}.{name}") == _WEIGHT_STYLE
        }
        for path, module in model.named_modules()
        if plan.get(path) == _STYLE
    }
    if not found:
        raise ValueError(_why_none(model))
    return found


def _why_none(model: nn.Module) -> str:
    name = type(model).__name__
    for module in model.modules():
        if (kind := type(module).__name__).endswith("Experts"):
            if len(inspect.signature(module.forward).parameters) == 1:
                return (
                    f"{name}'s {kind} takes no expert ids: every expert runs on every token, so "
                    "there is no routed load to balance"
                )
            return f"{name} has {kind}, but its ep_plan has no {_STYLE} rule for them"
    return f"{name} has no MoE layer: its ep_plan names no module of experts"


def check_can_travel(module: nn.Module, weights: Mapping[str, Tensor], experts: int) -> None:
    """Raises unless `weights` is all that the module keeps for each expert."""
    kind = type(module).__name__
    if any(name.endswith("_precision_config") for name in vars(module)):
        raise ValueError(
            f"{kind} is quantized to MXFP4, whose kernels keep the weights and scales in a layout "
            "that cannot be split by expert. Load it with Mxfp4Config(dequantize=True)"
        )
    for name, tensor in *module.named_parameters(), *module.named_buffers():
        if name not in weights and tensor.shape[:1] == (experts,):
            raise ValueError(
                f"{kind} keeps {name} for each expert, but the ep_plan does not name it, so it "
                "would stay behind when the expert moves. Experts that are quantized with static "
                "scales are like that; load them dequantized"
            )
    for name, weight in weights.items():
        local = weight.to_local() if hasattr(weight, "to_local") else weight
        if type(local.data) is not Tensor:
            raise ValueError(
                f"{kind}'s {name} is quantized as a {type(local.data).__name__}, which cannot be "
                "sent expert by expert. Load it dequantized"
            )
    if not weights:
        raise ValueError(f"{kind} has none of the parameters that the ep_plan names")


def keyword_of(name: str) -> str:
    """For a weight's path in its module. A parameter's name has no dot."""
    return name.replace(".", "__")


def compute_for(module: Any, weights: Mapping[str, Tensor]) -> Callable[..., Tensor]:
    """It takes the weights under `keyword_of` their names."""
    if _is_swiglu(module, weights):
        return RenamedSwiGLU(_GATE_UP, _DOWN, transposed=module.is_transposed)
    return functools.partial(_run_own_forward, module, list(weights))


def _is_swiglu(module: Any, weights: Mapping[str, Tensor]) -> bool:
    """By the flags that the library's own grouped implementation goes by."""
    moe = require("transformers.integrations.moe", "transformers")
    silu = nn.SiLU, require("transformers.activations", "transformers").SiLUActivation
    kind = type(module)
    return (
        set(weights) == {_GATE_UP, _DOWN}
        and all(w.is_floating_point() and w.element_size() > 1 for w in weights.values())
        and getattr(kind, "_apply_gate", None) is moe._default_apply_gate
        and "_apply_gate" not in vars(module)
        and kind.forward.__code__.co_filename == moe.__file__  # a subclass has not replaced it
        and type(getattr(module, "act_fn", None)) in silu
        and module.has_gate
        and module.is_concatenated
        and not module.has_bias
        and not module.has_post_expert_norm
    )


def _run_own_forward(
    module: nn.Module, names: Collection[str], x: Tensor, ends: Tensor, /, **weights: Tensor
) -> Tensor:
    """Each row is a token that picks its slot alone, with a weight of 1."""
    twin = _with_weights(module, {name: weights[keyword_of(name)] for name in names})
    vars(twin)["num_experts"] = len(ends)
    slots = torch.bucketize(torch.arange(len(x), device=x.device), ends, right=True)
    slots = slots.clamp(max=len(ends) - 1)  # with max_tokens, rows may follow the last end
    outputs: Tensor = type(twin).forward(twin, x, slots[:, None], x.new_ones(len(x), 1))
    return outputs


def _with_weights(module: nn.Module, weights: Mapping[str, Tensor]) -> nn.Module:
    """A shallow copy. It has no parametrization, since `weights` holds the results of those."""
    twin: nn.Module = object.__new__(parametrize.type_before_parametrizations(module))
    vars(twin).update(vars(module), _modules=dict(module._modules))
    for name, weight in weights.items():
        child, _, rest = name.partition(".")
        if rest:
            twin._modules[child] = _with_weights(twin.get_submodule(child), {rest: weight})
        else:
            vars(twin)[name] = weight
    return twin


def run_layer(
    layer: nn.Module, x: Tensor, dtype_of_weights: torch.dtype, *others: object
) -> Tensor:
    """As the library's grouped implementation, it computes in the weights' dtype."""
    if not isinstance(layer.compute, RenamedSwiGLU) or torch.is_autocast_enabled(x.device.type):
        dtype_of_weights = x.dtype
    y: Tensor = layer(x if x.dtype == dtype_of_weights else x.to(dtype_of_weights), *others)
    return y if y.dtype == x.dtype else y.to(x.dtype)
