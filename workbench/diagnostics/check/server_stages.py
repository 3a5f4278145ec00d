"""Checks a server: against itself, then against any source, and settles which failure is the cause of the others."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import PurePath

from workbench.diagnostics.check.advice import STAGES
from workbench.diagnostics.check.baseline import Baseline
from workbench.diagnostics.check.by_source import BySource
from workbench.diagnostics.check.experiments.disagreement import Disagreement
from workbench.diagnostics.check.experiments.experimenter import Experimenter
from workbench.diagnostics.check.experiments.script import script_of
from workbench.diagnostics.check.experiments.survey import MOST_GAP, Survey
from workbench.diagnostics.check.experiments.table import EXPERIMENTS
from workbench.diagnostics.check.result import FAILS, NOT_CHECKED, PASSES, Check
from workbench.diagnostics.check.tally import Tally
from workbench.errors import WorkbenchError
from workbench.result import Skipped
from workbench.runners.http import Refused, Unanswered
from workbench.runners.server import Server

OWN_STAGES = ("history", "request", "stream", "batch")  # in which a server is held against itself
OTHER_STAGES = ", ".join(stage for stage in STAGES if stage not in OWN_STAGES)
NO_SOURCE = Skipped(OTHER_STAGES, "They need a source: the GGUF, its checkpoint or a baseline.")
TEXT_ONLY = Skipped("small differences between answers", "The server gives no log-probabilities, only its text.")
NO_REUSE = Skipped("a prefix cache", "The server says that it reused no prompt's tokens.")
NO_BLOCKS = Skipped("part of history", "The context is too short to pass a cache's block of 128 or 256 tokens.")
NO_BATCH = Skipped("true batches", "By their times, requests that were sent at once were served one after another.")
STRAYS = Skipped("the greedy choice", "It is not always the likeliest token. A source would say why.", essential=True)
UNSTEADY = "Its decoding is {:.2g} logits from its own prefill, which is more than rounding. A source would say why."
AMPLIFIES = "A broken model, or a cache of keys and values in 4 bits, can amplify rounding so far."


def check_server(server: Server, baseline: Baseline | None, precision: str | None, context: int | None) -> Check:
    tally = Tally(Check(baseline.about.name if baseline else None, server.name, _baseline=baseline, _served=True))
    experimenter = spoiler = None
    try:
        experimenter = Experimenter(Survey(server, context))
    except Refused as refusal:
        if not baseline:
            raise WorkbenchError(str(refusal)) from None
        tally.skipped.append(Skipped(", ".join(OWN_STAGES), str(refusal), refusal.failed))
    else:
        spoiler = against_itself(experimenter, tally)

    if spoiler:
        if baseline and experimenter and spoiler.may_be_rounding:
            with suppress(Refused, Unanswered):
                look_behind(spoiler, experimenter, BySource(server, baseline, precision, tally))
        later = ", ".join(stage for stage in STAGES if stage not in tally.rows)
        tally.skipped.append(Skipped("the later stages", f"The failure would spoil {later}."))
    elif baseline:
        BySource(server, baseline, precision, tally).run()
    elif experimenter:
        with suppress(Refused, Unanswered):
            tally.skipped += signs_of_a_broken_model(experimenter.survey)
        tally.skipped.append(NO_SOURCE)

    checked = with_served_name(tally.verdict(), server)
    return with_lost_replies(with_experiments(checked, experimenter) if experimenter else checked, server)


def against_itself(experimenter: Experimenter, tally: Tally) -> Disagreement | None:
    """Returns a disagreement that would make later stages fail too."""
    survey = experimenter.survey
    if not survey.top:
        tally.skipped.append(TEXT_ONLY)
    for stage in OWN_STAGES:
        found, skipped = experimenter.run(stage)
        whole = any(each.stage == stage for each in experimenter.passed) and not any(s.essential for s in skipped)
        tally.skipped += skipped
        tally.end(stage, FAILS if found else PASSES if whole else NOT_CHECKED)
        if found and (stage == "history" or found.experiment.spoils):
            return found
    never_batched = survey.queues and tally.rows["batch"]["result"] == PASSES
    limits = {NO_BLOCKS: survey.is_cramped, NO_REUSE: survey.reuses_nothing, NO_BATCH: never_batched}
    tally.skipped += [limit for limit, holds in limits.items() if holds]
    return None


def signs_of_a_broken_model(survey: Survey) -> Iterator[Skipped]:
    if survey.noise > MOST_GAP:
        yield Skipped("decoding", UNSTEADY.format(survey.noise), essential=True)
    if survey.strays:
        yield STRAYS


def look_behind(found: Disagreement, experimenter: Experimenter, source: BySource) -> None:
    """A broken model amplifies rounding until `history` fails. If the source shows one, that is the cause."""
    tally, source.server.reuses = source.tally, False
    if experimenter.agrees_cold(found):
        source.run()
        is_the_model = tally.checked.stage not in (None, "long_context")  # whose chunks a server makes itself
    else:
        before = tally.checked, dict(tally.rows)
        source.lone_tokens()
        if not (is_the_model := bool(tally.checked.faults)):
            tally.checked, tally.rows = before
    if is_the_model:
        del experimenter.outcomes[found.experiment.name]
        tally.skipped.append(Skipped("part of history", f"{found.detail} {AMPLIFIES}"))
        tally.end("history", NOT_CHECKED)
    else:
        tally.checked = replace(tally.checked, stage=None, faults=[], position=None, layer=None)


def with_served_name(checked: Check, server: Server) -> Check:
    """Another model fails as a broken engine does, but not after short prompts have passed."""
    if not checked.stage or checked.faults or "attention" in checked._passed:
        return checked
    served = server.client.hidden(PurePath(server.named.get("model", str(checked.source))).name)
    doubt = f"The server calls its model {served}: if that is not {checked.source}, nothing else need be wrong."
    return checked if served == checked.source else replace(checked, detail=f"{checked.detail} {doubt}".strip())


def with_experiments(checked: Check, experimenter: Experimenter) -> Check:
    """A fault in the model comes before one of serving, since it can amplify a batch's rounding."""
    server, others = experimenter.survey.server, experimenter.found
    scope = f"{len(experimenter.passed) + len(others)} of {len(EXPERIMENTS)} experiments"
    checked = replace(checked, checked=[scope, *checked.checked], _curves=[*experimenter.curves(), *checked._curves])
    if others:
        found = min(others, key=lambda each: not each.experiment.spoils)
        checked = replace(checked, script=script_of(found, server.name, server.dialect.hides_choice))
        if not checked.stage:
            others.remove(found)
            requests = [call.body for call in found.sent.first + found.sent.second for _ in range(call.times)]
            caveat = f" {AMPLIFIES} A source would tell." if found.may_be_rounding and not checked.source else ""
            checked = replace(
                checked, stage=found.experiment.stage, detail=found.detail + caveat, input=requests, _disagreement=found
            )
    too = [f"It fails at {each.experiment.stage} too, on {each.experiment.name}. {each.detail}" for each in others]
    return replace(checked, notes=[*checked.notes, *too, *experimenter.notes])


def with_lost_replies(checked: Check, server: Server) -> Check:
    """Those that no stage has reported."""
    told = " ".join([checked.detail, *(each.reason for each in checked.unchecked if each.essential)])
    untold = [message for message in dict.fromkeys(server.client.failures) if message not in told]
    lost = [Skipped("a request that got no reply", message, essential=True) for message in untold]
    return replace(checked, unchecked=[*checked.unchecked, *lost])
