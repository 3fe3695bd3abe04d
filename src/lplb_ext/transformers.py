"""Balances Hugging Face models. Importing this does not import transformers."""

from lplb_ext.integrations.transformers.balance import balance
from lplb_ext.integrations.transformers.register import register

__all__ = ["balance", "register"]
