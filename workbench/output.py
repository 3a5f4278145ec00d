"""Writing a file so that nothing is lost: no input, no file of another kind, and not the old one if writing fails."""

import os
import re
import shutil
import signal
import threading
import uuid
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple

from workbench.arguments import PathLike, as_path
from workbench.errors import WorkbenchError, explained

START = 1 << 20  # bytes: enough of a file to tell its kind by


class Kind(NamedTuple):
    """A kind of file that the workbench writes."""

    name: str  # with its article: "a trace"
    recognizes: Callable[[Path], bool]


def starts_with(pattern: bytes) -> Callable[[Path], bool]:
    def recognizes(path: Path) -> bool:
        with path.open("rb") as stream:
            return re.match(pattern, stream.read(START), re.DOTALL) is not None

    return recognizes


def holds_array(name: str) -> Callable[[Path], bool]:
    """In an .npz, or among the keys that open a .safetensors."""

    def recognizes(path: Path) -> bool:
        try:
            with zipfile.ZipFile(path) as archive:
                return f"{name}.npy" in archive.namelist()
        except zipfile.BadZipFile:
            return starts_with(rb'.{8}\{[ -~]*"%s":\{' % name.encode())(path)

    return recognizes


def same_file(a: Path, b: Path) -> bool:
    """Through links of either kind, and whether or not the file exists yet."""
    return a.samefile(b) if a.exists() and b.exists() else os.path.realpath(a) == os.path.realpath(b)


def output_path(given: PathLike, kind: Kind, inputs: Iterable[PathLike | None] = ()) -> Path:
    """The one rule for outputs, to apply before the work: replace only a file of the same kind that is no input."""
    path = as_path(given)
    with explained(f"write {path}"):
        target, is_file = Path(os.path.realpath(path)), path.is_file()
        for source in (as_path(each) for each in inputs if each):
            if same_file(path, source) or (is_file and source.is_dir() and source.resolve() in target.parents):
                raise WorkbenchError(f"{path} is an input, and would be lost. Give another path for the output.")
        if is_file and path.stat().st_size and not kind.recognizes(path):
            raise WorkbenchError(f"{path} is not {kind.name}, and would be lost. Give another path, or remove it.")
        if path.is_dir():
            raise WorkbenchError(f"Cannot write {path}: it is a folder.")
        if path.exists() and not os.access(path, os.W_OK):
            raise WorkbenchError(f"Cannot write {path}: it is read-only.")
        if is_file or not path.exists():
            with draft_beside(target) as draft:
                draft.touch()
    return path


_drafts: set[Path] = set()


def remove(draft: Path) -> None:
    if draft.is_dir():
        shutil.rmtree(draft)
    draft.unlink(missing_ok=True)


def remove_drafts_and_die(number: int, _: object) -> None:
    for draft in _drafts:
        remove(draft)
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
        remove(draft)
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
