"""One line of the validation table: a model on a benchmark, set against the baseline item by item."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from workbench.display.document import Row
from workbench.measure.evaluation.journal import Item
from workbench.measure.evaluation.scores import Score, Tally
from workbench.measure.perplexity import ByToken
from workbench.numerics import statistics
from workbench.numerics.statistics import BETTER, WORSE, Estimate, exp

BASELINE, UNPAIRED = "baseline", "not comparable"
FLIP_COLUMNS = ["model", "item", "flip", "baseline", "candidate"]
EXCERPT = 80  # characters


@dataclass(frozen=True)
class TextScore:
    """A model's perplexity."""

    losses: np.ndarray  # [chunks, scored tokens], in nats
    given: tuple[list[int], bool]  # the tokens, and whether they were framed: a loss per token depends on both
    divergence: ByToken | None  # from the baseline, where both are given the very same chunks
    task = "perplexity"

    @property
    def finite(self) -> bool:
        return bool(np.isfinite(self.losses).all())

    @property
    def tally(self) -> Tally:
        score, low, high = (exp(max(nats, 0)) for nats in statistics.mean(self.losses.ravel()))
        return Tally(score, None, self.losses.size, low, high)


@dataclass(frozen=True)
class Line:
    model: str
    benchmark: str
    tally: Tally
    verdict: str = BASELINE
    change: Estimate | None = None  # from the baseline's score: a difference, or for perplexity a relative one
    by_gibberish: bool = False  # the verdict rests on the count of gibberish, not on the score
    kl: float | None = None  # on perplexity's text, from the baseline's predictions
    top_agreement: float | None = None
    flips: list[Row] = field(default_factory=list)

    def numbers(self) -> Row:
        row = {"model": self.model, "benchmark": self.benchmark, **self.tally._asdict(), "verdict": self.verdict}
        row |= zip(("change", "change_low", "change_high"), self.change or [math.nan] * 3, strict=True)
        return row | {"by_gibberish": self.by_gibberish, "kl": self.kl, "top_agreement": self.top_agreement}

    def shown(self) -> Row:
        unit = "tokens" if self.benchmark == "perplexity" else "items"
        verdict = f"{self.verdict} (gibberish)" if self.by_gibberish else self.verdict
        row = {"model": self.model, "benchmark": self.benchmark, **self.tally.shown(unit), "verdict": verdict}
        row |= {"change": self.change and self.show(self.change), "gibberish": self.tally.gibberish}
        return row if self.kl is None else row | {"KL": f"{self.kl:.3g}", "same top token": f"{self.top_agreement:.1%}"}

    def show(self, change: Estimate) -> str:
        if self.benchmark == "perplexity":
            value, low, high = (f"{x:+.1%}" if change.value < 1 else f"×{1 + x:.3g}" for x in change)
        elif self.tally.correct is None:
            value, low, high = (f"{x:+.3g}" for x in change)
        else:
            value, low, high = (f"{100 * x:+.1f}" for x in change)
            value += " points"
        return f"{value} ({low} to {high})" if math.isfinite(change.high) else value


def said(item: Item) -> str:
    """The start of what the model wrote, or the choice that it found likeliest."""
    if isinstance(item.responses[0], str):
        text = item.responses[0].strip()
        return text if len(text) <= EXCERPT else text[: EXCERPT - 1] + "…"
    likelihoods = [likelihood for likelihood, _ in item.responses]
    return f"choice {np.argmax(likelihoods) + 1}" if likelihoods[1:] else f"log p {likelihoods[0]:.4g}"


def by_finiteness(baseline: Score | TextScore, score: Score | TextScore) -> str:
    """The verdict where one of the two, or both, gave NaN."""
    return WORSE if baseline.finite else BETTER if score.finite else UNPAIRED


def pair_losses(line: Line, baseline: TextScore, score: TextScore, margin: float) -> Line:
    if score.given != baseline.given:
        return replace(line, verdict=UNPAIRED)
    if found := score.divergence:
        line = replace(line, kl=found.mean_kl, top_agreement=float(found.agrees.mean()))
    if not (baseline.finite and score.finite):
        return replace(line, verdict=by_finiteness(baseline, score))
    chunks = min(len(baseline.losses), len(score.losses))
    change = statistics.change_in_mean((score.losses[:chunks] - baseline.losses[:chunks]).ravel())
    relative = change._replace(estimate=Estimate(*(exp(nats) - 1 for nats in change.estimate)))
    return replace(line, verdict=relative.verdict(margin, higher_is_better=False), change=relative.estimate)


def pair_marks(line: Line, baseline: Score, score: Score, margin: float) -> Line:
    if not (baseline.finite and score.finite):
        return replace(line, verdict=by_finiteness(baseline, score))
    if baseline.marks is None or score.marks is None:
        return replace(line, verdict=UNPAIRED)
    steps, flips = np.subtract(score.marks, baseline.marks), list[Row]()
    if baseline.correct is None or score.correct is None:  # the metric may have any scale, so the margin is relative
        change, margin = statistics.change_in_mean(steps), margin * abs(baseline.value)
    else:
        change = statistics.change_in_proportion(int(sum(steps < 0)), int(sum(steps > 0)), len(steps))
        for index in np.flatnonzero(steps):
            before, after = baseline.items[index], score.items[index]
            flip = "gained" if (steps[index] > 0) == score.higher_is_better else "lost"
            flips.append(dict(zip(FLIP_COLUMNS, [line.model, after.id, flip, said(before), said(after)], strict=True)))
    return replace(line, verdict=change.verdict(margin, score.higher_is_better), change=change.estimate, flips=flips)


def line_of(model: str, baseline: Any, score: Score | TextScore, margin: float) -> Line:
    """`baseline` is the baseline's score on the same benchmark."""
    line = Line(model, score.task, score.tally)
    if score is baseline:
        return line
    if isinstance(score, TextScore):
        return pair_losses(line, baseline, score, margin)
    # Noise obeys "use no commas", so a score can hide a broken model. More gibberish is worse, whatever it scores.
    line, before, after = pair_marks(line, baseline, score, margin), baseline.garbled or set(), score.garbled or set()
    coherence = statistics.change_in_proportion(len(after - before), len(before - after), len(score.items))
    if line.verdict != WORSE and coherence.verdict(margin) == WORSE:
        return replace(line, verdict=WORSE, by_gibberish=True)
    return line
