"""Runs the notebooks with papermill, and exports them as one report."""
