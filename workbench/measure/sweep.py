"""Lays out files × faults × jobs, and gathers the rows."""

import os
import uuid
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from workbench.arguments import PathLike, Positive, Threads, as_path, public
from workbench.display.document import Part, Row, Table
from workbench.display.progress import progress
from workbench.errors import WorkbenchError
from workbench.faults.catalogue import find_fault
from workbench.files.source import Source
from workbench.kernels.select import meaning_of
from workbench.measure.evaluation.evaluate import check_tasks, needing
from workbench.measure.evaluation.settings import EvalSettings, names
from workbench.measure.evaluation.validate import default_text, listed
from workbench.measure.perplexity import Context
from workbench.measure.sweeps.jobs import OWN_JOBS, Job, Outcome, Plan, forget, perform
from workbench.result import Skipped, Verdict, result

if TYPE_CHECKING:
    import pandas as pd

COLUMNS = (
    "file", "faults", "job", "shard", "metric", "value", "correct", "total", "gibberish", "ok", "undecided",
    "backend", "summary", "unchecked", "error",
)  # fmt: skip
COUNTS = ("shard", "correct", "total", "gibberish")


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


def located(name: Source) -> str:
    """A path that exists is made absolute, for workers that were started in another folder."""
    path = as_path(name)
    return str(path.absolute()) if os.path.exists(path) else os.fspath(name)  # noqa: PTH110 (nor may this raise)


def lay_out(files: Sequence[str], faults: Sequence[tuple[str, ...]], jobs: Sequence[str], shards: int) -> Iterator[Job]:
    for file in files:
        if "doctor" in jobs:  # it examines the file, which a fault leaves as it is
            yield Job(file, located(file), (), "doctor")
        for mistakes in faults:
            for name in jobs:
                if name == "perplexity":
                    yield Job(file, located(file), mistakes, name)
                elif name != "doctor":
                    task = located(name) if name.endswith(".yaml") else name
                    yield from (Job(file, located(file), mistakes, task, shard) for shard in range(shards))


def perform_here(plan: Plan, jobs: Sequence[Job]) -> list[Outcome]:
    try:
        return [perform(plan, job) for job in progress(jobs, "Sweeping")]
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
    for fault in (fault for together in mistakes for fault in together):
        find_fault(fault)
    check_tasks([name for name in jobs if name not in OWN_JOBS], settings)

    settings = replace(
        settings,
        data=settings.data and located(settings.data),
        results=settings.results and as_path(settings.results).absolute(),
    )
    text = "" if "perplexity" not in jobs else default_text() if text is None else text
    plan = Plan(uuid.uuid4().hex, settings, text, context, shards, backend, threads)
    work = list(lay_out(list(dict.fromkeys(map(os.fspath, files))), mistakes, jobs, shards))
    if scheduler:
        with needing("dask"):
            from workbench.measure.cluster import perform_on
    outcomes = perform_on(scheduler, plan, work) if scheduler else perform_here(plan, work)
    rows: list[Row] = [{name: row.get(name) for name in COLUMNS} for outcome in outcomes for row in outcome.rows]
    gaps = [
        Skipped(f"part of {row['job']}", f"In {row['file']}: {row['unchecked']}.", essential=row["undecided"])
        for row in rows
        if row["unchecked"]
    ]
    return Sweep(
        rows,
        [
            {"worker": o.worker, "seconds": o.seconds, "loaded": o.loaded, "threads": o.threads}
            for o in outcomes
            for _ in o.rows
        ],
        checked=list(dict.fromkeys(row["job"] for row in rows if row["error"] is None)),
        unchecked=list(dict.fromkeys(gaps)),
        backend=" and ".join(dict.fromkeys(row["backend"] for row in rows if row["backend"])) or None,
    )
