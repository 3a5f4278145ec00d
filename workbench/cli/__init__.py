"""The `workbench` command. Exit status: 0 fine, 1 a finding or a failed check, 2 bad input.

Commands import what they need when they run, so that `--help` and `inspect` do not wait for PyTorch.
"""

import io
import sys
import warnings

import typer

from workbench.cli import diagnosing, notebooks, running  # noqa: F401 (each adds its commands)
from workbench.cli.common import app
from workbench.errors import WorkbenchError, explaining_a_full_card, one_line
from workbench.progress import announce


def main() -> None:
    warnings.showwarning = lambda message, *_, **__: announce(f"Notice: {one_line(str(message))}")
    if isinstance(sys.stdout, io.TextIOWrapper):  # a model's text is in any script, and a terminal's may be ASCII
        sys.stdout.reconfigure(errors="backslashreplace")
    words = notebooks.paired(sys.argv[1:]) if sys.argv[1:2] == ["report"] else sys.argv[1:]
    try:
        with explaining_a_full_card():
            sys.exit(app(words or ["--help"], prog_name="workbench", standalone_mode=False) or 0)
    except (WorkbenchError, typer.TyperException) as error:
        message = f"{error.format_message()} See --help." if isinstance(error, typer.TyperException) else str(error)
        print(f"Error: {one_line(message)}", file=sys.stderr)
        sys.exit(2)
