"""Judges a server: the stages before its logits, the logits, and the stages after them."""

from dataclasses import replace

import numpy as np

from workbench.diagnostics.blame.blame import blame, blame_server
from workbench.diagnostics.blame.collect import NO_LOGPROBS
from workbench.diagnostics.check.baseline import Baseline
from workbench.diagnostics.check.logits import check_logits
from workbench.diagnostics.check.precision import infer_precision
from workbench.diagnostics.check.prober import Prober
from workbench.diagnostics.check.probes import STAGES
from workbench.diagnostics.check.result import Check
from workbench.diagnostics.check.serving import Failure, Serving, with_serving
from workbench.errors import WorkbenchError
from workbench.faults.catalogue import faults_named
from workbench.model import Model
from workbench.result import Skipped
from workbench.runners.own import Own
from workbench.runners.server import Server


def check_server(prober: Prober, server: Server, precision: str | None) -> Check:
    if not server.takes_ids(prober.baseline.about.texts["short"]):
        return by_text(prober.baseline, server)
    prober.baseline = baseline = with_serving(prober.baseline)
    model, about = baseline.model, baseline.about
    prober.precision = precision or infer_precision(prober)[0]
    serving = Serving(baseline, server, float(np.median(baseline.tolerance("short", prober.precision).noise)))
    checked = Check(about.name, server.name, precision=prober.precision, _baseline=baseline)
    if not about.serving:
        serving.skipped.append(
            Skipped("the tokenizer, template and detokenizer", "They need a GGUF, or a baseline of one.")
        )
    failure = (serving.prompts("tokenizer") or serving.prompts("template")) if about.serving else None
    if not failure and not (checked := check_logits(prober, precision)).stage:
        completions = list(serving.completions())
        failure = serving.decoding(completions) or serving.sampler(completions)
        failure = failure or (serving.detokenizer() if about.serving else None)

    rows = {row["stage"]: row for row in [*checked.stages, *({"stage": s, "result": "passes"} for s in serving.passed)]}
    checked = replace(
        checked, unchecked=[*checked.unchecked, *serving.skipped], checked=[*checked.checked, *serving.passed]
    )
    if failure:
        checked = with_failure(checked, failure, model)
        rows[checked.stage] = {"stage": checked.stage, "result": "fails"}
    return replace(checked, stages=[rows[stage] for stage in STAGES if stage in rows])


def with_failure(checked: Check, failure: Failure, model: Model | None) -> Check:
    faults, tied = list(failure.faults), True
    if model and failure.samples:
        blamed = blame(model, failure.samples)
        faults, tied = blamed.faults, blamed.verdict == "ambiguous"
    stages = {fault.stage or failure.stage for fault in faults_named(faults)}
    stage = stages.pop() if len(stages) == 1 else failure.stage
    return replace(checked, stage=stage, faults=faults, detail=failure.detail, input=failure.prompt, _tied=tied)


def by_text(baseline: Baseline, server: Server) -> Check:
    """A server that takes no ids, or gives no log-probabilities, can only be judged by `blame`."""
    if not (model := baseline.model):
        raise WorkbenchError(f"{server.name} gives no log-probabilities of ids, so it can be checked only with a GGUF.")
    blamed = blame_server(model, server)
    stage = next((fault.stage for fault in faults_named(blamed.faults) if fault.stage), None)
    if blamed.faults and not stage:
        faulty = model.on("reference").with_fault(*blamed.faults[: 1 + (blamed.verdict == "fault")])
        failing = Prober(baseline, Own(faulty)).run_stages()
        stage = failing.stage if failing else None
    reason = f"The server gives no log-probabilities for a prompt of ids. By its text: {blamed.summary}."
    vouched = blamed.ok and NO_LOGPROBS not in blamed.unchecked
    return Check(
        baseline.about.name, server.name, stage, blamed.faults, notes=blamed.signs, checked=blamed.checked,
        unchecked=[Skipped("the stages one by one", reason, essential=not vouched)], _baseline=baseline,
        _tied=blamed.verdict == "ambiguous",
    )  # fmt: skip
