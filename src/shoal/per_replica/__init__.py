"""The per-replica loop, in which each replica sees only its share of the batch."""
