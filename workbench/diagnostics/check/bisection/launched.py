"""`check` with an engine that it launches itself: first as any other engine, and then on muted copies."""

import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from workbench.diagnostics.check.baseline import Baseline
from workbench.diagnostics.check.bisection.blocks import OUTSIDE, Block
from workbench.diagnostics.check.bisection.finding import Bisection, Load
from workbench.diagnostics.check.bisection.inside import Inside, Left
from workbench.diagnostics.check.bisection.search import BlockSearch, Found
from workbench.diagnostics.check.bisection.stored import StoredModel, of_checkpoint, of_gguf
from workbench.diagnostics.check.bisection.trials import Trials
from workbench.diagnostics.check.bisection.working_copy import working_copy
from workbench.diagnostics.check.fit import Fit, FitInLayer
from workbench.diagnostics.check.logits import MAY_BE_ROUNDING, with_faults
from workbench.diagnostics.check.prober import LOGIT_STAGES
from workbench.diagnostics.check.result import Check
from workbench.errors import WorkbenchError
from workbench.result import Skipped
from workbench.runners.launch import Launcher
from workbench.runners.runner import Options, Runner

MAY_BE_IN_A_BLOCK = ("history", "request", "batch", *LOGIT_STAGES)  # wrong decoding can fail the first three
NOT_SHOWN = "The failure does not show in the logits of one request at a time, which is what copies are judged by."


def stored_model(source: Any, reference: Runner | None) -> StoredModel:
    if reference and reference.file and not (reference.model and reference.model.faults):
        return of_gguf(reference.file)
    if not (reference and isinstance(source, str | os.PathLike)):
        raise WorkbenchError("An engine is launched on the source's files, so give a GGUF or a checkpoint's folder.")
    return of_checkpoint(reference.module.name_or_path, reference.config)


def check_launched(
    source: Any, baseline: Baseline, launch: Launcher, check: Callable[[Baseline, Runner], Check], options: Options
) -> Check:
    with working_copy(stored_model(source, baseline.reference)) as copy:
        trials, checked = Trials(copy, launch, baseline, options), None
        try:
            with launch(copy.path) as engine:
                checked = check(replace(baseline, launched=True), engine)
                if checked.stage not in MAY_BE_IN_A_BLOCK:
                    return checked
                trials.begin(engine, checked.precision)
            del engine  # which may fill the card
            if not trials.whole.fails:
                raise WorkbenchError(NOT_SHOWN)
            found = BlockSearch(trials).run()
        except WorkbenchError as error:
            if checked is None:
                raise
            return with_fit(skipping(checked, "the block", error), trials)
        if found.is_all:
            checked = replace(checked, notes=[note for note in checked.notes if not note.startswith(MAY_BE_ROUNDING)])
        return located(with_fit(checked, trials, found.block if found.is_all else None), trials, found)


def skipping(checked: Check, what: str, error: WorkbenchError) -> Check:
    return replace(checked, unchecked=[*checked.unchecked, Skipped(what, str(error))])


def with_fit(checked: Check, trials: Trials, block: Block | None = None) -> Check:
    """If one block alone is wrong, the known faults are tried only in its layer."""
    if checked.faults or checked.stage not in LOGIT_STAGES or not trials.done or not trials.whole.fails:
        return checked
    if not (model := trials.baseline.quick_model) or trials.whole.prober.ask(probe := trials.whole.failing).crash:
        return checked
    prober = trials.whole.prober
    return with_faults(checked, FitInLayer(model, prober, probe, block.layer) if block else Fit(model, prober, probe))


def located(checked: Check, trials: Trials, found: Found) -> Check:
    if found.outside and checked.stage not in LOGIT_STAGES:
        found = Found("It fails with every block muted, so the bug is in the serving, and in no one block.")
    block, blocks, left = found.block, trials.blocks, Left(None, "")
    if block and found.shown_by:
        try:
            left = Inside(trials, block, found.shown_by).run()
        except WorkbenchError as error:
            checked = skipping(checked, "the block's parts", error)
    loads = [Load(each.name, sorted(map(blocks.index, each.live)), each.level) for each in trials.done]
    place = str(block) if block else "what lies outside the blocks" if found.outside else None
    layers, index = [each.layer for each in blocks], blocks.index(block) if block else None
    read = "; ".join(filter(None, [found.read, left.read]))
    bisection = Bisection(found.why, place, left.part, found.later_too, read, loads, layers, index)
    kind = block.kind if block else OUTSIDE if found.outside else None
    return replace(checked, layer=block.layer if block else None, block=kind, bisection=bisection)
