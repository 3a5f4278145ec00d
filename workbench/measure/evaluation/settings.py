"""What a user can choose about an evaluation."""

import os
from collections.abc import Iterable
from dataclasses import dataclass

from workbench.arguments import Count, PathLike, Positive, public


def names(given: PathLike | Iterable[PathLike]) -> list[str]:
    """From a list, a string with commas, or a list of such strings."""
    texts = [given] if isinstance(given, str | os.PathLike) else given
    return list(dict.fromkeys(name.strip() for text in texts for name in str(text).split(",") if name.strip()))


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
