"""Scores one model on tasks of the harness."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from workbench.arguments import PathLike, Positive, public
from workbench.display.document import Part, Row, Table
from workbench.errors import WorkbenchError, unknown
from workbench.files.source import Source
from workbench.measure.evaluation.journal import RESULTS
from workbench.measure.evaluation.scores import Score
from workbench.measure.options import EvalSettings, names, needing
from workbench.model import Model, as_model
from workbench.output import output_path
from workbench.result import Skipped, Verdict, plain, result

if TYPE_CHECKING:
    from workbench.measure.evaluation.benchmarks import Benchmark

NO_ITEMS = "None of its items can be scored here. Check its data, and for IFEval NLTK's punkt_tab."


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
        scores = [str(s) if s.finite else f"{s.task} has likelihoods that are not numbers" for s in self._scores]
        return f"{self.model}: {', '.join(scores) or 'no score'}"

    def to_dict(self) -> dict[str, Any]:
        details = ("metrics", "available", "method", "unchecked", "resumed")
        scores = []
        for row, score in zip(self._rows(), self._scores, strict=True):
            scores.append({**row, **{name: getattr(score, name) for name in details}})
        return super().to_dict() | {"scores": plain(scores)}

    def _rows(self) -> Sequence[Row]:
        return [{"task": score.task, "metric": score.metric, **score.tally._asdict()} for score in self._scores]

    def _parts(self) -> Sequence[Part]:
        rows = [{"benchmark": s.task, **s.tally.shown(), "gibberish": s.tally.gibberish} for s in self._scores]
        others = [
            {"benchmark": score.task, "metric": metric, "value": value}
            for score in self._scores
            for metric, value in list(score.metrics.items())[1:]
        ]
        resumed = sum(score.resumed for score in self._scores)
        return [
            Table("Scores", rows),
            Table("Other metrics", others, folded=True),
            *(score.note for score in self._scores),
            f"{resumed:,} items were read from the results file, and not run again." if resumed else "",
        ]


def check_tasks(tasks: Sequence[str], settings: EvalSettings) -> None:
    """Fails on a misspelt name, a missing permission or a wrong results file before any data or model is used."""
    if tasks and settings.results is not None:
        output_path(settings.results, RESULTS)
    for task in tasks:
        with needing("eval"):
            from workbench.measure.evaluation.harness import find
        find(task, settings)


def prepare(tasks: Sequence[str], settings: EvalSettings) -> list["Benchmark"]:
    if not tasks:
        return []
    check_tasks(tasks, settings)
    from workbench.measure.evaluation.harness import load

    return [benchmark for task in tasks for benchmark in load(task, settings)]


def run(model: Model, benchmarks: Sequence["Benchmark"]) -> Evaluation:
    sha256 = model.file.sha256()
    scores = [score for benchmark in benchmarks if (score := benchmark.run(model, sha256))]
    skipped = [each for score in scores for each in score.skipped]
    skipped += [Skipped(benchmark.name, NO_ITEMS, essential=True) for benchmark in benchmarks if not benchmark.chosen]
    checked, backend = [score.task for score in scores], model.backend.name
    return Evaluation(model.name, sha256, model.faults, scores, checked=checked, unchecked=skipped, backend=backend)


@public
def evaluate(
    model: Model | Source, tasks: PathLike | Iterable[PathLike], limit: Positive | None = None, **options: Any
) -> Evaluation:
    """Runs "mmlu", "humaneval", "ifeval" or any other task of lm-evaluation-harness, on `limit` items of each.

    The options are data (a folder to read instead of the Hub), results (a file to append to and resume from),
    allow_code, chat, shots, max_tokens and enable_thinking.
    """
    settings, tasks = EvalSettings(limit=limit, **options), names(tasks)
    if not tasks:
        raise WorkbenchError("Name at least one task, such as mmlu, humaneval or ifeval.")
    if "perplexity" in tasks:
        raise WorkbenchError("Perplexity is not a task of the harness. Use `workbench perplexity`, or wb.perplexity.")
    return run(as_model(model), prepare(tasks, settings))
