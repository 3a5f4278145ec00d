"""What `compare` shows."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, ClassVar

import numpy as np

from workbench.diagnostics.compare.inside import Inside
from workbench.diagnostics.compare.pairing import TapError
from workbench.display.document import Part, Row, Table, some
from workbench.errors import WorkbenchError, unknown
from workbench.numerics.logits import LogitDifference
from workbench.numerics.settings import SettingDifference
from workbench.numerics.weights import WeightDifference
from workbench.result import Advice, Verdict, result

UPDATE_HINT = (
    "An update under the rounding means that one side is no rounding of the other. A LoRA that was never merged does "
    "that, and so do another revision of the model and a quantizer that adjusts weights, as GPTQ does."
)


@dataclass(frozen=True)
class TokenDifference:
    position: int
    a: int | None  # None where that side has ended
    b: int | None

    def __str__(self) -> str:
        return f"the tokenizers part at position {self.position}, with id {self.a} in A and {self.b} in B"


def first_difference(first: list[int], second: list[int]) -> TokenDifference | None:
    pairs = enumerate(itertools.zip_longest(first, second))
    return next((TokenDifference(position, x, y) for position, (x, y) in pairs if x != y), None)


@result
class Comparison(Verdict):
    a: str
    b: str
    taps: list[TapError]  # in the order of the forward pass
    logits: LogitDifference | None
    weights: list[WeightDifference]
    tokenizers: TokenDifference | None
    notes: list[str]
    settings: Sequence[SettingDifference] = ()
    inside: Inside | None = None  # the first mismatch
    faults: Sequence[str] = ()  # each of which, alone, reproduces the first mismatch
    _suspects: str = ""
    _derived: ClassVar[tuple[str, ...]] = ("first_mismatch",)

    @property
    def first_mismatch(self) -> str | None:
        return next((each.tap for each in self.taps if each.mismatch), None)

    @property
    def kl(self) -> np.ndarray | None:
        """KL(A || B) of the next-token distributions, by position."""
        return self.logits.kl if self.logits else None

    @property
    def _found(self) -> bool:
        return bool(self.first_mismatch or self.tokenizers) or not all(each.explained for each in self.weights)

    @property
    def _headline(self) -> str:
        if first := next((each for each in self.taps if each.mismatch), None):
            findings = [f"First mismatch at {first.tap} (error {first.unexplained:.2g}, floor {first.floor:.2g})"]
        else:
            findings = [f"No mismatch in {len(self.taps)} tap{'s' if self.taps[1:] else ''}"]
            if self.logits and (changed := 1 - self.logits.top_agreement):
                findings[0] += (
                    f" beyond rounding, which changes {changed:.{0 if changed > 0.01 else 1}%} of the top tokens"
                )
        if odd := [each for each in self.weights if not each.explained]:
            findings.append(
                f"{len(odd)} of {len(self.weights)} tensors differ, first {odd[0].name} ({odd[0].difference})"
            )
        if self.settings:
            findings.append(f"the settings differ in {some(list(dict.fromkeys(s.setting for s in self.settings)))}")
        if self.tokenizers:
            findings.append(str(self.tokenizers))
        return "; ".join(findings)

    def _advice(self) -> Advice:
        if not all(each.explained for each in self.weights):
            remedy = "Find the step of the conversion that wrote those tensors, on the side that you trust less."
        elif self.first_mismatch:
            remedy = f"Read the code and the settings that lead to {self.first_mismatch}. {self._suspects}".strip()
        else:
            remedy = "Compare the two tokenizers' settings."
        return Advice(f"{self.b} differs from {self.a}", f"{self._headline}.", remedy)

    @property
    def layers(self) -> list[int]:
        return list(dict.fromkeys(int(each.tap.split(".")[1]) for each in self.taps if "." in each.tap))

    def plot(self, layer: int | None = None) -> Any:
        """The map of every tap, or of one layer's taps token by token."""
        from workbench.display.error_plots import layer_map, tap_map

        if layer is not None:
            if not (taps := [each for each in self.taps if each.tap.startswith(f"blk.{layer}.")]):
                raise unknown("layer", layer, map(str, self.layers))
            first = next((each.tap for each in taps if each.mismatch), None)
            return layer_map(layer, {each.tap: each._by_position / each.floor for each in taps}, first)
        kl, floor = (self.logits.kl, self.logits.kl_floor) if self.logits else (None, None)
        return tap_map({each.tap: each.unexplained / each.floor for each in self.taps}, self.first_mismatch, kl, floor)

    def plot_inside(self) -> Any:
        """The first mismatch's error by position, head and feature."""
        from workbench.display.error_plots import tap_profile

        if not (inside := self.inside):
            raise WorkbenchError("No tap differs, so there is none to look inside.")
        errors = {"position": inside.by_position, "head": inside.by_head, "feature": inside.by_feature}
        floor = next(each.floor for each in self.taps if each.mismatch)
        return tap_profile(inside.tap, {axis: each for axis, each in errors.items() if each is not None}, floor)

    def _rows(self) -> Sequence[Row]:
        return [
            {name: getattr(each, name) for name in ("tap", "error", "unexplained", "floor", "mismatch")}
            for each in self.taps
        ]

    def _parts(self) -> Sequence[Part]:
        odd = [asdict(each) for each in self.weights if not each.explained]
        kinds = Counter(each.difference if each.explained else "beyond rounding" for each in self.weights)
        first = next((index for index, each in enumerate(self.taps) if each.mismatch), 0)
        return [
            f"A is {self.a}. B is {self.b}.",
            *(self.inside.sentences() if self.inside else ()),
            self._suspects,
            Table("Settings that differ", [asdict(each) for each in self.settings]),
            f"Weights: {', '.join(f'{count} {kind}' for kind, count in kinds.items())}." if kinds else "",
            Table("Tensors that differ beyond rounding", odd, folded=len(odd) > 8),
            UPDATE_HINT if any(each.difference.startswith("an update") for each in self.weights) else "",
            Table("Logits", self.logits.rows() if self.logits else []),
            *self.notes,
            Table("Error by tap", self._rows(), folded=True, focus=first),
        ]
