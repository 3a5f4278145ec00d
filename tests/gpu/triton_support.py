"""Where the kernels can run in this process, and how close their results must be."""

import importlib.util
import os

import pytest
import torch

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
ON_GPU = torch.cuda.is_available() and not INTERPRETED
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
DOT_TOLERANCE = 2e-2 if ON_GPU else 2e-5  # a GPU keeps 8 bits of each operand of tl.dot; the interpreter keeps all

needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="triton is not installed")
needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a CUDA GPU")
runs_kernels = [
    needs_triton,
    pytest.mark.skipif(not (ON_GPU or INTERPRETED), reason="no GPU: test_triton_interpreter.py runs this instead"),
]


def worst_error(found: torch.Tensor, expected: torch.Tensor) -> float:
    """The error of the worst element, relative to a typical one. NaN if any is, which fails every `<`."""
    assert found.shape == expected.shape
    return float((found.cpu() - expected).abs().max() / expected.double().square().mean().sqrt())
