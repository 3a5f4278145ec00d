"""The result of an evaluation."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from workbench.diagnostics.judge.judge import judge
from workbench.display.document import Part, Row, Table
from workbench.errors import unknown
from workbench.measure.evaluation.journal import Item
from workbench.numerics import statistics
from workbench.numerics.statistics import Estimate
from workbench.result import Skipped, Verdict, plain, result


@dataclass(frozen=True, repr=False)
class Score:
    """One benchmark's items. The first of its metrics is the one that tables show and test."""

    task: str
    items: list[Item]
    metrics: dict[str, float]
    higher_is_better: bool = True
    available: int = 0  # items in the whole benchmark
    method: str = ""
    unchecked: tuple[str, ...] = ()  # IFEval's instruction types
    resumed: int = 0

    def __repr__(self) -> str:
        return f"Score({self})"

    def __str__(self) -> str:
        return f"{self.task} {self.show(self.value)}" + (f" ({self.fraction})" if self.binary else "")

    @property
    def metric(self) -> str:
        return next(iter(self.metrics))

    @property
    def value(self) -> float:
        return self.metrics[self.metric]

    @cached_property
    def marks(self) -> list[float] | None:
        """Each item's part in the score, if the score is their mean. BLEU, for one, is not."""
        values: list[Any] = [item.metrics.get(self.metric) for item in self.items]
        numbers = all(isinstance(value, int | float) for value in values)
        return list(map(float, values)) if numbers and math.isclose(sum(values) / len(values), self.value) else None

    @property
    def finite(self) -> bool:
        """If not, the score means nothing: of NaN likelihoods the first is taken, and that is right now and then."""
        return not any(
            (response[0] if isinstance(response, list) else response) is None  # NaN is stored as JSON's null
            for item in self.items
            for response in item.responses
        )

    @property
    def binary(self) -> bool:
        return self.marks is not None and set(self.marks) <= {0, 1}

    @property
    def correct(self) -> int | None:
        return round(self.value * len(self.items)) if self.binary else None

    @property
    def fraction(self) -> str:
        return f"{self.correct}/{len(self.items)}" if self.binary else f"{len(self.items)} items"

    @property
    def estimate(self) -> Estimate:
        if self.correct is not None:
            return statistics.wilson_interval(self.correct, len(self.items))
        return statistics.mean(self.marks) if self.marks else Estimate(self.value, -math.inf, math.inf)

    @cached_property
    def garbled(self) -> set[str] | None:
        """The items whose output the judge rejects, or None if the task has the model choose and not write."""
        if not isinstance(self.items[0].responses[0], str):
            return None
        return {item.id for item in self.items if judge(item.responses[0], item.prompt).gibberish}

    @property
    def gibberish(self) -> int | None:
        return None if self.garbled is None else len(self.garbled)

    def show(self, value: float) -> str:
        return f"{value:.1%}" if self.binary else f"{value:.4g}"

    def row(self) -> Row:
        _, low, high = self.estimate
        return {
            "benchmark": self.task, "score": self.show(self.value), "n/N": self.fraction,
            "95% interval": f"{self.show(low)} to {self.show(high)}" if math.isfinite(low) else None,
            "gibberish": self.gibberish,
        }  # fmt: skip

    def numbers(self) -> dict[str, Any]:
        value, low, high = self.estimate
        return {
            "task": self.task, "metric": self.metric, "score": value, "correct": self.correct,
            "total": len(self.items), "low": low, "high": high, "gibberish": self.gibberish,
        }  # fmt: skip

    @property
    def note(self) -> str:
        return f"{self.task}: {self.metric} on {len(self.items):,} of {self.available:,} items; {self.method}."

    @property
    def gaps(self) -> list[Skipped]:
        reason = (
            f"NLTK's sentence data is missing, so items with no other type than {', '.join(self.unchecked)} were left "
            "out. Run `python -m nltk.downloader punkt_tab`."
        )
        return [Skipped(f"{len(self.unchecked)} instruction types of {self.task}", reason)] if self.unchecked else []


@result
class Evaluation(Verdict):
    model: str
    sha256: str
    faults: tuple[str, ...]
    _scores: list[Score]

    def __getitem__(self, task: str) -> Score:
        scores = {score.task: score for score in self._scores}
        if task not in scores:
            raise unknown("task", task, scores)
        return scores[task]

    @property
    def scores(self) -> list[Score]:
        return list(self._scores)

    @property
    def _found(self) -> bool:
        return not all(score.finite for score in self._scores)

    @property
    def _headline(self) -> str:
        scores = (
            str(score) if score.finite else f"{score.task} has likelihoods that are not numbers"
            for score in self._scores
        )
        return f"{self.model}: {', '.join(scores) or 'no score'}"

    def to_dict(self) -> dict[str, Any]:
        details = ("metrics", "available", "method", "unchecked", "resumed")
        scores = [score.numbers() | {name: getattr(score, name) for name in details} for score in self._scores]
        return super().to_dict() | {"scores": plain(scores)}

    def _rows(self) -> Sequence[Row]:
        return [score.numbers() for score in self._scores]

    def _parts(self) -> Sequence[Part]:
        others = [
            {"benchmark": score.task, "metric": metric, "value": value}
            for score in self._scores
            for metric, value in list(score.metrics.items())[1:]
        ]
        resumed = sum(score.resumed for score in self._scores)
        return [
            Table("Scores", [score.row() for score in self._scores]),
            Table("Other metrics", others, folded=True),
            *(score.note for score in self._scores),
            f"{resumed:,} items were read from the results file, and not run again." if resumed else "",
        ]
