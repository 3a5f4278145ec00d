"""Progress: one line, in a terminal or a notebook. It shows once the work proves long, and leaves no trace."""

import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar, copy_context
from typing import Any, Self, TypeVar

from tqdm import tqdm

from workbench.errors import one_line

T = TypeVar("T")
DELAY, INTERVAL = 1.0, 0.5  # seconds before the first showing, and between two


class Terminal:
    bar: tqdm | None = None

    def __call__(self, text: str) -> None:
        if self.bar is None:
            self.bar = tqdm(bar_format="{desc}", leave=False, dynamic_ncols=True)
        self.bar.set_description_str(one_line(text))
        if not text:
            self.bar.close()


class UnderTheCell:
    handle: Any = None

    def __call__(self, text: str) -> None:
        from IPython.display import DisplayHandle

        draw = self.handle.update if self.handle else (handle := DisplayHandle()).display
        self.handle = self.handle or handle
        draw({"text/plain": one_line(text)}, raw=True)


class StatusLine:
    """Tells `show` which steps are under way, and at the end "". A thread keeps it moving while the work waits."""

    def __init__(self, show: Callable[[str], None], delay: float = DELAY) -> None:
        self.show, self.delay = show, delay
        self.steps: dict[object, str] = {}  # the outermost first
        self.news = ""  # what has been announced
        self.ended = threading.Event()

    def __enter__(self) -> Self:
        self.outer = status_line.get()
        status_line.set(self)
        self.thread = threading.Thread(target=copy_context().run, args=[self.follow], daemon=True)
        self.thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        status_line.set(self.outer)
        self.ended.set()
        self.thread.join()

    def follow(self) -> None:
        began, shown, pause = time.monotonic(), False, self.delay
        while not self.ended.wait(pause):
            if steps := list(self.steps.values()):
                self.show(f"{self.news}{'; '.join(steps)} ({time.monotonic() - began:.0f} s)")
            shown, pause = shown or bool(steps), INTERVAL
        if shown:
            self.show("")

    def count(self, items: Iterable[T], doing: str, total: int | None) -> Iterator[T]:
        step, of = object(), f" of {total}" if total else ""
        try:
            for number, item in enumerate(items, 1):
                self.steps[step] = f"{doing}: {number}{of}"
                yield item
        finally:
            self.steps.pop(step, None)


status_line: ContextVar[StatusLine | None] = ContextVar("status_line", default=None)


def in_notebook() -> bool:
    return "ipykernel" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")


def line_for_new_work() -> AbstractContextManager[StatusLine | None]:
    """A log gets none."""
    if (line := status_line.get()) or not (in_notebook() or (sys.stderr and sys.stderr.isatty())):
        return nullcontext(line)
    return StatusLine(UnderTheCell() if in_notebook() else Terminal())


@contextmanager
def working(doing: str, *, always: bool = False) -> Iterator[None]:
    """Only within some work is progress shown. A part of other work is named only if it is to be `always`."""
    with line_for_new_work() as line:
        steps, step = line.steps if line and (always or not line.steps) else {}, object()
        steps[step] = doing
        try:
            yield
        finally:
            del steps[step]


def progress(items: Iterable[T], doing: str, total: int | None = None) -> Iterable[T]:
    total = len(items) if total is None and isinstance(items, Sized) else total
    return line.count(items, doing, total) if (line := status_line.get()) and total != 1 else items


def announce(outcome: str) -> None:
    """Of a step that has ended. It goes to standard error even if that is a log, since the next may take minutes."""
    if (line := status_line.get()) and not isinstance(line.show, Terminal):
        line.news += f"{outcome}. "
    else:
        tqdm.write(outcome, sys.stderr)
