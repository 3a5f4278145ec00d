"""Runs the notebooks with papermill, and exports them as one report."""

from workbench.report.notebooks import NOTEBOOKS, USUAL, copy_notebooks, defaults, notebook_path, share_out
from workbench.report.page import Page, run_notebook
from workbench.report.verdict import Report
from workbench.report.write import write_report

__all__ = [
    "NOTEBOOKS", "USUAL", "Page", "Report", "copy_notebooks", "defaults", "notebook_path", "run_notebook", "share_out",
    "write_report",
]  # fmt: skip
