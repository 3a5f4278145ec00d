"""Figures that need no pyplot, and labels that stay text."""

import io
from typing import Any

import matplotlib.figure

from workbench.display.document import one_line


class Figure(matplotlib.figure.Figure):
    def __init__(self, width: float, height: float, description: str) -> None:
        super().__init__((width, height), dpi=100, layout="constrained", facecolor="white")
        self.description = description

    def grid(self, rows: int = 1, columns: int = 1, **options: Any) -> list[Any]:
        """Axes in reading order."""
        axes = list(self.subplots(rows, columns, squeeze=False, **options).flat)
        for each in axes:
            each.spines[["top", "right"]].set_visible(False)
            each.tick_params(labelsize=9)
        return axes

    def _repr_png_(self) -> tuple[bytes, dict[str, Any]]:
        image = io.BytesIO()
        self.savefig(image, format="png", dpi=150)
        return image.getvalue(), {"width": round(100 * self.get_figwidth()), "alt": self.description}

    def _repr_mimebundle_(self, **_: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        image, metadata = self._repr_png_()
        return {"image/png": image, "text/plain": self.description}, {"image/png": metadata}


def label(text: str, most: int = 48) -> str:
    """A dollar would start a formula, and Matplotlib's font has boxes for most scripts past Cyrillic."""
    text = "".join(c if c < "\u0500" else c.encode("unicode_escape").decode() for c in one_line(text))
    return (text if len(text) <= most else text[: most - 1] + "…").replace("$", r"\$")
