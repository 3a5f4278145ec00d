"""What a user can ask of the measurements that take several models or tasks."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from workbench.arguments import Count, PathLike, Positive, public
from workbench.errors import WorkbenchError
from workbench.files.source import packaged, read_passage
from workbench.model import Model


@public
@dataclass(frozen=True, kw_only=True)
class EvalSettings:
    limit: Positive | None = None  # items for each task, over all of its subjects
    data: PathLike | None = None  # a folder to read the data sets from, instead of the Hub
    results: PathLike | None = None  # a JSON Lines file to append each item to, and to resume from
    allow_code: bool = False
    chat: bool | None = None  # by default, for IFEval and tasks named "instruct", if the file has a template
    shots: Count | None = None  # by default, the task's own number
    max_tokens: Positive | None = None  # a cap on the task's own limit
    enable_thinking: bool | None = None  # for the chat template; by default, as the template has it

    @property
    def in_turn(self) -> bool | None:
        """For perplexity. `chat` asks for a template only in the harness's tasks, but it can refuse one here too."""
        return False if self.chat is False else None


def listed(given: Any) -> list[Any]:
    """A list, from a list or from one of its items."""
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]


def names(given: PathLike | Iterable[PathLike]) -> list[str]:
    """From a list, a string with commas, or a list of such strings."""
    words = (word.strip() for text in listed(given) for word in str(text).split(","))
    return list(dict.fromkeys(filter(None, words)))


def default_text() -> str:
    return read_passage(packaged("data/udhr/eng.txt"))


def text_or_default(text: str | None) -> tuple[str, str]:
    """Returns the text to score, and what to call it."""
    if text is None:
        return default_text(), "the Universal Declaration of Human Rights"
    return text, f"a text of {len(text):,} characters"


def distinct_name(model: Model, taken: Sequence[str]) -> str:
    """Two files may share a name, as those of two publishers often do."""
    folder = model.file.paths[0].absolute().parent.name
    choices = model.name, f"{folder}/{model.name}", f"{model.name} ({len(taken) + 1})"
    return next(name for name in choices if name not in taken)


@contextmanager
def needing(extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise WorkbenchError(
            f"This needs {error.name}, which is not installed. In the workbench's folder, run: pip install '.[{extra}]'"
        ) from error
