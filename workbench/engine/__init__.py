"""Weights, one decoder, the cache, generation, taps and faults."""
