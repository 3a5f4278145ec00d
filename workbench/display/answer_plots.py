"""Two answers of a server that should have agreed."""

import difflib
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from workbench.display.colours import BAD, FAINT, GOOD
from workbench.display.figure import Figure, drawable, label, labels, plot

CHARACTERS, NARROW_CHARACTERS = 100, 34  # that fit on a line
RIVALS = 8  # tokens whose odds are drawn
BOX = {"boxstyle": "round,pad=0.25", "linewidth": 1.2}


def draw_pieces(
    axes: Any, row: float, pieces: Sequence[str], first: int, odd: set[int], colour: str, room: int
) -> None:
    """Each in a box, from the `first` on, as far as they fit. Those that the other answer lacks are filled."""
    x = 0.0
    for place, piece in enumerate(pieces[first:], first):
        text = label(piece.replace(" ", "·") or "(end)", 16)
        if x + len(text) > room:
            axes.text(x, row, "…", va="center")
            return
        box = BOX | {"facecolor": colour if place in odd else "white", "edgecolor": colour if place in odd else FAINT}
        axes.text(
            x, row, text, va="center", family="monospace", size=10, bbox=box, color="white" if place in odd else "k"
        )
        x += len(text) + 1.5


def draw_odds(axes: Any, step: int, tops: Sequence[Mapping[str, float]], captions: Sequence[str]) -> None:
    tokens = sorted({*tops[0], *tops[1]}, key=lambda token: -max(top.get(token, -math.inf) for top in tops))[:RIVALS]
    for shift, top, colour, caption in zip((-0.2, 0.2), tops, (GOOD, BAD), captions, strict=True):
        odds = [math.exp(top.get(token, -math.inf)) for token in tokens]
        bars = axes.barh(np.arange(len(tokens)) + shift, odds, 0.38, color=colour, label=caption)
        figures = [f"{odd:.2g}" if token in top else "not listed" for token, odd in zip(tokens, odds, strict=True)]
        axes.bar_label(bars, figures, padding=3, fontsize=8, color=colour)
    axes.set_yticks(range(len(tokens)), labels([token.replace(" ", "·") for token in tokens], 14), family="monospace")
    axes.set(xlabel=f"probability, for token {step + 1}", ylim=(len(tokens) - 0.5, -0.5))
    axes.margins(x=0.15)
    axes.legend(frameon=False, fontsize=9, loc="lower right")


@plot("Two answers that should have agreed, piece by piece, and the odds of the likeliest tokens where they part")
def two_answers(
    figure: Figure, prompt: str, captions: Sequence[str], answers: Sequence[Sequence[str]], step: int = 0,
    tops: Sequence[Mapping[str, float]] = (),
) -> None:  # fmt: skip
    """`tops` are the log-probabilities that each gave at that `step`."""
    above, *below = figure.grid(4.9, 2, height_ratios=[1, 2]) if tops else figure.grid(1.8)
    room = NARROW_CHARACTERS if figure.narrow else CHARACTERS
    same = difflib.SequenceMatcher(None, answers[0], answers[1]).get_matching_blocks()
    odd = [
        set(range(len(answers[side]))).difference(*(range(block[side], block[side] + block.size) for block in same))
        for side in (0, 1)
    ]
    parting = min(odd[0] | odd[1], default=0)
    first = max(0, parting - 1) if len(drawable("  ".join(answers[0][: parting + 2]))) > room else 0
    for row, (caption, colour) in enumerate(zip(captions, (GOOD, BAD), strict=True)):
        above.text(0, 2.2 * row, caption, va="center", size=10, color=colour, weight="bold")
        draw_pieces(above, 2.2 * row + 1, answers[row], first, odd[row], colour, room)
    above.set(xlim=(0, room), ylim=(3.8, -0.5))
    above.set_axis_off()
    ending = prompt if len(prompt) <= room else f"…{prompt[-room:]}"
    above.set_title(label(f"Prompt: {ending}", 2 * room), loc="left", size=9, color=FAINT)
    for axes in below:
        draw_odds(axes, step, tops, captions)
