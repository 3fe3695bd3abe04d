"""Writes a file in one step, so that a failure loses nothing."""

import os
import shutil
import stat
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path


def check_output(path: Path, inputs: Sequence[Path | None]) -> None:
    """Before the work, so that none is wasted."""
    if not path.parent.is_dir():
        raise ValueError(f"{path}: there is no folder {path.parent}")
    try:
        mode = path.stat().st_mode
    except FileNotFoundError:
        return
    except OSError as error:
        raise ValueError(f"{path}: {error.strerror}") from error
    if not stat.S_ISREG(mode):
        raise ValueError(f"{path}: is not a regular file")
    if any(other and other.exists() and path.samefile(other) for other in inputs):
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
