"""Two traces, tap by tap, with the part of their difference that rounding explains."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from workbench.diagnostics.compare.control import Control
from workbench.diagnostics.compare.sides import BaseSide, Side, Taps
from workbench.engine.taps import tap_names
from workbench.errors import WorkbenchError
from workbench.numerics.logits import LogitDifference
from workbench.numerics.tolerance import MARGIN
from workbench.numerics.weights import NOISE, WeightDifference
from workbench.runners.rounding import PRECISIONS

SAME_ARITHMETIC = 1e-6  # the floor where one back end runs both sides on the same weights
SLICE_VALUES = 1 << 24  # of one tap at once: 64 tokens of Gemma's logits


@dataclass(frozen=True)
class TapError:
    tap: str
    error: float  # relative to A
    unexplained: float  # what is left of it once the effect of the two sides' quantization is taken away
    floor: float  # for `unexplained`
    _by_position: np.ndarray = field(repr=False, compare=False)  # of `unexplained`

    @property
    def mismatch(self) -> bool:
        return not self.unexplained <= self.floor  # NaN fails

    @property
    def _wrong_positions(self) -> list[int]:
        return np.flatnonzero(~(self._by_position <= self.floor)).tolist()


class Slice(NamedTuple):
    """A few tokens of one tap."""

    a: Tensor
    b: Tensor
    explained: Tensor  # the difference that the two sides' quantization makes
    noise: Tensor  # one draw of the error that their arithmetic adds


def token_errors(differences: Tensor, norms: Tensor) -> Tensor:
    return differences / norms.clamp(min=1e-3 * norms.median() + 1e-30)


def relative_error(differences: Tensor, norms: Tensor) -> float:
    """From each token's norms, so that the huge activations of the first token do not drown the rest."""
    return float(token_errors(differences, norms).square().mean().sqrt())


def same_arithmetic(a: Side, b: Side, weights: Sequence[WeightDifference]) -> bool:
    """Whether one back end runs both sides, on weights that are rounded alike."""
    first, second = (side.model and (type(side.model.backend), side.model.backend.is_precise) for side in (a, b))
    return first is not None and first == second and not any(each.difference == NOISE for each in weights)


class Pairing:
    """Both sides' traces, and a control to tell their rounding from their mistakes."""

    def __init__(self, a: Side, b: Side, ids: list[int], weights: Sequence[WeightDifference]) -> None:
        self.sides, self.ids = (a, b), ids
        self.a, self.b = a.trace(ids), b.trace(ids)
        layers = 1 + max((int(tap.split(".")[1]) for tap in [*self.a, *self.b] if tap.startswith("blk.")), default=0)
        self.order = tap_names(layers)
        self.taps = [tap for tap in self.order if tap in self.a and tap in self.b]
        if not self.taps:
            raise WorkbenchError(f"{a.name} and {b.name} have no tap in common.")
        model = a.model or b.model
        rounded = [each.name for each in weights if each.difference == NOISE]
        self.control = Control(model, ids, rounded, self.a if model is a.model else self.b) if model else None
        self.same_arithmetic = same_arithmetic(a, b, weights)
        self.logits: LogitDifference | None = None  # as of the last `error_at` that tap

    def shape(self, tap: str) -> tuple[int, int]:
        """In which the sides are compared. Logits may be of the last tokens alone, and of a padded vocabulary."""
        x, y = tuple(self.a[tap].shape), tuple(self.b[tap].shape)
        of_the_last = 1 in (x[0], y[0]) or any(isinstance(side, BaseSide) for side in self.sides)
        if x != y and not (tap == "logits" and (x[0] == y[0] or of_the_last)):
            raise WorkbenchError(
                f"The tap {tap} is {list(x)} in A and {list(y)} in B. Both sides must be the same model "
                "on the same tokens, with each tap as [tokens, features]."
            )
        return min(x[0], y[0]), min(x[1], y[1])

    def slices(self, tap: str, precisions: Sequence[str]) -> Iterator[Slice]:
        (tokens, features), control = self.shape(tap), self.control

        def cut(taps: Taps, rows: range) -> Tensor:
            if tap not in taps or taps[tap].shape[0] < tokens or taps[tap].shape[1] < features:
                raise WorkbenchError(f"The tap {tap} does not fit the model. Both sides must be the same model.")
            skipped = taps[tap].shape[0] - tokens
            x = taps[tap][skipped + rows.start : skipped + rows.stop][:, :features]
            return self.sides[0].kept_of(self.sides[1].kept_of(x)) if tap == "logits" else x

        def change(before: Taps, after: Taps, rows: range) -> Tensor:
            return cut(after, rows).nan_to_num(0, 0, 0) - cut(before, rows).nan_to_num(0, 0, 0)

        step = max(1, SLICE_VALUES // features)
        for rows in (range(tokens)[start : start + step] for start in range(0, tokens, step)):
            explained = noise = torch.zeros(len(rows), 1)
            if control and control.rounded:
                explained = change(control.with_weights_of(self.sides[0]), control.with_weights_of(self.sides[1]), rows)
            if control and not self.same_arithmetic:
                coarsest = max(precisions, key=list(PRECISIONS).index)
                noise = change(control.exact, control.in_precision(coarsest), rows) * precisions.count(coarsest) ** 0.5
            yield Slice(cut(self.a, rows), cut(self.b, rows), explained, noise)

    def error_at(self, tap: str, precisions: Sequence[str]) -> TapError:
        norms, predictions = [], []
        for a, b, explained, noise in self.slices(tap, precisions):
            terms = (a, a.nan_to_num(0, 0, 0), b - a, b - a - explained, noise)
            norms.append(torch.stack([term.norm(dim=1, dtype=torch.float64) for term in terms]))
            if tap == "logits":
                predictions.append(LogitDifference.of(a, b, a + explained + noise if self.control else None))
        if predictions:
            self.logits = LogitDifference.joined(predictions)
        size, finite_size, error, unexplained, noise = torch.cat(norms, 1)
        if self.control:
            typical = relative_error(noise, finite_size)
        else:  # there is no GGUF to simulate with, and errors add up like the steps of a random walk
            typical = max(PRECISIONS[name].overall for name in precisions) * math.sqrt(self.order.index(tap) + 4)
        floor = max(SAME_ARITHMETIC, MARGIN * typical)
        by_position = token_errors(unexplained, finite_size).numpy()
        return TapError(tap, relative_error(error, size), relative_error(unexplained, size), floor, by_position)
