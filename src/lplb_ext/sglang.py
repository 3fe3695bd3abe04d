"""Stands in for SGLang's LPLB. Importing this does not import SGLang; see docs/sglang.md."""

import sys

from lplb_ext.integrations.sglang import plugin, solver
from lplb_ext.integrations.sglang.solver import LPLBSolver, dispatch_probability

__all__ = ["LPLBSolver", "dispatch_probability"]

# Programs may import both modules by these names too.
sys.modules.update({f"{__name__}.plugin": plugin, f"{__name__}.solver": solver})
