"""Checks that several subjects share."""

from numbers import Real

import torch


def is_capturing(device: torch.device) -> bool:
    """While a CUDA graph is captured, the host can neither read the device nor wait for it."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def check_int(name: str, value: int, least: int, most: int) -> None:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} is {value!r}, but needs to be an int")
    check_number(name, value, least, most)


def check_number(name: str, value: float, least: float, most: float) -> None:
    if isinstance(value, bool) or not (isinstance(value, Real) or hasattr(value, "__index__")):
        raise TypeError(f"{name} is {value!r}, but needs to be a number")
    if not least <= value <= most:
        raise ValueError(f"{name} is {value}, but needs to be from {least} to {most}")
