"""How a batch's rows reach their experts and come back. `base.py` has the interface."""
