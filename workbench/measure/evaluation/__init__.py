"""Benchmarks through EleutherAI's lm-evaluation-harness, and the table that compares models on them."""
