"""A user's function from chunks of ids to logits. One that is named is imported as it is on disk now, edits and all."""

import importlib
import os
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from workbench.arguments import as_path
from workbench.engine.run import Chunks
from workbench.errors import WorkbenchError
from workbench.runners.runner import Can, Options, Runner, path_of

IMPORT_PATH = re.compile(r"(?:[\w.]+|.+\.py):[^\W\d]\w*")  # a server has a number after its colon
INSTALLED = ("site-packages", "dist-packages")
KEPT = ("__main__", "workbench")
MAPS = Path("/proc/self/maps")  # on Linux


class Function(Runner):
    takes = "an engine's function from chunks of ids to logits, or its name as MODULE:FUNCTION"
    can = Can.LOGITS | Can.LIVE

    def __init__(self, given: Any, options: Options) -> None:
        self.function, self.name = given, getattr(given, "__name__", type(given).__name__)

    @staticmethod
    def recognizes(given: Any) -> bool:
        return callable(given) or (isinstance(given, str) and bool(IMPORT_PATH.fullmatch(given)) and not path_of(given))

    def logits(self, chunks: Chunks) -> Tensor:
        given = self.function(chunks)
        try:
            logits = given if isinstance(given, Tensor) else torch.from_numpy(np.array(given))
        except (TypeError, ValueError, RuntimeError):
            raise WorkbenchError(f"The engine must return an array of logits, not {given!r:.60}.") from None
        return (logits[0] if logits.ndim == 3 and len(logits) == 1 else torch.atleast_2d(logits)).detach().float().cpu()


def home(name: str) -> Path | None:
    """The folder from which a loaded module was imported, unless it is Python's own or was installed."""
    spec = getattr(sys.modules.get(name), "__dict__", {}).get("__spec__")  # a lazy module may answer any other way
    if not (spec and spec.origin and spec.origin.endswith(".py")) or name.partition(".")[0] in KEPT:
        return None
    folder = Path(spec.origin).joinpath(*[".."] * (1 + name.count(".") + bool(spec.submodule_search_locations)))
    folder = Path(os.path.abspath(folder))  # noqa: PTH100 (resolving would follow a linked file out of its folder)
    return None if folder.name in INSTALLED or folder == Path(os.__file__).parent else folder


def forget(folders: set[Path]) -> None:
    """Their bytecode goes too, since Python misses an edit within one second that keeps a file's size."""
    for name in [name for name in list(sys.modules) if home(name) in folders]:
        if cached := getattr(sys.modules.pop(name), "__cached__", None):
            with suppress(OSError):
                Path(cached).unlink()
    importlib.invalidate_caches()


def check_not_rebuilt(folders: set[Path]) -> None:
    """A process keeps the shared library that it first opened."""
    for library in re.findall(
        r"(/.*\.so[.\d]*) \(deleted\)", MAPS.read_text(errors="replace") if MAPS.exists() else ""
    ):
        if Path(library).exists() and folders & set(Path(library).parents):
            raise WorkbenchError(f"{library} was rebuilt, and Python still has the old one. Restart the kernel.")


def imported(name: str) -> Any:
    """What MODULE:FUNCTION names. The module may be in the working directory, or be given as a path."""
    module, _, attribute = name.rpartition(":")
    if not (module and attribute):
        raise WorkbenchError(f"An engine is named as MODULE:FUNCTION, not {name!r}.")
    path = as_path(module).absolute()
    folder, module = (path.parent.resolve(), path.stem) if module.endswith(".py") else (Path.cwd(), module)
    folders = {folder, home(module) or folder}
    check_not_rebuilt(folders)
    forget(folders)
    sys.path[:] = [str(folder), *(entry for entry in sys.path if entry != str(folder))]
    try:
        return getattr(importlib.import_module(module), attribute)
    except (Exception, SystemExit) as error:  # the module is the user's, and may raise anything
        raise WorkbenchError(f"Cannot import {name}: {described(error)}.") from error


def described(error: BaseException) -> str:
    if isinstance(error, SystemExit):
        return f"SystemExit, from sys.exit({'' if error.code is None else repr(error.code)})"
    return f"{type(error).__name__}: {error}"
