"""With $WORKBENCH_STRICT_SKIPS set, as in CI, a skip for any reason but these is a failure."""

import os
import re
from pathlib import Path

import pytest

STRICT = bool(os.environ.get("WORKBENCH_STRICT_SKIPS"))
EXPECTED = [
    "no GPU",
    "needs a CUDA GPU",
    "the parity tests run in this process",  # on a GPU
    r"(native|ik)/\S+ is not under",  # llama.cpp and its fork built from source
    "this processor runs AVX-512 itself",
    "set WORKBENCH_TEST_DOWNLOAD=1",
]
if not (Path(__file__).parents[2] / "shared").is_dir():
    EXPECTED.append(r"\.\./shared")


def refuse_if_unexpected(report):
    if STRICT and report.skipped:
        *_, reason = report.longrepr
        if not any(re.search(pattern, reason) for pattern in EXPECTED):
            report.outcome, report.longrepr = "failed", f"{reason}\ntests/skips.py does not expect this skip."
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return refuse_if_unexpected((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return refuse_if_unexpected((yield))
