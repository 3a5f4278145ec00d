"""Without a GPU, the parity tests run under Triton's interpreter. It is chosen at import, so they get a process."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from triton_support import INTERPRETED, ON_GPU, needs_triton

HERE = Path(__file__).parent
GPU_CHECK = HERE.parents[1] / "tools" / "gpu_check.py"
pytestmark = [needs_triton, pytest.mark.skipif(ON_GPU or INTERPRETED, reason="the parity tests run in this process")]


def python(*arguments, **environment):
    return subprocess.run([sys.executable, *arguments], env=os.environ | environment, capture_output=True, text=True)


@pytest.mark.parametrize(
    "file",
    [
        "test_triton_kernels.py",
        pytest.param("test_triton_models.py", marks=pytest.mark.kernels),
        pytest.param("test_triton_families.py", marks=pytest.mark.kernels),
    ],
)
def test_parity_under_the_interpreter(file):
    done = python("-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", HERE / file, TRITON_INTERPRET="1")
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"\d+ passed", done.stdout), done.stdout


def test_gpu_check_says_when_there_is_no_gpu():
    done = python(GPU_CHECK)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert "CUDA GPU" in done.stderr


@pytest.mark.kernels
def test_gpu_checks_benchmark_at_a_tiny_size(tmp_path):
    code = f"""
import gpu_check, pathlib, triton_samples as samples, workbench as wb
path = samples.write_gemma2(pathlib.Path({str(tmp_path)!r}, "tiny.gguf"), samples.TINY)
assert gpu_check.is_right(model := wb.load(path, "triton"), wb.load(path, "reference"))
gpu_check.print_speed(model, 6, 2)
"""
    path = os.pathsep.join([str(GPU_CHECK.parent), os.environ.get("PYTHONPATH", "")])
    done = python("-c", code, TRITON_INTERPRET="1", PYTHONPATH=path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "decode:" in done.stdout
