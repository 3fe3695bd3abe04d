"""Balances Hugging Face models. Importing this does not import transformers."""

from lplb_ext.integrations.transformers import balance

__all__ = ["balance"]
