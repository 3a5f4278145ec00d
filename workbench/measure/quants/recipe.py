"""Which type to give each matrix, for the least KL at a given size, as a command for llama-quantize.

A matrix's KL is about proportional to the square of its rounding error. So one measurement, at the type that a file
has, predicts its KL at any other. Bytes then go wherever the next one saves most.
"""

import math
import re
import shlex
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import gguf

from workbench.display.document import Part, Passage, Row, Span, Table, spans
from workbench.errors import WorkbenchError
from workbench.files.container import GGUFFile
from workbench.files.tensors import LAYER_TENSOR
from workbench.kernels.quantized import FLOATS, Quant, row_bytes
from workbench.numerics.weights import ALLOWANCE
from workbench.result import Result, result

# The relative error that llama-quantize leaves in trained weights, for the types that need no importance matrix.
ERRORS = {
    Quant.Q2_K: 0.30, Quant.Q3_K: 0.153, Quant.Q4_0: 0.089, Quant.Q4_1: 0.080, Quant.IQ4_XS: 0.078, Quant.IQ4_NL: 0.077,
    Quant.Q4_K: 0.073, Quant.Q5_0: 0.044, Quant.Q5_1: 0.039, Quant.Q5_K: 0.037, Quant.Q6_K: 0.018, Quant.Q8_0: 0.0055,
}  # fmt: skip
# With an importance matrix, the error that counts is weighted by it, and comes to ERRORS * factor * spread ** power
# (imatrix.py has the spread). A type with a minimum can fit a block's most important weight exactly, and so gains most.
# The factors and powers were fitted on SmolLM2-135M.
WITH_IMATRIX = {
    Quant.Q2_K: (0.90, 0.5), Quant.Q3_K: (0.95, 0.2), Quant.Q4_0: (0.91, 0.1), Quant.Q4_1: (0.92, 0.5),
    Quant.IQ4_XS: (1.01, 0.38), Quant.IQ4_NL: (1.02, 0.38), Quant.Q4_K: (1.01, 0.5), Quant.Q5_0: (0.90, 0.1),
    Quant.Q5_1: (0.90, 0.5), Quant.Q5_K: (1.02, 0.5), Quant.Q6_K: (0.94, 0.1), Quant.Q8_0: (1.0, 0.0),
}  # fmt: skip
IMATRIX_KEYS = 1024  # bytes, at most, that the new file's header takes to name the matrix and its text
BASE = Quant.Q8_0  # the one mixture whose own rules never overrule a flag
ALIGNMENT = 32  # of a tensor in the file
GIVE_IT = "So it will do worse than its estimate. Give that matrix to quants, as --imatrix or imatrix=."


def usual_error(quant: Quant, spread: float | None) -> float:
    """`spread` is that of the matrix's importance, if that is known."""
    factor, power = WITH_IMATRIX[quant]
    return ERRORS[quant] * (1 if spread is None else factor * spread**power)


class TypeChoice(NamedTuple):
    size: int
    kl: float
    quant: Quant


@dataclass(frozen=True)
class TensorLoss:
    """What one tensor of a file costs, at the type that it has there."""

    tensor: str  # as the reference stores it
    layer: int | None
    kind: str
    type: str
    size: int  # bytes
    kl: float
    error: float  # relative, of the weights; weighted by their importance, if that is known
    spread: float | None = None  # of that importance

    def row(self) -> Row:
        which = {"tensor": self.tensor, "layer": self.layer, "kind": self.kind, "type": self.type}
        return which | {"MB": self.size / 1e6, "kl": self.kl, "weight error": self.error}

    def as_type(self, quant: Quant, shape: Sequence[int]) -> TypeChoice:
        size = math.prod(shape[:-1]) * row_bytes(quant, shape[-1])
        usual = ERRORS.get(Quant[self.type], self.error)
        # The measured error shows damage, which quantizing afresh will mend, and whether the importance was heeded.
        now = usual if self.error < ALLOWANCE * usual and self.spread is None else self.error
        then = usual_error(quant, self.spread) if quant in ERRORS else now
        return TypeChoice(size + -size % ALIGNMENT, self.kl * (then / now) ** 2, quant)

    def choices(self, shape: Sequence[int]) -> list[TypeChoice]:
        """Smallest first. A matrix that the file has not quantized stays so: it may be one that must not be."""
        fitting = [quant for quant in ERRORS if shape[-1] % gguf.GGML_QUANT_SIZES[quant][0] == 0]
        own = Quant[self.type]
        return sorted(self.as_type(quant, shape) for quant in ({own} if own in FLOATS else {own, *fitting}))


def place_of(tensor: str) -> tuple[int | None, str]:
    """Its layer, if it is in one, and its kind."""
    match, name = LAYER_TENSOR.fullmatch(tensor), tensor.removesuffix(".weight")
    return (int(match["layer"]), name[match.start("kind") :]) if match else (None, name)  # a kind may have a dot


def allot(choices: Mapping[str, Sequence[TypeChoice]], budget: int) -> dict[str, TypeChoice]:
    """From the smallest of each, takes the step that saves most KL for each byte, as long as any fits."""
    chosen = {name: own[0] for name, own in choices.items()}
    budget -= sum(choice.size for choice in chosen.values())
    while steps := [
        ((now.kl - choice.kl) / (choice.size - now.size), name, choice)
        for name, now in chosen.items()
        for choice in choices[name]
        if 0 < choice.size - now.size <= budget and choice.kl < now.kl
    ]:
        _, name, choice = max(steps)
        budget -= choice.size - chosen[name].size
        chosen[name] = choice
    return chosen


@result
class Recipe(Result):
    reference: str
    file: str  # whose map it rests on
    size: int  # in bytes, that the new file will have
    kl_ratio: float  # its predicted KL, over that file's
    types: dict[str, str]  # by tensor
    imatrix: str | None  # the path of the importance matrix that it counts on
    notes: list[str]
    _options: list[list[str]]
    _path: Path  # the reference's, absolute
    _derived = ("flags", "command")

    def groups(self) -> dict[tuple[str, str], list[int]]:
        """The layers that have each type, for each kind of tensor. One outside the layers has none."""
        groups = defaultdict[tuple[str, str], list[int]](list)
        for name, quant in self.types.items():
            layer, kind = place_of(name)
            groups[kind, quant] += [] if layer is None else [layer]
        return {key: sorted(layers) for key, layers in sorted(groups.items())}

    @property
    def flags(self) -> list[str]:
        """Words for llama-quantize's command line, which searches each name for a pattern."""
        words = []
        for (kind, quant), layers in self.groups().items():
            prefix = rf"blk\.({'|'.join(map(str, layers))})\." if layers else ""
            words += ["--tensor-type", rf"^{prefix}{re.escape(kind)}\.weight={quant.lower()}"]
        return words + (["--imatrix", self.imatrix] if self.imatrix else [])

    @property
    def command(self) -> str:
        """For a shell in any folder, where it writes the new file."""
        files = [str(self._path), f"./{self.reference.removesuffix('.gguf')}-recipe.gguf", BASE.name]
        pairs = zip(self.flags[::2], self.flags[1::2], strict=True)
        lines = ["llama-quantize", *map(shlex.join, [*pairs, *self._options, files])]
        return " \\\n  ".join(lines)

    @property
    def summary(self) -> str:
        return f"A recipe of {self.size / 1e6:,.4g} MB, with about {self.kl_ratio:.2f} times the KL of {self.file}"

    def _rows(self) -> Sequence[Row]:
        return [{"kind": kind, "type": quant, "layers": spans(at, 99)} for (kind, quant), at in self.groups().items()]

    def _parts(self) -> Sequence[Part]:
        return [
            Passage("To make it:", [Span(self.command)]),
            Table("Types", self._rows(), folded=True),
            *self.notes,
            "The estimate is no measurement: score the new file with workbench quants, on other text.",
        ]


def suggest(
    reference: GGUFFile, file: GGUFFile, name: str, losses: Sequence[TensorLoss], size: int, imatrix: Path | None
) -> Recipe:
    known = [each for each in losses if each.tensor in reference.tensors]
    if broken := [each.tensor for each in known if not math.isfinite(each.kl)]:
        raise WorkbenchError(f"{name} gives NaN or infinity because of {broken[0]}, so it can suggest no recipe.")
    choices = {each.tensor: each.choices(reference.tensors[each.tensor].shape) for each in known if each.error}
    if not (kl := sum(each.kl for each in known if each.error)):
        raise WorkbenchError(f"{name} loses nothing to {reference.name}. For a recipe, map a smaller file.")
    kept = {key: file.tensors.get(key, tensor) for key, tensor in reference.tensors.items() if key not in choices}
    header = reference.size - sum(tensor.data.size for tensor in reference.tensors.values())
    fixed = header + (IMATRIX_KEYS if imatrix else 0) + sum(tensor.data.size for tensor in kept.values())
    if size < (least := fixed + sum(own[0].size for own in choices.values())):
        raise WorkbenchError(f"No recipe fits in {size / 1e6:,g} MB. The least is {math.ceil(least / 1e4) / 100:,} MB.")
    chosen = allot(choices, size - fixed)
    types = {key: t.quant for key, t in kept.items() if t.rows > 1} | {key: c.quant for key, c in chosen.items()}

    options = [] if all(reference.tensors[key].quant in FLOATS for key in chosen) else [["--allow-requantize"]]
    if isinstance(file_type := file.metadata.get("general.file_type"), int):  # or it would be labelled as BASE
        options.append(["--override-kv", f"general.file_type=int:{file_type}"])
    size = fixed + sum(each.size for each in chosen.values())
    new_kl = sum(each.kl for each in chosen.values())
    by_name = {key: quant.name for key, quant in types.items()}
    lacking = not imatrix and "quantize.imatrix.file" in file.metadata
    notes = [f"{name} was made with an importance matrix, and the recipe has none. {GIVE_IT}"] if lacking else []
    given, path = str(imatrix) if imatrix else None, reference.paths[0].absolute()
    return Recipe(reference.name, name, size, new_kl / kl, by_name, given, notes, options, path)
