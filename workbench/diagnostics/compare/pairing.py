"""Two traces, tap by tap, with the part of their difference that rounding explains."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from workbench.diagnostics.compare.inside import TapError, relative_error, token_errors
from workbench.engine.taps import layer_of, tap_names
from workbench.errors import WorkbenchError
from workbench.model import Model
from workbench.numerics.logits import LogitDifference
from workbench.numerics.tolerance import MARGIN, Tolerance
from workbench.numerics.weights import NOISE, WeightDifference, with_weights
from workbench.runners.own import Own
from workbench.runners.rounding import PRECISIONS, coarsest, held_in, with_rounding
from workbench.runners.runner import Activations, Runner

SLICE_VALUES = 1 << 24  # of one tap at once: 64 tokens of Gemma's logits
STEPS_TO_EMBED = 4  # that may round before the first tap
FIRST_PRODUCTS = ("blk.0.q", "blk.0.k", "blk.0.v")
BEFORE_ANY_PRODUCT = ("embed", "blk.0.attn_norm")


class Slice(NamedTuple):
    """A few tokens of one tap."""

    a: Tensor
    b: Tensor
    explained: Tensor  # the difference that the two runners' quantization makes
    noise: Tensor  # one draw of the error that their arithmetic adds


def same_arithmetic(a: Runner, b: Runner, weights: Sequence[WeightDifference]) -> bool:
    """Whether one back end runs both, on weights that are rounded alike."""
    first, second = (each.model and (type(each.model.backend), each.model.backend.is_precise) for each in (a, b))
    return first is not None and first == second and not any(each.difference == NOISE for each in weights)


class Control:
    """Runs of one model in exact arithmetic, each with one kind of rounding and no other change."""

    def __init__(self, model: Model, ids: list[int], rounded: list[str], trace: Activations) -> None:
        self.source, self.model, self.ids = model, model.on("reference"), ids
        self.rounded = rounded  # the tensors that differ between the runners by quantization alone
        self.runs: dict[object, Activations] = {None: trace} if self.model is model else {}

    def run(self, rounding: Runner | str | None = None) -> Activations:
        """With a runner's rounding of the weights, with the rounding of a precision, or with none."""
        if isinstance(rounding, Runner) and rounding.model is self.source:
            rounding = None
        if rounding not in self.runs:
            model = self.model
            if isinstance(rounding, str):
                self.runs = {key: taps for key, taps in self.runs.items() if key not in PRECISIONS}  # one at a time
                model = with_rounding(model, rounding)
            elif rounding:
                model = replace(model, parts=with_weights(model.parts, rounding.weights, self.rounded))
            self.runs[rounding] = Own(model).trace(self.ids)
        return self.runs[rounding]


class Pairing:
    """Both traces, and a control to tell their rounding from their mistakes."""

    def __init__(self, a: Runner, b: Runner, ids: list[int], weights: Sequence[WeightDifference]) -> None:
        self.runners, self.ids = (a, b), ids
        self.a, self.b = a.trace(ids), b.trace(ids)
        self.order = tap_names(1 + max(layer_of(tap) or 0 for tap in [*self.a, *self.b]))
        self.taps = [tap for tap in self.order if tap in self.a and tap in self.b]
        if not self.taps:
            raise WorkbenchError(f"{a.name} and {b.name} have no tap in common.")
        model = a.model or b.model
        rounded = [each.name for each in weights if each.difference == NOISE]
        self.control = Control(model, ids, rounded, self.a if model is a.model else self.b) if model else None
        self.same_arithmetic = same_arithmetic(a, b, weights)
        self.logits: LogitDifference | None = None  # as of the last `error_at` that tap

    def precisions(self, unstated: str) -> list[str]:
        return [runner.precision or unstated for runner in self.runners]

    def shape(self, tap: str) -> tuple[int, int]:
        """In which the two are compared. Logits may be of the last tokens alone, and of a padded vocabulary."""
        x, y = tuple(self.a[tap].shape), tuple(self.b[tap].shape)
        of_the_last = 1 in (x[0], y[0]) or any(runner.tail for runner in self.runners)
        if x != y and not (tap == "logits" and (x[0] == y[0] or of_the_last)):
            raise WorkbenchError(
                f"The tap {tap} is {list(x)} in A and {list(y)} in B. Both must be the same model on the same tokens, "
                "with each tap as [tokens, features]."
            )
        return min(x[0], y[0]), min(x[1], y[1])

    def slice_of(self, tap: str, rows: range, precisions: Sequence[str]) -> Slice:
        (tokens, features), control, (a, b) = self.shape(tap), self.control, self.runners
        cuts: dict[int, Tensor] = {}  # since logits are computed each time that they are read

        def cut(taps: Activations) -> Tensor:
            if tap not in taps or taps[tap].shape[0] < tokens or taps[tap].shape[1] < features:
                raise WorkbenchError(f"The tap {tap} does not fit the model. Both must be the same model.")
            if id(taps) not in cuts:
                earlier = taps[tap].shape[0] - tokens
                x = taps[tap][earlier + rows.start : earlier + rows.stop][:, :features]
                cuts[id(taps)] = a.kept_of(b.kept_of(x)) if tap == "logits" else x
            return cuts[id(taps)]

        def change(before: Activations, after: Activations) -> Tensor:
            return cut(after).nan_to_num(0, 0, 0) - cut(before).nan_to_num(0, 0, 0)

        explained = noise = torch.zeros(len(rows), 1)
        if control and control.rounded:
            explained = change(control.run(a), control.run(b))
        if control and not self.same_arithmetic:
            precision = coarsest(*precisions)
            noise = change(control.run(), control.run(precision)) * precisions.count(precision) ** 0.5
        return Slice(cut(self.a), cut(self.b), explained, noise)

    def slices(self, tap: str, unstated: str) -> Iterator[Slice]:
        tokens, features = self.shape(tap)
        step = max(1, SLICE_VALUES // features)
        for start in range(0, tokens, step):
            yield self.slice_of(tap, range(tokens)[start : start + step], self.precisions(unstated))

    def error_at(self, tap: str, unstated: str) -> TapError:
        """`unstated` is the precision of a runner that does not know its own."""
        norms, predictions = [], []
        for a, b, explained, noise in self.slices(tap, unstated):
            terms = (a, a.nan_to_num(0, 0, 0), b - a, b - a - explained, noise)
            norms.append(torch.stack([term.norm(dim=1, dtype=torch.float64) for term in terms]))
            if tap == "logits":
                predictions.append(LogitDifference.of(a, b, a + explained + noise if self.control else None))
        if predictions:
            self.logits = LogitDifference.joined(predictions)
        size, finite_size, error, unexplained, noise = torch.cat(norms, 1)
        if self.control:
            tolerance = Tolerance(token_errors(noise, finite_size).numpy())
        else:
            step = PRECISIONS[coarsest(*self.precisions(unstated))].overall
            tolerance = Tolerance.estimated(step, STEPS_TO_EMBED + self.order.index(tap))
        errors = relative_error(error, size), relative_error(unexplained, size)
        return TapError(tap, *errors, tolerance.overall, token_errors(unexplained, finite_size).numpy())

    def infer_precision(self) -> tuple[str, bool]:
        """Returns the precision of a runner that does not state it, and whether its activations show that.

        It is the finest that explains the first product, and is no finer than the type that the product is stored in.
        """
        traces = zip(self.runners, (self.a, self.b), strict=True)
        if not (unstated := [taps for runner, taps in traces if not runner.precision]):
            return "float32", True
        products = [tap for tap in self.taps if tap not in BEFORE_ANY_PRODUCT] or self.taps
        first = "blk.0.v" if "blk.0.v" in products else products[0]
        finest = coarsest(*(runner.finest for runner in self.runners))
        stored = coarsest(finest, held_in(*(taps[first][:] for taps in unstated)))
        names = list(PRECISIONS)[list(PRECISIONS).index(stored) :]
        precision = next((name for name in names if not self.error_at(first, name).mismatch), names[-1])
        # Behind the finest there is nothing for a fault to hide behind.
        shown = precision == finest or (precision == stored and first.startswith(("embed", "blk.0.")))
        return precision, shown or self.rounds_as(precision)

    def rounds_as(self, precision: str) -> bool:
        """Rounding moves all three products, each by about what is simulated. A fault seldom does."""

        def as_predicted(tap: str) -> bool:
            error = self.error_at(tap, precision)
            return error.tolerance / MARGIN**2 <= error.unexplained <= error.tolerance

        if not {*FIRST_PRODUCTS, "blk.0.attn_norm"} <= set(self.taps) or not all(map(as_predicted, FIRST_PRODUCTS)):
            return False
        exact_input = not self.error_at("blk.0.attn_norm", "float32").mismatch
        return exact_input or ("embed" in self.taps and as_predicted("embed"))

    def unseen(self, tap: str) -> list[str]:
        """The taps after the last that was right, up to this one: a fault may first show at any of them."""
        earlier = self.taps[: self.taps.index(tap)]
        return self.order[self.order.index(earlier[-1]) + 1 if earlier else 0 : self.order.index(tap) + 1]
