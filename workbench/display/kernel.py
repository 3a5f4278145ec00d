"""Sets up the kernel that runs a notebook: progress, notices, tables, and the watch for stale results."""

import functools
import sys
import warnings
from typing import Any

import pandas as pd
from IPython.core.getipython import get_ipython
from IPython.display import DisplayHandle

from workbench.display.document import cell
from workbench.display.progress import StatusLine, status_line
from workbench.display.stale import Watch
from workbench.errors import one_line


class CellProgress:
    """A line under the running cell."""

    def __init__(self) -> None:
        self.handle: DisplayHandle | None = None

    def start(self, _: object = None) -> None:
        status_line.set(StatusLine(self.show))

    def show(self, text: str) -> None:
        draw = self.handle.update if self.handle else (handle := DisplayHandle()).display
        self.handle = self.handle or handle
        draw({"text/plain": one_line(text)}, raw=True)

    def end(self, _: object) -> None:
        if self.handle:
            self.show("")
        self.handle = None
        status_line.set(None)


@functools.cache
def set_up(shell: Any) -> Watch:
    line = CellProgress()
    shell.events.register("pre_run_cell", line.start)
    shell.events.register("post_run_cell", line.end)
    line.start()
    warnings.showwarning = lambda message, *_, **__: print(f"Notice: {one_line(str(message))}", file=sys.stderr)
    pd.options.display.max_colwidth, pd.options.display.float_format = None, lambda x: cell(float(x))
    pd.options.display.max_rows = 120  # pandas cuts a table at 60, and there are more faults than that
    pd.options.display.html.use_mathjax = False  # a model's text may hold dollars
    return Watch(shell)


def begin() -> None:
    """For the cell that loads the model. Long steps then show progress, and no cell runs on stale results."""
    if hasattr(shell := get_ipython(), "kernel"):
        set_up(shell).beginning = True
