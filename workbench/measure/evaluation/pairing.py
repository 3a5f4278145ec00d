"""One line of the validation table: a model on a benchmark, set against the baseline item by item."""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from workbench.display.document import Row
from workbench.measure.evaluation.journal import Item
from workbench.measure.evaluation.scores import Score
from workbench.measure.perplexity import Perplexity, exp
from workbench.numerics import statistics
from workbench.numerics.statistics import BETTER, WORSE, Estimate

BASELINE, UNPAIRED = "baseline", "not comparable"
EXCERPT = 80


@dataclass(frozen=True)
class Line:
    model: str
    benchmark: str
    score: Estimate
    correct: int | None  # None if items are not simply right or wrong
    total: int  # items, or tokens for perplexity
    gibberish: int | None = None
    verdict: str = BASELINE
    change: Estimate | None = None  # from the baseline's score: a difference, or for perplexity a relative one
    by_gibberish: bool = False  # the verdict rests on the count of gibberish, not on the score
    kl: float | None = None  # on perplexity's text, from the baseline's predictions
    top_agreement: float | None = None
    _flips: list[Row] = field(default_factory=list)

    def numbers(self) -> Row:
        change = self.change or Estimate(math.nan, math.nan, math.nan)
        return {
            "model": self.model, "benchmark": self.benchmark, "score": self.score.value, "correct": self.correct,
            "total": self.total, "low": self.score.low, "high": self.score.high, "verdict": self.verdict,
            "change": change.value, "change_low": change.low, "change_high": change.high, "gibberish": self.gibberish,
            "by_gibberish": self.by_gibberish, "kl": self.kl, "top_agreement": self.top_agreement,
        }  # fmt: skip

    def row(self) -> Row:
        binary, unit = self.correct is not None, "tokens" if self.benchmark == "perplexity" else "items"
        value, low, high = (f"{number:.1%}" if binary else f"{number:.4g}" for number in self.score)
        paired = self.kl is not None and self.top_agreement is not None
        return {
            "model": self.model, "benchmark": self.benchmark, "score": value,
            "n/N": f"{self.correct}/{self.total}" if binary else f"{self.total:,} {unit}",
            "95% interval": f"{low} to {high}" if math.isfinite(self.score.high) else None,
            "verdict": f"{self.verdict} (gibberish)" if self.by_gibberish else self.verdict,
            "change": self.show_change(), "gibberish": self.gibberish,
            **({"KL": f"{self.kl:.3g}", "same top token": f"{self.top_agreement:.1%}"} if paired else {}),
        }  # fmt: skip

    def show_change(self) -> str | None:
        if self.change is None:
            return None
        if self.benchmark != "perplexity":
            value, low, high = (f"{100 * x:+.1f}" if self.correct is not None else f"{x:+.3g}" for x in self.change)
            value += " points" if self.correct is not None else ""
        else:
            value, low, high = (f"{x:+.1%}" if self.change.value < 1 else f"×{1 + x:.3g}" for x in self.change)
        return f"{value} ({low} to {high})" if math.isfinite(self.change.high) else value


def excerpt(text: str) -> str:
    return text if len(text) <= EXCERPT else text[: EXCERPT - 1] + "…"


def said(item: Item) -> str:
    """The start of what the model wrote, or the choice that it found likeliest."""
    if isinstance(item.responses[0], str):
        return excerpt(item.responses[0].strip())
    likelihoods = [-math.inf if pair[0] is None else pair[0] for pair in item.responses]
    return f"choice {np.argmax(likelihoods) + 1}" if likelihoods[1:] else f"log p {likelihoods[0]:.4g}"


def by_finiteness(baseline: bool, candidate: bool) -> str:
    """The verdict where one of the two, or both, gave NaN."""
    return WORSE if baseline else BETTER if candidate else UNPAIRED


def score_line(model: str, score: Score) -> Line:
    return Line(model, score.task, score.estimate, score.correct, len(score.items), score.gibberish)


def pair_scores(model: str, baseline: Score, score: Score, margin: float) -> Line:
    """Noise obeys "use no commas", so a score can hide a broken model. More gibberish is worse, whatever it scores."""
    line, before, after = pair_marks(model, baseline, score, margin), baseline.garbled or set(), score.garbled or set()
    coherence = statistics.change_in_proportion(len(after - before), len(before - after), len(score.items))
    if line.verdict != WORSE and coherence.verdict(margin) == WORSE:
        return replace(line, verdict=WORSE, by_gibberish=True)
    return line


def pair_marks(model: str, baseline: Score, score: Score, margin: float) -> Line:
    line = score_line(model, score)
    if not (baseline.finite and score.finite):
        return replace(line, verdict=by_finiteness(baseline.finite, score.finite))
    if baseline.marks is None or score.marks is None:
        return replace(line, verdict=UNPAIRED)
    differences, flips = np.subtract(score.marks, baseline.marks), list[Row]()
    if baseline.binary and score.binary:
        change = statistics.change_in_proportion(int(sum(differences < 0)), int(sum(differences > 0)), len(differences))
        flips = [
            {"model": model, "item": after.id, "flip": "gained" if (step > 0) == score.higher_is_better else "lost",
             "baseline": said(before), "candidate": said(after)}
            for before, after, step in zip(baseline.items, score.items, differences, strict=True)
            if step
        ]  # fmt: skip
    else:  # the metric may have any scale, so the margin is relative
        change, margin = statistics.change_in_mean(differences), margin * abs(baseline.value)
    verdict = change.verdict(margin, score.higher_is_better)
    return replace(line, verdict=verdict, change=change.estimate, _flips=flips)


def perplexity_line(model: str, perplexity: Perplexity) -> Line:
    score = Estimate(*(exp(max(nats, 0)) for nats in statistics.mean(perplexity._losses.ravel())))
    return Line(model, "perplexity", score, None, perplexity.tokens)


def pair_perplexities(model: str, baseline: Perplexity, perplexity: Perplexity, margin: float) -> Line:
    """For two models that cut the text into the same tokens."""
    line, chunks = perplexity_line(model, perplexity), min(baseline.chunks, perplexity.chunks)
    before, after = baseline._losses[:chunks].ravel(), perplexity._losses[:chunks].ravel()
    sound = bool(np.isfinite(before).all()), bool(np.isfinite(after).all())
    if not all(sound):
        return replace(line, verdict=by_finiteness(*sound))
    change = statistics.change_in_mean(after - before)
    relative = change._replace(estimate=Estimate(*(exp(nats) - 1 for nats in change.estimate)))
    return replace(line, verdict=relative.verdict(margin, higher_is_better=False), change=relative.estimate)
