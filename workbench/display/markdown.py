"""A result as Markdown, short enough for a comment on a pull request. Every string is treated as untrusted text."""

import html
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from workbench.display.document import Part, Passage, Table, grid, plain_text, shown, stacked
from workbench.errors import one_line

MOST_BYTES = 4000  # a screen or two, folded parts included
ALL = sys.maxsize
REST = "`--json` and `to_dict()` give the rest."
# How a verdict starts and ends. A file that was added to no longer matches.
WHOLE_VERDICT = rb"\*\*[^\n]+\*\*\n.*(\n(Checked|Back end): [^\n]+|%s)\n\Z" % re.escape(REST.encode())


class Room(NamedTuple):
    """How much of each part is shown."""

    folded_rows: int = ALL
    rows: int = ALL
    characters: int = ALL


# What is folded gives way first.
ROOMS = (
    *(Room(rows) for rows in (ALL, 48, 32, 24, 16, 12, 8)),
    *(Room(min(8, rows // 2), rows, 50 * rows) for rows in (32, 24, 16, 12, 8, 6)),
)


def escape_markdown(text: str) -> str:
    return re.sub(r"[\\`*\[\]<>|$&#~@!]|(?<!\w)_|_(?!\w)|:(?=//)", r"\\\g<0>", one_line(text))


def cut(text: str, most: int) -> str:
    return text if len(text) <= most else text[: most - 1] + "…"


def render(part: str | Table | Passage, room: Room) -> str:
    if isinstance(part, str):
        return escape_markdown(cut(part, room.characters))
    if isinstance(part, Passage):
        text = cut(plain_text(part), room.characters)
        fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
        return f"{escape_markdown(cut(part.caption, room.characters))}\n\n{fence}text\n{text}\n{fence}"
    rows = part.kept(room.folded_rows if part.folded else room.rows)
    head, *body = ([escape_markdown(cut(text, room.characters)) for text in line] for line in grid(part, rows))
    lines = "\n".join(f"| {' | '.join(line)} |" for line in [head, ["---"] * len(head), *body])
    caption = part.caption + (f" ({len(rows)} of {len(part.rows):,} rows)" if len(rows) < len(part.rows) else "")
    if part.folded:
        return f"<details><summary>{html.escape(one_line(caption))}</summary>\n\n{lines}\n\n</details>"
    return f"{escape_markdown(caption)}\n\n{lines}"


def drafts(verdict: str, parts: Sequence[str | Table | Passage]) -> Iterator[list[str]]:
    """Yields the paragraphs of ever shorter renderings."""
    for room in ROOMS:
        paragraphs = [f"**{render(verdict, room)}**", *(render(part, room) for part in parts)]
        yield paragraphs if room == ROOMS[0] else [*paragraphs, REST]
    for kept in range(len(parts), 0, -1):
        yield [*paragraphs[:kept], f"{len(paragraphs) - kept} more parts are left out. {REST}"]


def to_markdown(verdict: str, parts: Iterable[Part]) -> str:
    texts = ("\n\n".join(draft) + "\n" for draft in drafts(verdict, stacked(shown(parts))))
    return next(text for text in texts if len(text.encode()) < MOST_BYTES)
