"""Tolerances, the differences of tensors, weights and tokens, and the search over faults."""
