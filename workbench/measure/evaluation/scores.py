"""A model's score on one benchmark."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from workbench.diagnostics.judge.judge import judge
from workbench.display.document import Row
from workbench.measure.evaluation.journal import Item
from workbench.numerics import statistics
from workbench.result import Skipped


class Tally(NamedTuple):
    """A score with its 95% interval, and the counts behind it."""

    score: float
    correct: int | None  # None if items are not simply right or wrong
    total: int
    low: float
    high: float
    gibberish: int | None = None

    def shown(self, unit: str = "items") -> Row:
        binary = self.correct is not None
        score, low, high = (f"{x:.1%}" if binary else f"{x:.4g}" for x in (self.score, self.low, self.high))
        count = f"{self.correct}/{self.total}" if binary else f"{self.total:,} {unit}"
        return {"score": score, "n/N": count, "95% interval": f"{low} to {high}" if math.isfinite(self.high) else None}


@dataclass(frozen=True, repr=False)
class Score:
    """One benchmark's items. The first of its metrics is the one that tables show and test."""

    task: str
    items: list[Item]
    metrics: dict[str, float]
    higher_is_better: bool
    available: int  # items in the whole benchmark
    method: str
    unchecked: tuple[str, ...]  # IFEval's instruction types
    resumed: int

    def __repr__(self) -> str:
        shown = self.tally.shown()
        return f"{self.task} {shown['score']}" + ("" if self.correct is None else f" ({shown['n/N']})")

    @property
    def metric(self) -> str:
        return next(iter(self.metrics))

    @property
    def value(self) -> float:
        return self.metrics[self.metric] if self.finite else math.nan

    @cached_property
    def marks(self) -> list[float] | None:
        """Each item's part in the score, if the score is their mean. BLEU, for one, is not."""
        values: list[Any] = [item.metrics.get(self.metric) for item in self.items]
        numbers = all(isinstance(value, int | float) for value in values)
        return list(map(float, values)) if numbers and math.isclose(sum(values) / len(values), self.value) else None

    @cached_property
    def finite(self) -> bool:
        """If not, the score means nothing: of NaN likelihoods the first is taken, and that is right now and then."""
        return not any(
            (response[0] if isinstance(response, list) else response) is None  # NaN is stored as JSON's null
            for item in self.items
            for response in item.responses
        )

    @property
    def correct(self) -> int | None:
        return round(sum(self.marks)) if self.marks and set(self.marks) <= {0, 1} else None

    @cached_property
    def garbled(self) -> set[str] | None:
        """The items whose output the judge rejects, or None if the task has the model choose and not write."""
        if not isinstance(self.items[0].responses[0], str):
            return None
        return {item.id for item in self.items if judge(item.responses[0], item.prompt).gibberish}

    @property
    def tally(self) -> Tally:
        if self.correct is not None:
            score, low, high = statistics.wilson_interval(self.correct, len(self.items))
        else:
            score, low, high = statistics.mean(self.marks) if self.marks else (self.value, -math.inf, math.inf)
        gibberish = None if self.garbled is None else len(self.garbled)
        return Tally(score, self.correct, len(self.items), low, high, gibberish)

    @property
    def note(self) -> str:
        return f"{self.task}: {self.metric} on {len(self.items):,} of {self.available:,} items; {self.method}."

    @property
    def skipped(self) -> list[Skipped]:
        reason = (
            f"NLTK's sentence data is missing, so items with no other type than {', '.join(self.unchecked)} were left "
            "out. Run `python -m nltk.downloader punkt_tab`."
        )
        return [Skipped(f"{len(self.unchecked)} instruction types of {self.task}", reason)] if self.unchecked else []
