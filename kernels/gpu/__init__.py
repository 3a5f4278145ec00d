"""The `triton` back end."""
