"""What rounding alone does to each tap. It is simulated on the reference back end, never taken from either side."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from workbench.diagnose.compare.sides import Side, Taps, run
from workbench.diagnose.compare.weights import rounding_error
from workbench.engine.model import Model
from workbench.kernels.quantized import FLOATS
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


class Control:
    """Runs of one model in exact arithmetic, each with one kind of rounding and no other change."""

    def __init__(self, model: Model, ids: list[int], rounded: list[str], trace: Taps) -> None:
        self.source, self.model, self.ids = model, model.on("reference"), ids
        self.rounded = rounded  # the tensors that differ between the sides by quantization alone
        self.runs: dict[object, Taps] = {None: trace} if self.model is model else {}

    def run(self, key: object, **changes: Any) -> Taps:
        if key not in self.runs:
            self.runs[key] = run(replace(self.model, **changes), self.ids)
        return self.runs[key]

    @property
    def exact(self) -> Taps:
        return self.run(None)

    def with_weights_of(self, side: Side) -> Taps:
        if side.model is self.source:
            return self.exact
        if side in self.runs:
            return self.runs[side]
        theirs = {name: side.tensors.get(name, side.tensors["token_embd.weight"]) for name in self.rounded}
        scales = [name.replace(".weight", ".scale") for name in self.rounded if name.endswith(".weight")]
        tensors = {name: tensor for name, tensor in self.model.parts.tensors.items() if name not in scales}
        theirs |= {name: side.tensors[name] for name in scales if name in side.tensors}
        return self.run(side, parts=replace(self.model.parts, tensors=tensors | theirs))

    def in_precision(self, precision: str) -> Taps:
        if precision in self.runs:
            return self.runs[precision]
        self.runs = {key: taps for key, taps in self.runs.items() if key not in PRECISIONS}  # one at a time
        backend = Rounding(precision)
        return self.run(precision, backend=backend, parts=self.model.parts.at("*", backend.jitter))
