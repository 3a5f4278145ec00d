"""What quantizations cost, and the map of where one loses."""

import math
from collections.abc import Mapping

import numpy as np
from matplotlib.colors import LogNorm
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter, StrMethodFormatter

from workbench.display.colours import BAD, FAINT, GOOD, SERIES
from workbench.display.figure import Figure, labels, plot, row_labels
from workbench.display.measure_plots import MARKERS

LEAST_KL = 1e-6  # a logarithmic axis has no 0
DECADES = 3  # that the map's colours span


@plot("Each file's mean KL divergence against its size")
def kl_against_size(figure: Figure, files: Mapping[str, tuple[int, float, float, float]], noise: float | None) -> None:
    """Each file has its bytes, its KL and the ends of that interval."""
    (axes,) = figure.grid(3.4)
    levels = [level for _, *estimate in files.values() for level in estimate] + ([noise] if noise else [])
    if finite := [max(level, LEAST_KL) for level in levels if math.isfinite(level)]:
        axes.set(yscale="log", ylim=(min(finite) / 1.5, max(finite) * 1.5))
        decimal = {"major_formatter": StrMethodFormatter("{x:g}"), "minor_formatter": NullFormatter()}
        axes.yaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), **decimal)
    handles, names = [], []
    for index, (name, (size, *estimate)) in enumerate(zip(labels(files, 40), files.values(), strict=True)):
        kl, low, high = np.maximum(estimate, LEAST_KL)
        style = {"color": SERIES[index % len(SERIES)], "fmt": MARKERS[index % len(MARKERS)], "capsize": 3}
        handles.append(axes.errorbar(size / 1e6, kl, yerr=np.nan_to_num([[kl - low], [high - kl]]).clip(0), **style))
        names.append(name + ("" if math.isfinite(kl) else " (NaN)"))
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
