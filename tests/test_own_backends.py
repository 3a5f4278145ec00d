"""`wb.kernels`, and a back end of the user's own."""

import subprocess
import sys

import gguf
import numpy as np
import pytest
import torch

import workbench as wb


def without_eps(base):
    class Mine(base):
        def rms_norm(self, x, weight, eps):
            return super().rms_norm(x, weight, 1.0)

    return Mine()


def test_the_names_are_there_before_anything_else_is_imported():
    code = "import sys, workbench as wb; names = dir(wb.kernels); assert 'torch' not in sys.modules; print(*names)"
    names = subprocess.check_output([sys.executable, "-c", f"{code}; wb.kernels.Backend()"], text=True).split()
    assert {"Backend", "CpuBackend", "TritonBackend", "QuantizedTensor"} <= set(names)


def test_an_operation_runs_on_a_models_own_tensor(gemma2):
    tensor, x = gemma2.tensors["blk.0.attn_q.weight"], torch.randn(3, gemma2.config.hidden_size)
    expected = x.numpy() @ gguf.dequantize(tensor.data, tensor.quant).T
    for backend, tolerance in (wb.kernels.Backend(), 1e-5), (wb.kernels.CpuBackend(), 0.05):
        (y,) = backend.linear(x, backend.matrix(tensor))
        assert np.abs(y.numpy() - expected).max() < tolerance * expected.std()


@pytest.mark.parametrize("base", ["Backend", "CpuBackend"])
def test_a_wrong_kernel_is_run_named_and_found(base):
    model = wb.load("specimen:gemma2", without_eps(getattr(wb.kernels, base)))
    assert "Mine" in repr(model)
    for each in model, model.precise():
        assert wb.compare("specimen:gemma2", each).first_mismatch == "blk.0.attn_norm"


def test_a_right_kernel_passes_though_it_rounds_differently():
    class Doubles(wb.kernels.Backend):
        def rms_norm(self, x, weight, eps):
            return super().rms_norm(x.double(), weight, eps).float()

    assert wb.compare("specimen:gemma2", wb.load("specimen:gemma2", Doubles())).ok


def test_a_precise_twin_does_not_pack_over_its_original(gemma2):
    backend, x = wb.kernels.CpuBackend(), torch.randn(1, gemma2.config.hidden_size)
    first, second, third = (gemma2.tensors[f"blk.{layer}.attn_q.weight"] for layer in range(3))
    backend.matrix(first)
    twin = backend.precise()
    matrix = backend.matrix(second)
    (before,) = backend.linear(x, matrix)
    twin.matrix(third)
    assert torch.equal(backend.linear(x, matrix)[0], before)


def test_bad_input_is_named():
    with pytest.raises(wb.WorkbenchError, match="its own device and threads"):
        wb.load(backend=wb.kernels.Backend(), threads=1)
    with pytest.raises(wb.WorkbenchError, match="a string or a Backend"):
        wb.load(backend=wb.kernels.Backend)
    with pytest.raises(wb.WorkbenchError, match="Did you mean norm"):
        wb.kernels.triton_source("nrm")
    assert "def matvec_kernel" in wb.kernels.triton_source("matvec")
