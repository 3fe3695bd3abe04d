"""Sparse direct solves: on cuDSS for CUDA tensors, and on SciPy for CPU tensors."""

from lplb_ext.sparse.cache import clear_cache
from lplb_ext.sparse.ops import solve
from lplb_ext.sparse.solver import Solver

__all__ = ["Solver", "clear_cache", "solve"]
