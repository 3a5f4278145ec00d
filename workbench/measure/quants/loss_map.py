"""Where a file's loss comes from: the KL that each of its matrices causes alone, when swapped into the reference."""

import math
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import Annotated, Any

import numpy as np
from more_itertools import map_reduce

from workbench.arguments import Within, public
from workbench.display.document import Part, Row, Table
from workbench.faults.fault import Fault
from workbench.files.tensors import Tensors, parts_of
from workbench.kernels.quantized import QuantizedTensor
from workbench.measure.perplexity import CutText, Predictions
from workbench.measure.quants.imatrix import Imatrix
from workbench.measure.quants.recipe import Recipe, TensorLoss, place_of, suggest
from workbench.model import Model
from workbench.numerics.weights import with_scales
from workbench.progress import progress
from workbench.result import Result, result

PASSAGE_TOKENS = 96  # the text is sampled in passages this long, so that no one subject decides
SAMPLED_ROWS = 256  # of a matrix, for the size of its rounding error
VECTORS = "norms and biases"


def worst_first(kl: float) -> float:
    return -math.inf if math.isnan(kl) else -kl


@result
class LossMap(Result):
    file: str
    reference: str
    size: int  # of the file
    tokens: int
    kl: float  # of the whole file, on the same tokens
    cells: list[TensorLoss]  # worst first
    chat: bool  # whether the text was framed as the reference's own turn
    _reference: Model
    _file: Model
    _imatrix: Imatrix | None

    def totals(self, field: str) -> dict[Any, float]:
        """By "kind" or by "layer". Small losses add, since each is quadratic in an error independent of the others."""
        sums = map_reduce(self.cells, attrgetter(field), attrgetter("kl"), sum)
        return dict(sorted(sums.items(), key=lambda item: worst_first(item[1])))

    @property
    def total(self) -> float:
        return sum(cell.kl for cell in self.cells)

    @property
    def summary(self) -> str:
        if not self.total:
            return f"No tensor of {self.file} changes the predictions of {self.reference}"
        worst, (kind, kl) = self.cells[0], next(iter(self.totals("kind").items()))
        if not math.isfinite(worst.kl):
            return f"{self.file} gives NaN or infinity because of {worst.tensor}"
        return (
            f"{self.file} loses most in {kind} ({kl / self.total:.0%} of its KL). "
            f"The worst tensor is {worst.tensor} ({worst.kl / self.total:.0%})"
        )

    def plot(self) -> Any:
        """The KL of each matrix, by kind and layer."""
        from workbench.display.measure_plots import kl_map

        return kl_map({(cell.kind, cell.layer): cell.kl for cell in self.cells}, self._reference.config.num_layers)

    @public
    def recipe(self, megabytes: Annotated[float, Within(0)] | None = None) -> Recipe:
        """Suggests a type for each matrix, for the least KL in a file of this size, or else of the mapped file's."""
        size = self.size if megabytes is None else round(megabytes * 1e6)
        imatrix = self._imatrix.path if self._imatrix else None
        return suggest(self._reference.file, self._file.file, self.file, self.cells, size, imatrix)

    def _rows(self) -> Sequence[Row]:
        return [cell.row() for cell in self.cells]

    def _parts(self) -> Sequence[Part]:
        def shares(field: str) -> list[Row]:
            totals = {key: kl for key, kl in self.totals(field).items() if key is not None}
            return [{field: key, "KL": kl, "share": f"{kl / (self.total or 1):.1%}"} for key, kl in totals.items()]

        method = (
            f"Each matrix of {self.file} was put alone into {self.reference}, and scored on {self.tokens:,} tokens in "
            f"precise arithmetic. Their KLs add up to {self.total:.3g}, and the whole file has {self.kl:.3g} there."
            f"{' The text was framed as its own turn in a chat.' if self.chat else ''}"
        )
        by_layer, by_tensor = Table("By layer", shares("layer"), True), Table("By tensor", self._rows(), True)
        return [Table("By kind", shares("kind")), by_layer, by_tensor, method]


def swaps(reference: Model, model: Model) -> Iterator[tuple[str, Tensors]]:
    """Yields each matrix, with its scales and any that the reference fuses with it. Then the rest."""
    rest = {"output.weight": model.tensors["token_embd.weight"]} if "output.weight" in reference.tensors else {}
    rest |= model.tensors
    for name, stored in reference.file.tensors.items():
        parts = [*parts_of(name, stored, reference.config)] or [name]
        if stored.rows > 1 and name.endswith(".weight") and rest.keys() >= set(parts):
            scales = [part.removesuffix("weight") + "scale" for part in parts]
            yield name, {part: rest.pop(part) for part in parts + scales if part in rest}
    yield VECTORS, rest


def same(a: QuantizedTensor | None, b: QuantizedTensor) -> bool:
    return a is not None and a.quant == b.quant and np.array_equal(a.read(), b.read())


def swap(name: str, tensors: Tensors) -> Fault:
    return Fault(name, f"{name} comes from another file.", lambda parts: parts.with_tensors(tensors))


def relative_error(exact: Tensors, rounded: Tensors, importance: np.ndarray | float) -> float:
    errors = sizes = 0.0
    for name, tensor in with_scales(rounded).items():
        if name in exact:
            rows = min(SAMPLED_ROWS, math.prod(tensor.shape[-2:-1]))
            x, y = (each.view(0, rows).values().astype(float) for each in (exact[name], tensor))
            errors, sizes = errors + (importance * (y - x) ** 2).sum(), sizes + (x * x).sum()
    return math.sqrt(errors / sizes) if sizes else 0.0


def passages(text: CutText, tokens: int) -> CutText:
    """Spread evenly over the text, each with the chunks' opening.

    What the first token predicts is not scored. It is attention's sink, and can lose more than all the rest together.
    """
    opening, size = text.opening, len(text.chunks[0])
    length, count = min(PASSAGE_TOKENS, tokens, size - opening), math.ceil(tokens / PASSAGE_TOKENS)
    places = [(chunk, start) for chunk in text.chunks for start in range(opening, size - length + 1, length)]
    chosen = [places[index] for index in sorted({len(places) * (2 * i + 1) // (2 * count) for i in range(count)})]
    first = min(max(2, opening), opening + length - 1)
    return CutText([chunk[:opening] + chunk[start : start + length] for chunk, start in chosen], first)


def loss_map(
    reference: Model, model: Model, name: str, size: int, text: CutText, tokens: int, imatrix: Imatrix | None
) -> LossMap:
    """In precise arithmetic, since a back end's own noise is more than most single matrices cause."""
    precise, exact, cells = reference.precise(), with_scales(reference.tensors), []
    expected = Predictions(precise, passages(text, tokens))
    whole = expected.against(model.precise())
    for tensor, parts in progress(list(swaps(reference, model)), "Swapping"):
        if taken := {part: its for part, its in parts.items() if not same(reference.tensors.get(part), its)}:
            kl = expected.against(precise.with_fault(swap(tensor, taken))).mean_kl
            quant, stored = next(iter(taken.values())).quant, sum(each.data.size for each in taken.values())
            spread = imatrix.spread(tensor) if imatrix else None
            error = relative_error(exact, taken, imatrix.columns[tensor] if imatrix and spread is not None else 1.0)
            cells.append(TensorLoss(tensor, *place_of(tensor), quant.name, stored, kl, error, spread))
    cells.sort(key=lambda cell: worst_first(cell.kl))
    return LossMap(
        name, reference.name, size, whole.kl.size, whole.mean_kl, cells, text.chat, reference, model, imatrix
    )
