"""What a result shows, and its renderings as text and HTML. Every string is treated as untrusted text."""

import html
import itertools
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from workbench.errors import one_line, printable

Row = Mapping[str, Any]


class Table(NamedTuple):
    caption: str
    rows: Sequence[Row]
    folded: bool = False  # long: behind a click on a page, and cut short in a terminal
    focus: int = 0  # the row that must stay if it is cut short

    def kept(self, most: int) -> Sequence[Row]:
        start = max(0, min(self.focus - most // 3, len(self.rows) - most))
        return self.rows[start : start + most]


class Span(NamedTuple):
    text: str
    colour: str | None = None
    marked: bool = False
    note: str = ""


class Passage(NamedTuple):
    """A model's text, with its line breaks."""

    caption: str
    spans: Sequence[Span]


class Columns(NamedTuple):
    """Passages that stand side by side where the medium allows."""

    passages: Sequence[Passage]


Part = str | Table | Passage | Columns
OPTIONS = ("--repair", "--engine", "--endpoint")  # of the commands that verdicts advise
FOLDED_ROWS = 12
TABLE = "table-layout:auto;margin-left:0"
COLUMNS = "display:grid;grid-template-columns:repeat(auto-fit,minmax(min(18em,100%),1fr));gap:0 1em"  # or stacked
COLUMN = "display:grid;grid-row:span 2;grid-template-rows:subgrid"  # so that the captions line up, and the texts
BORDER = "border:1px solid #8884;border-radius:6px;padding:.5em .7em"


def some(names: Sequence[str], most: int = 3) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if names[most:] else "")


def spans(numbers: Sequence[int], most: int = 6) -> str:
    """Rising whole numbers, with each run as its ends: "0 to 3, 7"."""
    runs = [[n for _, n in run] for _, run in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    return some([f"{run[0]} to {run[-1]}" if run[1:] else str(run[0]) for run in runs], most)


def command_line(words: Iterable[str]) -> str:
    """Safe to paste: a file's name is neither expanded nor taken for an option."""
    return shlex.join(f"./{word}" if word.startswith("-") and word not in OPTIONS else word for word in words)


def cell(value: object) -> str:
    if value is None:
        return ""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:,.0f}" if 1e3 <= abs(value) < 1e7 else f"{value:.4g}"
    return one_line(str(value))


def escape_html(text: str) -> str:
    # A dollar in an element of its own cannot pair up with another, so MathJax leaves the text alone.
    return re.sub(r"[$\\]", r"<span>\g<0></span>", html.escape(printable(text)))


def grid(table: Table, rows: Sequence[Row]) -> list[list[str]]:
    names = list(dict.fromkeys(name for row in table.rows for name in row))
    return [[cell(name) for name in names], *([cell(row.get(name)) for name in names] for row in rows)]


def plain_text(passage: Passage) -> str:
    return printable("".join(f"⟦{span.text}⟧" if span.marked else span.text for span in passage.spans))


def stacked(parts: Iterable[Part]) -> list[str | Table | Passage]:
    return [each for part in parts for each in (part.passages if isinstance(part, Columns) else [part])]


def shown(parts: Iterable[Part]) -> list[Part]:
    return [part for part in parts if (part.rows if isinstance(part, Table) else part)]


def to_text(verdict: str, parts: Iterable[Part]) -> str:
    def render(part: str | Table | Passage) -> str:
        if isinstance(part, str):
            return one_line(part)
        if isinstance(part, Passage):
            return "\n  ".join([one_line(part.caption), *plain_text(part).split("\n")])
        rows = part.kept(FOLDED_ROWS) if part.folded else part.rows
        cells = grid(part, rows)
        widths = [min(48, max(map(len, column))) for column in zip(*cells, strict=True)]
        lines = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in cells]
        more = [f"... and {len(part.rows) - len(rows)} more"] if len(rows) < len(part.rows) else []
        return "\n  ".join([one_line(part.caption), *lines, *more])

    return "\n\n".join(map(render, stacked(shown([verdict, *parts]))))


def _span_html(span: Span) -> str:
    if span.marked:
        return f'<mark title="{html.escape(one_line(span.note))}">{escape_html(span.text)}</mark>'
    if span.colour:
        title = html.escape(one_line(span.note))
        style = f"color:{span.colour};color:color-mix(in srgb,{span.colour} 65%,currentColor)"  # for either theme
        return f'<span style="{style}" title="{title}">{escape_html(span.text)}</span>'
    return escape_html(span.text)


def _part_html(part: Part) -> str:
    if isinstance(part, str):
        return f"<p>{escape_html(part)}</p>"
    if isinstance(part, Columns):
        columns = "".join(f'<div style="{COLUMN}">{_part_html(passage)}</div>' for passage in part.passages)
        return f'<div style="{COLUMNS}">{columns}</div>'
    caption = escape_html(part.caption)
    if isinstance(part, Passage):
        style = f"white-space:pre-wrap;overflow-wrap:anywhere;margin:.2em 0 .8em;{BORDER}"
        text = "".join(map(_span_html, part.spans))
        return f'<small style="align-self:end">{caption}</small><div style="{style}">{text}</div>'
    lines = [
        "".join(f'<{tag} style="text-align:left">{escape_html(text)}</{tag}>' for text in line)
        for index, line in enumerate(grid(part, part.rows))
        for tag in ["td" if index else "th"]
    ]
    body = "".join(f"<tr>{line}</tr>" for line in lines[1:])
    table = f'<table style="{TABLE}"><thead><tr>{lines[0]}</tr></thead><tbody>{body}</tbody></table>'
    return f"<details{'' if part.folded else ' open'}><summary>{caption}</summary>{table}</details>"


def to_html(verdict: str, parts: Iterable[Part]) -> str:
    body = "".join(map(_part_html, shown(parts)))
    return f'<div class="mathjax_ignore tex2jax_ignore"><p><strong>{escape_html(verdict)}</strong></p>{body}</div>'
