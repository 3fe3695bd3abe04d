"""What the solver needs of a factorization, and the CPU's."""

from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from lplb_ext._library import LinAlgError
from lplb_ext.sparse.pattern import Pattern

SINGULAR = "the factorization failed: A is singular"
NOT_POSITIVE_DEFINITE = "the factorization failed: A is not positive definite"


class Factors(Protocol):
    def factorize(self, values: Tensor, largest: float) -> bool:
        """Whether pivots were replaced, so that the factors are those of a nearby matrix."""

    def solve(self, B: Tensor) -> Tensor:
        """For B of shape (n, k)."""

    def close(self) -> None: ...


class SuperLUFactors:
    """SciPy cannot keep an analysis, so each factorization orders the matrix anew."""

    def __init__(self, pattern: Pattern) -> None:
        self._pattern = pattern
        self._lu: Any = None

    def factorize(self, values: Tensor, largest: float) -> bool:
        from scipy.sparse import csr_array
        from scipy.sparse.linalg import splu

        pattern, is_spd = self._pattern, self._pattern.kind == "spd"
        stored = values.numpy(), pattern.columns.numpy(), pattern.offsets.numpy()
        A = csr_array(stored, shape=(pattern.n, pattern.n)).tocsc()
        # There is no sparse Cholesky. Without pivoting, LU's pivots have the same signs.
        unpivoted = {"diag_pivot_thresh": 0, "options": {"SymmetricMode": True}}
        self.close()
        try:
            lu = splu(A, "MMD_AT_PLUS_A", **unpivoted) if is_spd else splu(A)
        except RuntimeError as error:
            raise LinAlgError(NOT_POSITIVE_DEFINITE if is_spd else SINGULAR) from error
        if is_spd and not (
            np.array_equal(lu.perm_r, lu.perm_c) and (lu.U.diagonal().real > 0).all()
        ):
            raise LinAlgError(NOT_POSITIVE_DEFINITE)
        self._lu = lu
        return False

    def solve(self, B: Tensor) -> Tensor:
        return torch.from_numpy(self._lu.solve(B.numpy(force=True)))

    def close(self) -> None:
        self._lu = None
