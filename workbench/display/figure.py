"""Figures that need no pyplot, that can be drawn again for a phone, and whose labels stay text."""

import base64
import functools
import io
import math
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec

import matplotlib.figure

from workbench.display.document import one_line

WIDE, NARROW = 10, 3.6  # inches, shown at 100 pixels each: a notebook's page, and a phone's less its margins
NARROW_TYPE = "application/vnd.gguf-workbench.narrow-figure+json"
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


def label(text: str, most: int = 48) -> str:
    """A dollar would start a formula, and Matplotlib's font has boxes for most scripts past Cyrillic."""
    text = "".join(c if c < "\u0500" else c.encode("unicode_escape").decode() for c in one_line(text))
    return (text if len(text) <= most else text[: most - 1] + "…").replace("$", r"\$")


def row_label(figure: Figure, text: str) -> str:
    """Beside narrow axes, a long name is broken over two lines."""
    if not figure.narrow or len(text) <= 15:
        return label(text)
    middle = len(text) // 2
    at = min((i + 1 for i, c in enumerate(text) if c in " _-"), key=lambda i: abs(i - middle), default=middle)
    return f"{label(text[:at].strip(), 20)}\n{label(text[at:], 20)}"
