"""Holds a server against a source: how it reads a prompt, its logits, and what it makes of them."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from workbench.diagnostics.blame.blame import blame, blame_server
from workbench.diagnostics.blame.collect import NO_LOGPROBS
from workbench.diagnostics.check.baseline import Baseline
from workbench.diagnostics.check.logits import check_logits
from workbench.diagnostics.check.precision import infer_precision
from workbench.diagnostics.check.prober import Prober
from workbench.diagnostics.check.reading import Failure
from workbench.diagnostics.check.result import FAILS, NOT_CHECKED, PASSES
from workbench.diagnostics.check.serving import Serving, with_serving
from workbench.diagnostics.check.tally import Tally
from workbench.errors import WorkbenchError
from workbench.faults.catalogue import faults_named
from workbench.result import Skipped
from workbench.runners.http import Refused, Unanswered
from workbench.runners.own import Own
from workbench.runners.server import Server

NO_VOCABULARY = Skipped(
    "the tokenizer, template and detokenizer",
    "They need a GGUF whose tokenizer the workbench has, or a baseline of one.",
)
NO_MASK = Skipped("the stage mask", "A server gives only a prompt's last logits, so a wrong mask fails attention.")
NO_IDS = "The server gives no log-probabilities for a prompt of ids."


class BySource:
    def __init__(self, server: Server, baseline: Baseline, precision: str | None, tally: Tally) -> None:
        self.server, self.baseline, self.precision, self.tally = server, baseline, precision, tally

    def run(self) -> None:
        """Up to the first stage that fails."""
        tally, prober = self.tally, Prober(self.baseline, self.server, self.tally.end)
        takes_ids, noise = self.takes_ids(), None
        prober.baseline = baseline = self.baseline = with_serving(self.baseline)
        if takes_ids:
            prober.precision = self.precision or infer_precision(prober)[0]
            tally.checked = replace(tally.checked, precision=prober.precision)
            noise = float(np.median(baseline.tolerance("short", prober.precision).noise))

        serving, has_text = Serving(baseline, self.server, noise), bool(baseline.about.serving)
        if not has_text:
            tally.skipped.append(NO_VOCABULARY)
        elif any(self.fails(stage, partial(serving.prompts, stage), serving) for stage in ("tokenizer", "template")):
            return
        if not takes_ids:
            self.by_text()
            return
        tally.take(check_logits(prober, self.precision))
        if tally.checked.stage:
            return
        tally.skipped.append(NO_MASK)
        if not self.fails("sampler", serving.decoding_and_sampler, serving) and has_text:
            self.fails("detokenizer", serving.detokenizer, serving)

    def lone_tokens(self) -> None:
        """Only what no prefix cache can spoil, with a tolerance that it cannot have set."""
        prober = Prober(self.baseline, self.server)
        prober.precision = "bfloat16"
        if not self.takes_ids():
            self.by_text()
        elif prober.failing("single_token"):
            self.tally.take(check_logits(prober, self.precision))

    def takes_ids(self) -> bool:
        """Some servers say no by breaking. One that breaks only once has lost a reply."""
        failures, before = self.server.client.failures, len(self.server.client.failures)
        for _ in range(2):
            with suppress(Unanswered):
                if self.server.takes_ids(self.baseline.about.texts["short"]):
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
        self.tally.skipped += serving.skipped
        serving.skipped.clear()
        if failure:
            self.name(failure)
        else:
            self.tally.end(stage, PASSES if whole else NOT_CHECKED)
        return bool(failure)

    def name(self, failure: Failure) -> None:
        tally, faults, tied = self.tally, list(failure.faults), True
        if failure.samples and (model := self.baseline.quick_model):
            blamed = blame(model, failure.samples)
            faults, tied = blamed.faults, blamed.verdict == "ambiguous"
        stages = {fault.stage or failure.stage for fault in faults_named(faults)}
        stage = stages.pop() if len(stages) == 1 else failure.stage
        tally.checked = replace(
            tally.checked, stage=stage, faults=faults, detail=failure.detail, input=failure.prompt, _tied=tied
        )
        tally.rows.pop(stage, None)
        tally.end(stage, FAILS)

    def by_text(self) -> None:
        """A server that takes no ids, or gives no log-probabilities, can only be judged by `blame`."""
        tally, what = self.tally, "the model's stages one by one"
        if not (model := self.baseline.quick_model):
            tally.skipped.append(Skipped(what, f"{NO_IDS} Its text can be judged only with a GGUF.", essential=True))
            return
        try:
            blamed = blame_server(model, self.server)
        except WorkbenchError as error:
            if "history" not in tally.rows:  # it has answered nothing
                raise
            tally.skipped.append(Skipped(what, str(error), essential=True))
            return
        stage = next((fault.stage for fault in faults_named(blamed.faults) if fault.stage), None)
        if blamed.faults and not stage:
            faulty = model.on("reference").with_fault(*blamed.faults[: 1 + (blamed.verdict == "fault")])
            failing = Prober(self.baseline, Own(faulty)).run_stages()
            stage = failing.stage if failing else None
        vouched = blamed.ok and NO_LOGPROBS not in blamed.unchecked
        tally.skipped.append(Skipped(what, f"{NO_IDS} By its text: {blamed.summary}.", essential=not vouched))
        tally.checked = replace(
            tally.checked, stage=stage, faults=blamed.faults, notes=blamed.signs, checked=blamed.checked,
            _tied=blamed.verdict == "ambiguous",
        )  # fmt: skip
        if stage:
            tally.end(stage, FAILS)
