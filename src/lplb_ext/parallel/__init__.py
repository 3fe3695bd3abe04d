"""An expert-parallel layer, and how its rows and weights travel."""
