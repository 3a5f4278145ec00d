"""Compares two sides, and says where they first part."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from workbench.arguments import public
from workbench.diagnose.compare.activations import Pairing, TapError
from workbench.diagnose.compare.logits import LogitDifference, compare_logits
from workbench.diagnose.compare.noise import PRECISIONS
from workbench.diagnose.compare.sides import SavedSide, Side, open_side
from workbench.diagnose.compare.weights import WeightDifference, compare_weights
from workbench.diagnose.probes import probe
from workbench.display.document import Part, Row, Table
from workbench.engine.catalogue import FAULTS
from workbench.errors import WorkbenchError, unknown
from workbench.result import Result, result


@dataclass(frozen=True)
class TokenDifference:
    position: int
    a: int | None  # None where that side has ended
    b: int | None

    def __str__(self) -> str:
        return f"the tokenizers part at position {self.position}, with id {self.a} in A and {self.b} in B"


@result
class Comparison(Result):
    a: str
    b: str
    taps: list[TapError]  # in the order of the forward pass
    logits: LogitDifference | None
    weights: list[WeightDifference]
    tokenizers: TokenDifference | None
    notes: list[str]
    _derived = ("ok", "first_mismatch")

    @property
    def first_mismatch(self) -> str | None:
        return next((each.tap for each in self.taps if each.mismatch), None)

    @property
    def kl(self) -> np.ndarray | None:
        """KL(A || B) of the next-token distributions, by position."""
        return self.logits.kl if self.logits else None

    @property
    def ok(self) -> bool:
        return not (self.first_mismatch or self.tokenizers) and all(each.explained for each in self.weights)

    @property
    def summary(self) -> str:
        findings = [f"no mismatch in {len(self.taps)} taps"]
        for first in [each for each in self.taps if each.mismatch][:1]:
            findings = [f"first mismatch at {first.tap} (error {first.unexplained:.2g}, floor {first.floor:.2g})"]
        if odd := [each for each in self.weights if not each.explained]:
            findings.append(
                f"{len(odd)} of {len(self.weights)} tensors differ, first {odd[0].name} ({odd[0].difference})"
            )
        text = "; ".join(findings + [str(self.tokenizers)] * bool(self.tokenizers))
        return text[0].upper() + text[1:]

    def plot(self) -> Any:
        from workbench.display.comparison_plots import tap_map

        kl, floor = (self.logits.kl, self.logits.kl_floor) if self.logits else (None, None)
        return tap_map({each.tap: each.unexplained / each.floor for each in self.taps}, self.first_mismatch, kl, floor)

    def _rows(self) -> Sequence[Row]:
        return [asdict(each) | {"mismatch": each.mismatch} for each in self.taps]

    def _parts(self) -> Sequence[Part]:
        odd = [asdict(each) for each in self.weights if not each.explained]
        kinds = Counter(each.difference if each.explained else "beyond rounding" for each in self.weights)
        tap = (self.first_mismatch or "").rpartition(".")[2]
        suspects = ", ".join(name for name, fault in FAULTS.items() if fault.first_visible_at == tap)
        return [
            f"A is {self.a}. B is {self.b}.",
            f"Known faults that first show at this kind of tap: {suspects}." if suspects else "",
            f"Weights: {', '.join(f'{count} {kind}' for kind, count in kinds.items())}." if kinds else "",
            Table("Tensors that differ beyond rounding", odd, folded=len(odd) > 8),
            Table("Logits", self.logits.rows() if self.logits else []),
            *self.notes,
            Table("Error by tap", self._rows(), folded=True),
        ]


def choose_ids(a: Side, b: Side, text: str | Sequence[int] | None) -> tuple[list[int], TokenDifference | None]:
    """The tokens to run both sides on, and where the two would tokenize the text differently."""
    if text is not None and not isinstance(text, str):
        engine = a.model or b.model
        return engine.encode(text) if engine else [int(id) for id in text], None
    saved = [side for side in (a, b) if isinstance(side, SavedSide)]
    recorded = next((side.ids for side in saved if side.ids), None)
    if saved and text is None:
        if recorded is None and len(saved) == 1:
            raise WorkbenchError(f"{saved[0].name} has no array named ids. Add it, or give the text that was run.")
        first, second = a.ids, b.ids
    else:
        text = f"{probe('rights')}\n{probe('code')}" if text is None else text
        first, second = (side.ids or side.encode(text) for side in (a, b))
    ids = recorded or first or second or []
    if not ids and len(saved) < 2:
        raise WorkbenchError("Neither side has a tokenizer. Give token ids in place of the text.")
    pairs = enumerate(itertools.zip_longest(first, second)) if first and second else ()
    return ids, next((TokenDifference(position, x, y) for position, (x, y) in pairs if x != y), None)


def remarks(pairing: Pairing, precisions: list[str]) -> Iterator[str]:
    for side, precision in zip(pairing.sides, precisions, strict=True):
        if isinstance(side, SavedSide):
            yield f"The floors take the precision of {side.name} to be {precision}. To change that, give `precision`."
            if side.ignored:
                yield f"Not taps, and so not compared: {', '.join(side.ignored[:8])}."
    if pairing.control is None:
        yield "With no GGUF on either side, the floors are estimated from the precision and not simulated."
    elif (window := pairing.control.model.config.sliding_window or 0) >= len(pairing.ids):
        yield f"The {len(pairing.ids)} tokens fit in the sliding window of {window}. Only a longer text can test it."


@public
def compare(a: Any, b: Any, text: str | Sequence[int] | None = None, *, precision: str | None = None) -> Comparison:
    """Runs both sides on one text, or on token ids, and finds the first tap where they differ beyond rounding.

    A side is a model, a GGUF source, a transformers model or its folder or "hf:owner/repo", or activations under
    the tap names: a mapping, or an .npz or .safetensors file. `precision` says how such activations were computed.
    """
    if precision is not None and precision not in PRECISIONS:
        raise unknown("precision", precision, PRECISIONS)
    a, b = open_side(a), open_side(b)
    ids, tokenizers = choose_ids(a, b, text)
    weights = list(compare_weights(a.tensors, b.tensors))
    pairing = Pairing(a, b, ids, weights)
    precisions = pairing.precisions(precision)
    errors, logits = list(pairing.errors(precisions)), compare_logits(pairing, precisions)
    return Comparison(a.name, b.name, errors, logits, weights, tokenizers, list(remarks(pairing, precisions)))
