"""The ranking of hypotheses, and the curve of a fitted value."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.ticker import NullLocator

from workbench.display.colours import FAINT, GOOD
from workbench.display.document import Row
from workbench.display.figure import Figure, label, plot, row_labels

SHOWN = 10


@plot("Mean logit gap of each hypothesis, and of each fitted value")
def ranking_and_curves(
    figure: Figure, ranking: Sequence[Row], curves: Mapping[str, Mapping[float, float]], fitted: Mapping[str, float]
) -> None:
    complete = [row for row in ranking if row["replayed"] == "all"]
    rows = [row for index, row in enumerate(complete) if index < SHOWN or row["hypothesis"] == "healthy"]
    height = max(3.0, 1.3 + (0.36 if figure.narrow else 0.27) * len(rows))
    axes, *others = figure.grid(height, 1, 1 + len(curves))
    logit_gaps = [row["mean logit gap"] for row in rows]
    bars = axes.barh(range(len(rows)), logit_gaps, 0.65, color=[GOOD if row["fits"] else FAINT for row in rows])
    texts = [f"{row['mean logit gap']:.2g}{'  fits' if row['fits'] else ''}" for row in rows]
    axes.bar_label(bars, texts, padding=4, fontsize=9)
    tolerances = {index - 0.38: row["tolerance"] for index, row in enumerate(rows) if row["tolerance"] is not None}
    axes.plot(list(tolerances.values()), list(tolerances), "v", color="black", markersize=5, label="tolerance")
    axes.set_yticks(range(len(rows)), row_labels(figure, [row["hypothesis"] for row in rows]))
    axes.set_xscale("symlog", linthresh=1e-3, linscale=0.4)
    right = (30 if figure.narrow else 6) * max(0.01, *logit_gaps)  # with room for the bars' labels
    axes.set(xlabel="mean logit gap, logits", xlim=(0, right), ylim=(len(rows) - 0.5, -0.7))
    axes.xaxis.get_major_locator().set_params(numticks=4 if figure.narrow else 8)
    axes.legend(frameon=False, fontsize=9, loc="lower right", bbox_to_anchor=(1, 0.97))
    for axes, (name, curve) in zip(others, curves.items(), strict=True):
        axes.plot(list(curve), list(curve.values()), "o-", color=GOOD, markersize=4)
        axes.axvline(value := fitted[name], color=FAINT, linestyle=":")
        axes.set(xscale="log", xlabel=label(name), ylabel="mean logit gap, logits")
        axes.xaxis.set_minor_locator(NullLocator())
        ticks = [min(curve), value, max(curve)]
        axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])


@plot("The correct model's logit gap at each position of each sample")
def gaps_by_position(figure: Figure, samples: Sequence[tuple[range, np.ndarray]]) -> None:
    (axes,) = figure.grid(3)
    for number, (positions, logit_gaps) in enumerate(samples[:SHOWN], 1):
        axes.plot(positions, logit_gaps, "o", markersize=4, alpha=0.8, label=f"sample {number}")
    axes.set(xlabel="position", ylabel="logit gap, logits")
    figure.key(*axes.get_legend_handles_labels(), columns=5, narrow_columns=3)
