"""Argument checks that several subjects share."""


def check_int(name: str, value: int, least: int, most: int) -> None:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} is {value!r}, but needs to be an int")
    if not least <= value <= most:
        raise ValueError(f"{name} is {value}, but needs to be from {least} to {most}")
