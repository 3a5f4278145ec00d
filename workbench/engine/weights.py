"""A file's tensors, made ready for a back end. Names are the GGUF's."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from workbench.kernels.quantized import QuantizedTensor
from workbench.kernels.reference import Activation, Backend, Matrix


class Linear:
    """Up to three matrices that take the same input. Each gives y * scale + bias, where the file has those."""

    def __init__(
        self, ops: Backend, matrices: list[Matrix], scales: list[Tensor | None], biases: list[Tensor | None]
    ) -> None:
        self.ops, self.matrices, self.scales, self.biases = ops, matrices, scales, biases
        self.plain = all(vector is None for vector in scales + biases)

    def __call__(self, x: Tensor) -> Sequence[Tensor]:
        """Returns each matrix's product."""
        outs = self.ops.linear(x, *self.matrices)
        if not self.plain:
            for out, scale, bias in zip(outs, self.scales, self.biases, strict=True):
                if scale is not None:
                    out *= scale
                if bias is not None:
                    out += bias
        return outs

    def gated(self, x: Tensor, activation: Activation) -> Tensor:
        """Returns act(first(x)) * second(x): one fused operation, unless a scale or a bias comes between."""
        if self.plain:
            return self.ops.gated_linear(x, self.matrices[0], self.matrices[1], activation)
        gate, up = self(x)
        return self.ops.gate(gate, up, activation)


@dataclass(frozen=True)
class Weights:
    """The tensors under one prefix, such as a layer's."""

    ops: Backend
    tensors: Mapping[str, QuantizedTensor]
    prefix: str = ""

    def floats(self, name: str) -> Tensor:
        return self.ops.floats(self.tensors[self.prefix + name])

    def optional(self, name: str) -> Tensor | None:
        return self.floats(name) if self.prefix + name in self.tensors else None

    def linear(self, *names: str, expert: int | None = None) -> Linear:
        """With `expert`, each name is of a stack, and this takes that one's share."""
        tensors = [self.tensors[f"{self.prefix}{name}.weight"] for name in names]
        vectors = self.scales_and_biases(names)
        if expert is not None:
            tensors = [stack.matrices[expert] for stack in tensors]
            vectors = [[x if x is None else x[expert].clone() for x in kind] for kind in vectors]
        return Linear(self.ops, [self.ops.matrix(tensor) for tensor in tensors], *vectors)

    def scales_and_biases(self, names: Sequence[str]) -> list[list[Tensor | None]]:
        return [[self.optional(f"{name}.{kind}") for name in names] for kind in ("scale", "bias")]

    def chooser(self, *names: str) -> Callable[[Tensor], Linear] | None:
        """Returns a function from each token's expert to a Linear, if the back end can choose among these stacks."""
        choosers = [each for name in names if (each := self.ops.chooser(self.tensors[f"{self.prefix}{name}.weight"]))]
        if len(choosers) < len(names):
            return None
        vectors = self.scales_and_biases(names)

        def choose(experts: Tensor) -> Linear:
            scales, biases = ([x if x is None else x.view(len(x), -1)[experts] for x in kind] for kind in vectors)
            return Linear(self.ops, [each(experts) for each in choosers], scales, biases)

        return choose
