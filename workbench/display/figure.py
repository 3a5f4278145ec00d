"""Figures that need no pyplot, that can be drawn again for a phone, and whose labels stay text."""

import base64
import functools
import io
import math
import os
from collections.abc import Callable, Iterable
from typing import Any, Concatenate, ParamSpec

import matplotlib.figure

from workbench.errors import one_line

WIDE, NARROW = 10, 3.6  # inches, shown at 100 pixels each: a notebook's page, and a phone's less its margins
NARROW_TYPE = "application/vnd.gguf-workbench.narrow-figure+json"
NARROW_LINE = 20  # characters of a label beside narrow axes
P = ParamSpec("P")


class Figure(matplotlib.figure.Figure):
    def __init__(self, description: str, narrow: bool) -> None:
        super().__init__((NARROW if narrow else WIDE, 3), dpi=100, layout="constrained", facecolor="white")
        self.description, self.narrow = description, narrow
        self.draw_narrow: Callable[[], Figure] | None = None

    def grid(self, height: float, rows: int = 1, columns: int = 1, *, abreast: int = 1, **options: Any) -> list[Any]:
        """Returns axes in reading order. A narrow figure has only so many `abreast`, and grows downward."""
        count = rows * columns
        if self.narrow and columns > abreast:
            height *= max(1, 0.85 * math.ceil(count / abreast) / rows)  # a legend or a title is not repeated
            rows, columns = math.ceil(count / abreast), abreast
            options.pop("width_ratios", None)
        self.set_figheight(height)
        axes = list(self.subplots(rows, columns, squeeze=False, **options).flat)
        for each in axes:
            each.spines[["top", "right"]].set_visible(False)
            each.tick_params(labelsize=9)
        for spare in axes[count:]:
            spare.set_visible(False)
        return axes[:count]

    def key(self, handles: Any, labels: Any, *, columns: int, narrow_columns: int = 1) -> None:
        """Puts a legend above the axes, and adds the height that it takes."""
        columns = narrow_columns if self.narrow else columns
        self.set_figheight(self.get_figheight() + 0.2 * math.ceil(len(labels) / columns))
        style = {"frameon": False, "fontsize": 9, "handlelength": 1.2, "columnspacing": 1.2}
        self.legend(handles, labels, loc="outside upper center", ncols=columns, **style)

    def _repr_png_(self) -> tuple[bytes, dict[str, Any]]:
        image = io.BytesIO()
        self.savefig(image, format="png", dpi=200 if self.narrow else 150)
        return image.getvalue(), {"width": round(100 * self.get_figwidth()), "alt": self.description}

    def _repr_mimebundle_(self, **_: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        image, metadata = self._repr_png_()
        bundle: dict[str, Any] = {"image/png": image, "text/plain": self.description}
        if self.draw_narrow:
            image, narrow = self.draw_narrow()._repr_png_()
            bundle[NARROW_TYPE] = {"png": base64.b64encode(image).decode(), "width": narrow["width"]}
        return bundle, {"image/png": metadata}


def plot(description: str) -> Callable[[Callable[Concatenate[Figure, P], None]], Callable[P, Figure]]:
    """Turns a function that draws on a figure into one that returns a wide figure, which can redraw itself narrow."""

    def decorate(draw: Callable[Concatenate[Figure, P], None]) -> Callable[P, Figure]:
        def drawn(narrow: bool, /, *args: P.args, **kwargs: P.kwargs) -> Figure:
            draw(figure := Figure(description, narrow), *args, **kwargs)
            figure.draw_narrow = None if narrow else functools.partial(drawn, True, *args, **kwargs)
            return figure

        return functools.partial(drawn, False)

    return decorate


def drawable(text: str) -> str:
    """Matplotlib's font has boxes for most scripts past Cyrillic."""
    return "".join(c if c < "\u0500" or c == "…" else c.encode("unicode_escape").decode() for c in one_line(text))


def shortened(text: str, most: int) -> str:
    """Without its middle, since a file's name ends with its quantization."""
    return text if len(text) <= most else f"{text[: (most - 1) // 2]}…{text[-(most // 2) :]}"


def told_apart(names: Iterable[str], most: int) -> list[str]:
    """Shortens each name. Those that would then look alike keep the place where they part, or else get a number."""
    whole = list(map(drawable, names))
    short, head = [shortened(name, most) for name in whole], most // 4
    for index, twins in look_alikes(whole, short):
        shared = max(len(os.path.commonprefix([whole[index], twin])) for twin in twins)  # noqa: RUF071 (no paths)
        start = shared - head // 2
        short[index] = f"{whole[index][:head]}…{shortened(whole[index][start:], most - head - 1)}"
    for index, _ in look_alikes(whole, short):
        short[index] = f"{shortened(whole[index], most - 4)} #{index + 1}"
    return short


def look_alikes(whole: list[str], short: list[str]) -> list[tuple[int, set[str]]]:
    """Each name that shares its short form with others, and those others."""
    twins = [{name for name, its in zip(whole, short, strict=True) if its == cut} for cut in short]
    return [(index, names - {whole[index]}) for index, names in enumerate(twins) if len(names) > 1]


def labels(names: Iterable[str], most: int = 48) -> list[str]:
    return [name.replace("$", r"\$") for name in told_apart(names, most)]  # a dollar would start a formula


def label(text: str, most: int = 48) -> str:
    return labels([text], most)[0]


def row_labels(figure: Figure, names: Iterable[str]) -> list[str]:
    """Beside narrow axes, a long name is broken over two lines."""

    def broken(text: str) -> str:
        middle = len(text) // 2
        breaks = [i + 1 for i, c in enumerate(text) if c in " _-…" and max(i + 1, len(text) - i - 1) <= NARROW_LINE]
        at = min(breaks, key=lambda i: abs(i - middle), default=middle)
        return f"{label(text[:at].strip())}\n{label(text[at:])}" if len(text) > 15 else label(text)

    return list(map(broken, told_apart(names, 2 * NARROW_LINE - 4))) if figure.narrow else labels(names)
