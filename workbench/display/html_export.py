"""From executed notebooks to self-contained pages."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
import nbformat
from bs4 import BeautifulSoup
from nbconvert import HTMLExporter

from workbench.display.document import command_line
from workbench.display.figure import NARROW_TYPE
from workbench.errors import printable

HERE = Path(__file__).parent
MOST_ABREAST = 3  # columns that fit a phone
LONG = re.compile(r"\S{12}|.{24}")  # a word or a text for which a cell of a wider table takes a phone's whole width


def labelled(html: str) -> str:
    """Gives each cell of a wide table its column's name, so that a phone can show each row as a card."""
    page = BeautifulSoup(html, "html.parser")
    for table in (each for each in page.select("table") if each.select_one(f"tr > :nth-child({MOST_ABREAST + 1})")):
        table["class"] = "wide"
        head, body = ([row.select("th, td") for row in table.select(f"{part} tr")] for part in ("thead", "tbody"))
        for column in zip(*head, *body, strict=False):
            name = "".join(cell.get_text() for cell in column[: len(head)])  # pandas names an index in a second row
            long = any(LONG.search(cell.get_text()) for cell in column[len(head) :])
            for cell in column[len(head) :]:
                cell.attrs |= {"data-label": name} | ({"class": "long"} if long else {})
    return str(page)


def cells_html(cells: Sequence[Any], lesson: bool = False) -> str:
    exporter = HTMLExporter(raw_template=(HERE / "cells.html.j2").read_text("utf-8"))
    html, _ = exporter.from_notebook_node(
        nbformat.v4.new_notebook(cells=list(cells)), {"narrow_type": NARROW_TYPE, "lesson": lesson}
    )
    return labelled(html.strip())


def page_html(report: Any, page: Any = None) -> bytes:
    templates = jinja2.Environment(loader=jinja2.FileSystemLoader(HERE), autoescape=True, trim_blocks=True)
    html = templates.get_template("report.html.j2").render(report=report, page=page, command_line=command_line)
    return printable(html).encode()
