"""Narrows down any bug in any engine, by questions of our own choosing."""
