"""The analyses that `solve` keeps."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from lplb_ext.sparse.csr import Csr
from lplb_ext.sparse.solver import Solver

CAPACITY = 8

_lock = threading.Lock()
_idle: list[tuple[tuple[object, ...], Solver]] = []  # the most recently used last


@contextmanager
def borrowed_solver(given: Csr, kind: str, view: str) -> Iterator[Solver]:
    """A solver for this pattern, which no other thread has meanwhile."""
    given.check_form()
    key = kind, view, given.values.dtype, given.values.device, given.n, len(given.columns)
    with _lock:
        entry = next(
            (e for e in reversed(_idle) if e[0] == key and e[1].is_stored_like(given)), None
        )
        if entry:
            _idle.remove(entry)
    entry = entry or (key, Solver(given, kind=kind, view=view))
    try:
        yield entry[1]
    finally:
        with _lock:
            _idle.append(entry)
        _trim(CAPACITY)


def clear_cache() -> None:
    """Frees the analyses and factors that `solve` keeps."""
    _trim(0)


def _trim(count: int) -> None:
    with _lock:
        while len(_idle) > count:
            _idle.pop(0)[1].close()
