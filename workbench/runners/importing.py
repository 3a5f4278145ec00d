"""Imports a user's engine as it is on disk now: between two checks in one kernel, they will have edited it."""

import importlib
import os
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from workbench.arguments import as_path
from workbench.errors import WorkbenchError

INSTALLED = ("site-packages", "dist-packages")
KEPT = ("__main__", "workbench")
MAPS = Path("/proc/self/maps")  # on Linux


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
