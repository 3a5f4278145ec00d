"""From executed notebooks to self-contained pages."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
import nbformat
from nbconvert import HTMLExporter

from workbench.display.document import printable
from workbench.display.figure import NARROW_TYPE

HERE = Path(__file__).parent


def cells_html(cells: Sequence[Any], lesson: bool = False) -> str:
    exporter = HTMLExporter(raw_template=(HERE / "cells.html.j2").read_text("utf-8"))
    return exporter.from_notebook_node(
        nbformat.v4.new_notebook(cells=list(cells)), {"narrow_type": NARROW_TYPE, "lesson": lesson}
    )[0].strip()


def page_html(report: Any, page: Any = None) -> bytes:
    templates = jinja2.Environment(loader=jinja2.FileSystemLoader(HERE), autoescape=True, trim_blocks=True)
    return printable(templates.get_template("report.html.j2").render(report=report, page=page)).encode()
