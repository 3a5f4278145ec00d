"""Plots of throughput."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.ticker import LogLocator, NullFormatter, PercentFormatter, StrMethodFormatter

from workbench.display.colours import FAINT, GOOD, SERIES
from workbench.display.document import cell
from workbench.display.figure import Figure, labels, plot

Rates = Sequence[float]
PHASES = ("prefill", "decode")


class Point(NamedTuple):
    depth: int
    prefill: Rates
    decode: Rates
    bandwidth_share: float
    cache_bytes: int


def medians_and_ranges(rounds: Sequence[Rates]) -> tuple[np.ndarray, np.ndarray]:
    low, middle, high = np.array([np.percentile(rates, [0, 50, 100]) for rates in rounds]).T
    return middle, np.array([middle - low, high - middle])


@plot("Prefill and decode speed of each program")
def speed_bars(figure: Figure, programs: Mapping[str, tuple[Rates, Rates]]) -> None:
    for index, axes in enumerate(figure.grid(0.9 + 0.5 * len(programs), 1, 2, sharey=True)):
        medians, ranges = medians_and_ranges([phases[index] for phases in programs.values()])
        bars = axes.barh(labels(programs), medians, 0.6, xerr=ranges, color=[GOOD, FAINT][: len(programs)], capsize=3)
        axes.bar_label(bars, fmt=lambda rate: cell(float(rate)), padding=5, fontsize=9)
        axes.margins(x=0.45 if figure.narrow else 0.18)
        axes.locator_params(axis="x", nbins=4)
        axes.set(xlabel=f"{PHASES[index]}, tokens a second", ylim=(len(programs) - 0.5, -0.5))


@plot("Speed, share of memory bandwidth and cache size against context length, by back end")
def speed_curves(figure: Figure, backends: Mapping[str, Sequence[Point]]) -> None:
    prefill, decode, share, memory = figure.grid(5.4, 2, 2, sharex=True)
    for (name, points), colour in zip(backends.items(), SERIES, strict=False):
        depths, style = [point.depth for point in points], {"color": colour, "marker": "o", "markersize": 4}
        for axes, phase in zip((prefill, decode), PHASES, strict=True):
            axes.errorbar(
                depths, *medians_and_ranges([getattr(p, phase) for p in points]), capsize=3, label=name, **style
            )
            axes.set(yscale="log", ylabel=f"{phase}, tokens a second")
            axes.yaxis.set(major_formatter=StrMethodFormatter("{x:,g}"), minor_formatter=NullFormatter())
            axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        share.plot(depths, [point.bandwidth_share for point in points], **style)
        memory.plot(depths, [point.cache_bytes / 1e6 for point in points], **style)
    share.set(ylabel="decode's share of the\nmeasured bandwidth", xlabel="tokens in the context", ylim=(0, None))
    share.locator_params(axis="x", integer=True, min_n_ticks=1, nbins=4 if figure.narrow else 8)
    share.yaxis.set_major_formatter(PercentFormatter(1))
    memory.set(ylabel="KV cache, MB", xlabel="tokens in the context", ylim=(0, None))
    figure.key(*prefill.get_legend_handles_labels(), columns=3, narrow_columns=3)
