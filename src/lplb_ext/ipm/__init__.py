"""The barrier solver, and the balancing LP that it is made for."""
