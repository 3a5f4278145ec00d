"""Sets up a notebook's kernel, which must not pass off an earlier model's results as the present one's.

A variable is stale once a parameter or a model that it was computed from has changed, or the cell that was to set it
has stopped on bad input or an interrupt. A cell that reads one is refused, and outputs made from one are folded away.
"""

import ast
import dis
import functools
import sys
import uuid
import warnings
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from types import CodeType
from typing import Any

import pandas as pd
from IPython.core.error import InputRejected
from IPython.core.getipython import get_ipython

from workbench.display.controls import WIDGET_TYPE, as_html
from workbench.display.document import cell as rounded
from workbench.display.document import escape_html
from workbench.errors import OneLine, WorkbenchError, one_line
from workbench.progress import StatusLine, UnderTheCell

PARAMETER_TYPES = (str, int, float, list)


class Stale(OneLine, InputRejected):
    label = "Not run"


def globals_read(code: CodeType) -> Iterator[str]:
    """Yields those of the functions and comprehensions that some code defines."""
    for inner in (constant for constant in code.co_consts if isinstance(constant, CodeType)):
        yield from (each.argval for each in dis.get_instructions(inner) if each.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
        yield from globals_read(inner)


def variables(cell: ast.Module) -> tuple[set[str], set[str]]:
    """Returns those that a cell needs from earlier ones, and those that it sets other than by an import."""
    code = compile(cell, "<cell>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    reads, writes, imported, previous = set[str](), set[str](), set[str](), ""
    for instruction in dis.get_instructions(code):
        if instruction.opname == "LOAD_NAME" and instruction.argval not in writes | imported:
            reads.add(instruction.argval)
        elif instruction.opname in ("STORE_NAME", "DELETE_NAME"):
            (imported if previous.startswith("IMPORT") else writes).add(instruction.argval)
        previous = instruction.opname
    return reads | (set(globals_read(code)) - writes - imported), writes  # a function may call one defined below it


@dataclass
class Output:
    content: dict[str, Any]  # of its message
    cell: str | None = None
    inputs: set[str] | None = None  # the variables that it was made from, once its cell has ended


class Watch:
    def __init__(self, shell: Any) -> None:
        self.shell, self.before = shell, dict(shell.user_ns)
        self.parameters = {
            name: repr(value)
            for name, value in shell.user_ns.items()
            if isinstance(value, PARAMETER_TYPES) and not name.startswith("_") and name not in shell.user_ns_hidden
        }
        self.beginning = False  # the running cell loads the model, whose file may have changed under its name
        self.inputs: dict[str, set[str]] = {}  # for each variable, all that it was computed from, however indirectly
        self.stale: dict[str, str] = {}  # and why
        self.outputs: dict[str, Output] = {}  # by display id
        shell.ast_transformers.append(self)
        shell.events.register("pre_run_cell", self.before_cell)
        shell.events.register("post_run_cell", self.after_cell)
        shell.displayhook.register_hook(self.as_display)
        shell.display_pub.register_hook(self.remember)

    def as_display(self, message: dict[str, Any]) -> None:
        """JupyterLab lets a kernel update a display, but not a cell's result."""
        self.shell.display_pub.publish(message["content"]["data"], message["content"]["metadata"])

    def remember(self, message: dict[str, Any]) -> dict[str, Any]:
        content = message["content"]
        if message["msg_type"] == "display_data":
            content["transient"] = {"display_id": uuid.uuid4().hex} | (content.get("transient") or {})
            self.outputs[content["transient"]["display_id"]] = Output(content)
        elif output := self.outputs.get(content.get("transient", {}).get("display_id")):
            output.content = content
        return message

    def visit(self, cell: ast.Module) -> ast.Module:
        if stale := sorted(self.names(cell)[0] & self.stale.keys()):
            raise Stale(f"{stale[0]} is out of date, since {self.stale[stale[0]]}. Run the cells above again.")
        return cell

    def names(self, cell: ast.Module | str) -> tuple[set[str], set[str]]:
        try:
            return variables(ast.parse(self.shell.transform_cell(cell)) if isinstance(cell, str) else cell)
        except SyntaxError:  # IPython reports it
            return set(), set()

    def before_cell(self, info: Any) -> None:
        self.before = dict(self.shell.user_ns)
        self.outputs = {id: each for id, each in self.outputs.items() if not info.cell_id or each.cell != info.cell_id}

    def after_cell(self, result: Any) -> None:
        (reads, writes), now = self.names(result.info.raw_cell), self.shell.user_ns
        error, before, self.before = result.error_before_exec or result.error_in_exec, self.before, {}
        unset = {name for name in writes if error and now.get(name) is before.get(name)}
        for name in (writes - unset) & self.parameters.keys():
            if self.parameters[name] != repr(now.get(name)):
                self.parameters[name] = repr(now.get(name))
                self.outdate(name, f"{name} has changed")
        for name in writes - unset if self.beginning else ():
            self.outdate(name, f"{name} was made anew")
        self.beginning = False
        if isinstance(error, WorkbenchError | KeyboardInterrupt | Stale):
            for name in unset - reads:
                self.stale[name] = self.stale.get(name, "the cell that sets it did not finish")
                self.outdate(name, f"the cell that sets {name} did not finish")
        inputs = reads.union(*(self.inputs.get(name, ()) for name in reads))
        for name in writes - unset:
            self.inputs[name] = inputs - {name}
            self.stale.pop(name, None)
        for output in self.outputs.values():
            if output.inputs is None:
                output.cell, output.inputs = result.info.cell_id, inputs

    def outdate(self, name: str, reason: str) -> None:
        self.stale = {other: reason for other, inputs in self.inputs.items() if name in inputs} | self.stale
        for id in [id for id, output in self.outputs.items() if name in (output.inputs or ())]:
            content, notice = self.outputs.pop(id).content, f"Out of date, since {reason}. Run this cell again."
            body = as_html(content["data"], content["metadata"])
            folded = {
                "text/plain": notice,
                "text/html": f"<details><summary>{escape_html(notice)}</summary>{body}</details>",
            }
            blank = WIDGET_TYPE in content["data"] or not content["data"].get("text/plain")
            self.shell.display_pub.publish(
                {"text/plain": ""} if blank else folded, transient={"display_id": id}, update=True
            )


class CellProgress(ExitStack):
    """One line under the running cell, for all the calls in it."""

    def start(self, _: object = None) -> None:
        self.close()
        self.enter_context(StatusLine(UnderTheCell()))


@functools.cache
def set_up(shell: Any) -> Watch:
    line = CellProgress()
    shell.events.register("pre_run_cell", line.start)
    shell.events.register("post_run_cell", lambda _: line.close())
    line.start()
    warnings.showwarning = lambda message, *_, **__: print(f"Notice: {one_line(str(message))}", file=sys.stderr)
    pd.options.display.max_colwidth, pd.options.display.float_format = None, lambda x: rounded(float(x))
    pd.options.display.max_rows = 120  # pandas cuts a table at 60, and there are more faults than that
    pd.options.display.html.use_mathjax = False  # a model's text may hold dollars
    return Watch(shell)


def begin() -> None:
    """For the cell that loads the model. Long steps then show progress, and no cell runs on stale results."""
    if hasattr(shell := get_ipython(), "kernel"):
        set_up(shell).beginning = True
