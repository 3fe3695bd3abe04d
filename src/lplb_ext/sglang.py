"""Stands in for SGLang's LPLB. Importing this does not import SGLang; see docs/sglang.md."""

from lplb_ext.integrations.sglang.solver import LPLBSolver, dispatch_probability

__all__ = ["LPLBSolver", "dispatch_probability"]
