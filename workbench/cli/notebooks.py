"""The commands that run the notebooks."""

import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from workbench.cli.common import Build, Json, Markdown, MoreEvidence, Source, app, finish
from workbench.errors import WorkbenchError, one_line
from workbench.files.source import DEFAULT_SOURCE


def say(text: str) -> None:
    print(one_line(text), file=sys.stderr, flush=True)


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def lab(
    context: typer.Context,
    folder: Annotated[Path, Argument()] = Path("workbench-notebooks"),
    source: Annotated[str | None, Option(help="The model to point the copies at.")] = None,
) -> None:
    """Copy the notebooks to a folder and open JupyterLab there. Other options go to JupyterLab."""
    from jupyterlab.labapp import LabApp

    from workbench.display.controls import drop_widgets
    from workbench.report.notebooks import copy_notebooks

    if str(folder).startswith("-"):
        context.args, folder = [str(folder), *context.args], Path("workbench-notebooks")
    if kept := copy_notebooks(folder, source):
        unpointed = " Their `source` is as it was: for this model, give a new folder." if source else ""
        say(f"Kept your copies of {', '.join(kept)} in {folder}.{unpointed}")
    settings = {"--ServerApp.root_dir": folder.absolute(), "--LabApp.default_url": "/lab/tree/start.ipynb"}
    own = {word.partition("=")[0] for word in context.args}
    options = [f"{name}={value}" for name, value in settings.items() if name not in own]
    server = LabApp.initialize_server([*options, *context.args])
    server.contents_manager.register_pre_save_hook(drop_widgets)  # it runs after any hook of the user's
    server.start()


@app.command()
def report(
    source: Source = DEFAULT_SOURCE,
    evidence: MoreEvidence = None,
    output: Annotated[Path, Option("--output", "-o", help="The folder for the pages.")] = Path("reports"),
    llama_cpp: Build = None,
    only: Annotated[list[str] | None, Option(metavar="NOTEBOOK", help="In place of the usual. Repeatable.")] = None,
    also: Annotated[list[str] | None, Option(metavar="NOTEBOOK", help="Run this too, such as validation.")] = None,
    parameters: Annotated[
        list[str] | None, Option("-p", metavar="NAME VALUE", help="For the notebooks. Repeatable.")
    ] = None,
    as_json: Json = False,
    markdown: Markdown = False,
) -> None:
    """Write HTML pages for a reviewer, from a file and any evidence."""
    from workbench.report.notebooks import USUAL
    from workbench.report.write import write_report

    if lonely := [pair for pair in parameters or () if "=" not in pair]:
        raise WorkbenchError(f"-p {lonely[0]} needs a value.")
    names = [*(only or (() if evidence or llama_cpp else USUAL)), *(also or ())]
    values = dict(pair.split("=", 1) for pair in parameters or ())
    finish(write_report(source, output, names, values, say, evidence or (), llama_cpp), as_json, markdown)


def paired(words: list[str]) -> list[str]:
    """Joins each -p NAME VALUE into -p NAME=VALUE, since Typer has no repeatable option of two values."""
    match words:
        case ["-p", name, value, *rest] if "=" not in name:
            return ["-p", f"{name}={value}", *paired(rest)]
        case [word, *rest]:
            return [word, *paired(rest)]
    return []
