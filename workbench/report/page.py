"""Runs one notebook with papermill, and reads from it a page of the report."""

import re
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import nbformat
import papermill
from jupyter_client import AsyncKernelManager
from jupyter_client.kernelspec import KernelSpecManager
from nbclient.exceptions import DeadKernelError

from workbench.display.checks import VERDICT_TYPE
from workbench.display.html_export import cells_html
from workbench.report.notebooks import EVIDENCE, LESSONS, notebook_path, tagged
from workbench.report.paths import everywhere
from workbench.result import Advice

DIED = "Its kernel died, perhaps for lack of memory."
PATIENCE = 900  # seconds for a kernel to start, and for a cell's outputs to arrive: a busy machine must stop no page


@dataclass(frozen=True)
class Page:
    name: str
    question: str
    verdict: str
    demonstration: bool  # it shows a method on a fault that was made on purpose, and says nothing about the file
    stopped: bool = False  # it did not reach its checks
    undecided: bool = False  # it could not check what it was asked, which is neither a pass nor a failure
    failed: list[str] = field(default_factory=list)  # the pass marks that were missed,
    found: list[str] = field(default_factory=list)  # and what was found instead
    unchecked: list[str] = field(default_factory=list)  # the checks that were not made
    ok: bool = False
    _advice: Advice | None = None
    _body: str = ""
    _headline: str = ""  # the outputs of the cells tagged "headline", for the index

    @property
    def said(self) -> str:
        """The verdict, or if a check failed, what was found."""
        if self.undecided:
            return self.verdict.removeprefix("Undecided. ")  # which its label says
        if self.failed and self.demonstration:
            return f"It did not work on this model. {self.verdict}"
        return "; ".join(dict.fromkeys(self.found)) if self.failed and not self._advice else self.verdict

    @property
    def outcome(self) -> str:
        if self.demonstration:
            return "Demo"
        if not self.ok:
            return "Undecided" if self.undecided else "Fail"
        return "Partial" if self.unchecked else "Pass"


class OwnPython(AsyncKernelManager):
    """Starts this interpreter, whatever the user's own kernelspec named python3 points to."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.kernel_spec_manager = KernelSpecManager(kernel_dirs=[])
        self.transport_encryption = "auto"  # or any user of the machine could read the outputs from its ports


def execute(notebook: Any, parameters: Mapping[str, Any]) -> list[Any]:
    """Returns the cells, as far as they ran."""
    with tempfile.TemporaryDirectory() as folder:
        copy, executed = Path(folder, "notebook.ipynb"), Path(folder, "executed.ipynb")
        nbformat.write(notebook, copy)
        with suppress(papermill.PapermillExecutionError, DeadKernelError):
            papermill.execute_notebook(
                copy, executed, dict(parameters), progress_bar=False, request_save_on_cell_execute=False,
                shutdown_kernel="immediate", kernel_manager_class=OwnPython, start_timeout=PATIENCE,
                iopub_timeout=PATIENCE, extra_arguments=["--IPKernelApp.log_level=CRITICAL"],
            )  # fmt: skip
        cells = nbformat.read(executed, 4).cells
    cells = [cell for cell in cells if not tagged([cell], "papermill-error-cell-tag")]
    stop = next(
        (i for i, cell in enumerate(cells) if any(o.output_type == "error" for o in cell.get("outputs", ()))), None
    )
    return cells if stop is None else cells[: stop + 1]


def open_notebook(name: str) -> tuple[str, Any]:
    """Returns its question, and the notebook without that title, its controls or its links to other notebooks."""
    notebook = nbformat.read(notebook_path(name), 4)
    notebook.cells = [cell for cell in notebook.cells if not tagged([cell], "interactive")]
    for cell in notebook.cells:
        cell.source = re.sub(r"\[(\w+)\]\(\w+\.ipynb\)", r"`\1`", cell.source)
    title, _, notebook.cells[0].source = notebook.cells[0].source.partition("\n")
    return title.removeprefix("# "), notebook


def demonstrates(name: str, parameters: Mapping[str, Any]) -> bool:
    return name in LESSONS or (name in EVIDENCE and not parameters.get(EVIDENCE[name]))


def not_run(name: str, parameters: Mapping[str, Any], reason: str) -> Page:
    return Page(name, open_notebook(name)[0], reason, demonstrates(name, parameters), stopped=True, undecided=True)


def run_notebook(name: str, parameters: Mapping[str, Any], redact: Callable[[str], str] = str) -> Page:
    question, notebook = open_notebook(name)
    cells = nbformat.from_dict(everywhere(redact, execute(notebook, parameters)))
    outputs = [output for cell in cells for output in cell.get("outputs", ())]
    ending = next((output.data[VERDICT_TYPE] for output in outputs if VERDICT_TYPE in output.get("data", ())), None)
    demonstration, body = demonstrates(name, parameters), cells_html(cells, name in LESSONS)
    if ending is None:
        error = next((output.evalue or output.ename for output in outputs if output.output_type == "error"), DIED)
        verdict = f"The notebook stopped. {error}"
        return Page(name, question, verdict, demonstration, stopped=True, undecided=True, _body=body)
    return Page(
        name, question, ending.verdict, demonstration, undecided=ending.undecided, unchecked=ending.unchecked,
        failed=list(ending.failed), found=list(ending.failed.values()), ok=not (ending.failed or ending.undecided),
        _advice=ending.advice and Advice(**ending.advice), _body=body,
        _headline=cells_html([nbformat.v4.new_code_cell(outputs=cell.outputs) for cell in tagged(cells, "headline")]),
    )  # fmt: skip
