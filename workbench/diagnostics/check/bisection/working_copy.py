"""The one copy of the model that engines are launched on. It is edited in place, and restored from the original."""

import shutil
import signal
import tempfile
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from workbench.diagnostics.check.bisection.stored import Stored, StoredModel
from workbench.errors import WorkbenchError, explained
from workbench.progress import progress

ROWS, COLUMNS = 0, -1
SPARE = 1.05  # times the model's size must be free, so that the copy does not fill the disk


class Piece(NamedTuple):
    """One of so many equal parts of a tensor, such as an expert or a head."""

    whole: Stored
    part: int = 0
    of: int = 1
    axis: int = ROWS

    def view(self, folder: Path, mode: Literal["r", "r+"] = "r") -> np.ndarray:
        return np.array_split(self.whole.rows(folder, mode), self.of, self.axis)[self.part]


# What each piece is to hold: another piece of the original, or bytes. A zero byte is a zero weight in every type.
Edits = Mapping[Piece, Piece | bytes]


def muted(pieces: Iterable[Piece]) -> dict[Piece, Piece | bytes]:
    return dict.fromkeys(pieces, b"\0")


class WorkingCopy:
    def __init__(self, original: StoredModel, root: Path) -> None:
        self.original, self.folder, self.loads = original, root / "0", 0
        self.edits: Edits = {}
        self.folder.mkdir()
        for name in progress(original.files, "Copying the model"):
            with explained(f"copy {original.folder / name} to {root}"):
                shutil.copyfile(original.folder / name, self.folder / name)

    @property
    def path(self) -> Path:
        return self.folder / self.original.opened

    def edit(self, edits: Edits) -> None:
        """Makes it the original with these edits, under a new path, since an engine may cache by that."""
        undone = {piece: piece for piece, held in self.edits.items() if edits.get(piece) != held}
        touched = {piece.whole for piece in undone}
        new = {piece: held for piece, held in edits.items() if piece not in self.edits or piece.whole in touched}
        with explained(f"write to {self.folder}"):
            for piece, held in [*undone.items(), *new.items()]:
                values = held.view(self.original.folder) if isinstance(held, Piece) else np.frombuffer(held, np.uint8)
                piece.view(self.folder, "r+")[...] = values
            self.edits, self.loads = edits, self.loads + 1
            self.folder = self.folder.rename(self.folder.with_name(str(self.loads)))


@contextmanager
def working_copy(original: StoredModel) -> Iterator[WorkingCopy]:
    needed = SPARE * sum((original.folder / name).stat().st_size for name in original.files)
    if needed > (free := shutil.disk_usage(tempfile.gettempdir()).free):
        raise WorkbenchError(
            f"A working copy of the model needs {needed / 1e9:.3g} GB of disk, and {tempfile.gettempdir()} has "
            f"{free / 1e9:.3g} GB free. Set TMPDIR to a folder with more, or check a stand-in from `workbench tiny`."
        )
    with interrupted_by_signals(), tempfile.TemporaryDirectory(prefix="workbench-") as root:
        yield WorkingCopy(original, Path(root))


@contextmanager
def interrupted_by_signals() -> Iterator[None]:
    """Those that would end Python with no cleaning up act as Ctrl-C does."""
    with ExitStack() as stack:
        for number in signal.SIGTERM, signal.SIGHUP:
            if threading.current_thread() is threading.main_thread() and signal.getsignal(number) == signal.SIG_DFL:
                stack.callback(signal.signal, number, signal.signal(number, signal.default_int_handler))
        yield
