"""Which expert sits in which slot."""
