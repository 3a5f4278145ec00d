"""The notebooks that come with the library, and their parameters."""

import ast
import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import nbformat

from workbench.arguments import PathLike, as_path
from workbench.errors import WorkbenchError, explained, unknown
from workbench.files.source import Source, packaged, resolve

USUAL = ("gibberish", "norms", "doctor", "compare", "blame", "throughput")
LESSONS = ("start", "tutorial", "kernels")
NOTEBOOKS = (*USUAL, "check", "port", "validation", "quants", *LESSONS)
# Without this parameter, each only demonstrates.
EVIDENCE = {
    "compare": "other", "blame": "samples", "check": "engine", "port": "checkpoint", "validation": "candidates",
    "quants": "files",
}  # fmt: skip


def notebook_of(page: str) -> str:
    return page.partition(".")[0]


def notebook_path(name: str) -> Path:
    return packaged(f"notebooks/{name}.ipynb")


def tagged(cells: Sequence[Any], *tags: str) -> list[Any]:
    return [cell for cell in cells if set(tags) & set(cell.metadata.get("tags", ()))]


def defaults(name: str) -> dict[str, Any]:
    (cell,) = tagged(nbformat.read(notebook_path(name), 4).cells, "parameters")
    assignments: list[Any] = ast.parse(cell.source).body
    return {line.targets[0].id: ast.literal_eval(line.value) for line in assignments}


def typed(name: str, text: str, default: Any) -> Any:
    """A parameter's text as the kind of value that its default is. A list is JSON, or else a single item."""
    if isinstance(default, str):
        return text
    try:
        value = json.loads(text.lower() if isinstance(default, bool) else text)
    except ValueError:
        value = text
    if isinstance(default, list):
        return value if isinstance(value, list) else [value if default and not isinstance(default[0], str) else text]
    if type(value) is not type(default) and (type(value), type(default)) != (int, float):
        raise WorkbenchError(f"The parameter {name} takes a value like {json.dumps(default)}, not {text!r}.")
    return value


def share_out(names: Sequence[str], parameters: Mapping[str, str]) -> dict[str, dict[str, Any]]:
    """Gives each notebook the parameters that it has."""
    known = {name: defaults(notebook_of(name)) for name in names}
    for parameter in parameters:
        if not any(parameter in each for each in known.values()):
            raise unknown("parameter", parameter, sorted({key for each in known.values() for key in each}))
    return {
        name: {key: typed(key, text, known[name][key]) for key, text in parameters.items() if key in known[name]}
        for name in names
    }


def copy_notebooks(folder: PathLike, source: Source | None = None) -> list[str]:
    """Copies the notebooks to a folder, each with its `source` set to this one, if one is given.

    Returns the names of those that were there already, and were left as they are.
    """
    folder = as_path(folder)
    if source is not None:
        found = resolve(source)  # a notebook runs in its own folder, so a relative path would lead nowhere
        source = os.fspath(found.absolute() if found == as_path(source) else source)
    with explained(f"copy the notebooks to {folder}"):
        folder.mkdir(parents=True, exist_ok=True)
        kept = [name for name in NOTEBOOKS if (folder / f"{name}.ipynb").exists()]
        for name in set(NOTEBOOKS) - set(kept):
            notebook = nbformat.read(notebook_path(name), 4)
            for cell in tagged(notebook.cells, "parameters") if source else ():
                cell.source = re.sub(r'(?<=^source = )"[^"]*"', lambda _: repr(source), cell.source)
            nbformat.write(notebook, folder / f"{name}.ipynb")
    return kept
