"""The errors that a user can cause, or that the machine does."""

import difflib
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

# Control characters other than newline and tab, direction overrides, and the surrogates that stand for bad bytes.
UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    return UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")


class OneLine(Exception):
    """An exception whose message says it all, so that a notebook shows it with no traceback."""

    label = "Error"

    def _render_traceback_(self) -> list[str]:
        return [f"{self.label}: {one_line(str(self))}"]


class WorkbenchError(OneLine):
    """Bad input. The message names the cause and, where there is one, the next step."""


class Unsupported(WorkbenchError):
    """The file needs something that the workbench lacks. That says nothing against the file."""


def unknown(kind: str, name: object, choices: Iterable[str]) -> WorkbenchError:
    choices = list(choices)
    close = difflib.get_close_matches(str(name), choices, n=1)
    hint = f"Did you mean {close[0]}? " if close else ""
    return WorkbenchError(f"Unknown {kind} {name!r}. {hint}The choices are {', '.join(choices)}.")


@contextmanager
def explained(action: str) -> Iterator[None]:
    """Turns a failure to read or write a file into "Cannot <action>: <cause>"."""
    try:
        yield
    except OSError as error:
        raise WorkbenchError(f"Cannot {action}: {error.strerror or error}.") from error
    except UnicodeDecodeError as error:
        raise WorkbenchError(f"Cannot {action}: it is not UTF-8 text. Save it as UTF-8.") from error


# A card that runs out of memory says nothing about the model or the engine, so it is an error and no finding.
FULL = "The GPU ran out of memory. Free some, or use the CPU: pass --backend cpu, or set WORKBENCH_BACKEND=cpu."
_inside = ContextVar("inside", default=False)


def is_full(error: BaseException) -> bool:
    """PyTorch's allocator has a class for it. CUDA itself, Triton and cuBLAS have only their words."""
    torch = sys.modules.get("torch")  # some commands never import it
    said = any(words in str(error) for words in (": out of memory", "CUBLAS_STATUS_ALLOC_FAILED"))
    return torch is not None and (isinstance(error, torch.OutOfMemoryError) or said)


@contextmanager
def explaining_a_full_card() -> Iterator[None]:
    """Only the outermost call explains. Further in, a search would take the error for a fault that does not apply."""
    outermost, token = not _inside.get(), _inside.set(True)
    try:
        yield
    except RuntimeError as error:
        if outermost and is_full(error):
            raise WorkbenchError(FULL) from error
        raise
    finally:
        _inside.reset(token)
