"""Reads an array from the files that users have, and replaces a file in one step."""

import json
import os
import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from zipfile import ZipFile

import numpy as np
import torch
from numpy.typing import NDArray

MAX_BYTES = 2 * 2**30
Array = NDArray[Any]


def read_array(path: Path, keys: Sequence[str]) -> tuple[str, Array]:
    """The first of `keys` that the file has, and its numbers. A bare array counts as the first."""
    try:
        key, content = _pick(_parse(path), keys)
        return key, _numbers(content, key)
    except OSError as error:
        raise ValueError(f"{path}: {error.strerror or error}") from error
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error


def read_numbers(path: Path, keys: Sequence[str]) -> list[float]:
    raise NotImplementedError


def _parse_npz(path: Path) -> object:
    with ZipFile(path) as archive:
        _check_size(sum(member.file_size for member in archive.infolist()))
    with np.load(path) as arrays:
        return dict(arrays)


_PARSERS: dict[str, Callable[[Path], object]] = {
    ".json": lambda path: json.loads(path.read_bytes()),
    ".npy": lambda path: np.load(path, mmap_mode="c"),
    ".npz": _parse_npz,
    ".pt": lambda path: torch.load(path, map_location="cpu", weights_only=True),
}


class _TooLargeError(ValueError):
    pass


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise _TooLargeError(f"holds {size:,} bytes, but the limit is 2 GiB")


def _parse(path: Path) -> object:
    size, suffix = path.stat().st_size, path.suffix.lower()
    _check_size(size)
    if suffix not in _PARSERS:
        raise ValueError(f"needs to be a file that ends in one of {', '.join(_PARSERS)}")
    if size == 0:
        raise ValueError("is empty")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return _PARSERS[suffix](path)
    except (_TooLargeError, PermissionError, IsADirectoryError):
        raise
    except Exception as error:  # each parser has its own kinds
        # The later sentences of torch and NumPy advise unsafe ways to load.
        detail = str(error).split(". ")[0][:120] or type(error).__name__
        raise ValueError(
            f"is cut off, damaged, or not a {suffix} file of plain data ({detail})"
        ) from error


def _pick(content: object, keys: Sequence[str]) -> tuple[str, object]:
    if not isinstance(content, Mapping):
        return keys[0], content
    for key in keys:
        found = [value for name, value in content.items() if str(name).strip().lower() == key]
        if len(found) > 1:
            raise ValueError(f"has {len(found)} keys that read as {key}")
        if found:
            return key, found[0]
    names = ", ".join(map(str, content))[:120] or "none"
    raise ValueError(f"has no key {' or '.join(keys)}; its keys are: {names}")


def _numbers(content: object, key: str) -> Array:
    if isinstance(content, torch.Tensor):
        _check_size(content.numel() * content.element_size())  # a view can exceed its file
        dense = content.detach().to_dense()
        content = (dense.float() if dense.dtype == torch.bfloat16 else dense).numpy()
    try:
        array = np.asarray(content)
    except ValueError as error:
        raise ValueError(f"{key} is ragged: its rows differ in length") from error
    if array.dtype.kind not in "iuf":
        raise ValueError(f"{key} holds something that is not a real number")
    if array.size == 0:
        raise ValueError(f"{key} is empty")
    return array


def check_output(path: Path, inputs: Sequence[Path | None]) -> None:
    """Before the work, so that none is wasted."""
    if not path.parent.is_dir():
        raise ValueError(f"{path}: there is no folder {path.parent}")
    if path.exists() and not path.is_file():
        raise ValueError(f"{path}: is not a regular file")
    if path.exists() and any(other and other.exists() and path.samefile(other) for other in inputs):
        raise ValueError(f"{path}: is also an input, and would be lost")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a draft's path. The draft becomes `path` only if the block ends well."""
    target = path.resolve()
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".lplb-") as folder:
        draft = Path(folder) / path.name
        yield draft
        if target.exists():
            shutil.copymode(target, draft)
        os.replace(draft, target)
