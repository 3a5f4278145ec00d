"""Runs a suite that is too long for every change, and records the code that it passed on.

The record, tests/passed/MARKER, is a digest of the files that the suite depends on. It is written only by a run that
passed whole: with no unexpected skip, and with ../shared present.
"""

import argparse
import hashlib
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
CORE = ["constraints.txt", "kernels", "workbench/files", "workbench/engine", "workbench/model.py"]
DEPENDS_ON = {
    "kernels": [*CORE, "setup.py", "tools/gpu_*.py", "tests/gpu", "tests/native", "tests/test_cpu_kernels.py"],
    "benchmark": [
        *CORE,
        *(f"workbench/{name}" for name in ("text", "faults", "runners", "numerics", "diagnostics", "measure")),
        "workbench/shrink",
        *("data", "tools/blame_benchmark.py", "tools/install_peers.py", "tools/real_size.py", "tests/verdicts"),
    ],
}


def files(marker: str, root: Path) -> list[Path]:
    """The suite's code and data, its own tests, and the helpers that all tests share."""
    found = [path for pattern in DEPENDS_ON[marker] for top in root.glob(pattern) for path in (top, *top.rglob("*"))]
    for path in root.glob("tests/**/*.py"):
        if not path.name.startswith("test_") or f"mark.{marker}" in path.read_text("utf-8"):
            found.append(path)
    return sorted({path for path in found if path.is_file() and path.suffix not in (".pyc", ".so")})


def digest(marker: str, root: Path) -> str:
    total = hashlib.sha256()
    for path in files(marker, root):
        total.update(path.relative_to(root).as_posix().encode() + hashlib.sha256(path.read_bytes()).digest())
    return f"{total.hexdigest()}\n"


def main(marker: str, if_changed: bool, workers: int, root: Path = ROOT) -> int:
    record, code = root / "tests/passed" / marker, digest(marker, root)
    if if_changed and record.exists() and record.read_text() == code:
        print(f"The tests marked {marker} have passed on this code already.")
        return 0
    whole = (root.parent / "shared").is_dir()
    strict = {"WORKBENCH_STRICT_SKIPS": "1"} if whole else {}
    options = "-m", marker, "-n", str(workers), "--dist", "worksteal", "--durations", "20"
    status = subprocess.call([sys.executable, "-m", "pytest", *options], cwd=root, env=os.environ | strict)
    if whole and status == 0:
        record.parent.mkdir(exist_ok=True)
        record.write_text(code)
    return status


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("marker", choices=DEPENDS_ON)
    parser.add_argument("--if-changed", action="store_true", help="do nothing if the record matches")
    parser.add_argument("--workers", type=int, default=0)
    sys.exit(main(**vars(parser.parse_args())))
