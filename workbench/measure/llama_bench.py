"""The benchmark program of llama.cpp, or of its fork ik_llama.cpp, to measure against."""

import json
import os
import platform
import resource
import subprocess
import sys
import tempfile
from itertools import chain
from pathlib import Path

from workbench.errors import WorkbenchError, explained

VZEROUPPER = b"\xc5\xf8\x77"  # the instruction that ends every function that uses AVX
LEAST_AVX_FUNCTIONS = 10  # fewer may be chance bytes
# From the program's folder: in a build and an install of llama.cpp, then in those of the fork.
KERNEL_LIBRARIES = ("libggml-cpu*", "../lib*/libggml-cpu*", "../ggml/src/libggml.*", "../lib*/libggml.*", "libggml.*")
RUSAGE_UNIT = 1 if sys.platform == "darwin" else 1024  # bytes

Round = tuple[float, float, int]  # tokens a second of prefill and of decode, and peak bytes (0 if unknown)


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


class LlamaBench:
    def __init__(self, program: Path, depth: int) -> None:
        """llama.cpp repacks its weights at load, as we do. The fork is at its fastest only if it is told to."""
        check_baseline(program)
        with explained(f"run {program}"):
            usage = subprocess.run([program.absolute(), "--help"], capture_output=True, check=False).stdout
        self.program = program
        fork = b"--run-time-repack" in usage
        self.name, self.options = ("ik_llama.cpp", {"-rtr": 1}) if fork else ("llama.cpp", {"-d": depth})
        if fork and depth:
            raise WorkbenchError(
                f"{program} is ik_llama.cpp's, which cannot time a prefill at a depth. Leave depth at 0."
            )

    def time_round(self, model: Path, prompt_tokens: int, new_tokens: int, threads: int) -> Round:
        options = {"-m": model, "-p": prompt_tokens, "-n": new_tokens, **self.options, "-t": threads, "-r": 1}
        command = [str(self.program.absolute()), *map(str, chain(*options.items())), "-o", "json"]
        with explained(f"run {self.program}"), tempfile.TemporaryFile() as log:
            with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log) as process:
                assert process.stdout
                output, (_, _, usage) = process.stdout.read(), os.wait4(process.pid, 0)
            log.seek(0)
            last_words = (log.read().decode(errors="replace").strip() or "it printed no result").splitlines()[-1]
        peak = usage.ru_maxrss * RUSAGE_UNIT  # a child starts with its parent's, so one that is no higher says nothing
        try:
            rates = {bool(record["n_gen"]): float(record["avg_ts"]) for record in json.loads(output)}
            return rates[False], rates[True], peak if peak > own_peak() else 0
        except (ValueError, KeyError, TypeError):
            raise WorkbenchError(f"{self.program.name} failed on {model.name}: {last_words}") from None
