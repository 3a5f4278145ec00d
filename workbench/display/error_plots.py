"""Errors against their tolerance: the maps of `compare`, and the probes of `check`."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.colors import LinearSegmentedColormap, TwoSlopeNorm
from matplotlib.lines import Line2D
from matplotlib.patches import Rectangle
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator

from workbench.display.colours import BAD, FAINT, GOOD
from workbench.display.figure import Figure, plot

SHADES = LinearSegmentedColormap.from_list(
    "mismatch", [(0, "#cfe2f3"), (0.5, "#8ab8df"), (0.5, "#fbd5a5"), (0.75, "#e8684a"), (1, "#7a0f14")]
)
MUTED = "#e4e4e4"
DECADES = 6  # above the tolerance, beyond which all errors look alike
LEAST, MOST = 1e-7, 1e3  # logits, at which no error and an infinite one are drawn


def kind_of(tap: str) -> str:
    return tap.split(".", 2)[-1]


def draw_map(figure: Figure, axes: Any, ratios: np.ndarray, taps: list[str], across: str, title: str) -> None:
    """`ratios` is [taps, columns] of errors over their tolerances, masked where there is no such tap."""
    cells = np.log10(np.nan_to_num(ratios, nan=np.inf).clip(1e-2, 10**DECADES))
    style: dict[str, Any] = {"cmap": SHADES, "norm": TwoSlopeNorm(0, -2, DECADES)}
    style |= {"edgecolors": "white", "linewidth": 0.5} if cells.shape[1] <= 100 else {}
    image = axes.pcolormesh(np.arange(cells.shape[1] + 1) - 0.5, np.arange(len(taps) + 1) - 0.5, cells, **style)
    axes.set(xlabel=across, yticks=range(len(taps)), yticklabels=taps, ylim=(len(taps) - 0.5, -0.5))
    axes.xaxis.set_major_locator(MaxNLocator(5 if figure.narrow else 16, integer=True, min_n_ticks=1))
    figure.suptitle(title, fontsize=10 if figure.narrow else 11)
    place: dict[str, Any] = {"location": "bottom", "aspect": 25} if figure.narrow else {"pad": 0.02}
    bar = figure.colorbar(image, label="unexplained error / tolerance", **place)
    bar.set_ticks([-2, 0, 2, 4, 6], labels=["≤ 0.01", "1", "100", "10⁴", "≥ 10⁶"], fontsize=9)


@plot("Error at each layer and tap against its tolerance, and KL by position")
def tap_map(
    figure: Figure, ratios: Mapping[str, float], first: str | None, kl: np.ndarray | None, rounding: np.ndarray | None
) -> None:
    """`ratios` is each tap's error over its tolerance, in forward order. `rounding` is the KL that rounding causes."""
    depth = 1 + max((int(tap.split(".")[1]) for tap in ratios if "." in tap), default=0)
    kinds = list[str]()
    for before, kind in itertools.pairwise([None, *map(kind_of, ratios)]):
        if kind and kind not in kinds:  # one that only some layers have goes after the one that it follows there
            kinds.insert(kinds.index(before) + 1 if before else 0, kind)

    def place(tap: str) -> tuple[int, int]:
        layer = int(tap.split(".")[1]) if "." in tap else 0 if tap == "embed" else depth - 1
        return kinds.index(kind_of(tap)), layer

    cells = np.ma.array(np.ones((len(kinds), depth)), mask=True)
    for tap, ratio in ratios.items():
        cells[place(tap)] = ratio
    height = (4.5 if figure.narrow else 3.9) + 0.2 * max(0, len(kinds) - 13)
    axes, *below = figure.grid(height) if kl is None else figure.grid(height + 1.9, 2, height_ratios=[2, 1])
    title = f"First mismatch: {first}" if first else "Every tap is within its tolerance"
    draw_map(figure, axes, cells, kinds, "layer", title)
    if first:
        row, column = place(first)
        axes.add_patch(Rectangle((column - 0.5, row - 0.5), 1, 1, fill=False, linewidth=2, clip_on=False))
    for axes in below:
        axes.plot(kl, color=BAD if first else GOOD, linewidth=1.2, label="A against B")
        if rounding is not None:
            axes.plot(rounding, color=FAINT, linewidth=1, linestyle="--", label="rounding alone")
        axes.set_yscale("symlog", linthresh=1e-6, linscale=0.5)
        axes.set(xlabel="position", ylabel="KL, nats", ylim=(-2e-7, max(1e-5, axes.get_ylim()[1])))
        axes.yaxis.get_major_locator().set_params(numticks=5)
        columns = 1 if figure.narrow else 2
        axes.legend(frameon=False, fontsize=9, ncols=columns, loc="lower right", bbox_to_anchor=(1, 0.95))


@plot("Error at each tap of one layer and each token, against the tap's tolerance")
def layer_map(figure: Figure, layer: int, ratios: Mapping[str, np.ndarray], first: str | None) -> None:
    """`ratios` is each tap's error by position, over its tolerance. `first` is the layer's first mismatch."""
    taps = list(map(kind_of, ratios))
    title = f"Layer {layer}: " + (f"first mismatch at {kind_of(first)}" if first else "no mismatch")
    (axes,) = figure.grid((1.7 if figure.narrow else 1.1) + 0.24 * max(6, len(taps)))
    draw_map(figure, axes, np.stack(list(ratios.values())), taps, "position of the token", title)


def draw_dots(axes: Any, x: np.ndarray, errors: np.ndarray, tolerances: np.ndarray, across: str) -> None:
    order, size = x.argsort(), 14 if len(x) < 100 else 4
    axes.plot(x[order], tolerances[order], color=FAINT, linewidth=0.8)
    axes.scatter(x, errors, size, np.where(errors > tolerances, BAD, GOOD), linewidths=0)
    axes.set(yscale="log", xlabel=across)
    axes.xaxis.set_major_locator(MaxNLocator(4, integer=True, min_n_ticks=1))


def explain_dots(figure: Figure, error: str, tolerance: str) -> None:
    figure.supylabel(error, fontsize=10)
    dots = [Line2D([], [], marker="o", markersize=4, linestyle="", color=colour) for colour in (GOOD, BAD)]
    figure.key([*dots, Line2D([], [], color=FAINT)], ["within", "above", tolerance], columns=3)


@plot("Error of one tap by position, by head and by feature, against its tolerance")
def tap_profile(figure: Figure, tap: str, errors: Mapping[str, np.ndarray], tolerance: float) -> None:
    grid = figure.grid(2.4, 1, len(errors), sharey=True, width_ratios=[1 if axis == "head" else 2 for axis in errors])
    for axes, (axis, values) in zip(grid, errors.items(), strict=True):
        shown = np.nan_to_num(values, nan=np.inf).clip(tolerance / 100, tolerance * 10**DECADES * 10)
        across = "feature within a head" if axis == "feature" and "head" in errors else axis
        draw_dots(axes, np.arange(len(shown)), shown, np.full(len(shown), tolerance), across)
    explain_dots(figure, "unexplained error", f"the tolerance of {tap}")


@plot("Error of the logits at each position of each stage, against its tolerance")
def errors_by_stage(
    figure: Figure, probes: Sequence[tuple[str, np.ndarray, np.ndarray, np.ndarray]], failing: str | None
) -> None:
    """Each probe has its stage, and the positions, errors and tolerances of its rows."""
    stages = list(dict.fromkeys(stage for stage, _, errors, _ in probes if not np.isnan(errors).all()))
    if not stages:
        figure.set_figheight(0.6)
        figure.text(0.5, 0.5, "No logits were compared.", ha="center", va="center")
        return
    widths = [2 if stage == "long_context" else 1 for stage in stages]
    grid = figure.grid(2.6, 1, len(stages), abreast=2, sharey=True, width_ratios=widths)
    for axes, stage in zip(grid, stages, strict=True):
        positions, errors, tolerances = map(np.concatenate, zip(*(p[1:] for p in probes if p[0] == stage), strict=True))
        draw_dots(
            axes, positions, errors.clip(LEAST, MOST), tolerances, "token" if stage == "single_token" else "position"
        )
        title, colour = (f"{stage}: fails", BAD) if stage == failing else (stage, "black")
        axes.set_title(title, fontsize=10, color=colour)
    explain_dots(figure, "error, logits", "the tolerance")


@plot("The blocks that were live in each load of the engine, and its error against its tolerance")
def loads_by_block(figure: Figure, loads: Sequence[Any], layers: Sequence[int], wrong: int | None) -> None:
    """Each load has a `name`, the places of its `live` blocks and a `level`. `layers` has each block's."""
    strips, dots = figure.grid(0.9 + 0.27 * len(loads), 1, 2, abreast=2, sharey=True, width_ratios=[2.2, 1])
    for row, load in enumerate(loads):
        colour = BAD if load.level > 1 else GOOD
        shades = [colour if place in load.live else MUTED for place in range(len(layers))]
        strips.bar(range(len(layers)), 0.7, 0.85, row - 0.35, color=shades, linewidth=0)
        dots.scatter(np.clip(load.level, 1 / MOST, 10**DECADES), row, 22, colour)
    if wrong is not None:
        half = max(0.5, len(layers) / (50 if figure.narrow else 90))  # or the frame would hide a thin block
        strips.add_patch(Rectangle((wrong - half, -0.5), 2 * half, len(loads), fill=False, clip_on=False))
    firsts = sorted({layers.index(layer) for layer in layers})
    ticks = firsts[:: -(-len(firsts) // (5 if figure.narrow else 16))]
    names = [str(number) if figure.narrow else f"{load.name}  {number}" for number, load in enumerate(loads, 1)]
    strips.set_xticks(ticks, [str(layers[place]) for place in ticks])
    strips.set(xlabel="blocks, by layer", xlim=(-0.5, len(layers) - 0.5), ylim=(len(loads) - 0.5, -0.5))
    strips.set_yticks(range(len(loads)), names)
    dots.axvline(1, color=FAINT, linewidth=0.8)
    dots.set(xscale="log", xlabel="error /\ntolerance" if figure.narrow else "error / tolerance")
    dots.xaxis.set_major_locator(LogLocator(numticks=3 if figure.narrow else 5))
    dots.xaxis.set_minor_locator(NullLocator())
    keys = {"live; passes": GOOD, "live; fails": BAD, "muted": MUTED}
    figure.key([Rectangle((0, 0), 1, 1, color=colour) for colour in keys.values()], keys, columns=3, narrow_columns=3)
