"""Two traces, tap by tap, with the part of their difference that rounding explains."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from workbench.diagnose.compare.noise import PRECISIONS, Control, Taps, relative_error
from workbench.diagnose.compare.sides import Side
from workbench.diagnose.compare.weights import NOISE, WeightDifference
from workbench.engine.taps import tap_names
from workbench.errors import WorkbenchError

MARGIN = 3.0  # a floor is this many times the simulated error
SAME_ARITHMETIC = 1e-6  # the floor where one back end runs both sides on the same weights


@dataclass(frozen=True)
class TapError:
    tap: str
    error: float  # relative to A
    unexplained: float  # what is left of it once the effect of the two sides' quantization is taken away
    floor: float  # for `unexplained`

    @property
    def mismatch(self) -> bool:
        return not self.unexplained <= self.floor  # NaN fails


def aligned(tap: str, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Logits may be of the last token alone, and of a padded vocabulary."""
    if tap == "logits":
        rows, columns = (1 if 1 in (len(x), len(y)) else None), min(x.shape[1], y.shape[1])
        x, y = (z[-1:, :columns] if rows else z[:, :columns] for z in (x, y))
    if x.shape != y.shape:
        raise WorkbenchError(
            f"The tap {tap} is {list(x.shape)} in A and {list(y.shape)} in B. Both sides must be the same model "
            "on the same tokens, with each tap as [tokens, features]."
        )
    return x, y


class Pairing:
    """Both sides' traces, and a control to tell their rounding from their mistakes."""

    def __init__(self, a: Side, b: Side, ids: list[int], weights: Sequence[WeightDifference]) -> None:
        self.sides, self.ids = (a, b), ids
        self.a, self.b = a.trace(ids), b.trace(ids)
        layers = 1 + max((int(tap.split(".")[1]) for tap in self.a if tap.startswith("blk.")), default=0)
        self.order = tap_names(layers)
        self.taps = [tap for tap in self.order if tap in self.a and tap in self.b]
        if not self.taps:
            raise WorkbenchError(f"{a.name} and {b.name} have no tap in common.")
        model = a.model or b.model
        rounded = [each.name for each in weights if each.difference == NOISE]
        self.control = Control(model, ids, rounded, self.a if model is a.model else self.b) if model else None
        self.same_arithmetic = not rounded and a.model and b.model and a.model.backend.name == b.model.backend.name

    def like(self, tap: str, taps: Taps) -> Tensor:
        """A tap of a control run, cut to the shape in which the two sides are compared."""
        rows, columns = aligned(tap, self.a[tap], self.b[tap])[0].shape
        if tap not in taps or len(taps[tap]) < rows or taps[tap].shape[1] < columns:
            raise WorkbenchError(f"The tap {tap} does not fit the model. Both sides must be the same model.")
        return taps[tap][-rows:, :columns].nan_to_num(0, 0, 0)

    def explained(self, tap: str) -> Tensor | float:
        """The difference that the two sides' quantization makes."""
        if not (self.control and self.control.rounded):
            return 0.0
        first, second = (self.like(tap, self.control.with_weights_of(side)) for side in self.sides)
        return second - first

    def noise(self, tap: str, precisions: Sequence[str]) -> Tensor | float | None:
        """One draw of the error that the two sides' arithmetic adds. None where there is no GGUF to simulate with."""
        if self.control is None:
            return None
        if self.same_arithmetic:
            return 0.0
        coarsest = max(precisions, key=list(PRECISIONS).index)
        draw = self.like(tap, self.control.in_precision(coarsest)) - self.like(tap, self.control.exact)
        return draw * math.sqrt(precisions.count(coarsest))

    def error_at(self, tap: str, precisions: Sequence[str]) -> TapError:
        x, y = aligned(tap, self.a[tap], self.b[tap])
        if (noise := self.noise(tap, precisions)) is None:  # errors add up like the steps of a random walk
            typical = max(PRECISIONS[name].overall for name in precisions) * math.sqrt(self.order.index(tap) + 4)
        else:
            typical = relative_error(torch.zeros_like(x) + noise, x.nan_to_num(0, 0, 0))
        unexplained = relative_error(y - x - self.explained(tap), x)
        return TapError(tap, relative_error(y - x, x), unexplained, max(SAME_ARITHMETIC, MARGIN * typical))

    def precisions(self, stated: str | None) -> list[str]:
        """Saved activations do not say how they were computed: take the finest way that fits the first product."""
        if all(side.precision for side in self.sides):
            return [str(side.precision) for side in self.sides]
        later = [tap for tap in self.taps if tap not in ("embed", "blk.0.attn_norm")] or self.taps
        first = "blk.0.v" if "blk.0.v" in self.taps else later[0]
        options = [[side.precision or name for side in self.sides] for name in ([stated] if stated else PRECISIONS)]
        return next((option for option in options if not self.error_at(first, option).mismatch), options[-1])

    def errors(self, precisions: Sequence[str]) -> Iterator[TapError]:
        return (self.error_at(tap, precisions) for tap in self.taps)
