"""An engine's error on each probe, against what rounding allows."""

from collections.abc import Sequence

import numpy as np
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from workbench.display.colours import BAD, FAINT, GOOD
from workbench.display.figure import Figure, plot

LEAST, MOST = 1e-7, 1e3  # logits, at which no error and an infinite one are drawn


@plot("Error of the logits at each position of each stage, against its floor")
def errors_by_stage(
    figure: Figure, probes: Sequence[tuple[str, np.ndarray, np.ndarray, np.ndarray]], failing: str | None
) -> None:
    """Each probe has its stage, and the positions, errors and floors of its rows."""
    stages = list(dict.fromkeys(stage for stage, _, errors, _ in probes if not np.isnan(errors).all()))
    if not stages:
        figure.set_figheight(0.6)
        figure.text(0.5, 0.5, "No logits were compared.", ha="center", va="center")
        return
    widths = [2 if stage == "long_context" else 1 for stage in stages]
    for axes, stage in zip(
        figure.grid(2.6, 1, len(stages), abreast=2, sharey=True, width_ratios=widths), stages, strict=True
    ):
        positions, errors, floors = map(np.concatenate, zip(*(p[1:] for p in probes if p[0] == stage), strict=True))
        order, size = positions.argsort(), 14 if len(positions) < 100 else 3
        axes.plot(positions[order], floors[order], color=FAINT, linewidth=0.8)
        axes.scatter(positions, errors.clip(LEAST, MOST), size, np.where(errors > floors, BAD, GOOD), linewidths=0)
        axes.set(yscale="log", xlabel="token" if stage == "single_token" else "position")
        axes.set_title(
            stage + (": fails" if stage == failing else ""), fontsize=10, color=BAD if stage == failing else "k"
        )
        axes.xaxis.set_major_locator(MaxNLocator(4, integer=True))
    figure.supylabel("error, logits", fontsize=10)
    dots = [Line2D([], [], marker="o", markersize=4, linestyle="", color=colour) for colour in (GOOD, BAD)]
    figure.key([*dots, Line2D([], [], color=FAINT)], ["within", "above", "the floor"], columns=3, narrow_columns=3)
