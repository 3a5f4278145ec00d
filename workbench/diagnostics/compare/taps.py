"""Compares two runners whose taps pair by their names."""

import math
from collections.abc import Iterator
from dataclasses import replace

from workbench.diagnostics.compare.fit import applicable, fitted
from workbench.diagnostics.compare.inside import TapError, layout_of, look_inside
from workbench.diagnostics.compare.pairing import Pairing, same_arithmetic
from workbench.diagnostics.compare.result import Comparison
from workbench.diagnostics.compare.router import missed_by_family
from workbench.display.document import some
from workbench.engine.taps import layer_of
from workbench.kernels.quantized import CODEBOOKS
from workbench.numerics.search import name_of
from workbench.numerics.settings import compare_settings
from workbench.numerics.tolerance import MARGIN, REROUTED, unproven_precision
from workbench.numerics.weights import WeightDifference, compare_weights
from workbench.result import Skipped
from workbench.runners.own import Own
from workbench.runners.rounding import coarsest
from workbench.runners.runner import Can, Runner
from workbench.runners.shelf import check_room_for

CONTROL_RUNS = 3  # exact, with the other runner's weights, and with rounding
COPIES_OF_LOGITS = 2  # transformers gives them all at once, and copies them to cap them
SAVED_WRONGLY = (
    "Every later tap agrees, so this one may only have been saved from the wrong place, as the last of transformers' "
    "hidden_states is: that is output_norm."
)
REROUTING = Skipped(
    "a few tokens that go wrong at the experts",
    "Rounding may have sent them to other experts, or one of those may be wrong. Compare in float32.",
    essential=True,
)
PADDING = 0.05  # the most that a vocabulary is padded by


def without_our_rounding(runner: Runner) -> Runner:
    return Own(runner.model.on("reference")) if runner.model and runner.precision != "float32" else runner


def compare_taps(a: Runner, b: Runner, ids: list[int]) -> Comparison:
    controls = [(a if a.model else b).bytes_per_token] * CONTROL_RUNS if a.model or b.model else []
    logits = sum(COPIES_OF_LOGITS * 4 * (each.vocab_size or 0) for each in (a, b) if each.module)
    check_room_for(len(ids), [a.bytes_per_token, b.bytes_per_token, *controls], besides=logits)
    weights = list(compare_weights(a.weights, b.weights))
    exact = without_our_rounding(a), without_our_rounding(b)
    # A fast back end's rounding raises the tolerances, and a fault in either model could pass under them.
    exact_first = exact != (a, b) and not same_arithmetic(a, b, weights)
    if exact_first and not (comparison := judged(Pairing(*exact, ids, weights), weights)).ok:
        return comparison
    return judged(Pairing(a, b, ids, weights), weights)


def judged(pairing: Pairing, weights: list[WeightDifference]) -> Comparison:
    (a, b), (precision, shown) = pairing.runners, pairing.infer_precision()
    errors = [pairing.error_at(tap, precision) for tap in pairing.taps]
    unchecked = [*([] if shown else [unproven_precision("The first taps", precision)]), *left_out(pairing)]
    if (a.experts or b.experts) and coarsest(*pairing.precisions(precision)) != "float32":
        strict, errors = errors, allowing_for_routing(errors)
        unchecked += [REROUTING] if errors != strict else []
    comparison = Comparison(
        a.name,
        b.name,
        errors,
        logits=pairing.logits,
        weights=weights,
        settings=compare_settings(a.settings, b.settings),
        evidence=[*missed_by_family(a, b), *missed_by_family(b, a)],
        notes=list(assumptions(pairing, precision)),
        checked=[f"{len(errors)} taps", *([f"{len(weights)} tensors"] if weights else [])],
        unchecked=unchecked,
        backend=" and ".join(dict.fromkeys(each.model.backend.name for each in (a, b) if each.model)) or None,
    )
    for last, error in zip([None, *errors], errors, strict=False):
        if error.mismatch:
            return with_cause(replace(comparison, last_agreeing=last), pairing, error, precision)
    return comparison


def allowing_for_routing(errors: list[TapError]) -> list[TapError]:
    """Neither an estimate nor one simulation meets every routing tie, so a few tokens that go wrong there are noise."""
    allowed, widened = 0.0, []
    for error in errors:
        error = replace(error, tolerance=max(error.tolerance, allowed))
        few = len(error._wrong_positions) <= REROUTED * len(error._by_position) and math.isfinite(error.unexplained)
        if error.mismatch and few and error.tap.endswith(("ffn_out", ".out", "logits")):
            allowed = MARGIN * error.unexplained
        widened.append(replace(error, tolerance=max(error.tolerance, allowed)))
    return widened


def with_cause(comparison: Comparison, pairing: Pairing, first: TapError, precision: str) -> Comparison:
    """Looks inside the first mismatch, and fits the known faults to it. The worst slice of logits stands for all."""
    worst = max(pairing.slices(first.tap, precision), key=lambda each: (each.b - each.a).norm().nan_to_num(math.inf))
    a, b = worst.a + worst.explained, worst.b
    found = fitted(pairing, first, a, b)
    if faults := list(map(name_of, found or ())):
        sound, other = "AB" if pairing.runners[0].model else "BA"
        known = f"At this tap, {other} is what {sound} gives with {' or with '.join(faults)}."
    elif found is None:
        names = ", ".join(fault.name for fault in applicable(pairing, first.tap))
        known = names and f"Known faults that apply and first show here, which were not tried: {names}."
    else:
        known = "No known fault reproduces this tap."
    later = comparison.taps[comparison.taps.index(first) + 1 :]
    if later and not any(each.mismatch for each in later) and not all(Can.LIVE in each.can for each in pairing.runners):
        known = f"{known} {SAVED_WRONGLY}".strip()
    layers = {0 if tap == "embed" else layer_of(tap) for tap in pairing.unseen(first.tap)}
    return replace(
        comparison,
        first_differing=first,
        layer=None if len(layers) > 1 else layers.pop(),
        inside=look_inside(first, a, b, layout_of(first.tap, pairing.runners)),
        faults=faults,
        _place=f"at {first.tap}",
        _remedy=f"Read the code and the settings that lead to {first.tap}. {known}".strip(),
    )


def left_out(pairing: Pairing) -> Iterator[Skipped]:
    a, b = pairing.runners
    for runner, other, taps in (a, b, pairing.a), (b, a, pairing.b):
        if Can.LIVE not in runner.can and (unpaired := [tap for tap in taps if tap not in pairing.taps]):
            # The workbench's engine has every tap that there is, so beside it such a name is a mistake.
            yield Skipped(some(unpaired), f"{other.name} does not have these taps.", essential=bool(other.model))
    if not (a.weights and b.weights) and Can.LIVE in a.can & b.can:
        yield Skipped("the weights one by one", "The GGUF names of a module's weights are not known.")
    if pairing.taps[-1] != "logits":
        yield Skipped(f"what follows {pairing.taps[-1]}", "No later tap is in both.")
    else:
        fewer, more = sorted(taps["logits"].shape[1] for taps in (pairing.a, pairing.b))
        if fewer < (1 - PADDING) * more:
            yield Skipped(f"the logits from id {fewer:,} on", "One has no more. Is it the same model?", essential=True)
    rounded = pairing.control.rounded if pairing.control else []
    types = {runner.weights[name].quant for runner in (a, b) for name in rounded if name in runner.weights}
    if coarse := sorted(quant.name for quant in types & CODEBOOKS):
        yield Skipped(f"small updates under {some(coarse)}", "These types' noise is like a change to a weight.")


def assumptions(pairing: Pairing, unstated: str) -> Iterator[str]:
    for runner, precision in zip(pairing.runners, pairing.precisions(unstated), strict=True):
        if Can.LIVE not in runner.can or not runner.precision:
            yield f"The precision of {runner.name} is taken to be {precision}. To change that, give `precision`."
    if pairing.control is None:
        yield "With no GGUF to simulate rounding with, the tolerances are estimated from the precision."
