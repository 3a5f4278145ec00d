"""The maps of a comparison: of the whole model, and of one layer."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.colors import LinearSegmentedColormap, TwoSlopeNorm
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator

from workbench.display.colours import BAD, FAINT, GOOD
from workbench.display.figure import Figure, plot

SHADES = LinearSegmentedColormap.from_list(
    "mismatch", [(0, "#cfe2f3"), (0.5, "#8ab8df"), (0.5, "#fbd5a5"), (0.75, "#e8684a"), (1, "#7a0f14")]
)
DECADES = 6


def kind_of(tap: str) -> str:
    return tap.split(".", 2)[-1]


def draw_map(figure: Figure, axes: Any, ratios: np.ndarray, taps: list[str], across: str, title: str) -> None:
    """`ratios` is [taps, columns] of errors over their floors, masked where there is no such tap."""
    cells = np.log10(np.nan_to_num(ratios, nan=np.inf).clip(1e-2, 10**DECADES))
    style = {"cmap": SHADES, "norm": TwoSlopeNorm(0, -2, DECADES)}
    lines = {"edgecolors": "white", "linewidth": 0.5} if cells.shape[1] <= 100 else {}
    image = axes.pcolormesh(
        np.arange(cells.shape[1] + 1) - 0.5, np.arange(len(taps) + 1) - 0.5, cells, **style, **lines
    )
    axes.set(xlabel=across, yticks=range(len(taps)), yticklabels=taps, ylim=(len(taps) - 0.5, -0.5))
    axes.xaxis.set_major_locator(MaxNLocator(5 if figure.narrow else 16, integer=True, min_n_ticks=1))
    figure.suptitle(title, fontsize=10 if figure.narrow else 11)
    place: dict[str, Any] = {"location": "bottom", "aspect": 25} if figure.narrow else {"pad": 0.02}
    bar = figure.colorbar(image, label="unexplained error / floor", **place)
    bar.set_ticks([-2, 0, 2, 4, 6], labels=["≤ 0.01", "1", "100", "10⁴", "≥ 10⁶"], fontsize=9)


@plot("Error at each layer and tap against its floor, and KL by position")
def tap_map(
    figure: Figure, ratios: Mapping[str, float], first: str | None, kl: np.ndarray | None, kl_floor: np.ndarray | None
) -> None:
    """`ratios` is each tap's error over its floor, in the order of the forward pass."""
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
    draw_map(
        figure, axes, cells, kinds, "layer", f"First mismatch: {first}" if first else "Every tap is within its floor"
    )
    if first:
        row, column = place(first)
        axes.add_patch(Rectangle((column - 0.5, row - 0.5), 1, 1, fill=False, linewidth=2, clip_on=False))
    for axes in below:
        axes.plot(kl, color=BAD if first else GOOD, linewidth=1.2, label="A against B")
        if kl_floor is not None:
            axes.plot(kl_floor, color=FAINT, linewidth=1, linestyle="--", label="rounding alone")
        axes.set_yscale("symlog", linthresh=1e-6, linscale=0.5)
        axes.set(xlabel="position", ylabel="KL, nats", ylim=(-2e-7, max(1e-5, axes.get_ylim()[1])))
        axes.yaxis.get_major_locator().set_params(numticks=5)
        axes.legend(
            frameon=False, fontsize=9, ncols=1 if figure.narrow else 2, loc="lower right", bbox_to_anchor=(1, 0.95)
        )


@plot("Error at each tap of one layer and each token, against the tap's floor")
def layer_map(figure: Figure, layer: int, ratios: Mapping[str, np.ndarray], first: str | None) -> None:
    """`ratios` is each tap's error by position, over its floor. `first` is the layer's first mismatch."""
    taps = list(map(kind_of, ratios))
    title = f"Layer {layer}: " + (f"first mismatch at {kind_of(first)}" if first else "no mismatch")
    (axes,) = figure.grid((1.7 if figure.narrow else 1.1) + 0.24 * max(6, len(taps)))
    draw_map(figure, axes, np.stack(list(ratios.values())), taps, "position of the token", title)


@plot("Error of one tap by position, by head and by feature, against its floor")
def tap_profile(figure: Figure, tap: str, errors: Mapping[str, np.ndarray], floor: float) -> None:
    widths = [1 if axis == "head" else 2 for axis in errors]
    least, most = floor / 100, floor * 10**DECADES * 10
    grid = figure.grid(2.4, 1, len(errors), sharey=True, width_ratios=widths)
    for axes, (axis, values) in zip(grid, errors.items(), strict=True):
        shown = np.nan_to_num(values, nan=np.inf).clip(least, most)
        size = 14 if len(shown) < 100 else 4
        axes.scatter(range(len(shown)), shown, size, np.where(shown > floor, BAD, GOOD), linewidths=0)
        line = axes.axhline(floor, color=FAINT, linewidth=0.8)
        axes.set(yscale="log", xlabel="feature within a head" if axis == "feature" and "head" in errors else axis)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
    figure.supylabel("unexplained error", fontsize=10)
    figure.key([line], [f"the floor of {tap}"], columns=1)
