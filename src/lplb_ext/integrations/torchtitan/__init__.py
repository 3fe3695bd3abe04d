"""The adapter for torchtitan; see docs/torchtitan.md."""
