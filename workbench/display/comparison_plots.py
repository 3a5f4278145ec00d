"""The map of a comparison."""

from collections.abc import Mapping

import numpy as np
from matplotlib.colors import LinearSegmentedColormap, TwoSlopeNorm
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator

from workbench.display.colours import BAD, FAINT, GOOD
from workbench.display.figure import Figure

SHADES = LinearSegmentedColormap.from_list(
    "mismatch", [(0, "#eef4fa"), (0.5, "#9cc3e4"), (0.5, "#fbd5a5"), (0.75, "#e8684a"), (1, "#7a0f14")]
)
DECADES = 6


def tap_map(
    ratios: Mapping[str, float], first: str | None, kl: np.ndarray | None, kl_floor: np.ndarray | None
) -> Figure:
    """`ratios` is each tap's error over its floor, in the order of the forward pass."""
    depth = 1 + max((int(tap.split(".")[1]) for tap in ratios if "." in tap), default=0)
    kinds = list(dict.fromkeys(tap.rpartition(".")[2] for tap in ratios))

    def place(tap: str) -> tuple[int, int]:
        layer = int(tap.split(".")[1]) if "." in tap else 0 if tap == "embed" else depth - 1
        return kinds.index(tap.rpartition(".")[2]), layer

    cells = np.full((len(kinds), depth), np.nan)
    for tap, ratio in ratios.items():
        cells[place(tap)] = np.log10(np.nan_to_num(ratio, nan=np.inf).clip(1e-2, 10**DECADES))
    figure = Figure(10, 3.9 if kl is None else 5.8, "Error at each layer and tap against its floor, and KL by position")
    axes, *below = figure.grid(1) if kl is None else figure.grid(2, height_ratios=[2, 1])
    style = {"cmap": SHADES, "norm": TwoSlopeNorm(0, -2, DECADES), "edgecolors": "white", "linewidth": 0.5}
    image = axes.pcolormesh(np.arange(depth + 1) - 0.5, np.arange(len(kinds) + 1) - 0.5, cells, **style)
    axes.set(xlabel="layer", yticks=range(len(kinds)), yticklabels=kinds, ylim=(len(kinds) - 0.5, -0.5))
    axes.xaxis.set_major_locator(MaxNLocator(16, integer=True, min_n_ticks=1))
    axes.set_title(f"First mismatch: {first}" if first else "Every tap is within its floor", fontsize=11, loc="left")
    if first:
        row, column = place(first)
        axes.add_patch(Rectangle((column - 0.5, row - 0.5), 1, 1, fill=False, linewidth=2, clip_on=False))
    bar = figure.colorbar(image, label="unexplained error / floor", pad=0.02)
    bar.set_ticks([-2, 0, 2, 4, 6], labels=["≤ 0.01", "1", "100", "10⁴", "≥ 10⁶"])
    for axes in below:
        axes.plot(kl, color=BAD if first else GOOD, linewidth=1.2, label="A against B")
        if kl_floor is not None:
            axes.plot(kl_floor, color=FAINT, linewidth=1, linestyle="--", label="rounding alone")
        axes.set_yscale("symlog", linthresh=1e-6, linscale=0.5)
        axes.set(xlabel="position", ylabel="KL, nats", ylim=(-2e-7, None))
        axes.yaxis.get_major_locator().set_params(numticks=5)
        axes.legend(frameon=False, fontsize=9, ncols=2, loc="lower right", bbox_to_anchor=(1, 0.95))
    return figure
