"""Many files, faults and jobs in one table, here or on a Dask cluster."""

import os
import socket
import threading
import time
import uuid
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial
from itertools import chain, product
from typing import TYPE_CHECKING, Any, NamedTuple

from workbench.arguments import PathLike, Positive, Threads, as_path, public
from workbench.diagnostics.doctor.doctor import doctor
from workbench.display.document import Part, Row, Table
from workbench.errors import FULL, WorkbenchError, is_full
from workbench.faults.catalogue import find_fault
from workbench.files.source import Source
from workbench.kernels.select import meaning_of
from workbench.measure.evaluation.evaluate import NO_ITEMS, check_tasks, prepare
from workbench.measure.options import EvalSettings, listed, names, needing, text_or_default
from workbench.measure.perplexity import Context, perplexity
from workbench.model import Model, as_model
from workbench.progress import progress
from workbench.result import Skipped, Verdict, result

if TYPE_CHECKING:
    import pandas as pd

OWN_JOBS = ("doctor", "perplexity")  # any other is a task of the harness
COLUMNS = (
    "file", "faults", "job", "shard", "metric", "value", "correct", "total", "gibberish", "ok", "undecided",
    "backend", "summary", "unchecked", "error",
)  # fmt: skip
COUNTS = ("shard", "correct", "total", "gibberish")
RUN_COLUMNS = ("worker", "seconds", "loaded", "threads")
_one_at_a_time = threading.Lock()  # a job uses all the threads that it is given, and the harness is not thread-safe


@result
class Sweep(Verdict):
    rows: list[Row]  # the same wherever the jobs ran, given the same back end
    runs: list[Row]  # for each row: its worker, its seconds and threads, and whether it loaded the model

    @property
    def _found(self) -> bool:
        return not all(row["ok"] or row["undecided"] for row in self.rows)

    @property
    def _headline(self) -> str:
        errors, count = sum(row["error"] is not None for row in self.rows), len(self.rows)
        findings = [row["job"] for row in self.rows if not (row["ok"] or row["undecided"] or row["error"])]
        clauses = [f"{errors} of {count} jobs failed" if errors else f"{count} of {count} jobs ran"]
        if damaged := findings.count("doctor"):
            clauses.append(f"the doctor found damage in {damaged} of the files")
        if len(findings) > damaged:
            clauses.append(f"{len(findings) - damaged} gave NaN")
        return ", and ".join(clauses)

    @property
    def table(self) -> "pd.DataFrame":
        return super().table.astype(dict.fromkeys(COUNTS, "Int64") | {"value": "float64"})

    def _rows(self) -> Sequence[Row]:
        return self.rows

    def _parts(self) -> Sequence[Part]:
        used = [name for name in COLUMNS[:-3] if any(row[name] not in (None, "") for row in self.rows)]
        if not any(row["undecided"] for row in self.rows):
            used.remove("undecided")
        troubles = [row["error"] or row["summary"] for row in self.rows if not row["ok"]]
        return [Table("Jobs", [{name: row[name] for name in used} for row in self.rows]), *dict.fromkeys(troubles)]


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


class Opened:
    """A file's model, loaded when it is first needed."""

    def __init__(self, plan: Plan, source: str) -> None:
        self.plan, self.source = plan, source
        self.threads: int | None = None  # the model's, once it has loaded

    @cached_property
    def model(self) -> Model:
        model = as_model(self.source, self.plan.backend, self.plan.threads)
        self.threads = model.backend.threads
        return model

    @cached_property
    def sha256(self) -> str:
        return self.model.file.sha256()


# What a process keeps between jobs. They come file by file, and the second place is for a straggler.
opened = lru_cache(maxsize=2)(Opened)
benchmarks = lru_cache(maxsize=32)(lambda plan, task: prepare([task], plan.settings))


def forget() -> None:
    opened.cache_clear()
    benchmarks.cache_clear()


def left_out(skipped: Iterable[Skipped]) -> str | None:
    return "; ".join(each.check for each in skipped) or None


class Job(NamedTuple):
    plan: Plan
    file: str  # as the user named it
    source: str  # as a worker in another folder can find it
    faults: tuple[str, ...]
    name: str
    shard: int | None = None

    def row(self, verdict: Verdict | None = None, **values: Any) -> dict[str, Any]:
        row = {"file": self.file, "faults": ",".join(self.faults), "job": self.name, "shard": self.shard}
        if verdict is None:
            return row | {"undecided": False} | values
        row |= {name: getattr(verdict, name) for name in ("ok", "undecided", "backend", "summary")}
        return row | {"unchecked": left_out(verdict.unchecked)} | values

    def rows(self, file: Opened) -> Iterator[dict[str, Any]]:
        """One, unless the task is a group of unlike benchmarks."""
        if self.name == "doctor":
            try:
                diagnosis = doctor(file.model)
            except WorkbenchError:  # the doctor can often say why a file does not load
                diagnosis = doctor(self.source)
            damage = sum(finding.severity != "note" for finding in diagnosis.findings)
            yield self.row(diagnosis, metric="findings", value=damage)
            return
        plan, model = self.plan, file.model.with_fault(*self.faults) if self.faults else file.model
        if self.name == "perplexity":
            found = perplexity(model, plan.text, plan.context, chat=plan.settings.in_turn)
            metric = "perplexity in a turn" if found.chat else "perplexity"  # the two do not compare
            yield self.row(found, metric=metric, value=found.value, total=found.tokens)
            return
        for benchmark in benchmarks(plan, self.name):
            row = self.row(job=benchmark.name, total=0, ok=True, summary="There are more shards than items")
            if score := benchmark.run(model, file.sha256, self.shard or 0, plan.shards):
                row |= {"metric": score.metric, "value": score.value, **score.tally._asdict(), "summary": str(score)}
                row |= {"ok": score.finite, "backend": model.backend.name, "unchecked": left_out(score.skipped)}
            elif not benchmark.chosen:
                row |= {"ok": False, "undecided": True, "summary": NO_ITEMS, "unchecked": "any item"}
            yield row

    def failure(self, cause: str) -> list[dict[str, Any]]:
        return [self.row(ok=False, error=cause)]

    def perform(self, cores: int | None = None) -> list[dict[str, Any]]:
        """Whatever goes wrong becomes the job's row, so that one bad file cannot end a night's work."""
        with _one_at_a_time:
            file = opened(replace(self.plan, threads=self.plan.threads or cores), self.source)
            began, threads_before = time.perf_counter(), file.threads
            try:
                rows = list(self.rows(file))
            except Exception as error:
                cause = str(error) if isinstance(error, WorkbenchError) else f"{type(error).__name__}: {error}"
                rows = self.failure(FULL if is_full(error) else cause)
            run = {"worker": f"{socket.gethostname()}:{os.getpid()}", "seconds": time.perf_counter() - began}
            return [row | run | {"loaded": file.threads != threads_before, "threads": file.threads} for row in rows]


def located(name: Source) -> str:
    """A path that exists is made absolute, for workers that were started in another folder."""
    path = as_path(name)
    return str(path.absolute()) if os.path.exists(path) else os.fspath(name)  # noqa: PTH110 (nor may this raise)


def lay_out(plan: Plan, file: str, faults: Sequence[tuple[str, ...]], jobs: Sequence[str]) -> Iterator[Job]:
    job = partial(Job, plan, file, located(file))
    if "doctor" in jobs:  # it examines the file, which a fault leaves as it is
        yield job((), "doctor")
    for mistakes, name in product(faults, jobs):
        if name == "perplexity":
            yield job(mistakes, name)
        elif name != "doctor":
            task = located(name) if name.endswith(".yaml") else name
            yield from (job(mistakes, task, shard) for shard in range(plan.shards))


def perform_all(jobs: Sequence[Job], scheduler: str | None) -> list[list[dict[str, Any]]]:
    if scheduler:
        with needing("dask"):
            from workbench.measure.cluster import map_on
        return map_on(scheduler, Job.perform, jobs, failed=Job.failure, clean_up=forget)
    try:
        return [job.perform() for job in progress(jobs, "Sweeping")]
    finally:
        forget()


@public
def sweep(
    files: Source | Iterable[Source], faults: str | Iterable[str | None] = (),
    jobs: PathLike | Iterable[PathLike] = OWN_JOBS, *,
    shards: Positive = 1, scheduler: str | None = None, text: str | None = None, context: Context = 512,
    backend: str = "auto", threads: Threads | None = None, **options: Any,
) -> Sweep:  # fmt: skip
    """Runs each job on each file, as it is and with each fault. "a,b" makes two faults at once.

    `jobs` are "doctor", "perplexity" (of `text`) and the tasks of `evaluate`, whose options apply. Each task is cut
    into `shards`. `scheduler` is the address of a Dask scheduler. The DataFrame is in the result's `.table`.
    """
    files, faults, jobs, settings = listed(files), listed(faults), names(jobs), EvalSettings(**options)
    if not files or not jobs:
        raise WorkbenchError("A sweep needs at least one file and one job.")
    backend = meaning_of(backend)  # here, since workers have their own environment
    mistakes = list(dict.fromkeys([(), *(tuple(names(fault or "")) for fault in faults)]))
    for fault in chain(*mistakes):
        find_fault(fault)
    check_tasks([name for name in jobs if name not in OWN_JOBS], settings)

    results = settings.results and as_path(settings.results).absolute()
    settings = replace(settings, data=settings.data and located(settings.data), results=results)
    text = text_or_default(text)[0] if "perplexity" in jobs else ""
    plan = Plan(uuid.uuid4().hex, settings, text, context, shards, backend, threads)
    work = [job for file in dict.fromkeys(map(os.fspath, files)) for job in lay_out(plan, file, mistakes, jobs)]
    done = list(chain(*perform_all(work, scheduler)))
    rows: list[Row] = [{name: row.get(name) for name in COLUMNS} for row in done]
    skipped = [
        Skipped(f"part of {row['job']}", f"In {row['file']}: {row['unchecked']}.", essential=row["undecided"])
        for row in rows
        if row["unchecked"]
    ]
    return Sweep(
        rows,
        [{name: row.get(name) for name in RUN_COLUMNS} for row in done],
        checked=list(dict.fromkeys(row["job"] for row in rows if row["error"] is None)),
        unchecked=list(dict.fromkeys(skipped)),
        backend=" and ".join(dict.fromkeys(row["backend"] for row in rows if row["backend"])) or None,
    )
