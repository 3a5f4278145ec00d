"""The benchmark programs of llama.cpp, or of its fork ik_llama.cpp, to measure against."""

import json
import math
import os
import platform
import re
import resource
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from workbench.errors import WorkbenchError, explained

VZEROUPPER = b"\xc5\xf8\x77"  # the instruction that ends every function that uses AVX
LEAST_AVX_FUNCTIONS = 10  # fewer may be chance bytes
# From the program's folder: in a build and an install of llama.cpp, then in those of the fork.
KERNEL_LIBRARIES = ("libggml-cpu*", "../lib*/libggml-cpu*", "../ggml/src/libggml.*", "../lib*/libggml.*", "libggml.*")
RUSAGE_UNIT = 1 if sys.platform == "darwin" else 1024  # bytes

BATCH_ROW = re.compile(r"^(?:\| *[\d.]+ *){7}\| *([\d.]+) ", re.MULTILINE)  # its eighth column is S_TG t/s
CACHE_PADDING = 256  # tokens, to a multiple of which llama.cpp rounds a sequence's cache


class Round(NamedTuple):
    """Tokens a second."""

    prefill: float
    decode: float
    batch: float | None  # of all its sequences together
    peak: int  # bytes; 0 if unknown


def own_peak() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * RUSAGE_UNIT


def check_baseline(program: Path) -> None:
    """A build without AVX decodes several times slower, and would flatter whatever it is compared with."""
    with explained(f"read {program}"):
        folder = program.resolve().parent
        libraries = next(filter(None, ([*folder.glob(pattern)] for pattern in KERNEL_LIBRARIES)), [])
        code = [path.read_bytes() for path in [program, *libraries]]
    compiled = platform.machine() == "x86_64" and not code[0].startswith(b"#!")
    if compiled and max(data.count(VZEROUPPER) for data in code) < LEAST_AVX_FUNCTIONS:
        raise WorkbenchError(
            f"{program} was built without AVX, so it is no fair baseline. Build llama.cpp with -DGGML_NATIVE=ON."
        )


def run(program: Path, options: Mapping[str, object], *flags: str) -> tuple[str, str, int]:
    """Returns its output, its log and its peak memory. The fork leaves a file in the folder where it runs."""
    command = [str(program.absolute()), *map(str, chain(*options.items())), *flags]
    with explained(f"run {program}"), tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as log:
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, cwd=folder) as process:
            assert process.stdout
            output, (_, _, usage) = process.stdout.read(), os.wait4(process.pid, 0)
        log.seek(0)
        return output.decode(errors="replace"), log.read().decode(errors="replace"), usage.ru_maxrss * RUSAGE_UNIT


def failure(program: Path, model: Path, log: str) -> WorkbenchError:
    last_words = (log.strip() or "it printed no result").splitlines()[-1]
    return WorkbenchError(f"{program.name} failed on {model.name}: {last_words}")


class LlamaBench:
    def __init__(self, program: Path, depth: int, batch: int | None = None) -> None:
        """llama.cpp repacks its weights at load, as we do. The fork is at its fastest only if it is told to."""
        check_baseline(program)
        self.program, self.batched = program, program.with_name("llama-batched-bench")
        self.depth, self.batch, self.fork = depth, batch, "--run-time-repack" in run(program, {}, "--help")[0]
        self.name = "ik_llama.cpp" if self.fork else "llama.cpp"
        if self.fork and depth:
            raise WorkbenchError(
                f"{program} is ik_llama.cpp's, which cannot time a prefill at a depth. Leave depth at 0."
            )
        if batch and not self.batched.exists():
            raise WorkbenchError(f"To time a batch, build the target {self.batched.name} beside {program}.")

    def time_round(self, model: Path, prompt_tokens: int, new_tokens: int, threads: int) -> Round:
        own = {"-rtr": 1} if self.fork else {"-d": self.depth}
        options = {"-m": model.absolute(), "-p": prompt_tokens, "-n": new_tokens, **own, "-t": threads, "-r": 1}
        output, log, peak = run(self.program, options | {"-o": "json"})
        try:
            rates = {bool(record["n_gen"]): float(record["avg_ts"]) for record in json.loads(output)}
            prefill, decode = rates[False], rates[True]
        except (ValueError, KeyError, TypeError):
            raise failure(self.program, model, log) from None
        batch = self.batch and self.time_batch(model, self.batch, new_tokens, threads)
        # A child starts with its parent's peak, so one that is no higher says nothing.
        return Round(prefill, decode, batch, peak if peak > own_peak() else 0)

    def time_batch(self, model: Path, sequences: int, new_tokens: int, threads: int) -> float:
        """The fork's flash attention aborts on a batch."""
        depth, own = max(1, self.depth), ["-rtr", "-fa", "off"] if self.fork else []
        context = sequences * math.ceil((depth + new_tokens) / CACHE_PADDING) * CACHE_PADDING
        work = {"-npp": depth, "-ntg": new_tokens, "-npl": sequences, "-c": context}
        output, log, _ = run(self.batched, {"-m": model.absolute(), **work, "-t": threads}, *own)
        if not (row := BATCH_ROW.search(output + log)):
            raise failure(self.batched, model, log)
        return float(row[1])
