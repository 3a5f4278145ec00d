"""Runs model-written programs, with limits that contain accidents. They are not a security boundary."""

import math
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import psutil

CPU_SECONDS = 3  # the harness allows 3 s on the clock, which makes a score depend on the machine's load
WALL_SECONDS = 15  # asleep or blocked. Waiting for a processor does not count, or load would decide after all.
ORPHAN_SECONDS = 3600  # on the clock, in case the parent is killed first
TICK = 0.05  # seconds between two looks at a program
IDLE = psutil.STATUS_SLEEPING, psutil.STATUS_STOPPED
MEMORY_BYTES = 1 << 30
FILE_BYTES = 16 << 20
PASSED = 86  # not 0, which a program gives by exiting before its tests
ENVIRONMENT = {"PYTHONHASHSEED": "0", "PYTHONUTF8": "1", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
CHILD = """
import contextlib, os, random, resource, signal, sys
seconds, passed, *limits = map(int, sys.argv[1:])
signal.alarm(seconds)
for name, most in zip(("CPU", "AS", "FSIZE", "CORE"), limits):
    with contextlib.suppress(ValueError):  # macOS has no limit on the address space
        resource.setrlimit(getattr(resource, "RLIMIT_" + name), (most, most))
random.seed(0)
exec(sys.stdin.read(), {})
os._exit(passed)
"""


def wait_for(child: subprocess.Popen) -> None:
    """Until it ends, or has been idle for too long."""
    idle = 0.0
    while child.returncode is None and idle < WALL_SECONDS:
        try:
            child.wait(TICK)
        except subprocess.TimeoutExpired:
            with suppress(psutil.NoSuchProcess):
                idle += TICK * (psutil.Process(child.pid).status() in IDLE)


def passes(program: str) -> bool:
    """Whether the program runs to its end, in a child process and an empty folder of its own."""
    numbers = map(str, [ORPHAN_SECONDS, PASSED, CPU_SECONDS, MEMORY_BYTES, FILE_BYTES, 0])
    command = [sys.executable, "-c", CHILD, *numbers]
    with tempfile.TemporaryFile() as source, tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        source.write(program.encode(errors="replace"))
        source.seek(0)
        streams: dict[str, Any] = {"stdin": source, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        with subprocess.Popen(command, cwd=folder, env=ENVIRONMENT, start_new_session=True, **streams) as child:
            try:
                wait_for(child)
            finally:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(child.pid, signal.SIGKILL)  # and whatever it started
    return child.returncode == PASSED


def pass_at_k(references: Sequence[str], predictions: Sequence[Sequence[str]], k: Sequence[int]) -> dict[str, float]:
    """For each k, the chance that k of a problem's programs include one that passes its tests."""
    counts = [
        (len(programs), sum(not passes(f"{program}\n{tests}") for program in programs))
        for tests, programs in zip(references, predictions, strict=True)
    ]
    return {
        f"pass@{draws}": 1 - sum(math.comb(bad, draws) / math.comb(n, draws) for n, bad in counts) / len(counts)
        for draws in k
        if all(draws <= n for n, _ in counts)
    }
