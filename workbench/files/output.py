"""Writing a file so that nothing is lost: not an input, and not the old contents if the writing fails."""

import os
import shutil
import signal
import threading
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from workbench.arguments import PathLike, as_path
from workbench.errors import WorkbenchError, explained


def same_file(a: Path, b: Path) -> bool:
    """Through links of either kind, and whether or not the file exists yet."""
    return a.samefile(b) if a.exists() and b.exists() else os.path.realpath(a) == os.path.realpath(b)


def output_path(given: PathLike, inputs: Iterable[PathLike | None] = (), *, gguf: bool = False) -> Path:
    """The path, unless it is an input or a file in a folder of inputs. Only a `gguf` may replace another GGUF."""
    path = as_path(given)
    with explained(f"write {path}"):
        folders = Path(os.path.realpath(path)).parents if path.is_file() else ()
        for source in (as_path(each) for each in inputs if each):
            if same_file(path, source) or (source.is_dir() and source.resolve() in folders):
                raise WorkbenchError(f"{path} is an input, and would be lost. Give another path for the output.")
        if path.is_file() and not gguf:
            with path.open("rb") as stream:
                if stream.read(4) == b"GGUF":
                    raise WorkbenchError(f"{path} is a GGUF, and would be lost. Give another path for the output.")
    return path


_drafts: set[Path] = set()


def remove_drafts_and_die(number: int, _: object) -> None:
    for draft in _drafts:
        draft.unlink(missing_ok=True)
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)


@contextmanager
def draft_beside(path: Path) -> Iterator[Path]:
    """A name that is removed at the end, and also by the signals that would end Python without unwinding it."""
    draft, in_main = path.parent / f".{uuid.uuid4().hex}.partial", threading.current_thread() is threading.main_thread()
    fatal = [each for each in (signal.SIGTERM, signal.SIGHUP) if in_main and signal.getsignal(each) == signal.SIG_DFL]
    _drafts.add(draft)
    try:
        for number in fatal:
            signal.signal(number, remove_drafts_and_die)
        yield draft
    finally:
        draft.unlink(missing_ok=True)
        _drafts.remove(draft)
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)


@contextmanager
def atomic(path: Path) -> Iterator[BinaryIO]:
    """A stream whose contents appear at `path`, or where it links to, once complete. A pipe is written to directly."""
    with explained(f"write {path}"):
        if path.exists() and not path.is_file():
            with path.open("wb") as stream:
                yield stream
            return
        target = Path(os.path.realpath(path))
        with draft_beside(target) as draft:
            with draft.open("xb") as stream:
                yield stream
                stream.flush()
                os.fsync(stream.fileno())
            if target.exists():
                shutil.copymode(target, draft)
            draft.replace(target)
