"""Runs jobs on a Dask scheduler, which gives those of a lost worker to another."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

import psutil
from dask.system import CPU_COUNT
from distributed import Client, KilledWorker, as_completed

from workbench.errors import WorkbenchError
from workbench.progress import progress

J = TypeVar("J")
R = TypeVar("R")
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


def on_every_core(perform: Callable[[J, int], R], job: J) -> R:
    """Dask's nanny sets OMP_NUM_THREADS=1 for its workers, so PyTorch's own count would be one core."""
    return perform(job, min(CPU_COUNT, psutil.cpu_count(logical=False) or CPU_COUNT))


def map_on(
    address: str, perform: Callable[[J, int], R], jobs: Sequence[J], failed: Callable[[J, str], R], clean_up: Callable
) -> list[R]:
    """Returns `perform(job, cores)` for each job, or `failed(job, cause)`. Each worker then calls `clean_up`."""
    with connect(address) as client:
        # Earlier jobs go first, so that each worker meets the files in order and is done with one before the next.
        futures = {client.submit(on_every_core, perform, job, pure=False, priority=-n): n for n, job in enumerate(jobs)}
        results = {}
        for future in progress(as_completed(futures, loop=client.loop), "Sweeping", len(jobs)):
            n = futures[future]
            try:
                results[n] = future.result()
            except KilledWorker:
                results[n] = failed(jobs[n], "Each worker that tried this job died, perhaps for lack of memory.")
            except Exception as error:  # not from the job, which keeps its own, but from the cluster
                cause = " ".join(f"{type(error).__name__}: {error}".split())[:300]
                results[n] = failed(jobs[n], f"The cluster could not run this job. {cause}")
        with suppress(Exception):  # freeing the workers' memory is not worth losing the results for
            client.run(clean_up, on_error="ignore")
        return [results[n] for n in range(len(jobs))]
