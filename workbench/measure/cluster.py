"""Runs jobs on a Dask scheduler, which gives those of a lost worker to another."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import psutil
from dask.system import CPU_COUNT
from distributed import Client, Future, KilledWorker, as_completed

from workbench.display.progress import progress
from workbench.errors import WorkbenchError
from workbench.measure.sweeps.jobs import Job, Outcome, Plan, forget, perform

PATIENCE = 20  # seconds, for the scheduler to answer and for its first worker to join


def connect(address: str) -> Client:
    try:
        client = Client(address, timeout=PATIENCE, set_as_default=False)
    except (OSError, ValueError) as error:
        raise WorkbenchError(
            f"Cannot reach a Dask scheduler at {address}: {error}. Start one with `dask scheduler`, and give the "
            "address that it prints."
        ) from error
    try:
        client.wait_for_workers(1, timeout=PATIENCE)
    except TimeoutError:
        client.close()
        raise WorkbenchError(f"The scheduler has no workers. Start some with `dask worker {address}`.") from None
    return client


def perform_there(plan: Plan, job: Job) -> Outcome:
    """Dask's nanny sets OMP_NUM_THREADS=1 for its workers, so PyTorch's own count would be one core."""
    return perform(
        replace(plan, threads=plan.threads or min(CPU_COUNT, psutil.cpu_count(logical=False) or CPU_COUNT)), job
    )


def outcome(future: Future, job: Job) -> Outcome:
    try:
        return future.result()
    except KilledWorker:
        return Outcome([job.row(ok=False, error="Each worker that tried this job died, perhaps for lack of memory.")])
    except Exception as error:  # not from the job, which keeps its own, but from the cluster
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:300]
        return Outcome([job.row(ok=False, error=f"The cluster could not run this job. {cause}")])


def perform_on(address: str, plan: Plan, jobs: Sequence[Job]) -> list[Outcome]:
    """One outcome for each job, in their order, however many times the scheduler had to start it."""
    with connect(address) as client:
        # Earlier jobs go first, so that each worker meets the files in order and is done with one before the next.
        futures = {
            client.submit(perform_there, plan, job, key=(f"sweep-{plan.id}", index), priority=-index): job
            for index, job in enumerate(jobs)
        }
        finished = as_completed(futures, loop=client.loop)
        outcomes = {future: outcome(future, futures[future]) for future in progress(finished, "Sweeping", len(jobs))}
        with suppress(Exception):  # freeing the workers' memory is not worth losing the results for
            client.run(forget, on_error="ignore")
        return [outcomes[future] for future in futures]
