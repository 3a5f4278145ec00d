"""What rounding alone does to each tap. It is simulated on the reference back end, never taken from either side."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from workbench.kernels.quantized import FLOATS, Quant
from workbench.kernels.reference import Backend, Matrix


class Precision(NamedTuple):
    at_taps: float  # the relative error of each stored activation
    overall: float  # of a whole step, with what Rounding adds to its products


# Finest first. int8 rounds the input of each quantized product, as llama.cpp and the cpu back end do. A side that is
# "unquantized" ran the checkpoint, so its weights differ from the file's by the file's quantization.
PRECISIONS = {
    "float32": Precision(2e-6, 2e-6),
    "float16": Precision(3e-4, 3e-4),
    "bfloat16": Precision(2.5e-3, 2.5e-3),
    "int8": Precision(2e-3, 1e-2),
    "unquantized": Precision(2.5e-3, 5e-2),
}
INT8_STEP = 1 / 127 / 12**0.5  # the error of rounding to 8 bits, as a share of the largest of 32 values
FLOAT_ERRORS = {Quant.F32: 1e-7, Quant.F16: 2.5e-4, Quant.BF16: 2e-3, Quant.MXFP4: 0.12, Quant.NVFP4: 0.1}


def rounding_error(quant: Quant) -> float:
    """The typical relative error of a type. It doubles with each bit lost, from 0.55% at 8 bits."""
    if quant in FLOAT_ERRORS:
        return FLOAT_ERRORS[quant]
    bits = re.match(r"[IT]?Q(\d)", quant.name)
    return min(0.5, 0.0055 * 2.0 ** (8 - int(bits[1]))) if bits else 0.1


class Rounding(Backend):
    """Noise of relative size e in a matrix changes a product as much as the same noise in its input does."""

    def __init__(self, precision: str) -> None:
        super().__init__()
        self.simulated, self.generator = precision, torch.Generator().manual_seed(0)

    def noise(self, x: Tensor) -> Tensor:
        return torch.randn(x.shape, generator=self.generator)

    def jitter(self, x: Tensor) -> Tensor:
        return x * (1 + PRECISIONS[self.simulated].at_taps * self.noise(x))

    def through(self, x: Tensor, matrix: Matrix) -> Tensor:
        if self.simulated != "unquantized":
            return x
        return x + self.noise(x) * x.square().mean(-1, keepdim=True).sqrt() * rounding_error(matrix.tensor.quant)

    def embed(self, table: Matrix, ids: Tensor) -> Tensor:
        return self.through(super().embed(table, ids), table)

    def linear(self, x: Tensor, *matrices: Matrix) -> Sequence[Tensor]:
        if self.simulated == "int8" and any(matrix.tensor.quant not in FLOATS for matrix in matrices):
            groups = x.reshape(-1, 32)
            x = (groups + self.noise(groups) * groups.abs().amax(1, keepdim=True) * INT8_STEP).view_as(x)
        return [Backend.linear(self, self.through(x, matrix), matrix)[0] for matrix in matrices]
