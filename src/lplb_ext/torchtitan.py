"""Balances torchtitan's models. Importing this needs torchtitan."""

from lplb_ext.integrations.hooks import require

require("torchtitan", "torchtitan")

from lplb_ext.integrations.torchtitan.transform import BalanceTransform  # noqa: E402

__all__ = ["BalanceTransform"]
