"""Inputs, and answers that owe nothing to the package."""
