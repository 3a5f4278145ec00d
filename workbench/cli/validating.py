"""The commands that score models against each other."""
