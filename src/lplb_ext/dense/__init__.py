"""Batched triangular and positive definite systems."""
