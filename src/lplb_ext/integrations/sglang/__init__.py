"""`solver.py` stands in for SGLang's LPLB, and `plugin.py` hooks it in."""
