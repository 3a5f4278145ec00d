"""The benchmark program of llama.cpp, or of its fork ik_llama.cpp, as the peer to measure against."""

import json
import os
import platform
import resource
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from workbench.errors import WorkbenchError, explained

VZEROUPPER = b"\xc5\xf8\x77"  # the instruction that ends every function that uses AVX
# From the program's folder: in a build and an install of llama.cpp, then in those of the fork.
KERNEL_LIBRARIES = ("libggml-cpu*", "../lib*/libggml-cpu*", "../ggml/src/libggml.*", "../lib*/libggml.*", "libggml.*")
RUSAGE_UNIT = 1 if sys.platform == "darwin" else 1024  # bytes


class Round(NamedTuple):
    prefill: float  # tokens a second
    decode: float
    peak_memory: int  # bytes, or 0 if it is unknown


class Peer(NamedTuple):
    program: Path
    name: str
    options: dict[str, int]


def own_peak() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * RUSAGE_UNIT


def check_baseline(program: Path) -> None:
    """A build without AVX decodes several times slower, and would flatter whatever it is compared with."""
    with explained(f"read {program}"):
        folder = program.resolve().parent
        libraries = next(filter(None, ([*folder.glob(pattern)] for pattern in KERNEL_LIBRARIES)), [])
        code = [path.read_bytes() for path in [program, *libraries]]
    compiled = platform.machine() == "x86_64" and not code[0].startswith(b"#!")
    if compiled and max(data.count(VZEROUPPER) for data in code) < 10:
        raise WorkbenchError(
            f"{program} was built without AVX, so it is no fair baseline. Build llama.cpp with -DGGML_NATIVE=ON."
        )


def find_peer(program: Path, depth: int) -> Peer:
    """llama.cpp repacks its weights at load, as we do. The fork is at its fastest only if it is told to."""
    check_baseline(program)
    with explained(f"run {program}"):
        usage = subprocess.run([program.absolute(), "--help"], capture_output=True, check=False).stdout
    if b"--run-time-repack" not in usage:
        return Peer(program, "llama.cpp", {"-d": depth})
    if depth:
        raise WorkbenchError(f"{program} is ik_llama.cpp's, which cannot time a prefill at a depth. Leave depth at 0.")
    return Peer(program, "ik_llama.cpp", {"-rtr": 1})


def run_round(peer: Peer, model: Path, prompt_tokens: int, new_tokens: int, threads: int) -> Round:
    program, _, own = peer
    options = {"-m": model, "-p": prompt_tokens, "-n": new_tokens, **own, "-t": threads, "-r": 1, "-o": "json"}
    command = [str(program.absolute()), *(str(word) for option in options.items() for word in option)]
    with explained(f"run {program}"), tempfile.TemporaryFile() as log:
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log) as process:
            assert process.stdout
            output, (_, _, usage) = process.stdout.read(), os.wait4(process.pid, 0)
        log.seek(0)
        last_words = (log.read().decode(errors="replace").strip() or "it printed no result").splitlines()[-1]
    try:
        rates = {bool(record["n_gen"]): float(record["avg_ts"]) for record in json.loads(output)}
        # A child starts with its parent's peak, so one that is no higher says nothing.
        return Round(rates[False], rates[True], peak if (peak := usage.ru_maxrss * RUSAGE_UNIT) > own_peak() else 0)
    except (ValueError, KeyError, TypeError):
        raise WorkbenchError(f"{program.name} failed on {model.name}: {last_words}") from None
