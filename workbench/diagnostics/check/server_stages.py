"""Checks a server: the stages that need no reference, and then those that do. No lost reply loses a finished stage."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import PurePath

import numpy as np

from workbench.diagnostics.blame.blame import blame, blame_server
from workbench.diagnostics.blame.collect import NO_LOGPROBS
from workbench.diagnostics.check.advice import STAGES
from workbench.diagnostics.check.baseline import Baseline
from workbench.diagnostics.check.experiments.disagreement import Disagreement
from workbench.diagnostics.check.experiments.experimenter import Experimenter
from workbench.diagnostics.check.experiments.script import script_of
from workbench.diagnostics.check.experiments.survey import MOST_GAP, Survey
from workbench.diagnostics.check.experiments.table import EXPERIMENTS
from workbench.diagnostics.check.logits import check_logits
from workbench.diagnostics.check.precision import infer_precision
from workbench.diagnostics.check.prober import Prober
from workbench.diagnostics.check.reading import Failure
from workbench.diagnostics.check.result import FAILS, NOT_CHECKED, PASSES, Check
from workbench.diagnostics.check.serving import Serving, with_serving
from workbench.display.document import Row
from workbench.display.progress import announce
from workbench.errors import WorkbenchError
from workbench.faults.catalogue import faults_named
from workbench.result import Skipped
from workbench.runners.http import Refused, Unanswered
from workbench.runners.own import Own
from workbench.runners.server import Server

OWN_STAGES = ("history", "request", "stream", "batch")  # in which a server is held against itself
OTHER_STAGES = ", ".join(stage for stage in STAGES if stage not in OWN_STAGES)
NO_SOURCE = Skipped(OTHER_STAGES, "They need a source: the GGUF, its checkpoint or a baseline.")
NO_VOCABULARY = Skipped("the tokenizer, template and detokenizer", "They need a GGUF, or a baseline of one.")
NO_MASK = Skipped("the stage mask", "A server gives only a prompt's last logits, so a wrong mask fails attention.")
TEXT_ONLY = Skipped("small differences between answers", "The server gives no log-probabilities, only its text.")
NO_REUSE = Skipped("a prefix cache", "The server says that it reused no prompt's tokens.")
NO_BLOCKS = Skipped("part of history", "The context is too short to pass a cache's block of 128 or 256 tokens.")
NO_BATCH = Skipped("true batches", "By their times, requests that were sent at once were served one after another.")
AMPLIFIES = "A broken model, or a cache of keys and values in 4 bits, can amplify rounding so far."
STRAYS = Skipped("the greedy choice", "It is not always the likeliest token. A source would say why.", essential=True)
UNSTEADY = "Its decoding is {:.2g} logits from its own prefill, which is more than rounding. A source would say why."


class Examination:
    def __init__(self, server: Server, baseline: Baseline | None, precision: str | None) -> None:
        self.server, self.baseline, self.precision = server, baseline, precision
        self.checked = Check(baseline.about.name if baseline else None, server.name, _baseline=baseline, _served=True)
        self.rows: dict[str, Row] = {}
        self.skipped: list[Skipped] = []
        self.experimenter: Experimenter | None = None

    def run(self, context: int | None) -> Check:
        spoiler = self.against_itself(context)
        if self.baseline and not spoiler:
            self.against_the_source(self.baseline)
        elif self.baseline and self.experimenter and spoiler and spoiler.may_be_rounding:
            with suppress(Refused, Unanswered):
                self.behind(spoiler, self.experimenter, self.baseline)
        if spoiler:
            later = ", ".join(stage for stage in STAGES if stage not in self.rows)
            self.skipped.append(Skipped("the later stages", f"The failure would spoil {later}."))
        elif not self.baseline:
            self.skipped.append(NO_SOURCE)
        return self.result()

    def end(self, stage: str, outcome: str) -> None:
        if self.rows.get(stage, {}).get("result") != outcome:
            announce(f"{stage}: {outcome}")
        self.rows[stage] = {**self.rows.get(stage, {}), "stage": stage, "result": outcome}

    def against_itself(self, context: int | None) -> Disagreement | None:
        """Returns one that would make later stages fail too."""
        try:
            survey = Survey(self.server, context)
        except Refused as refusal:
            if not self.baseline:
                raise WorkbenchError(str(refusal)) from None
            self.skipped.append(Skipped(", ".join(OWN_STAGES), str(refusal), refusal.failed))
            return None
        experimenter = self.experimenter = Experimenter(survey)
        self.skipped += [] if survey.top else [TEXT_ONLY]
        for stage in OWN_STAGES:
            found, skipped = experimenter.run(stage)
            whole = any(each.stage == stage for each in experimenter.passed) and not any(s.essential for s in skipped)
            self.skipped += skipped
            self.end(stage, FAILS if found else PASSES if whole else NOT_CHECKED)
            if found and (stage == "history" or found.experiment.spoils):
                return found
        self.skipped += [NO_BLOCKS] * survey.is_cramped
        self.skipped += [NO_REUSE] * survey.reuses_nothing
        self.skipped += [NO_BATCH] * (survey.queues and self.rows["batch"]["result"] == PASSES)
        with suppress(Refused, Unanswered):
            if not self.baseline and survey.noise > MOST_GAP:
                self.skipped.append(Skipped("decoding", UNSTEADY.format(survey.noise), essential=True))
            if not self.baseline and survey.strays:
                self.skipped.append(STRAYS)
        return None

    def behind(self, found: Disagreement, experimenter: Experimenter, baseline: Baseline) -> None:
        """Looks for a broken model behind a failure of `history`, by probes that no prefix cache can spoil."""
        self.server.reuses = False
        if experimenter.agrees_cold(found):
            self.against_the_source(baseline)
            is_the_model = self.checked.stage not in (None, "long_context")  # whose chunks a server makes itself
        else:
            prober, before = Prober(baseline, self.server), (self.checked, dict(self.rows))
            prober.precision = "bfloat16"
            if not self.takes_ids(baseline.about.texts["short"]):
                self.by_text(baseline)
            elif prober.failing("single_token"):
                self.take(check_logits(prober, self.precision))
            if not (is_the_model := bool(self.checked.faults)):
                self.checked, self.rows = before
        if is_the_model:
            del experimenter.outcomes[found.experiment.name]
            self.skipped.append(Skipped("part of history", f"{found.detail} {AMPLIFIES}"))
            self.end("history", NOT_CHECKED)
        else:
            self.checked = replace(self.checked, stage=None, faults=[], position=None, layer=None)

    def against_the_source(self, baseline: Baseline) -> None:
        prober = Prober(baseline, self.server, self.end)
        takes_ids = self.takes_ids(baseline.about.texts["short"])
        prober.baseline = baseline = self.baseline = with_serving(baseline)
        noise = None
        if takes_ids:
            prober.precision = self.precision or infer_precision(prober)[0]
            self.checked = replace(self.checked, precision=prober.precision)
            noise = float(np.median(baseline.tolerance("short", prober.precision).noise))
        serving, has_text = Serving(baseline, self.server, noise), bool(baseline.about.serving)
        self.skipped += [] if has_text else [NO_VOCABULARY]
        stages: dict[str, Callable[[], Failure | None]] = {}
        if has_text:
            stages = {
                "tokenizer": lambda: serving.prompts("tokenizer"),
                "template": lambda: serving.prompts("template"),
            }
        if any(self.fails(stage, run, serving) for stage, run in stages.items()):
            return
        if not takes_ids:
            self.by_text(baseline)
            return

        self.take(check_logits(prober, self.precision))
        if self.checked.stage:
            return
        self.skipped.append(NO_MASK)

        def decoding_and_sampler() -> Failure | None:
            completions = list(serving.completions())
            return serving.decoding(completions) or serving.sampler(completions)

        if not self.fails("sampler", decoding_and_sampler, serving) and has_text:
            self.fails("detokenizer", serving.detokenizer, serving)

    def takes_ids(self, ids: list[int]) -> bool:
        """Some servers say no by breaking. One that breaks only once has lost a reply."""
        failures, before = self.server.client.failures, len(self.server.client.failures)
        for _ in range(2):
            with suppress(Unanswered):
                if self.server.takes_ids(ids):
                    return True
        del failures[before:]
        return False

    def fails(self, stage: str, run: Callable[[], Failure | None], serving: Serving) -> bool:
        """Runs one of the stages around the logits."""
        failure = None
        try:
            failure = run()
        except (Refused, Unanswered) as error:
            serving.skipped.append(Skipped(f"the {stage}", str(error), error.failed))
        whole = stage in serving.passed and not any(skipped.essential for skipped in serving.skipped)
        self.skipped += serving.skipped
        serving.skipped.clear()
        if failure:
            self.name(failure)
        else:
            self.end(stage, PASSES if whole else NOT_CHECKED)
        return bool(failure)

    def name(self, failure: Failure) -> None:
        faults, tied = list(failure.faults), True
        if self.baseline and self.baseline.model and failure.samples:
            blamed = blame(self.baseline.model, failure.samples)
            faults, tied = blamed.faults, blamed.verdict == "ambiguous"
        stages = {fault.stage or failure.stage for fault in faults_named(faults)}
        stage = stages.pop() if len(stages) == 1 else failure.stage
        self.checked = replace(
            self.checked, stage=stage, faults=faults, detail=failure.detail, input=failure.prompt, _tied=tied
        )
        self.rows.pop(stage, None)
        self.end(stage, FAILS)

    def take(self, checked: Check) -> None:
        """The verdict on the logits."""
        self.checked = replace(checked, _served=True)
        for row in checked.stages:
            self.end(row["stage"], row["result"])
            self.rows[row["stage"]] = row

    def by_text(self, baseline: Baseline) -> None:
        """A server that takes no ids, or gives no log-probabilities, can only be judged by `blame`."""
        what, reason = "the model's stages one by one", "The server gives no log-probabilities for a prompt of ids."
        if not (model := baseline.model):
            self.skipped.append(Skipped(what, f"{reason} Its text can be judged only with a GGUF.", essential=True))
            return
        try:
            blamed = blame_server(model, self.server)
        except WorkbenchError as error:
            if not self.experimenter:  # it has answered nothing
                raise
            self.skipped.append(Skipped(what, str(error), essential=True))
            return
        stage = next((fault.stage for fault in faults_named(blamed.faults) if fault.stage), None)
        if blamed.faults and not stage:
            faulty = model.on("reference").with_fault(*blamed.faults[: 1 + (blamed.verdict == "fault")])
            failing = Prober(baseline, Own(faulty)).run_stages()
            stage = failing.stage if failing else None
        vouched = blamed.ok and NO_LOGPROBS not in blamed.unchecked
        self.skipped.append(Skipped(what, f"{reason} By its text: {blamed.summary}.", essential=not vouched))
        self.checked = replace(
            self.checked, stage=stage, faults=blamed.faults, notes=blamed.signs, checked=blamed.checked,
            _tied=blamed.verdict == "ambiguous",
        )  # fmt: skip
        if stage:
            self.end(stage, FAILS)

    def lost_replies(self, told: str) -> Iterator[Skipped]:
        """Those that no stage has reported."""
        for message in dict.fromkeys(self.server.client.failures):
            if message not in told:
                yield Skipped("a request that got no reply", message, essential=True)

    def with_served_name(self, checked: Check) -> Check:
        """Another model fails as a broken engine does."""
        if not checked.stage or checked.faults:
            return checked
        served = self.server.client.hidden(PurePath(self.server.named.get("model", str(checked.source))).name)
        doubt = f"The server calls its model {served}: if that is not {checked.source}, nothing else need be wrong."
        return checked if served == checked.source else replace(checked, detail=f"{checked.detail} {doubt}".strip())

    def with_experiments(self, checked: Check, experimenter: Experimenter) -> Check:
        """A fault in the model comes before one of serving, since it can amplify a batch's rounding."""
        scope = [
            f"{len(experimenter.passed) + len(experimenter.found)} of {len(EXPERIMENTS)} experiments",
            *checked.checked,
        ]
        checked = replace(checked, checked=scope, _curves=[*experimenter.curves(), *checked._curves])
        others = list(experimenter.found)
        if others:
            found = min(others, key=lambda each: not each.experiment.spoils)
            script = script_of(found, self.server.name, self.server.dialect.hides_choice)
            checked = replace(checked, script=script)
            if not checked.stage:
                others.remove(found)
                requests = [call.body for call in found.sent.first + found.sent.second for _ in range(call.times)]
                stage, detail = found.experiment.stage, found.detail
                detail += f" {AMPLIFIES} A source would tell." if found.may_be_rounding and not self.baseline else ""
                checked = replace(checked, stage=stage, detail=detail, input=requests, _disagreement=found)
        too = [f"It fails at {each.experiment.stage} too, on {each.experiment.name}. {each.detail}" for each in others]
        return replace(checked, notes=[*checked.notes, *too, *experimenter.notes])

    def result(self) -> Check:
        checked = self.with_served_name(self.checked)
        if self.experimenter:
            checked = self.with_experiments(checked, self.experimenter)
        unchecked = [*self.skipped, *checked.unchecked]
        told = " ".join([checked.detail, *(each.reason for each in unchecked if each.essential)])
        stages = [self.rows[stage] for stage in STAGES if stage in self.rows]
        return replace(checked, stages=stages, unchecked=[*unchecked, *self.lost_replies(told)])
