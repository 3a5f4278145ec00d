"""Runs the notebooks with papermill, and exports them as one report."""

import ast
import json
import os
import platform
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

import nbformat
import papermill
from jupyter_client import AsyncKernelManager
from jupyter_client.kernelspec import KernelSpecManager
from nbclient.exceptions import DeadKernelError

from workbench.display.document import Part, Row, Table
from workbench.display.html_export import cells_html, page_html
from workbench.display.notebook import VERDICT_TYPE, Undecided
from workbench.display.progress import progress
from workbench.errors import Unsupported, WorkbenchError, explained, unknown
from workbench.files.container import open_gguf
from workbench.files.output import atomic, output_path
from workbench.files.source import Source, packaged
from workbench.result import Gap, Verdict, result

USUAL = ("gibberish", "norms", "doctor", "compare", "blame", "throughput")
NOTEBOOKS = (*USUAL, "validation")
LIBRARIES = ("gguf-workbench", "torch", "gguf", "numpy")


@dataclass(frozen=True)
class Page:
    name: str
    question: str
    ok: bool
    undecided: bool  # it could not check what it was asked, which is neither a pass nor a failure
    demonstration: bool  # it ran on a fault that was made on purpose
    verdict: str
    failed: list[str]  # the checks that do not hold
    unchecked: list[str]  # and those that were not made
    _body: str
    _headline: str  # the outputs of the cells tagged "headline", for the index

    @property
    def outcome(self) -> str:
        if not self.ok:
            return "Undecided" if self.undecided else "Fail"
        return "Demo" if self.demonstration else "Partial" if self.unchecked else "Pass"


@result
class Report(Verdict):
    index: Path
    file: str
    size: int
    sha256: str
    versions: dict[str, str]
    made: str
    pages: list[Page]

    @property
    def _found(self) -> bool:
        return any(page.outcome == "Fail" for page in self.pages)

    @property
    def _headline(self) -> str:
        if failed := ", ".join(page.name for page in self.pages if page.outcome == "Fail"):
            return f"{self.file} fails checks in: {failed}"
        return f"{self.file} passes every check{' that ran' if self.unchecked else ''}"

    def _rows(self) -> Sequence[Row]:
        return [{"notebook": page.name, "result": page.outcome, "verdict": page.verdict} for page in self.pages]

    def _parts(self) -> Sequence[Part]:
        return [Table("Verdicts", self._rows()), f"Wrote {self.index}"]


def notebook_path(name: str) -> Path:
    return packaged(f"notebooks/{name}.ipynb")


def defaults(name: str) -> dict[str, Any]:
    (cell,) = (
        cell for cell in nbformat.read(notebook_path(name), 4).cells if "parameters" in cell.metadata.get("tags", ())
    )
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
    known = {name: defaults(name) for name in names}
    for parameter in parameters:
        if not any(parameter in each for each in known.values()):
            raise unknown("parameter", parameter, sorted({key for each in known.values() for key in each}))
    return {
        name: {key: typed(key, text, known[name][key]) for key, text in parameters.items() if key in known[name]}
        for name in names
    }


class OwnPython(AsyncKernelManager):
    """Starts this interpreter, whatever the user's own kernelspec named python3 points to."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.kernel_spec_manager = KernelSpecManager(kernel_dirs=[])


def execute(name: str, parameters: Mapping[str, Any]) -> list[Any]:
    """The cells, as far as they ran."""
    with tempfile.TemporaryDirectory() as folder:
        copy, executed = shutil.copy(notebook_path(name), folder), Path(folder, "executed.ipynb")
        with suppress(papermill.PapermillExecutionError, DeadKernelError):
            papermill.execute_notebook(
                copy, executed, dict(parameters), progress_bar=False, request_save_on_cell_execute=False,
                kernel_manager_class=OwnPython, extra_arguments=["--IPKernelApp.log_level=CRITICAL"],
            )  # fmt: skip
        cells = nbformat.read(executed, 4).cells
    cells = [cell for cell in cells if "papermill-error-cell-tag" not in cell.metadata.get("tags", ())]
    stop = next(
        (i for i, cell in enumerate(cells) if any(o.output_type == "error" for o in cell.get("outputs", ()))), None
    )
    return cells if stop is None else cells[: stop + 1]


def run_notebook(name: str, parameters: Mapping[str, Any]) -> Page:
    cells = execute(name, parameters)
    title, _, cells[0].source = cells[0].source.partition("\n")
    outputs = [output for cell in cells for output in cell.get("outputs", ())]
    raised = next((output for output in outputs if output.output_type == "error"), None)
    error = raised and (raised.evalue or raised.ename)
    unfinished = {
        "verdict": f"The notebook stopped. {error or 'Its kernel died, perhaps for lack of memory.'}",
        "checks": {},
    }
    ending: Any = next(
        (output.data[VERDICT_TYPE] for output in outputs if VERDICT_TYPE in output.get("data", ())), unfinished
    )
    headline = [nbformat.v4.new_code_cell(outputs=c.outputs) for c in cells if "headline" in c.metadata.get("tags", ())]
    return Page(
        name=name,
        question=title.removeprefix("# "),
        ok=error is None and ending is not unfinished,
        undecided=raised is not None and raised.ename in (Unsupported.__name__, Undecided.__name__),
        demonstration=ending.get("demonstration", False),
        verdict=ending["verdict"],
        failed=[claim for claim, holds in ending["checks"].items() if not holds],
        unchecked=ending.get("unchecked", []),
        _body=cells_html([cell for cell in cells if "interactive" not in cell.metadata.get("tags", ())]),
        _headline=cells_html(headline),
    )


def write_report(source: Source, folder: Path, only: Sequence[str] = (), parameters: Mapping[str, str] = {}) -> Report:
    """Writes index.html and a page for each notebook, whether or not their checks hold."""
    names = list(dict.fromkeys(Path(name).stem for name in only)) or list(USUAL)
    for name in names:
        if name not in NOTEBOOKS:
            raise unknown("notebook", name, NOTEBOOKS)
    file = open_gguf(parameters.get("source", source))
    given = share_out(names, {**parameters, "source": os.fspath(file.paths[0])})
    with explained(f"create {folder}"):
        folder.mkdir(parents=True, exist_ok=True)
    inputs: list[Source] = [*file.paths, *(value for value in parameters.values() if os.path.isfile(str(value)))]  # noqa: PTH113
    outputs = {name: output_path(folder / f"{name}.html", inputs) for name in [*names, "index"]}
    pages = [run_notebook(name, given[name]) for name in progress(names, "Running notebooks")]
    if not all(mapping.still_at_path for mapping in file.mappings):  # each notebook opened it anew
        raise WorkbenchError(
            f"{file.paths[0]} changed while the notebooks ran, so no report was written. Run it again."
        )
    versions = {name: version(name) for name in LIBRARIES} | {"Python": platform.python_version()}
    made = f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC, on {platform.system()} {platform.machine()}"
    gaps = [Gap(page.name, page.verdict, essential=True) for page in pages if page.undecided]
    gaps += [Gap(f"part of {page.name}", page.verdict) for page in pages if page.outcome == "Partial"]
    report = Report(
        outputs["index"], file.name, file.size, file.sha256(), versions, made, pages,
        checked=[page.name for page in pages if not page.undecided], unchecked=gaps,
    )  # fmt: skip
    for page in [*pages, None]:
        with atomic(outputs[page.name if page else "index"]) as stream:
            stream.write(page_html(report, page))
    return report


def copy_notebooks(folder: Path) -> list[str]:
    """Returns the names of those that were there already, and were left as they are."""
    with explained(f"copy the notebooks to {folder}"):
        folder.mkdir(parents=True, exist_ok=True)
        kept = [name for name in NOTEBOOKS if (folder / f"{name}.ipynb").exists()]
        for name in set(NOTEBOOKS) - set(kept):
            shutil.copyfile(notebook_path(name), folder / f"{name}.ipynb")
    return kept
