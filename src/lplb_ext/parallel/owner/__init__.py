"""`ExpertParallel`, the layer that owns its weights by slot.

Those parameters differ from rank to rank, and torch does not know that. So this package has its own
gradients, moves and checkpoints, and guards against the tools that would take them for replicas.
"""
