"""Scores one model on tasks of the harness."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from workbench.arguments import PathLike, Positive, public
from workbench.errors import WorkbenchError
from workbench.files.source import Source
from workbench.measure.evaluation.journal import RESULTS
from workbench.measure.evaluation.scores import Evaluation
from workbench.measure.evaluation.settings import EvalSettings, names
from workbench.model import Model, as_model
from workbench.output import output_path
from workbench.result import Skipped

if TYPE_CHECKING:
    from workbench.measure.evaluation.benchmarks import Benchmark

NO_ITEMS = "None of its items can be scored here. Check its data, and for IFEval NLTK's punkt_tab."


@contextmanager
def needing(extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise WorkbenchError(
            f"This needs {error.name}, which is not installed. In the workbench's folder, run: pip install '.[{extra}]'"
        ) from error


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
    from workbench.measure.evaluation.benchmarks import load_benchmarks

    return load_benchmarks(tasks, settings)


def run(model: Model, benchmarks: Sequence["Benchmark"]) -> Evaluation:
    sha256 = model.file.sha256()
    scores = [score for benchmark in benchmarks if (score := benchmark.run(model, sha256))]
    checked, gaps = [score.task for score in scores], [gap for score in scores for gap in score.gaps]
    gaps += [Skipped(benchmark.name, NO_ITEMS, essential=True) for benchmark in benchmarks if not benchmark.chosen()]
    return Evaluation(
        model.name, sha256, model.faults, scores, checked=checked, unchecked=gaps, backend=model.backend.name
    )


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
