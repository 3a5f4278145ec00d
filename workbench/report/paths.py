"""Takes local paths out of a report, which gets mailed. Each file is left with its name, and a URL with no key."""

import json
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from workbench.display.document import escape_html
from workbench.display.figure import NARROW_TYPE
from workbench.display.markdown import escape_markdown
from workbench.errors import one_line

IMAGES = ("image/png", NARROW_TYPE)  # whose base64 may spell a path by chance
SECRETS = re.compile(r"(?<=://).*@|\?.*")  # where a URL may hold a password or a key
PATH_PARAMETERS = (
    "source", "other", "samples", "repair_to", "against", "candidates", "tasks", "data", "results", "text_file",
    "markdown_file", "copy_to", "engine", "baseline_to", "checkpoint", "build", "log", "files", "evidence",
    "script_to",
)  # fmt: skip


def spellings(text: str) -> list[str]:
    """Returns the text as an output, a page or the code of a parameter may hold it."""
    in_code = json.dumps(text)[1:-1], repr(text)[1:-1]
    in_a_command = text.replace("'", "'\"'\"'")
    shown = text, one_line(text), in_a_command
    return [*shown, *map(escape_html, shown), escape_markdown(text), *in_code]


def redactor(given: Iterable[str]) -> Callable[[str], str]:
    """Returns a function that leaves only the name of each of these paths, and of the files beside them."""
    names: dict[str, str] = {}
    for text in given:
        if "://" in text:
            names |= dict(zip(spellings(text), spellings(SECRETS.sub("", text)), strict=True))
            continue
        path = Path(os.path.expanduser(text))  # noqa: PTH111 (Path.expanduser raises on an unknown user)
        if not (path.is_absolute() or os.path.isdir(path.parent)):  # noqa: PTH112 (a repository on the Hub)
            continue
        for each in text, str(path):
            names |= (
                dict(zip(spellings(each), spellings(path.name), strict=True)) if path.name and os.sep in each else {}
            )
        for folder in path.absolute().parent, Path(os.path.realpath(path)).parent:
            names |= dict.fromkeys(spellings(f"{folder}{os.sep}"), "") if folder.name else {}
    pattern = re.compile("|".join(map(re.escape, sorted(names, key=len, reverse=True))))
    return lambda text: pattern.sub(lambda match: names[match[0]], text) if names else text


def everywhere(change: Callable[[str], str], value: Any) -> Any:
    """Changes each string in a notebook's JSON."""
    if isinstance(value, dict):
        return {change(key): item if key in IMAGES else everywhere(change, item) for key, item in value.items()}
    if isinstance(value, list):
        return [everywhere(change, item) for item in value]
    return change(value) if isinstance(value, str) else value
