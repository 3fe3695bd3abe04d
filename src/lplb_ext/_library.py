"""Loads the compiled kernels, and defines ops for them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import torch

Context: TypeAlias = Any  # autograd's, on which an op keeps what it likes
LinAlgError: type[RuntimeError] = torch.linalg.LinAlgError  # type: ignore[attr-defined]
_Fake = TypeVar("_Fake", bound=Callable[..., object])

torch.ops.load_library(str(Path(__file__).with_name("_ops.abi3.so")))
library = torch.library.Library("lplb", "DEF")
library.define("_architectures() -> int[]")
library.define("_check_driver() -> ()")


def op(schema: str, *tags: torch.Tag, differentiable: bool = True) -> Callable[[_Fake], _Fake]:
    """Defines an op. Decorates its fake implementation.

    The schema stands here because the stable C++ ABI cannot set tags.
    """

    def define(fake: _Fake) -> _Fake:
        name = library.define(
            schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout, *tags)
        )
        if not differentiable:  # any other Autograd kernel would put Python into every call
            library.impl(name, torch.library.fallthrough_kernel, "Autograd")
        torch.library.register_fake(f"lplb::{name}", fake, lib=library)
        return fake

    return define


op_without_gradient = partial(op, differentiable=False)


@contextmanager
def without_autocast() -> Iterator[None]:
    with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        yield


def batch_of_programs(op: str, A: torch.Tensor, b: torch.Tensor, c: torch.Tensor) -> torch.Size:
    """For fakes."""
    check_same_device(op, A=A, b=b, c=c)
    if A.dim() < 2:
        raise RuntimeError(f"{op}: A has shape {tuple(A.shape)}, but needs (..., NC, NV)")
    return torch.Size(torch.broadcast_shapes(A.shape[:-2], b.shape[:-1], c.shape[:-1]))


def check_same_device(op: str, **tensors: torch.Tensor | None) -> None:
    """For fakes: one meta tensor sends a call there, and a real result would be left unwritten."""
    (first_name, first), *others = ((name, t) for name, t in tensors.items() if t is not None)
    for name, tensor in others:
        if tensor.device != first.device:
            raise RuntimeError(
                f"{op}: {name} is on {tensor.device}, but needs to be on {first.device}, "
                f"like {first_name}"
            )
