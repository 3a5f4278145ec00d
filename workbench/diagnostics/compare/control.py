"""The runs that tell what rounding alone does to each tap."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from workbench.diagnostics.compare.sides import Side, Taps, run
from workbench.engine.parts import Parts
from workbench.model import Model
from workbench.runners.rounding import PRECISIONS, with_rounding


def taking_over(parts: Parts, side: Side, names: Sequence[str]) -> Parts:
    """With another side's tensors of these names, and its scales for them. Its head may be its embedding."""
    theirs = {name: side.tensors.get(name, side.tensors["token_embd.weight"]) for name in names}
    scales = [name.replace(".weight", ".scale") for name in names if name.endswith(".weight")]
    kept = {name: tensor for name, tensor in parts.tensors.items() if name not in scales}
    return replace(parts, tensors=kept | theirs | {name: side.tensors[name] for name in scales if name in side.tensors})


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
        return self.run(side, parts=taking_over(self.model.parts, side, self.rounded))

    def in_precision(self, precision: str) -> Taps:
        if precision in self.runs:
            return self.runs[precision]
        self.runs = {key: taps for key, taps in self.runs.items() if key not in PRECISIONS}  # one at a time
        self.runs[precision] = run(with_rounding(self.model, precision), self.ids)
        return self.runs[precision]
