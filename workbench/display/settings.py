"""What a reader has typed or chosen in a cell's controls, kept for the next run of that cell in any kernel.

Running a cell clears its outputs, and a restart empties the kernel, so each change is written among the notebook's
checkpoints. A notebook that was renamed or mailed comes without those, and has the settings that it was saved with.
"""

import functools
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from IPython.core.getipython import get_ipython

from workbench.errors import WorkbenchError
from workbench.output import atomic

SETTINGS_TYPE = "application/vnd.gguf-workbench.settings+json"


class Settings(dict[str, Any]):
    """By cell."""

    def __init__(self, notebook: Path | None) -> None:
        self.path = notebook and notebook.parent / ".ipynb_checkpoints" / f"{notebook.stem}-controls.json"
        for cell in stored(notebook).get("cells", ()):
            for output in cell.get("outputs", ()):
                self.update(output.get("data", {}).get(SETTINGS_TYPE, {}))
        self.update(stored(self.path))

    def keep(self, cell: str, settings: Any) -> None:
        self[cell] = settings
        if self.path:
            with suppress(OSError, WorkbenchError):  # in a folder that is read-only, they last as long as the kernel
                self.path.parent.mkdir(exist_ok=True)
                with atomic(self.path) as stream:
                    stream.write(json.dumps(self).encode())


def stored(path: Path | None) -> dict[str, Any]:
    with suppress(OSError, ValueError):
        return json.loads(path.read_bytes()) if path else {}
    return {}


@functools.cache
def of_this_kernel() -> Settings:
    notebook = os.environ.get("JPY_SESSION_NAME")  # Jupyter's server sets it to the notebook's path
    return Settings(Path(notebook) if notebook else None)


def of_this_cell() -> tuple[Settings, str]:
    """Returns the settings and the running cell's id. Outside a kernel, nothing is kept."""
    shell: Any = get_ipython()
    if not hasattr(shell, "kernel"):
        return Settings(None), ""
    return of_this_kernel(), shell.kernel.get_parent()["metadata"].get("cellId", "")
