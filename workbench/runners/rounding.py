"""What rounding alone does to a model. It is simulated, and never taken from the engine that is being judged."""

import copy
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from workbench.errors import unknown
from workbench.kernels.quantized import FLOATS, Quant, QuantizedTensor
from workbench.kernels.reference import FLOAT_TYPES, Activation, Backend, Matrix
from workbench.model import Model

T = TypeVar("T", bound=Backend)


class Precision(NamedTuple):
    at_taps: float  # the relative error of each stored activation
    overall: float  # of a whole step, with what Simulator adds to its products


# Finest first. int8 rounds the input of each quantized product, as llama.cpp and the cpu back end do. An engine that is
# "unquantized" ran the checkpoint, so its weights differ from the file's by the file's quantization.
PRECISIONS = {
    "float32": Precision(2e-6, 2e-6),
    "float16": Precision(3e-4, 3e-4),
    "bfloat16": Precision(2.5e-3, 2.5e-3),
    "int8": Precision(2e-3, 1e-2),
    "unquantized": Precision(2.5e-3, 5e-2),
}
INT8_BLOCK = 32  # activations that share a scale
INT8_STEP = 1 / 127 / 12**0.5  # the error of rounding to 8 bits, as a share of the largest value in a block
HIDES_INT8 = 0.02  # a matrix's error, beside which that of 8-bit activations, 0.006 or so, adds under a twentieth
MOST_DRAWN, POOL = 1 << 16, 1 << 21  # values of noise
FLOAT_ERRORS = {Quant.F32: 1e-7, Quant.F16: 2.5e-4, Quant.BF16: 2e-3, Quant.MXFP4: 0.12, Quant.NVFP4: 0.1}


def check_precision(name: str | None) -> None:
    if name not in (None, *PRECISIONS):
        raise unknown("precision", name, PRECISIONS)


def coarsest(*precisions: str) -> str:
    return max(precisions, key=list(PRECISIONS).index)


def rounding_error(quant: Quant) -> float:
    """The typical relative error of a type. It doubles with each bit lost, from 0.55% at 8 bits."""
    if quant in FLOAT_ERRORS:
        return FLOAT_ERRORS[quant]
    bits = re.match(r"[IT]?Q(\d)", quant.name)
    return min(0.5, 0.0055 * 2.0 ** (8 - int(bits[1]))) if bits else 0.1


def coarsest_type(tensors: Mapping[str, QuantizedTensor]) -> Quant:
    return max((tensor.quant for tensor in tensors.values()), key=rounding_error, default=Quant.F32)


def in_llama_cpp(tensors: Mapping[str, QuantizedTensor]) -> str:
    """The precision in which llama.cpp runs these weights, with its default cache of float16."""
    quant = coarsest_type(tensors)
    return "bfloat16" if quant == Quant.BF16 else "float16" if quant in FLOATS else "int8"


def held_in(*values: Tensor) -> str:
    """The coarsest float type that holds any one of these float32 tensors exactly."""
    holding = (name for kind, name in FLOAT_TYPES.items() if any(torch.equal(x.to(kind).float(), x) for x in values))
    return next(holding, "float32")


def behind(front: type[T], backend: Backend, name: str) -> T:
    """Returns a copy of the back end, with the same packed weights and the operations of `front` before its own."""
    twin: Any = copy.copy(backend)
    twin.__class__ = front if type(backend) is Backend else type(name, (front, type(backend)), {})
    return twin


@cache
def pool_of_noise() -> Tensor:
    return torch.randn(POOL, generator=torch.Generator().manual_seed(1))


def int8_error(x: Tensor, block: int) -> Tensor:
    """The size of each value's error, where so many share a scale. At most, a value becomes 0."""
    sizes = x.reshape(-1, block).abs()
    return sizes.minimum(sizes.amax(1, keepdim=True) * INT8_STEP).view_as(x)


class Simulator(Backend):
    """Noise of relative size e in a matrix changes a product as much as the same noise in its input does.

    It goes in front of an exact back end. Where the noise is to be int8's or more, that one's int8 kernels do the work.
    """

    simulated: str
    generator: torch.Generator
    in_int8: Backend | None

    def noise(self, x: Tensor) -> Tensor:
        """Drawing a large one would take as long as a product does, so its rows are windows on a pool."""
        if x.numel() <= MOST_DRAWN or x.shape[1] > POOL // 2:
            return torch.randn(x.shape, generator=self.generator)
        stride = (POOL - x.shape[1]) // (2 * len(x))
        first = int(torch.randint(stride * len(x), (), generator=self.generator))
        return pool_of_noise().as_strided(x.shape, (stride, 1), first)

    def jitter(self, x: Tensor) -> Tensor:
        return x.addcmul(x, self.noise(x), value=PRECISIONS[self.simulated].at_taps)

    def through(self, x: Tensor, matrix: Matrix) -> Tensor:
        if self.simulated != "unquantized":
            return x
        size = x.norm(dim=-1, keepdim=True) * x.shape[-1] ** -0.5
        return x.addcmul(self.noise(x), size, value=rounding_error(matrix.tensor.quant))

    def embed(self, table: Matrix, ids: Tensor) -> Tensor:
        return self.through(super().embed(table, ids), table)

    def linear(self, x: Tensor, *matrices: Matrix) -> Sequence[Tensor]:
        quants = {matrix.tensor.quant for matrix in matrices}
        fast = self.in_int8 if quants <= self.tuned - FLOATS else None
        if self.simulated == "int8" and quants - FLOATS:
            error = int8_error(x, max(matrix.tensor.block_weights for matrix in matrices))
            if fast:  # which makes that of the smallest blocks itself
                error = (error.square() - int8_error(x, INT8_BLOCK).square()).sqrt_()
            return (fast.linear if fast else super().linear)(x.addcmul(self.noise(x), error), *matrices)
        if self.simulated != "unquantized":
            return super().linear(x, *matrices)
        linear = fast.linear if fast and min(map(rounding_error, quants)) > HIDES_INT8 else super().linear
        return [linear(self.through(x, matrix), matrix)[0] for matrix in matrices]

    gated_linear = Backend.gated_linear  # not fused, so that it passes through `linear`


def exactly(model: Model) -> Model:
    """Never on a card, whose kernels may be the ones that are being judged."""
    if model.backend.name == "cpu":
        return model if model.precision == "float32" else model.precise()
    return model if model.precision == "float32" and model.backend.name != "triton" else model.on("reference")


def with_rounding(model: Model, precision: str) -> Model:
    """The model in exact arithmetic, with one kind of rounding and no other change."""
    on_cpu = model.backend.name == "cpu"
    backend = behind(Simulator, model.backend.precise() if on_cpu else Backend(), Simulator.name)
    backend.simulated, backend.generator, backend.in_int8 = precision, torch.Generator().manual_seed(0), None
    if on_cpu:
        backend.in_int8 = copy.copy(model.backend)
        backend.in_int8.is_precise = False
    return replace(model, backend=backend, parts=model.parts.at("*", backend.jitter))


def jitter_of(precision: str) -> Callable[[Any], Any]:
    """The same for a module of PyTorch's, as a function of its output. Its products' inputs cannot be reached."""
    generator, errors = torch.Generator().manual_seed(0), PRECISIONS[precision]
    size = errors.overall if precision == "int8" else errors.at_taps

    def jitter(x: Any) -> Any:
        floats = isinstance(x, Tensor) and x.is_floating_point()
        return torch.randn(x.shape, generator=generator).to(x.device).mul_(size).add_(1).mul_(x) if floats else x

    return jitter


def in_eight_bits(x: Tensor, matrices: Sequence[Matrix]) -> Tensor:
    """The input of a product as `cpu` and llama.cpp round it, which is only for quantized weights."""
    if all(matrix.tensor.quant in FLOATS for matrix in matrices):
        return x
    blocks = x.reshape(-1, INT8_BLOCK)
    step = blocks.abs().amax(1, keepdim=True).clamp(min=1e-30) / 127
    return ((blocks / step).round() * step).view_as(x)


class EightBitInputs(Backend):
    """Goes in front of a back end that has no int8 of its own. Rounding twice changes nothing."""

    precision = blocks_only = "int8"

    def linear(self, x: Tensor, *matrices: Matrix) -> Sequence[Tensor]:
        return super().linear(in_eight_bits(x, matrices), *matrices)

    def gated_linear(self, x: Tensor, gate: Matrix, up: Matrix, activation: Activation) -> Tensor:
        return super().gated_linear(in_eight_bits(x, [gate, up]), gate, up, activation)


def roughly(model: Model) -> Model:
    """The same at full speed, for an engine of unknown precision: int8 in the products, and bfloat16 at each tap.

    Limits were set with this much noise, so it must be the same on every back end.
    """
    if (backend := model.backend).precision != "int8" or backend.is_precise:
        backend = behind(EightBitInputs, backend, f"{backend.name} with int8")
    return replace(model, backend=backend, parts=model.parts.at("*", lambda x: x.bfloat16()))
