"""The `workbench` command. Exit status: 0 fine, 1 a finding or a failed check, 2 bad input.

Commands import what they need when they run, so that `--help` and `inspect` do not wait for PyTorch.
"""

import sys
import warnings

from workbench.cli import diagnosing, notebooks, running, validating  # noqa: F401 (each adds its commands)
from workbench.cli.common import app
from workbench.display.document import one_line
from workbench.errors import WorkbenchError


def main() -> None:
    warnings.showwarning = lambda message, *_, **__: print(f"Notice: {one_line(str(message))}", file=sys.stderr)
    app.pretty_exceptions_enable = False
    try:
        app(notebooks.paired(sys.argv[1:]) if sys.argv[1:2] == ["report"] else None, prog_name="workbench")
    except WorkbenchError as error:
        print(f"Error: {one_line(str(error))}", file=sys.stderr)
        sys.exit(2)
