"""Loads the compiled kernels, and defines ops for them."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import torch

_Fake = TypeVar("_Fake", bound=Callable[..., object])

torch.ops.load_library(str(Path(__file__).with_name("_ops.abi3.so")))
library = torch.library.Library("lplb", "DEF")


def op_without_gradient(schema: str) -> Callable[[_Fake], _Fake]:
    """Defines an op whose kernels are compiled. Decorates its fake implementation.

    The schema stands here because the stable C++ ABI cannot set tags.
    """

    def define(fake: _Fake) -> _Fake:
        name = library.define(schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout))
        # Any other Autograd kernel would put Python into every call.
        library.impl(name, torch.library.fallthrough_kernel, "Autograd")
        torch.library.register_fake(f"lplb::{name}", fake, lib=library)
        return fake

    return define


def check_same_device(op: str, **tensors: torch.Tensor | None) -> None:
    """For fakes: one meta tensor sends a call there, and a real result would be left unwritten."""
    (first_name, first), *others = ((name, t) for name, t in tensors.items() if t is not None)
    for name, tensor in others:
        if tensor.device != first.device:
            raise RuntimeError(
                f"{op}: {name} is on {tensor.device}, but needs to be on {first.device}, "
                f"like {first_name}"
            )
