"""Exact balancing of picks over the copies of their experts."""
