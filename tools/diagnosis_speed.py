"""Times the diagnoses. Run it with nothing else running.

python tools/diagnosis_speed.py SmolLM2-135M-Q4_K_M.gguf                  # blame and check, in seconds
python tools/diagnosis_speed.py large.gguf --against native/llama-bench   # doctor and check --save-baseline, in units
"""

import argparse
import os
import pty
import re
import subprocess
import sys
import termios
import time
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

import workbench as wb
from workbench.measure.llama_bench import RUSAGE_UNIT, LlamaBench
from workbench.model import Model

UNIT_TOKENS = 1088  # a unit is the time that llama.cpp takes to prefill so many
CLOCK = re.compile(rb"\(\d+ s\)")
PROMPTS = "The capital of France is", "Once upon a time, there was a", "def fibonacci(n):", "Water boils at"
ENGINES = [
    "rope_pairing",
    wb.Fault("a head lost", "", lambda parts: parts.at("*.attn_heads", lambda x: x * (torch.arange(x.shape[1]) >= 64))),
    wb.Fault("five layers garbled", "", lambda parts: parts.at("blk.1[0-4].ffn_act", lambda x: x.roll(1, 1))),
]


def in_a_terminal(*words: object) -> tuple[float, float, float, float]:
    """Returns the command's seconds, its peak in GB, its longest silence, and the longest with only a clock moving."""
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 200))
    written, changed, last = [time.monotonic()], [time.monotonic()], b""
    with subprocess.Popen(
        [sys.executable, "-m", "workbench", *map(str, words)], stdout=theirs, stderr=theirs
    ) as process:
        os.close(theirs)
        with suppress(OSError):  # Linux's way of saying that the command has ended
            while data := os.read(ours, 1 << 16):
                written.append(time.monotonic())
                changed += [written[-1]] if last != (last := CLOCK.sub(b"", data).strip()) else []
        _, status, usage = os.wait4(process.pid, 0)
    if os.waitstatus_to_exitcode(status) not in (0, 1):
        sys.exit(f"workbench {words[0]} failed: {last.decode()}")
    return written[-1] - written[0], usage.ru_maxrss * RUSAGE_UNIT / 1e9, max(np.diff(written)), max(np.diff(changed))


def at_real_size(file: Path, against: Path) -> None:
    peer = LlamaBench(against, 0)
    with TemporaryDirectory() as folder:
        for command, *options in ["doctor"], ["check", "--save-baseline", f"{folder}/baseline.npz"]:
            unit = UNIT_TOKENS / peer.time_round(file, UNIT_TOKENS, 1, torch.get_num_threads()).prefill
            seconds, peak, silence, still = in_a_terminal(command, file, *options)
            print(f"{command}: {seconds / unit:.1f} units of {unit:.1f} s, and {peak:.2f} GB.", end=" ")
            print(f"At most {silence:.1f} s with no output, and {still:.1f} s with only the clock moving.", flush=True)


def time_blame(file: Path, engine: Model) -> str:
    samples, began = [{"prompt": p, "output": engine.generate(p, 48).text} for p in PROMPTS], time.monotonic()
    found = wb.blame(file, samples)
    return f"blame takes {time.monotonic() - began:.0f} s: {found.summary}"


def time_check(file: Path, engine: Model) -> str:
    own = list[float]()

    def run(chunks: list[list[int]]) -> torch.Tensor:
        asked, logits = time.monotonic(), engine.run([chunks])[:]
        own.append(time.monotonic() - asked)
        return logits

    began, found = time.monotonic(), wb.check(file, run)
    return f"check takes {time.monotonic() - began - sum(own):.0f} s beside the engine's own: {found.summary}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("--against", type=Path, help="a native llama-bench, which sets the unit")
    given = parser.parse_args()
    if given.against:
        at_real_size(given.file, given.against)
    else:
        for engine in map(wb.load(given.file).with_fault, ENGINES):
            for line in time_blame(given.file, engine), time_check(given.file, engine.precise()):
                print(f"With {engine.faults[0]}, {line}", flush=True)
