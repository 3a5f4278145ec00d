"""Plots of the validation table."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.ticker import MaxNLocator, NullFormatter, PercentFormatter, StrMethodFormatter

from workbench.display.colours import BAD, FAINT, GOOD, OTHER, SERIES
from workbench.display.figure import Figure, label, labels, plot, row_labels

VERDICT_COLOURS = {"baseline": "black", "matches": GOOD, "worse": BAD, "better": OTHER}
MARKERS = "osD^vP*X"


class Dot(NamedTuple):
    model: str
    score: tuple[float, float, float]  # with the ends of its interval
    verdict: str
    percentage: bool
    published: Sequence[float]

    def whiskers(self) -> np.ndarray:
        value, low, high = self.score
        return np.nan_to_num([[value - low], [high - value]], posinf=0).clip(0)


def scale(axes: Any, side: str, dots: Sequence[Dot]) -> None:
    """Logarithmic where a broken model's perplexity would squeeze the others into a point."""
    axis, values = getattr(axes, f"{side}axis"), [dot.score[0] for dot in dots if np.isfinite(dot.score[0])]
    if all(dot.percentage for dot in dots):
        axis.set(major_formatter=PercentFormatter(1, decimals=0), major_locator=MaxNLocator(6, steps=[1, 2, 5, 10]))
    elif values and 0 < 20 * min(values) < max(values):
        axes.set(**{f"{side}scale": "log"})
        axis.set(major_formatter=StrMethodFormatter("{x:,g}"), minor_formatter=NullFormatter())


@plot("Each model's score on each benchmark")
def score_intervals(figure: Figure, panels: Mapping[str, Sequence[Dot]], credit: str) -> None:
    height = 0.7 + (0.45 if figure.narrow else 0.28) * max(map(len, panels.values()))
    grid = figure.grid(0.3 + len(panels) * height, len(panels))
    for axes, (benchmark, dots) in zip(grid, panels.items(), strict=True):
        for row, dot in enumerate(dots):
            colour = VERDICT_COLOURS.get(dot.verdict, FAINT)
            axes.errorbar(dot.score[0], row, xerr=dot.whiskers(), color=colour, marker="o", capsize=3)
            (verdict,) = row_labels(figure, [dot.verdict])
            axes.text(1.02, row, verdict, color=colour, va="center", size=9, transform=axes.get_yaxis_transform())
            for value in dot.published:
                (mark,) = axes.plot(value, row, "D", color="#e07b00", fillstyle="none", zorder=3)
                if not figure.legends:
                    figure.key([mark], [credit], columns=1)
        axes.axvline(dots[0].score[0], color=FAINT, linewidth=0.8, linestyle=":")
        axes.set_yticks(range(len(dots)), row_labels(figure, [dot.model for dot in dots]))
        axes.set_ylim(len(dots) - 0.5, -0.5)
        axes.set_title(f"{label(benchmark)}, 95% intervals", loc="center" if figure.narrow else "left", fontsize=10)
        scale(axes, "x", dots)
        if figure.narrow:
            axes.xaxis.get_major_locator().set_params(**{"numticks" if axes.get_xscale() == "log" else "nbins": 3})


@plot("Each file's scores against its size and its decoding speed")
def quality_against_cost(
    figure: Figure, panels: Mapping[str, Sequence[Dot]], costs: Mapping[str, tuple[int, float]]
) -> None:
    """`costs` holds each model's bytes and its tokens a second."""
    grid = figure.grid(0.8 + 2.2 * len(panels), len(panels), 2, abreast=2, sharex="col", sharey="row")
    for by_size, by_speed, (benchmark, dots) in zip(grid[::2], grid[1::2], panels.items(), strict=True):
        for index, dot in enumerate(dots):
            size, speed = costs[dot.model]
            style = {"color": SERIES[index % len(SERIES)], "fmt": MARKERS[index % len(MARKERS)], "capsize": 3}
            for axes, cost in (by_size, size / 1e6), (by_speed, speed):
                axes.errorbar(cost, dot.score[0], yerr=dot.whiskers(), **style)
        by_size.set_ylabel(label(benchmark, 28))
        scale(by_size, "y", dots)
    for axes, name, column in (grid[-2], "file size, MB", 0), (grid[-1], "decode, tokens/s", 1):
        axes.set(xlabel=name, xlim=(0, 1.1 * max(cost[column] for cost in costs.values()) / (1e6, 1)[column]))
    names = labels([dot.model for dot in next(iter(panels.values()))], 40)
    figure.key(grid[0].containers, names, columns=3)
