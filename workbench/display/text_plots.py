"""Plots of an engine's text: its scripts, and how well each hypothesis explains it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.patches import Patch
from matplotlib.ticker import NullLocator, PercentFormatter

from workbench.display.colours import BAD, FAINT, GOOD, script_colour
from workbench.display.document import Row
from workbench.display.figure import Figure, label, plot, row_labels

Shares = Mapping[str, float]
SHOWN = 10


def draw_scripts(figure: Figure, axes: Any, texts: Mapping[str, Shares]) -> None:
    scripts = list(dict.fromkeys(script for shares in texts.values() for script in shares))
    for row, shares in enumerate(texts.values()):
        widths = np.array([shares.get(script, 0) for script in scripts])
        colours = [script_colour(script) for script in scripts]
        axes.barh([row] * len(scripts), widths, 0.7, widths.cumsum() - widths, color=colours or None)
        if not shares:
            axes.text(0.01, row, "no letters", color=FAINT, verticalalignment="center")
    axes.set_yticks(range(len(texts)), row_labels(figure, texts))
    axes.set(xlim=(0, 1), ylim=(len(texts) - 0.5, -0.5), xlabel="share of the letters")
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    keys = [Patch(color=script_colour(script)) for script in scripts]
    figure.key(keys, [script.replace("_", " ") for script in scripts], columns=7, narrow_columns=3)


@plot("Each script's share of the letters")
def script_bars(figure: Figure, texts: Mapping[str, Shares]) -> None:
    draw_scripts(figure, figure.grid(1.1 + 0.45 * len(texts))[0], texts)


@plot("Script shares and next-token entropy, with and without each fault")
def scripts_and_entropy(figure: Figure, engines: Mapping[str, tuple[Shares, np.ndarray]], most_entropy: float) -> None:
    """The first engine is the correct one."""
    left, right = figure.grid(1.2 + 0.45 * len(engines), 1, 2, sharey=True, width_ratios=[3, 2])
    draw_scripts(figure, left, {name: shares for name, (shares, _) in engines.items()})
    for row, (_, entropy) in enumerate(engines.values()):
        jitter = np.random.default_rng(0).uniform(-0.25, 0.25, len(entropy))
        right.plot(entropy, row + jitter, ".", color=BAD if row else GOOD, alpha=0.35, markersize=5, markeredgewidth=0)
        right.plot([entropy.mean()], [row], "|", color="black", markersize=20)
    right.axvline(most_entropy, color=FAINT, linestyle=":")
    right.set(xlim=(-0.2, most_entropy * 1.04), xlabel="entropy of each step, nats\n(bar: mean; dotted: uniform)")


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
