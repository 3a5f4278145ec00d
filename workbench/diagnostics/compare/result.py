"""What `compare` shows."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from workbench.diagnostics.compare.inside import Inside, TapError
from workbench.display.document import Part, Row, Table, some
from workbench.engine.taps import layer_of
from workbench.errors import WorkbenchError, unknown
from workbench.faults.catalogue import with_faults
from workbench.numerics.logits import LogitDifference
from workbench.numerics.settings import SettingDifference
from workbench.numerics.tokens import TokenDifference
from workbench.numerics.weights import WeightDifference
from workbench.result import Advice, Verdict, result

UPDATE_HINT = (
    "An update under the rounding means that neither model is a rounding of the other. A LoRA that was never merged "
    "does that, and so do another revision of the model and a quantizer that adjusts weights, as GPTQ does."
)
BY_NAME = ("tap", "error", "unexplained", "tolerance", "mismatch")  # the columns of the table
BY_CONTENT = ("tap", "node", "operation", "reordered", "error", "tolerance", "mismatch")


@dataclass(frozen=True)
class NodeSuspect:
    name: str  # of a tensor or a key in the GGUF
    operation: str  # that it feeds
    evidence: str


def columns(row: Any, *names: str) -> dict[str, Any]:
    return {name: getattr(row, name) for name in names}


@result
class Comparison(Verdict):
    a: str
    b: str
    taps: list[TapError]  # in the order of the forward pass
    logits: LogitDifference | None = None
    weights: Sequence[WeightDifference] = ()
    settings: Sequence[SettingDifference] = ()
    tokenizers: TokenDifference | None = None
    layer: int | None = None  # the first that goes wrong, if one can be told: 0 for the embedding too
    last_agreeing: TapError | None = None
    first_differing: TapError | None = None
    inside: Inside | None = None  # the first mismatch
    faults: Sequence[str] = ()  # each of which, alone, reproduces the first mismatch
    evidence: Sequence[NodeSuspect] = ()  # the likeliest first
    notes: Sequence[str] = ()
    _place: str = ""  # where the two diverge, in words; empty if they do not
    _remedy: str = ""
    _one_file: bool = False  # both ran the same GGUF, so its conversion plays no part
    _derived = ("first_mismatch", "suspects")

    @property
    def first_mismatch(self) -> str | None:
        return self.first_differing.tap if self.first_differing else None

    @property
    def suspects(self) -> list[str]:
        """The tensors and keys that could have made the first mismatch."""
        return [each.name for each in self.evidence] + [each.name for each in self._odd_weights]

    @property
    def kl(self) -> np.ndarray | None:
        """KL(A || B) of the next-token distributions, by position."""
        return self.logits.kl if self.logits else None

    @property
    def layers(self) -> list[int]:
        return sorted({layer for each in self.taps if (layer := layer_of(each.tap)) is not None})

    @property
    def _odd_weights(self) -> list[WeightDifference]:
        return [each for each in self.weights if not each.explained]

    @property
    def _found(self) -> bool:
        return bool(self._place or self.tokenizers or self._odd_weights or self.evidence)

    @property
    def _of_the_taps(self) -> str:
        if first := self.first_differing:
            node = f", at {first.node}" if first.node else ""
            return (
                f"First mismatch {self._place}{node} (error {first.unexplained:.2g}, tolerance {first.tolerance:.2g})"
            )
        if self._place:
            return f"First mismatch {self._place}"
        agreeing = sum(not each.mismatch for each in self.taps)
        changed = 1 - self.logits.top_agreement if self.logits else 0
        cost = f" beyond rounding, which changes {changed:.{0 if changed > 0.01 else 1}%} of the top tokens"
        return f"No mismatch in {agreeing} tap{'' if agreeing == 1 else 's'}{cost if changed else ''}"

    @property
    def _headline(self) -> str:
        odd, settings = self._odd_weights, list(dict.fromkeys(each.setting for each in self.settings))
        findings = [
            self._of_the_taps,
            self.evidence and f"suspects: {', '.join(self.suspects[:3])}",
            odd and f"{len(odd)} of {len(self.weights)} tensors differ, first {odd[0].name} ({odd[0].difference})",
            settings and f"the settings differ in {some(settings)}",
            self.tokenizers,
        ]
        return "; ".join(map(str, filter(None, findings)))

    def _advice(self) -> Advice:
        headline, cause = f"{self.b} differs from {self.a}", f"{self._headline}."
        remedy = self._remedy or "Compare the two tokenizers' settings."
        stored = list(dict.fromkeys([*self.suspects, *(each.setting for each in self.settings)]))
        if named := bool(self.evidence and (suspect := self.evidence[0]).evidence):
            cause += f" First suspect: {suspect.name} ({suspect.evidence})."
        if stored and (self.weights or self.settings) and not self._one_file:
            remedy = "Find the step of the conversion that wrote that, in the model that you trust less."
            return Advice(headline, cause, remedy, culprit=some(stored, 2), named=True, either=True)
        layer = "" if self.layer is None else f" in layer {self.layer},"
        place = f"it first goes wrong{layer} at {self.first_mismatch}" if self.first_mismatch else self._place
        culprit = "; suspect ".join([place, *self.suspects[:1]]) if place else some(stored) or "the tokenizer"
        advice = Advice(headline, cause, remedy, culprit=culprit, named=named)
        return with_faults(advice, self.faults, tied=True, place=f"; {place}")

    def plot(self, layer: int | None = None) -> Any:
        """The map of every tap, or of one layer's taps token by token."""
        from workbench.display.error_plots import layer_map, tap_map

        if layer is None:
            ratios = {each.tap: each.unexplained / each.tolerance for each in self.taps}
            return tap_map(ratios, self.first_mismatch, self.kl, self.logits.kl_of_rounding if self.logits else None)
        if not (taps := [each for each in self.taps if each.tap.startswith(f"blk.{layer}.")]):
            raise unknown("layer", layer, map(str, self.layers))
        first = next((each.tap for each in taps if each.mismatch), None)
        return layer_map(layer, {each.tap: each._by_position / each.tolerance for each in taps}, first)

    def plot_inside(self) -> Any:
        """The first mismatch's error by position, head and feature."""
        from workbench.display.error_plots import tap_profile

        if not ((inside := self.inside) and self.first_differing):
            raise WorkbenchError("No tap differs, so there is none to look inside.")
        errors = {"position": inside.by_position, "head": inside.by_head, "feature": inside.by_feature}
        known = {axis: each for axis, each in errors.items() if each is not None}
        return tap_profile(inside.tap, known, self.first_differing.tolerance)

    def _rows(self) -> Sequence[Row]:
        return [columns(each, *(BY_CONTENT if each.node else BY_NAME)) for each in self.taps]

    def _parts(self) -> Sequence[Part]:
        pairs = {"last that agrees": self.last_agreeing, "first that differs": self.first_differing}
        names = "value", "node", "operation", "error", "tolerance"
        ends = [{"pair": end} | columns(pair, *names) for end, pair in pairs.items() if pair and pair.node]
        odd = [columns(each, "name", "difference", "error", "tolerance") for each in self._odd_weights]
        kinds = Counter(each.difference if each.explained else "beyond rounding" for each in self.weights)
        first = next((index for index, each in enumerate(self.taps) if each.mismatch), 0)
        return [
            f"A is {self.a}. B is {self.b}.",
            Table("Where they diverge", ends),
            *(self.inside.sentences() if self.inside else ()),
            Table("Suspects, the likeliest first", [asdict(each) for each in self.evidence]),
            self._remedy,
            Table("Settings that differ", [asdict(each) for each in self.settings]),
            f"Weights: {', '.join(f'{count} {kind}' for kind, count in kinds.items())}." if kinds else "",
            Table("Tensors that differ beyond rounding", odd, folded=len(odd) > 8),
            UPDATE_HINT if any(each.update for each in self.weights) else "",
            Table("Logits", self.logits.rows() if self.logits else []),
            *self.notes,
            Table("Error by tap", self._rows(), folded=True, focus=first),
        ]
