"""Compares two sides, and says where they first part."""

import math
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from workbench.arguments import public
from workbench.diagnostics.compare.coverage import gaps, remarks
from workbench.diagnostics.compare.fit import applicable, fitted
from workbench.diagnostics.compare.graph.compare import compare_graphs
from workbench.diagnostics.compare.inside import layout_of, look_inside
from workbench.diagnostics.compare.opening import RUN_IT_YOURSELF, open_side
from workbench.diagnostics.compare.pairing import Pairing, TapError, same_arithmetic
from workbench.diagnostics.compare.precision import infer_precision, is_shown, taken_as
from workbench.diagnostics.compare.result import Comparison, first_difference
from workbench.diagnostics.compare.sides import (
    LlamaCppSide,
    LogitsSide,
    LogSide,
    SavedSide,
    Side,
    TransformersSide,
    backends_of,
)
from workbench.diagnostics.probes import probe
from workbench.engine.memory import check_room
from workbench.errors import Unsupported, WorkbenchError, unknown
from workbench.model import Prompt
from workbench.numerics.search import name_of
from workbench.numerics.settings import compare_settings
from workbench.numerics.weights import WeightDifference, compare_weights
from workbench.result import Skipped
from workbench.runners.rounding import PRECISIONS, in_llama_cpp

CONTROL_RUNS = 3  # exact, with the other side's weights, and with rounding


def default_text(*sides: Side) -> str:
    """Returns prose and code, or as much of them as the models' contexts hold."""
    text = f"{probe('rights')}\n{probe('code')}"
    for model in (side.model for side in sides if side.model):
        while text[1:] and len(model.tokenizer.encode(text)) > model.config.context_length:
            text = text[: len(text) * 9 // 10]
    return text


def choose_ids(a: Side, b: Side, text: Prompt | None) -> tuple[list[int], Sequence[list[int] | None]]:
    """The tokens to run both sides on, and the tokens of each side's own, where it has any."""
    if text is not None and not isinstance(text, str):
        engine = a.model or b.model
        if not engine and not (text and all(isinstance(id, int) and id >= 0 for id in text)):
            raise WorkbenchError("Token ids must be a list of whole numbers, 0 or more.")
        ids: Any = engine.encode(text) if engine else text
        return ids, [a.ids or ids, b.ids or ids] if a.ids or b.ids else []
    saved = [side for side in (a, b) if isinstance(side, SavedSide)]
    recorded = next((side.ids for side in saved if side.ids), None)
    if saved and text is None:
        if recorded is None and len(saved) == 1:
            raise WorkbenchError(f"{saved[0].name} has no array named ids. Add it, or give the text that was run.")
        return recorded or [], [a.ids, b.ids] if a.ids and b.ids else []
    text = default_text(a, b) if text is None else text
    first, second = (side.ids or side.encode(text) for side in (a, b))
    ids = recorded or first or second or []
    if not ids and len(saved) < 2:
        raise WorkbenchError("Neither side has a tokenizer. Give token ids in place of the text.")
    return ids, [first, second]


def open_sides(a: Any, b: Any, precision: str | None) -> tuple[Side, Side]:
    sides = open_side(a), open_side(b)
    for side, other in sides, sides[::-1]:
        if isinstance(side, LogitsSide | LogSide):  # it is taken to have run the other side's file, if that has one
            side.precision = in_llama_cpp(other.tensors) if other.model else None
            side.precision = other.precision if isinstance(other, LlamaCppSide) else side.precision
        if isinstance(side, SavedSide | LogSide):
            side.precision = precision or side.precision
        for name in {precision, side.precision} - {None, *PRECISIONS}:
            raise unknown("precision", name, PRECISIONS)
    return sides


def check_same_model(a: Side, b: Side) -> None:
    """Any other setting may be a conversion's mistake, which is for the comparison to find."""
    settings = a.settings(), b.settings()
    for name, layer in ("hidden_size", None), ("intermediate_size", 0):
        ours, theirs = (each.get((name, layer)) for each in settings)
        if ours and theirs and ours != theirs:
            raise WorkbenchError(
                f"{a.name} and {b.name} are different models: {name} is {ours:,} in one and {theirs:,} in the other. "
                "Both sides must be the same model. `validate` scores any two."
            )


def has_only_logits(side: Side) -> bool:
    return isinstance(side, SavedSide) and list(side.taps) == ["logits"]


@public
def compare(a: Any, b: Any, text: Prompt | None = None, *, precision: str | None = None) -> Comparison:
    """Runs both sides on one text, or on token ids, and finds the first tap where they differ beyond rounding.

    A side is a model, a GGUF source, a transformers model or its folder or "hf:owner/repo", or activations under
    the tap names: a mapping, or an .npz or .safetensors file. It may also be `llama_cpp(gguf, build)`, or a log or
    logits that llama.cpp's tools wrote. `precision` says how whatever was saved had been computed.
    """
    if isinstance(text, str) and os.path.isfile(text):  # noqa: PTH113 (Path.is_file raises on a long name)
        raise WorkbenchError(f"The text {text!r} is the name of a file. Give its contents, or use --text-file.")
    a, b = open_sides(a, b, precision)
    for side, other in (a, b), (b, a):
        if isinstance(side, LogSide) or (isinstance(side, LlamaCppSide) and not has_only_logits(other)):
            return compare_graphs(a, b, text)
        if type(side) is TransformersSide and other.model:
            raise Unsupported(f"The workbench does not run {side.module.config.model_type}. {RUN_IT_YOURSELF}")
    check_same_model(a, b)
    ids, tokenized = choose_ids(a, b, text)
    control = CONTROL_RUNS * (a if a.model else b).bytes_per_token if a.model or b.model else 0
    check_room("A comparison", len(ids), a.bytes_per_token + b.bytes_per_token + control)
    weights = list(compare_weights(a.tensors, b.tensors))
    exact = a.exactly(), b.exactly()
    if exact != (a, b) and not same_arithmetic(a, b, weights):
        # A fast back end's rounding raises the floors, and a fault in either model could pass under them.
        without_rounding = compare_sides(*exact, ids, tokenized, weights)
        if not without_rounding.ok:
            return without_rounding
    return compare_sides(a, b, ids, tokenized, weights)


def compare_sides(
    a: Side, b: Side, ids: list[int], tokenized: Sequence[list[int] | None], weights: list[WeightDifference]
) -> Comparison:
    pairing = Pairing(a, b, ids, weights)
    guess = "float32" if a.precision and b.precision else infer_precision(pairing)
    shown, precisions = is_shown(pairing, guess), taken_as(pairing, guess)
    errors, unchecked = [pairing.error_at(tap, precisions) for tap in pairing.taps], list(gaps(pairing, weights))
    if not shown:
        reason = (
            f"The first taps agree only if the arithmetic is {guess} or coarser; in anything finer, this much error is "
            f"a fault. State the precision, as `precision` or --precision: {', '.join(PRECISIONS)}."
        )
        unchecked.insert(0, Skipped(f"whether the error is rounding in {guess} (state the precision)", reason, True))
    checked = [f"{len(errors)} taps", *([f"{len(weights)} tensors"] if weights else [])]
    tokenizers = None
    if tokenized and tokenized[0] and tokenized[1]:
        checked.append("the token ids")
        tokenizers = first_difference(tokenized[0], tokenized[1])
    elif tokenized:
        unchecked.append(Skipped("the tokenizers", "One side has none."))
    notes, settings = list(remarks(pairing, precisions)), compare_settings(a.settings(), b.settings())
    comparison = Comparison(
        a.name, b.name, errors, pairing.logits, weights, tokenizers, notes, settings,
        checked=checked, unchecked=unchecked, backend=backends_of(a, b),
    )  # fmt: skip
    first = next((each for each in errors if each.mismatch), None)
    return with_cause(comparison, pairing, first, precisions) if first else comparison


def with_cause(comparison: Comparison, pairing: Pairing, first: TapError, precisions: Sequence[str]) -> Comparison:
    """Looks inside the first mismatch, and fits the known faults to it. The worst slice of logits stands for all."""
    worst = max(pairing.slices(first.tap, precisions), key=lambda each: (each.b - each.a).norm().nan_to_num(math.inf))
    a, b = worst.a + worst.explained, worst.b
    inside = look_inside(first, a, b, layout_of(first.tap, pairing.sides))
    found, names = fitted(pairing, first, a, b), ", ".join(fault.name for fault in applicable(pairing, first.tap))
    faults = list(map(name_of, found or ()))
    if faults:
        sound, other = "AB" if pairing.sides[0].model else "BA"
        suspects = f"At this tap, {other} is what {sound} gives with {' or with '.join(faults)}."
    elif found is None:
        suspects = names and f"Known faults that apply and first show here, which were not tried: {names}."
    else:
        suspects = "No known fault reproduces this tap."
    return replace(comparison, inside=inside, faults=faults, _suspects=suspects)
