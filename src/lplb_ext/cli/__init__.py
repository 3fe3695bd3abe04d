"""The `lplb` command."""
