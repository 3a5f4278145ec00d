"""A file mapped into memory, which notices when it changes under its reader."""

import mmap
import os
import weakref
from pathlib import Path
from typing import BinaryIO, Self

from workbench.errors import WorkbenchError


def stamp(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns


class MappedFile(mmap.mmap):
    """It holds on to the file that was opened, even if another is moved to its path."""

    path: Path
    descriptor: int
    opened: tuple[int, int, int]

    @classmethod
    def of(cls, stream: BinaryIO) -> Self:
        mapping = cls(stream.fileno(), 0, access=mmap.ACCESS_READ)
        mapping.path, mapping.descriptor = Path(stream.name).absolute(), os.dup(stream.fileno())
        mapping.opened = stamp(os.fstat(mapping.descriptor))
        weakref.finalize(mapping, os.close, mapping.descriptor)
        return mapping

    def check_unchanged(self) -> None:
        """To be called before a read, since one past the end of a shortened file kills the process with SIGBUS."""
        if stamp(status := os.fstat(self.descriptor)) != self.opened:
            how = "cut short" if status.st_size < len(self) else "written to"
            raise WorkbenchError(f"{self.path} was {how} while it was in use. Open it again.")

    @property
    def still_at_path(self) -> bool:
        return self.path.exists() and stamp(self.path.stat()) == self.opened
