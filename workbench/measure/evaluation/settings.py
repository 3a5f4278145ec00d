"""What a user can choose about an evaluation."""

import os
from collections.abc import Iterable
from dataclasses import dataclass

from workbench.errors import WorkbenchError

PathLike = str | os.PathLike[str]


def names(given: str | Iterable[str]) -> list[str]:
    """From a list, a string with commas, or a list of such strings."""
    texts = [given] if isinstance(given, str | os.PathLike) else given
    return list(dict.fromkeys(name.strip() for text in texts for name in str(text).split(",") if name.strip()))


@dataclass(frozen=True, kw_only=True)
class Settings:
    limit: int | None = None  # items for each task, over all of its subjects
    data: PathLike | None = None  # a folder to read the data sets from, instead of the Hub
    results: PathLike | None = None  # a JSON Lines file to append each item to, and to resume from
    allow_code: bool = False
    chat: bool | None = None  # by default, for IFEval and tasks named "instruct", if the file has a template
    shots: int | None = None  # by default, the task's own number
    max_tokens: int | None = None  # a cap on the task's own limit

    def __post_init__(self) -> None:
        for name, least in ("limit", 1), ("shots", 0), ("max_tokens", 1):
            value = getattr(self, name)
            if value is not None and (not isinstance(value, int) or value < least):
                raise WorkbenchError(f"{name} must be a whole number, {least} or more, not {value!r}.")
