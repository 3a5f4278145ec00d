"""Progress: a bar in a terminal, or a line in a notebook. It shows once a step proves long, and leaves no trace."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sized
from contextvars import ContextVar
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")
DELAY, INTERVAL = 1.0, 0.25  # seconds before the first showing, and between two


class StatusLine:
    """Tells `show` how a piece of work is going, across all the loops that it runs."""

    def __init__(self, show: Callable[[str], None], delay: float = DELAY) -> None:
        self.show, self.began = show, time.monotonic()
        self.due = self.began + delay
        self.news = ""  # what has been announced

    def follow(self, items: Iterable[T], doing: str, total: int | None) -> Iterator[T]:
        total = len(items) if total is None and isinstance(items, Sized) else total
        for number, item in enumerate(items, 1):
            if (now := time.monotonic()) >= self.due:
                self.due = now + INTERVAL
                self.show(f"{self.news}{doing}: {number}{f' of {total}' if total else ''} ({now - self.began:.0f} s)")
            yield item


status_line: ContextVar[StatusLine | None] = ContextVar("status_line", default=None)


def progress(items: Iterable[T], doing: str, total: int | None = None) -> Iterable[T]:
    if line := status_line.get():
        return line.follow(items, doing, total)
    return tqdm(items, doing, total, leave=False, delay=DELAY, disable=None)


def announce(outcome: str) -> None:
    """Of a step that has ended. It goes to standard error even if that is a log, since the next may take minutes."""
    if line := status_line.get():
        line.news += f"{outcome}. "
        line.show(line.news)
    else:
        tqdm.write(outcome, sys.stderr)
