"""Judges an engine by its logits: climb the ladder, shrink the first probe that fails, and fit the known faults."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from workbench.diagnostics.check.fit import Fit
from workbench.diagnostics.check.precision import infer_precision, partly_bfloat16
from workbench.diagnostics.check.prober import LOGIT_STAGES, Ladder
from workbench.diagnostics.check.probes import Probe
from workbench.diagnostics.check.result import Check
from workbench.display.document import Row
from workbench.errors import WorkbenchError
from workbench.faults.catalogue import FAULTS
from workbench.numerics.tolerance import MARGIN
from workbench.result import Skipped
from workbench.runners.rounding import PRECISIONS

FORGETS = "The first probe was right, and is wrong when it is asked again: something outlives a call."
LONE_TOKEN = "The same token is right at the start of a longer chunk, so only the path for one token is wrong."
PREFILL_ONLY = "The same tokens are right one at a time, so only the path for several tokens is wrong."
MUTED = (
    "Lone tokens are under their floors, but well above the engine's own rounding, and a prompt is far off. Position 0 "
    "mutes a bug in a middle layer like that."
)
SINK = "Position 0 mutes the middle layers, so a quiet bug in their V or feed-forward network can first show here too."
IN_16_BITS = (
    "The error is no more than {0} would make. If any part of the engine is in {0}, such as its cache, state that as "
    "the precision."
)
UNQUANTIZED = (
    "The error is no more than the file's quantization would make. If the engine runs the checkpoint, give that as "
    'the source, or else state the precision as "unquantized".'
)


def check_logits(ladder: Ladder, stated: str | None) -> Check:
    baseline, stated = ladder.baseline, stated or ladder.engine.precision
    if not np.isfinite(baseline.array("short", "summary")).all():
        raise WorkbenchError(f"{baseline.about.name} gives NaN in a correct engine too. Run `workbench doctor` on it.")
    ladder.precision, shown = (stated, True) if stated else infer_precision(ladder)
    failing = ladder.climb()
    if failing and not stated and partly_bfloat16(ladder) and not ladder.fails([failing], "bfloat16"):
        ladder.precision = "bfloat16"
        failing = ladder.climb()
        shown = bool(failing)
    checked = Check(
        baseline.about.name, ladder.engine.name, failing and failing.stage, [], ladder.precision,
        list(stage_rows(ladder, failing)), _baseline=baseline, _curves=list(curves(ladder)),
        checked=[f"{len(ladder.answers)} probes of up to {max(p.length for p in ladder.answers):,} tokens"],
        unchecked=list(gaps(ladder, failing, shown)),
    )  # fmt: skip
    return diagnosed(checked, ladder, failing) if failing else checked


def stage_rows(ladder: Ladder, failing: Probe | None) -> Iterator[Row]:
    """Each with its worst row. Later stages inherit a fault, so they are not judged."""
    for stage in LOGIT_STAGES[: LOGIT_STAGES.index(failing.stage) + 1 if failing else None]:
        if (probes := ladder.asked(stage)) and not np.isnan(ratios := ladder.ratios(probes)).all():
            errors, worst = np.concatenate([ladder.errors(probe) for probe in probes]), np.nanargmax(ratios)
            floors = MARGIN * np.concatenate([ladder.noise(probe) for probe in probes])
            outcome = "fails" if failing and stage == failing.stage else "passes"
            yield {
                "stage": stage,
                "result": outcome,
                "worst error": float(errors[worst]),
                "floor": float(floors[worst]),
            }


def curves(ladder: Ladder) -> Iterator[tuple[str, Any, Any, Any]]:
    for stage in LOGIT_STAGES:
        for number, probe in enumerate(ladder.asked(stage)):
            positions = ladder.ask(probe).positions + (number if stage == "single_token" else 0)
            yield stage, positions, ladder.errors(probe), MARGIN * ladder.noise(probe)


def gaps(ladder: Ladder, failing: Probe | None, shown: bool) -> Iterator[Skipped]:
    about = ladder.baseline.about
    if not shown:
        reason = (
            f"The logits agree only if the arithmetic is {ladder.precision} or coarser; in anything finer, this much "
            f"error is a fault. State it, as `precision` or --precision: {', '.join(PRECISIONS)}."
        )
        yield Skipped(
            f"whether the error is rounding in {ladder.precision} (state the precision)", reason, essential=True
        )
    if failing:
        return
    for stage in LOGIT_STAGES:
        if stage != "mask" and ladder.asked(stage) and np.isnan(ladder.ratios(ladder.asked(stage))).all():
            yield Skipped(f"the stage {stage}", "The engine gave no log-probabilities for it.", essential=True)
    if ladder.refusal:
        length, refusal = ladder.refusal
        yield Skipped(f"prompts of {length:,} tokens or more", str(refusal), essential=refusal.failed)
    elif about.beyond:
        yield Skipped(f"what lies past {about.beyond} tokens", f"The longest probe has {len(about.texts['long']):,}.")


def diagnosed(checked: Check, ladder: Ladder, failing: Probe) -> Check:
    baseline, model = ladder.baseline, ladder.baseline.model
    if ladder.forgets():
        return restaged(replace(checked, detail=FORGETS, input=baseline.chunks(baseline.probes[0])), "cache")
    smallest = ladder.shrunk(failing)
    position, answer = ladder.first_wrong(smallest), ladder.ask(smallest)
    row = list(answer.positions).index(position)
    error, floor = ladder.errors(smallest)[row], MARGIN * ladder.noise(smallest)[row]
    detail = f"At position {position} the logits are off by {error:.2g}, where rounding allows {floor:.2g}."
    if smallest.stage == "mask":
        detail = f"The logits at position {position} move by {error:.2g} when only the last token changes."
    elif smallest.stage == "single_token" and ladder.muted():
        detail = MUTED
    elif not np.isfinite(error):
        detail = (
            f"The engine raised {answer.crash}" if answer.crash else f"At position {position} a logit is not finite."
        )
    checked = replace(checked, detail=detail, input=baseline.chunks(smallest), position=position)
    if model and not answer.crash:
        checked = with_faults(checked, Fit(model, ladder, smallest))
    elif not answer.crash:
        gap = Skipped("the known faults", "They are fitted only with a GGUF as the source.")
        checked = replace(checked, unchecked=[*checked.unchecked, gap])
    return checked if checked.faults else replace(checked, notes=list(hints(ladder, smallest)))


def with_faults(checked: Check, fit: Fit) -> Check:
    fit.run()
    accused = fit.best_fits()
    named = list(dict.fromkeys(guess for hypothesis in accused for guess in hypothesis))
    layers = {int(str(guess.scope).removeprefix("blk.")) if guess.in_one_layer else None for guess in named}
    layer = fit.layer() if not named else layers.pop() if len(layers) == 1 else None
    checked = replace(checked, faults=list(map(str, named)), layer=layer, _tied=len(accused) > 1)
    checked = replace(checked, unchecked=[*checked.unchecked, *fit.gaps.values()])
    if len(named) != 1:
        return checked
    # A missing mask shows at a later stage if only a chunk's last logits are given, and a penalty at an earlier.
    fault = FAULTS[named[0].fault]
    stage = "mask" if fault.name == "causal_mask_missing" else fault.stage
    return restaged(checked, stage) if stage else checked


def restaged(checked: Check, stage: str) -> Check:
    rows = [{**row, "stage": stage} if row["result"] == "fails" else row for row in checked.stages]
    return replace(checked, stage=stage, stages=rows)


def hints(ladder: Ladder, smallest: Probe) -> Iterator[str]:
    attention, singles, steps = ladder.planned("attention"), ladder.planned("single_token"), ladder.planned("cache")[-1]
    if smallest.stage == "single_token" and ladder.fails(singles[:1]) and not ladder.fails(attention):
        yield LONE_TOKEN
    if smallest.stage == "attention":
        yield SINK if ladder.fails([steps]) else PREFILL_ONLY
    coarser = {"float32": "float16", "float16": "bfloat16"}.get(ladder.precision)
    # A part in 16 bits would have failed the short probes of float32. Ruling it out on a long one takes a long run.
    ruled_out = ladder.precision == "float32" and smallest.stage == "long_context"
    if coarser and not ruled_out and not ladder.fails([*singles, *attention, steps, smallest], coarser):
        yield IN_16_BITS.format(coarser)
    quantized = smallest.stage == "single_token" and ladder.precision != "unquantized"
    if quantized and not (ladder.baseline.model and ladder.baseline.model.decoder.unquantized):
        ratios = ladder.ratios([*singles, *attention], "unquantized")
        if np.nanmedian(ratios) > 1 / MARGIN and not ladder.fails([*singles, *attention], "unquantized"):
            yield UNQUANTIZED
