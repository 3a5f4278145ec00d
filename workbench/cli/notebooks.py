"""The commands that run the notebooks."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from workbench.cli.common import Json, Source, app, finish
from workbench.display.document import one_line
from workbench.errors import WorkbenchError
from workbench.files.source import DEFAULT_SOURCE


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def lab(context: typer.Context, folder: Annotated[Path, Argument()] = Path("workbench-notebooks")) -> None:
    """Copy the notebooks to a folder and open JupyterLab there. Options after the folder go to JupyterLab."""
    from workbench.report import copy_notebooks

    if str(folder).startswith("-"):
        context.args, folder = [str(folder), *context.args], Path("workbench-notebooks")
    if kept := copy_notebooks(folder):
        print(one_line(f"Kept your copies of {', '.join(kept)} in {folder}."), file=sys.stderr, flush=True)
    os.execv(
        sys.executable, [sys.executable, "-m", "jupyterlab", f"--ServerApp.root_dir={folder.absolute()}", *context.args]
    )


@app.command()
def report(
    source: Source = DEFAULT_SOURCE,
    output: Annotated[Path, Option("--output", "-o", help="The folder for index.html and its pages.")] = Path(
        "reports"
    ),
    only: Annotated[list[str] | None, Option(metavar="NOTEBOOK", help="Run this notebook alone. Repeatable.")] = None,
    also: Annotated[list[str] | None, Option(metavar="NOTEBOOK", help="Run this too: validation.")] = None,
    parameters: Annotated[
        list[str] | None, Option("-p", metavar="NAME VALUE", help="For the notebooks. Repeatable.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Run the notebooks on a model and write an HTML report."""
    from workbench.report import USUAL, write_report

    if lonely := [pair for pair in parameters or () if "=" not in pair]:
        raise WorkbenchError(f"-p {lonely[0]} needs a value.")
    written = write_report(
        source, output, [*(only or USUAL), *(also or ())], dict(pair.split("=", 1) for pair in parameters or ())
    )
    finish(written, as_json)


def paired(words: list[str]) -> list[str]:
    """Joins each -p NAME VALUE into -p NAME=VALUE, since Typer has no repeatable option of two values."""
    match words:
        case ["-p", name, value, *rest] if "=" not in name:
            return ["-p", f"{name}={value}", *paired(rest)]
        case [word, *rest]:
            return [word, *paired(rest)]
    return []
