"""One cell of a sweep, and what a process keeps from one cell to the next."""

import os
import socket
import threading
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

from workbench.diagnostics.doctor.doctor import doctor
from workbench.errors import FULL, WorkbenchError, is_full
from workbench.measure.evaluation.evaluate import NO_ITEMS, prepare
from workbench.measure.evaluation.settings import EvalSettings
from workbench.measure.perplexity import perplexity
from workbench.model import Model, as_model, load
from workbench.result import Skipped, Verdict

if TYPE_CHECKING:
    from workbench.measure.evaluation.benchmarks import Benchmark

OWN_JOBS = ("doctor", "perplexity")  # any other is a task of the harness
_one_at_a_time = threading.Lock()  # a job uses all the threads that it is given, and the harness is not thread-safe


@dataclass(frozen=True)
class Plan:
    """What all the jobs of a sweep share."""

    id: str  # so that a worker never takes an earlier sweep's model for a file that has since changed
    settings: EvalSettings
    text: str = field(repr=False)
    context: int
    shards: int
    backend: str
    threads: int | None


class Job(NamedTuple):
    file: str  # as the user named it
    source: str  # as a worker in another folder can find it
    faults: tuple[str, ...]
    name: str
    shard: int | None = None

    def row(self, **values: Any) -> dict[str, Any]:
        which = {"file": self.file, "faults": ",".join(self.faults), "job": self.name, "shard": self.shard}
        return which | {"undecided": False} | values


class Outcome(NamedTuple):
    rows: list[dict[str, Any]]  # one, unless the task is a group of unlike benchmarks
    worker: str = ""
    seconds: float = 0.0
    loaded: bool = False  # whether this job was the one that loaded the model
    threads: int | None = None  # the model's, if it loaded


class Opened:
    """A file's model, loaded when it is first needed."""

    def __init__(self, plan: Plan, source: str) -> None:
        self.plan, self.source = plan, source

    @cached_property
    def model(self) -> Model:
        return as_model(load(self.source, self.plan.backend, threads=self.plan.threads))

    @cached_property
    def sha256(self) -> str:
        return self.model.file.sha256()

    @property
    def loaded(self) -> bool:
        return "model" in vars(self)


# Jobs come file by file. The second place is for a straggler from the file before.
opened = lru_cache(maxsize=2)(Opened)


@lru_cache(maxsize=32)
def benchmarks(plan: Plan, task: str) -> list["Benchmark"]:
    return prepare([task], plan.settings)


def forget() -> None:
    opened.cache_clear()
    benchmarks.cache_clear()


def left_out(gaps: Iterable[Skipped]) -> str | None:
    return "; ".join(gap.check for gap in gaps) or None


def outcome_of(verdict: Verdict) -> dict[str, Any]:
    columns = {name: getattr(verdict, name) for name in ("ok", "undecided", "backend", "summary")}
    return columns | {"unchecked": left_out(verdict.unchecked)}


def examine(job: Job, file: Opened) -> dict[str, Any]:
    try:
        diagnosis = doctor(file.model)
    except WorkbenchError:  # the doctor can often say why a file does not load
        diagnosis = doctor(job.source)
    damage = sum(finding.severity != "note" for finding in diagnosis.findings)
    return job.row(metric="findings", value=damage, **outcome_of(diagnosis))


def measure(plan: Plan, job: Job, file: Opened) -> list[dict[str, Any]]:
    if job.name == "doctor":
        return [examine(job, file)]
    model = file.model.with_fault(*job.faults) if job.faults else file.model
    if job.name == "perplexity":
        found = perplexity(model, plan.text, plan.context, chat=False if plan.settings.chat is False else None)
        metric = "perplexity in a turn" if found.chat else "perplexity"  # the two do not compare
        return [job.row(metric=metric, value=found.value, total=found.tokens, **outcome_of(found))]
    rows = []
    for benchmark in benchmarks(plan, job.name):
        row = job.row(job=benchmark.name, total=0, ok=True, summary="There are more shards than items")
        if score := benchmark.run(model, file.sha256, job.shard or 0, plan.shards):
            row |= {"metric": score.metric, "value": score.value, "correct": score.correct, "total": len(score.items)}
            row |= {"ok": score.finite, "backend": model.backend.name}
            row |= {"gibberish": score.gibberish, "summary": str(score), "unchecked": left_out(score.gaps)}
        elif not benchmark.chosen():
            row |= {"ok": False, "undecided": True, "summary": NO_ITEMS, "unchecked": "any item"}
        rows.append(row)
    return rows


def perform(plan: Plan, job: Job) -> Outcome:
    """Whatever goes wrong becomes the job's row, so that one bad file cannot end a night's work."""
    with _one_at_a_time:
        began, file = time.perf_counter(), opened(plan, job.source)
        was_loaded = file.loaded
        try:
            rows = measure(plan, job, file)
        except Exception as error:
            cause = str(error) if isinstance(error, WorkbenchError) else f"{type(error).__name__}: {error}"
            rows = [job.row(ok=False, error=FULL if is_full(error) else cause)]
        worker = f"{socket.gethostname()}:{os.getpid()}"
        threads = file.model.backend.threads if file.loaded else None
        return Outcome(rows, worker, time.perf_counter() - began, file.loaded and not was_loaded, threads)
