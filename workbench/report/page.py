"""Runs one notebook with papermill, and reads from it a page of the report."""

import re
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import nbformat
import papermill
from jupyter_client import AsyncKernelManager
from jupyter_client.kernelspec import KernelSpecManager
from nbclient.exceptions import DeadKernelError

from workbench.display.html_export import cells_html
from workbench.report.notebooks import EVIDENCE, LESSONS, notebook_of, notebook_path, tagged
from workbench.report.paths import everywhere
from workbench.result import Advice, Conclusion, Outcome, Skipped, result

DIED = "Its kernel died, perhaps for lack of memory."
PATIENCE = 900  # seconds for a kernel to start, and for a cell's outputs to arrive: a busy machine must stop no page


@result
class Page(Conclusion):
    name: str = ""  # its notebook's, and a number if the report runs that one again: compare.no2
    question: str = ""
    demonstration: bool = False
    stopped: bool = False  # it did not reach its checks
    _body: str = ""
    _pictures: str = ""  # the outputs of the cells tagged "headline", for the index

    @property
    def undecided(self) -> bool:
        return self.stopped or super().undecided

    @property
    def outcome(self) -> Outcome:
        return Outcome.DEMO if self.demonstration else super().outcome

    @property
    def said(self) -> str:
        """The verdict, or if a check failed, what was found."""
        if self.failed and self.demonstration:
            return f"It did not work on this model. {self.verdict}"
        if self.failed and not self.advice:
            return "; ".join(dict.fromkeys(self.failed.values()))
        return super().said


class OwnPython(AsyncKernelManager):
    """Starts this interpreter, whatever the user's own kernelspec named python3 points to."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.kernel_spec_manager = KernelSpecManager(kernel_dirs=[])
        self.transport_encryption = "auto"  # or any user of the machine could read the outputs from its ports


def execute(notebook: Any, parameters: Mapping[str, Any]) -> list[Any]:
    """Returns the cells, as far as they ran."""
    with tempfile.TemporaryDirectory() as folder:
        executed = Path(folder, "executed.ipynb")
        with suppress(papermill.PapermillExecutionError, DeadKernelError):
            papermill.execute_notebook(
                notebook, executed, dict(parameters), progress_bar=False, request_save_on_cell_execute=False,
                shutdown_kernel="immediate", kernel_manager_class=OwnPython, start_timeout=PATIENCE,
                iopub_timeout=PATIENCE, extra_arguments=["--IPKernelApp.log_level=CRITICAL"],
            )  # fmt: skip
        cells = nbformat.read(executed, 4).cells
    # Papermill adds cells of its own that point to an error, and leaves the cells after it pending.
    return [cell for cell in cells if cell.metadata.get("papermill", {}).get("status") not in (None, "pending")]


def open_notebook(name: str, parameters: Mapping[str, Any]) -> tuple[Page, Any]:
    """Returns a page that has yet to run, and its notebook without its title, its controls or its links to others."""
    tool = notebook_of(name)
    demonstration = tool in LESSONS or (tool in EVIDENCE and not parameters.get(EVIDENCE[tool]))
    notebook = nbformat.read(notebook_path(tool), 4)
    left_out = ["interactive"] if demonstration else ["interactive", "demonstration"]
    notebook.cells = [cell for cell in notebook.cells if not tagged([cell], *left_out)]
    for cell in notebook.cells:
        cell.source = re.sub(r"\[(\w+)\]\(\w+\.ipynb\)", r"`\1`", cell.source)
    title, _, notebook.cells[0].source = notebook.cells[0].source.partition("\n")
    page = Page(tool, "", name=name, question=title.removeprefix("# "), demonstration=demonstration, stopped=True)
    return page, notebook


def run_notebook(name: str, parameters: Mapping[str, Any], redact: Callable[[str], str] = str) -> Page:
    page, notebook = open_notebook(name, parameters)
    cells = nbformat.from_dict(everywhere(redact, execute(notebook, parameters)))
    page = replace(page, _body=cells_html(cells, page.tool in LESSONS))
    outputs = [output for cell in cells for output in cell.get("outputs", ())]
    record = next((each.data[Page.MEDIA_TYPE] for each in outputs if Page.MEDIA_TYPE in each.get("data", ())), None)
    if record is None:
        error = next((output.evalue or output.ename for output in outputs if output.output_type == "error"), DIED)
        return replace(page, verdict=f"The notebook stopped. {error}")
    pictures = cells_html([nbformat.v4.new_code_cell(outputs=cell.outputs) for cell in tagged(cells, "headline")])
    return replace(
        page, verdict=record.verdict, advice=record.advice and Advice(**record.advice), failed=record.failed,
        unchecked=[Skipped(**each) for each in record.unchecked], stopped=False, _pictures=pictures,
    )  # fmt: skip
