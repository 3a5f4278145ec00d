"""Judges an engine by its logits: run the stages, shrink the first probe that fails, and fit the known faults."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from workbench.diagnostics.check.fit import Fit
from workbench.diagnostics.check.precision import infer_precision, partly_bfloat16
from workbench.diagnostics.check.prober import LOGIT_STAGES, Prober
from workbench.diagnostics.check.probes import Probe
from workbench.diagnostics.check.result import FAILS, NOT_CHECKED, PASSES, Check
from workbench.display.document import Row
from workbench.errors import WorkbenchError
from workbench.faults.catalogue import FAULTS
from workbench.numerics.tolerance import MARGIN, unproven_precision
from workbench.result import Skipped

LEAKS_STATE = "The first probe was right, and is wrong when it is asked again: something outlives a call."
TRUSTED = "To test it, and the file: `workbench compare CHECKPOINT FILE --llama-cpp DIR`."
LONE_TOKEN = "The same token is right at the start of a longer chunk, so only the path for one token is wrong."
PREFILL_ONLY = "The same tokens are right one at a time, so only the path for several tokens is wrong."
MASKED_BY_SINK = (
    "Lone tokens are under their tolerances, but well above the engine's own rounding, and a prompt is far off. "
    "Position 0 mutes a bug in a middle layer like that."
)
REROUTES = (
    "One set of tokens failed at {0}, and another passed every stage. Rounding does that when it sends an early token "
    "to other experts. An engine in float32 would tell."
)
MAY_BE_ROUNDING = "The error is no more than"
IN_16_BITS = MAY_BE_ROUNDING + (
    " {0} would make. If any part of the engine is in {0}, such as its cache, state that as the precision."
)
UNQUANTIZED = MAY_BE_ROUNDING + (
    " the file's quantization would make. If the engine runs the checkpoint, give that as the source, or else state "
    'the precision as "unquantized".'
)


def check_logits(prober: Prober, stated: str | None) -> Check:
    baseline, stated = prober.baseline, stated or prober.engine.precision
    if not np.isfinite(baseline.array("short", "summary")).all():
        raise WorkbenchError(f"{baseline.about.name} gives NaN in a correct engine too. Run `workbench doctor` on it.")
    prober.precision, shown = (stated, True) if stated else infer_precision(prober)
    failing = prober.run_stages()
    if failing and not stated and partly_bfloat16(prober) and not prober.fails([failing], "bfloat16"):
        prober.precision = "bfloat16"
        failing = prober.run_stages()
        shown = bool(failing)
    doubts = []
    if failing and (second := second_opinion(prober, failing)):
        doubts.append(Skipped("a bug that only some tokens show", REROUTES.format(failing.stage)))
        prober, failing = second, None
    lengths = [probe.length for probe in prober.answers if probe not in prober.refusals]
    checked = Check(
        baseline.about.name, prober.engine.name, failing and failing.stage, [], prober.precision,
        list(stage_rows(prober, failing)), _baseline=baseline, _curves=list(curves(prober)),
        checked=[f"{len(lengths)} probes of up to {max(lengths):,} tokens"] if lengths else [],
        unchecked=[*doubts, *left_out(prober, failing, shown)],
    )  # fmt: skip
    return diagnosed(checked, prober, failing) if failing else checked


def second_opinion(prober: Prober, failing: Probe) -> Prober | None:
    """Returns a prober of other tokens, if they pass. Attention can carry one rerouted token's error through a text."""
    if not (prober.tolerated() and prober.live and prober.baseline.reference) or np.isinf(prober.errors(failing)).any():
        return None
    second = Prober(prober.baseline.reworded(), prober.engine, prober.tell)
    second.precision = prober.precision
    return None if second.run_stages() else second


def stage_rows(prober: Prober, failing: Probe | None) -> Iterator[Row]:
    """Each with its worst row. Later stages inherit a fault, so they are not judged."""
    for stage in LOGIT_STAGES[: LOGIT_STAGES.index(failing.stage) + 1 if failing else None]:
        if (probes := prober.asked(stage)) and not np.isnan(ratios := prober.ratios(probes)).all():
            errors, worst = np.concatenate([prober.errors(probe) for probe in probes]), np.nanargmax(ratios)
            tolerances = MARGIN * np.concatenate([prober.noise(probe) for probe in probes])
            outcome = FAILS if failing and stage == failing.stage else PASSES if prober.is_whole(stage) else NOT_CHECKED
            row = {"worst error": float(errors[worst]), "tolerance": float(tolerances[worst])}
            yield {"stage": stage, "result": outcome} | row


def curves(prober: Prober) -> Iterator[tuple[str, Any, Any, Any]]:
    for stage in LOGIT_STAGES:
        for number, probe in enumerate(prober.asked(stage)):
            positions = prober.ask(probe).positions + (number if stage == "single_token" else 0)
            yield stage, positions, prober.errors(probe), MARGIN * prober.noise(probe)


def left_out(prober: Prober, failing: Probe | None, shown: bool) -> Iterator[Skipped]:
    about = prober.baseline.about
    if about.least_rounding != "float32":
        reason = f"The reference is {about.name}, which rounds as {about.least_rounding} does. {TRUSTED}"
        yield Skipped("llama.cpp, which was the reference", reason)
    if not shown:
        yield unproven_precision("The logits", prober.precision)
    if failing:
        return
    for stage in LOGIT_STAGES:
        if stage != "mask" and prober.asked(stage) and np.isnan(prober.ratios(prober.asked(stage))).all():
            yield Skipped(f"the stage {stage}", "The engine gave no log-probabilities for it.", essential=True)
    for probe, refusal in {probe.stage: (probe, refusal) for probe, refusal in prober.refusals.items()}.values():
        if probe.stage == "long_context":
            yield Skipped(f"prompts of {probe.length:,} tokens or more", str(refusal), essential=refusal.failed)
        else:
            yield Skipped(f"the stage {probe.stage}", str(refusal), essential=True)
    if about.beyond and not prober.refusals:
        yield Skipped(f"what lies past {about.beyond} tokens", f"The longest probe has {len(about.texts['long']):,}.")


def diagnosed(checked: Check, prober: Prober, failing: Probe) -> Check:
    baseline = prober.baseline
    if prober.leaks_state():
        return restaged(replace(checked, detail=LEAKS_STATE, input=baseline.chunks(baseline.probes[0])), "cache")
    smallest = prober.shrunk(failing)
    position, answer = prober.first_wrong(smallest), prober.ask(smallest)
    row = list(answer.positions).index(position)
    error, tolerance = prober.errors(smallest)[row], MARGIN * prober.noise(smallest)[row]
    detail = f"At position {position} the logits are off by {error:.2g}, where rounding allows {tolerance:.2g}."
    if smallest.stage == "mask":
        detail = f"The logits at position {position} move by {error:.2g} when only the last token changes."
    elif smallest.stage == "single_token" and prober.masked_by_sink():
        detail = MASKED_BY_SINK
    elif answer.crash:
        detail = f"The engine raised {answer.crash}"
    elif not np.isfinite(error):
        detail = f"At position {position} a logit is not finite."
    checked = replace(checked, detail=detail, input=baseline.chunks(smallest), position=position)
    if not (answer.crash or baseline.launched) and (model := baseline.quick_model):
        checked = with_faults(checked, Fit(model, prober, smallest))
    elif not (answer.crash or baseline.model):
        skipped = Skipped("the known faults", "They are fitted only with a GGUF that the workbench runs as the source.")
        checked = replace(checked, unchecked=[*checked.unchecked, skipped])
    return checked if checked.faults else replace(checked, notes=list(hints(prober, smallest)))


def with_faults(checked: Check, fit: Fit) -> Check:
    fit.run()
    best = fit.best_fits()
    named = list(dict.fromkeys(spec for hypothesis in best for spec in hypothesis))
    layers = {spec.layer for spec in named}
    layer = fit.layer() if not named else layers.pop() if len(layers) == 1 else None
    checked = replace(checked, faults=list(map(str, named)), layer=layer, _tied=len(best) > 1)
    checked = replace(checked, unchecked=[*checked.unchecked, *fit.skipped.values()])
    if len(named) != 1:
        return checked
    # A missing mask shows at a later stage if only a chunk's last logits are given, and a penalty at an earlier.
    fault = FAULTS[named[0].fault]
    stage = "mask" if fault.name == "causal_mask_missing" else fault.stage
    return restaged(checked, stage) if stage else checked


def restaged(checked: Check, stage: str) -> Check:
    rows = [{**row, "stage": stage} if row["result"] == FAILS else row for row in checked.stages]
    return replace(checked, stage=stage, stages=rows)


def spared(prober: Prober, probe: Probe, failing: Probe) -> bool:
    """Whether a probe passes, and is far nearer on the very tokens. A quiet bug may pass one and just fail another."""
    _, here, there = np.intersect1d(prober.ask(probe).positions, prober.ask(failing).positions, return_indices=True)
    near, far = np.linalg.norm(prober.errors(probe)[here]), np.linalg.norm(prober.errors(failing)[there])
    return bool(MARGIN * near < far) and not prober.fails([probe])


def hints(prober: Prober, smallest: Probe) -> Iterator[str]:
    attention, singles, steps = prober.planned("attention"), prober.planned("single_token"), prober.planned("cache")[-1]
    if smallest.stage == "single_token" and prober.fails(singles[:1]) and spared(prober, attention[-1], singles[0]):
        yield LONE_TOKEN
    if smallest.stage == "attention" and spared(prober, steps, smallest):
        yield PREFILL_ONLY
    coarser = {"float32": "float16", "float16": "bfloat16", "bfloat16": "int8"}.get(prober.precision)
    # A part in 16 bits would have failed the short probes of float32. Ruling it out on a long one takes a long run.
    ruled_out = prober.precision != "float16" and smallest.stage == "long_context"
    if coarser and not ruled_out and not prober.fails([*singles, *attention, steps, smallest], coarser):
        yield IN_16_BITS.format(coarser)
    quantized = smallest.stage == "single_token" and prober.precision != "unquantized"
    if quantized and not (prober.baseline.model and prober.baseline.model.decoder.unquantized):
        ratios = prober.ratios([*singles, *attention], "unquantized")
        if np.nanmedian(ratios) > 1 / MARGIN and not prober.fails([*singles, *attention], "unquantized"):
            yield UNQUANTIZED
