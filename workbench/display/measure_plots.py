"""Plots of speed, of scores, and of what quantizations cost. Each takes the table or the fields of its result."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.colors import LogNorm
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter, PercentFormatter, StrMethodFormatter

from workbench.display.colours import BAD, FAINT, GOOD, OTHER, SERIES
from workbench.display.document import Row, cell
from workbench.display.figure import Figure, label, labels, plot, row_labels

PHASES = ("prefill", "decode")
VERDICT_COLOURS = {"baseline": "black", "matches": GOOD, "worse": BAD, "better": OTHER}
MARKERS = "osD^vP*X"
LEAST_KL = 1e-6  # a logarithmic axis has no 0
DECADES = 3  # that the map's colours span


def whiskers(value: Any, low: Any, high: Any) -> np.ndarray:
    """For one point or for several. An end that is unknown gets none."""
    return np.nan_to_num([value - low, high - value], posinf=0).clip(0).reshape(2, -1)


def medians_and_ranges(rounds: Sequence[Sequence[float]]) -> tuple[np.ndarray, np.ndarray]:
    middle, low, high = np.array([np.percentile(rates, [50, 0, 100]) for rates in rounds]).T
    return middle, whiskers(middle, low, high)


def style_of(index: int) -> dict[str, Any]:
    return {"color": SERIES[index % len(SERIES)], "fmt": MARKERS[index % len(MARKERS)], "capsize": 3}


def logarithmic(axis: Any, ticks: Sequence[float] = (1, 2, 5)) -> None:
    axis.axes.set(**{f"{axis.axis_name}scale": "log"})
    axis.set_major_locator(LogLocator(subs=ticks))
    axis.set(major_formatter=StrMethodFormatter("{x:,g}"), minor_formatter=NullFormatter())


def scale(axis: Any, lines: pd.DataFrame) -> None:
    """Logarithmic where a broken model's perplexity would squeeze the others into a point."""
    scores = lines.score[np.isfinite(lines.score)]
    if lines.correct.notna().all():
        axis.set(major_formatter=PercentFormatter(1, decimals=0), major_locator=MaxNLocator(6, steps=[1, 2, 5, 10]))
    elif 0 < 20 * scores.min() < scores.max():
        logarithmic(axis, ticks=[1])


@plot("Prefill and decode speed of each program")
def speed_bars(figure: Figure, programs: Mapping[str, Mapping[str, Sequence[float]]]) -> None:
    timed = next(iter(programs.values()))
    for phase, axes in zip(timed, figure.grid(0.9 + 0.5 * len(programs), 1, len(timed), sharey=True), strict=True):
        medians, ranges = medians_and_ranges([phases[phase] for phases in programs.values()])
        bars = axes.barh(labels(programs), medians, 0.6, xerr=ranges, color=[GOOD, FAINT][: len(programs)], capsize=3)
        axes.bar_label(bars, fmt=lambda rate: cell(float(rate)), padding=5, fontsize=9)
        axes.margins(x=len(timed) * (0.225 if figure.narrow else 0.09))
        axes.locator_params(axis="x", nbins=8 // len(timed))
        axes.set(xlabel=f"{phase},\ntokens a second", ylim=(len(programs) - 0.5, -0.5))


@plot("Speed, share of memory bandwidth and cache size against context length, by back end")
def speed_curves(figure: Figure, runs: Sequence[Row]) -> None:
    prefill, decode, share, memory = figure.grid(5.4, 2, 2, sharex=True)
    for (name, own), colour in zip(pd.DataFrame(runs).groupby("backend", sort=False), SERIES, strict=False):
        style = {"color": colour, "marker": "o", "markersize": 4}
        for axes, phase in zip((prefill, decode), PHASES, strict=True):
            medians, ranges = medians_and_ranges([speeds[phase] for speeds in own.speeds])
            axes.errorbar(own.depth, medians, ranges, capsize=3, label=name, **style)
            axes.set_ylabel(f"{phase}, tokens a second")
            logarithmic(axes.yaxis)
        share.plot(own.depth, own.bandwidth_share, **style)
        memory.plot(own.depth, own.cache_bytes / 1e6, **style)
    share.set(ylabel="decode's share of the\nmeasured bandwidth", xlabel="tokens in the context", ylim=(0, None))
    share.locator_params(axis="x", integer=True, min_n_ticks=1, nbins=4 if figure.narrow else 8)
    share.yaxis.set_major_formatter(PercentFormatter(1))
    memory.set(ylabel="KV cache, MB", xlabel="tokens in the context", ylim=(0, None))
    figure.key(*prefill.get_legend_handles_labels(), columns=3, narrow_columns=3)


@plot("Each model's score on each benchmark")
def score_intervals(figure: Figure, table: pd.DataFrame, published: Mapping[Any, float], credit: str) -> None:
    """`published` holds figures by model and benchmark."""
    panels = table.groupby("benchmark", sort=False)
    height = 0.7 + (0.45 if figure.narrow else 0.28) * panels.size().max()
    for axes, (name, lines) in zip(figure.grid(0.3 + len(panels) * height, len(panels)), panels, strict=True):
        for row, line in lines.reset_index().iterrows():
            colour = VERDICT_COLOURS.get(line.verdict, FAINT)
            interval = whiskers(line.score, line.low, line.high)
            axes.errorbar(line.score, row, xerr=interval, color=colour, marker="o", capsize=3)
            (verdict,) = row_labels(figure, [line.verdict])
            axes.text(1.02, row, verdict, color=colour, va="center", size=9, transform=axes.get_yaxis_transform())
            if (line.model, name) in published:
                (mark,) = axes.plot(published[line.model, name], row, "D", color="#e07b00", fillstyle="none", zorder=3)
                if not figure.legends:
                    figure.key([mark], [credit], columns=1)
        axes.axvline(lines.score.iloc[0], color=FAINT, linewidth=0.8, linestyle=":")
        axes.set_yticks(range(len(lines)), row_labels(figure, lines.model))
        axes.set_ylim(len(lines) - 0.5, -0.5)
        axes.set_title(f"{label(str(name))}, 95% intervals", loc="center" if figure.narrow else "left", fontsize=10)
        scale(axes.xaxis, lines)
        if figure.narrow:
            axes.xaxis.get_major_locator().set_params(**{"numticks" if axes.get_xscale() == "log" else "nbins": 3})


@plot("Each file's scores against its size and its decoding speed")
def quality_against_cost(figure: Figure, table: pd.DataFrame, costs: Mapping[str, tuple[float, float]]) -> None:
    """`costs` holds the megabytes and the tokens a second of each model that is to be shown."""
    panels = table[table.model.isin(costs)].groupby("benchmark", sort=False)
    grid = figure.grid(0.8 + 2.2 * len(panels), len(panels), 2, abreast=2, sharex="col", sharey="row")
    for by_size, by_speed, (name, lines) in zip(grid[::2], grid[1::2], panels, strict=True):
        for index, (_, line) in enumerate(lines.iterrows()):
            for axes, cost in zip((by_size, by_speed), costs[line.model], strict=True):
                axes.errorbar(cost, line.score, whiskers(line.score, line.low, line.high), **style_of(index))
        by_size.set_ylabel(label(str(name), 28))
        scale(by_size.yaxis, lines)
    largest, fastest = np.max(list(costs.values()), axis=0)
    grid[-2].set(xlabel="file size, MB", xlim=(0, 1.1 * largest))
    grid[-1].set(xlabel="decode, tokens/s", xlim=(0, 1.1 * fastest))
    figure.key(grid[0].containers, labels(costs, 40), columns=3)


@plot("Each file's mean KL divergence against its size")
def kl_against_size(figure: Figure, table: pd.DataFrame, noise: float | None) -> None:
    (axes,) = figure.grid(3.4)
    estimates = np.maximum(table[["kl", "kl_low", "kl_high"]].to_numpy(), LEAST_KL)
    if finite := [max(level, LEAST_KL) for level in [*estimates.flat, noise or math.nan] if math.isfinite(level)]:
        logarithmic(axes.yaxis)
        axes.set_ylim(min(finite) / 1.5, max(finite) * 1.5)
    handles, names = [], []
    for index, (name, size, estimate) in enumerate(zip(labels(table.file, 40), table["size"], estimates, strict=True)):
        handles.append(axes.errorbar(size / 1e6, estimate[0], whiskers(*estimate), **style_of(index)))
        names.append(name + ("" if math.isfinite(estimate[0]) else " (NaN)"))
    if noise:
        handles.append(axes.axhline(noise, color=FAINT, linestyle=":"))
        names.append("the back end's own noise")
    axes.set(xlabel="file size, MB", ylabel="mean KL, nats")
    figure.key(handles, names, columns=3)


@plot("The KL divergence that each matrix causes alone, by kind and layer")
def kl_map(figure: Figure, cells: Mapping[tuple[str, int | None], float], layers: int) -> None:
    """A tensor outside the layers has None for its layer, and shows only among the sums."""
    kinds = sorted({kind for kind, _ in cells})
    values, sums = np.ma.masked_all((len(kinds), layers)), np.zeros(len(kinds))
    grid, bars = figure.grid(1.3 + 0.3 * max(4, len(kinds)), 1, 2, width_ratios=[4, 1])
    for (kind, layer), kl in cells.items():
        row = kinds.index(kind)
        if not math.isfinite(kl):
            grid.plot(layer or 0, row, "x", color=BAD)
            continue
        sums[row] += kl
        if layer is not None:
            values[row, layer] = max(kl, math.ulp(1))
    top = max(values.filled(0).max(initial=0), LEAST_KL)
    if kinds:
        image = grid.imshow(values, cmap="Blues", norm=LogNorm(top / 10**DECADES, top, clip=True), aspect="auto")
        figure.colorbar(image, label="KL, nats", location="top" if figure.narrow else "right", pad=0.02)
    grid.set_xlabel("layer")
    grid.xaxis.set_major_locator(MaxNLocator(integer=True))
    bars.barh(range(len(kinds)), sums, 0.65, color=GOOD)
    bars.set(xlabel="KL of each kind, nats", ylim=(max(1, len(kinds)) - 0.5, -0.5))
    bars.xaxis.set_major_locator(MaxNLocator(3))
    for axes in grid, bars:
        axes.set_yticks(range(len(kinds)), row_labels(figure, kinds))
