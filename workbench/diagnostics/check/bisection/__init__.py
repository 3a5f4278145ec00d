"""Finds the wrong block in a black box, by launching it on copies of the model in which the others are muted."""
