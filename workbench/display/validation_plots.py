"""Plots of the validation table."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.ticker import MaxNLocator, NullFormatter, PercentFormatter, StrMethodFormatter

from workbench.display.colours import BAD, FAINT, GOOD, OTHER, SPARE_COLOURS
from workbench.display.figure import Figure, label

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


def score_intervals(panels: Mapping[str, Sequence[Dot]], credit: str) -> Figure:
    models = max(map(len, panels.values()))
    figure = Figure(10, 0.3 + len(panels) * (0.7 + 0.28 * models), "Each model's score on each benchmark")
    for axes, (benchmark, dots) in zip(figure.grid(len(panels)), panels.items(), strict=True):
        for row, dot in enumerate(dots):
            colour = VERDICT_COLOURS.get(dot.verdict, FAINT)
            axes.errorbar(dot.score[0], row, xerr=dot.whiskers(), color=colour, marker="o", capsize=3)
            axes.text(1.02, row, dot.verdict, color=colour, va="center", size=9, transform=axes.get_yaxis_transform())
            for value in dot.published:
                (mark,) = axes.plot(value, row, "D", color="#e07b00", fillstyle="none", zorder=3)
                if not figure.legends:
                    figure.legend([mark], [credit], loc="outside lower right", frameon=False, fontsize=9)
        axes.axvline(dots[0].score[0], color=FAINT, linewidth=0.8, linestyle=":")
        axes.set_yticks(range(len(dots)), [label(dot.model) for dot in dots])
        axes.set_ylim(len(dots) - 0.5, -0.5)
        axes.set_title(f"{label(benchmark)}, with 95% intervals", loc="left", fontsize=10)
        scale(axes, "x", dots)
    return figure


def quality_against_cost(panels: Mapping[str, Sequence[Dot]], costs: Mapping[str, tuple[int, float]]) -> Figure:
    """`costs` holds each model's bytes and its tokens a second."""
    figure = Figure(10, 1 + 2.2 * len(panels), "Each file's scores against its size and its decoding speed")
    grid, colours = figure.grid(len(panels), 2, sharex="col", sharey="row"), (GOOD, BAD, OTHER, *SPARE_COLOURS)
    for by_size, by_speed, (benchmark, dots) in zip(grid[::2], grid[1::2], panels.items(), strict=True):
        for index, dot in enumerate(dots):
            size, speed = costs[dot.model]
            style = {"color": colours[index % len(colours)], "fmt": MARKERS[index % len(MARKERS)], "capsize": 3}
            for axes, cost in (by_size, size / 1e6), (by_speed, speed):
                axes.errorbar(cost, dot.score[0], yerr=dot.whiskers(), **style)
        by_size.set_ylabel(label(benchmark, 28))
        scale(by_size, "y", dots)
    for axes, name, column in (grid[-2], "file size, MB", 0), (grid[-1], "decode, tokens a second", 1):
        axes.set(xlabel=name, xlim=(0, 1.1 * max(cost[column] for cost in costs.values()) / (1e6, 1)[column]))
    names = [label(dot.model, 40) for dot in next(iter(panels.values()))]
    figure.legend(grid[0].containers, names, loc="outside upper center", ncols=3, frameon=False, fontsize=9)
    return figure
