"""A report's folder. It holds the pages of one report, and whatever else is in it is left alone."""

import fcntl
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from workbench.errors import explained
from workbench.output import Kind, draft_beside, output_path
from workbench.report.notebooks import NOTEBOOKS

FOOTER = re.compile(rb"<footer><small>Made [^<]*, with gguf-workbench [^<]*</small></footer>\s*</body>\s*</html>\s*\Z")
PAGE_NAME = re.compile(rf"({'|'.join(NOTEBOOKS)})(\.no\d+)?\.html")
PAGE = Kind("a page of a report", lambda path: FOOTER.search(path.read_bytes()) is not None)


@dataclass(frozen=True)
class ReportFolder:
    path: Path
    inputs: Sequence[str]

    def page(self, name: str) -> Path:
        return self.path / f"{name}.html"

    def replaceable(self, names: Iterable[str]) -> list[Path]:
        """Returns the pages of the report that is there, index first, unless a report of these would lose a file."""
        with explained(f"read {self.path}"):
            named = [self.page("index"), *(path for path in self.path.iterdir() if PAGE_NAME.fullmatch(path.name))]
            old = [path for path in named if path.is_file() and PAGE.recognizes(path)]
        for path in dict.fromkeys([*map(self.page, names), *old]):
            output_path(path, PAGE, self.inputs)
        return old

    def replace(self, pages: Mapping[str, bytes]) -> None:
        """Writes every page before it touches the old report, and removes all of that before the first one appears.

        The index goes first and comes last, so wherever this is stopped, an index has all its pages and no others.
        """
        old = self.replaceable(pages)
        with explained(f"write to {self.path}"), ExitStack() as stack:
            drafts = {self.page(name): stack.enter_context(draft_beside(self.page(name))) for name in pages}
            for (path, draft), html in zip(drafts.items(), pages.values(), strict=True):
                draft.write_bytes(html)
                if path in old:
                    shutil.copymode(path, draft)
            for path in old:
                path.unlink()
            for path in sorted(drafts, key=lambda path: path.stem == "index"):
                drafts[path].replace(path)


@contextmanager
def held(path: Path, inputs: Sequence[str], announce: Callable[[str], object]) -> Iterator[ReportFolder]:
    """The folder, for one report at a time. The lock is on the folder itself, and ends with the process."""
    with explained(f"create {path}"):
        path.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(path, os.O_RDONLY)
    try:
        with explained(f"lock {path}"):
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                announce(f"Waiting for the report that is being written to {path}, which this one will replace")
                fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield ReportFolder(path, inputs)
    finally:
        os.close(descriptor)
