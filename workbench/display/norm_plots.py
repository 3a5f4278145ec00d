"""Histograms: of norm weights, and of any arrays."""

import itertools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.ticker import MaxNLocator

from workbench.display.colours import BAD, FAINT, SERIES
from workbench.display.figure import Figure, label, labels, plot

BINS, MOST_KINDS = 60, 10
# As `histograms` colours its first arrays. None is red, since in a file that lacks its +1 the second is the right one.
STORED, PLUS_ONE, CHECKPOINT = SERIES[:3]
FILLED: dict[str, Any] = {"fill": True, "alpha": 0.7}


def value_range(values: np.ndarray, *shown: float) -> tuple[float, float]:
    """All but the outer half percent at each end, and the values that must be `shown`."""
    finite = values[np.isfinite(values)].astype(float)
    low, high = np.percentile(finite, [0.5, 99.5]) if len(finite) else (0, 1)
    low, high = min([low, *shown]), max([high, *shown])
    margin = 0.04 * (high - low) or 0.5 * max(1, abs(high))
    return low - margin, high + margin


def heights(values: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Counts scaled to a peak of 1. Values outside the edges count in the end bins."""
    counts = np.histogram(values[np.isfinite(values)].clip(edges[0], edges[-1]), edges)[0]
    return counts / max(1, counts.max())


@plot("Histograms of the stored norm weights, by layer and kind")
def ridges(figure: Figure, kinds: Mapping[str, Mapping[int | None, np.ndarray]]) -> None:
    """A column for each kind of norm, with a histogram for each layer."""
    layered = {kind: norms for kind, norms in kinds.items() if None not in norms} or dict(kinds)
    layered = dict(list(layered.items())[:MOST_KINDS])
    depth = 1 + max(layer or 0 for norms in layered.values() for layer in norms)
    columns = figure.grid(min(16, max(2.6, 1.2 + 0.17 * depth)), 1, len(layered), abreast=2, sharey=True)
    for axes, (kind, norms) in zip(columns, layered.items(), strict=True):
        edges = np.linspace(*value_range(np.concatenate(list(norms.values())), 0, 1), BINS + 1)
        for layer, values in norms.items():
            base = (layer or 0) + 0.4
            axes.stairs(base - 0.85 * heights(values, edges), edges, baseline=base, color=STORED, **FILLED)
            if np.isfinite(values).all():
                axes.plot([np.clip(values.mean(), edges[0], edges[-1])], [base], "^", color="black", markersize=3)
            else:
                axes.text(edges[0], base, " NaN or infinite", color=BAD, fontsize=8)
        for mark in 0, 1:
            axes.axvline(mark, color=FAINT, linewidth=0.7, linestyle=":")
        axes.set_title(label(kind, 22), fontsize=9 if figure.narrow or len(layered) <= 6 else 7)
        axes.set(xlim=edges[[0, -1]], ylim=(depth - 0.4, -0.6))
    columns[0].yaxis.set_major_locator(MaxNLocator(16, integer=True, min_n_ticks=1))
    columns[0].set_ylabel("layer")
    figure.supxlabel("weight as stored (▲ mean; dotted: 0 and 1)", fontsize=10)


@plot("One layer's norm weights under each convention")
def conventions(figure: Figure, norms: Mapping[str, np.ndarray], offsets: Mapping[str, float]) -> None:
    """Each norm's histogram as the GGUF stores it, with 1 added, and in the checkpoint where `offsets` has its own."""
    columns = min(len(norms), 3 if len(norms) in (5, 6, 9) else 4)
    rows = math.ceil(len(norms) / columns)
    grid = figure.grid(0.4 + (1.2 if figure.narrow else 2) * rows, rows, columns)
    for axes, (name, values) in zip(grid, norms.items(), strict=False):
        low, high = value_range(values)
        edges = np.linspace(low, high, BINS // 2 + 1)
        shifts = {"in the checkpoint": (-offsets[name], CHECKPOINT)} if offsets[name] else {}
        shifts |= {"as stored": (0, STORED), "as an engine that adds 1 applies it": (1, PLUS_ONE)}
        for convention, (shift, colour) in shifts.items():
            axes.stairs(heights(values, edges), edges + shift, color=colour, label=convention, **FILLED)
        axes.set_title(label(name, 32) + ("" if offsets[name] == max(offsets.values()) else " (no +1)"), fontsize=10)
        axes.set_yticks([])
        axes.spines["left"].set_visible(False)
    for axes in grid[len(norms) :]:
        axes.set_visible(False)
    figure.key(*grid[0].get_legend_handles_labels(), columns=3)
    figure.supxlabel("weight", fontsize=10)


@plot("A histogram of each array, on one axis")
def histograms(figure: Figure, arrays: Mapping[str, Any], xlabel: str = "value") -> None:
    """Each is scaled to one height. The outer half percent at each end counts in the end bins."""
    flat = {name: np.ravel(np.asarray(array, np.float32)) for name, array in arrays.items()}
    (axes,), edges = figure.grid(2.4), np.linspace(*value_range(np.concatenate(list(flat.values()))), BINS + 1)
    shapes = [
        axes.stairs(heights(values, edges), edges, color=colour, **FILLED)
        for values, colour in zip(flat.values(), itertools.cycle(SERIES))
    ]
    axes.set(xlabel=label(xlabel), yticks=[])
    axes.spines["left"].set_visible(False)
    names = [
        name + ("" if np.isfinite(values).all() else " (not all finite)")
        for name, values in zip(labels(flat, 40), flat.values(), strict=True)
    ]
    figure.key(shapes, names, columns=3)
