"""Plots of generated text."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.patches import Patch
from matplotlib.ticker import PercentFormatter

from workbench.display.colours import BAD, FAINT, GOOD, script_colour
from workbench.display.figure import Figure, plot, row_labels

Shares = Mapping[str, float]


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
