"""Judges a server: the stages before its logits, the logits, and the stages after them."""

from dataclasses import replace

import numpy as np

from workbench.diagnostics.blame.blame import blame
from workbench.diagnostics.blame.collect import gather
from workbench.diagnostics.check.baseline import Baseline
from workbench.diagnostics.check.logits import check_logits
from workbench.diagnostics.check.precision import infer_precision
from workbench.diagnostics.check.prober import Ladder
from workbench.diagnostics.check.probes import STAGES
from workbench.diagnostics.check.result import Check
from workbench.diagnostics.check.serving import Finding, Serving
from workbench.errors import WorkbenchError
from workbench.faults.catalogue import faults_named
from workbench.model import Model
from workbench.result import Skipped
from workbench.runners.engines import own_engine
from workbench.runners.http import Server
from workbench.runners.server import Completer


def check_server(baseline: Baseline, server: Server, served_model: str | None, precision: str | None) -> Check:
    model, about = baseline.model, baseline.about
    by_piece = {model.tokenizer.piece(id): id for id in range(about.vocab_size)} if model else {}
    completer = Completer(server, served_model, about.vocab_size, by_piece)
    if not completer.takes_ids(about.texts["short"]):
        return by_text(baseline, server, served_model)
    ladder = Ladder(baseline, completer.engine)
    ladder.precision = precision or infer_precision(ladder)[0]
    serving = Serving(baseline, completer, float(np.median(baseline.noise("short", ladder.precision))))
    checked = Check(about.name, server.root, None, [], ladder.precision, [], _baseline=baseline)
    if not about.serving:
        serving.gaps.append(
            Skipped("the tokenizer, template and detokenizer", "They need a GGUF, or a baseline of one.")
        )
    finding = (serving.prompts("tokenizer") or serving.prompts("template")) if about.serving else None
    if not finding and not (checked := check_logits(ladder, precision)).stage:
        completions = list(serving.completions())
        finding = serving.decoding(completions) or serving.sampler(completions)
        finding = finding or (serving.detokenizer() if about.serving else None)

    rows = {row["stage"]: row for row in [*checked.stages, *({"stage": s, "result": "passes"} for s in serving.passed)]}
    checked = replace(
        checked, unchecked=[*checked.unchecked, *serving.gaps], checked=[*checked.checked, *serving.passed]
    )
    if finding:
        checked = with_finding(checked, finding, model)
        rows[checked.stage] = {"stage": checked.stage, "result": "fails"}
    return replace(checked, stages=[rows[stage] for stage in STAGES if stage in rows])


def with_finding(checked: Check, finding: Finding, model: Model | None) -> Check:
    faults, tied = list(finding.faults), True
    if model and finding.samples:
        blamed = blame(model, finding.samples)
        faults, tied = blamed.faults, blamed.verdict == "ambiguous"
    stages = {fault.stage or finding.stage for fault in faults_named(faults)}
    stage = stages.pop() if len(stages) == 1 else finding.stage
    return replace(checked, stage=stage, faults=faults, detail=finding.detail, input=finding.prompt, _tied=tied)


def by_text(baseline: Baseline, server: Server, served_model: str | None) -> Check:
    """A server that takes no ids, or gives no log-probabilities, can only be judged by `blame`."""
    if not (model := baseline.model):
        raise WorkbenchError(f"{server.root} gives no log-probabilities of ids, so it can be checked only with a GGUF.")
    samples, refused = gather(model, server.root, served_model=served_model, timeout=server.timeout)
    blamed = blame(model, samples)._with_gaps(refused)
    stage = next((fault.stage for fault in faults_named(blamed.faults) if fault.stage), None)
    if blamed.faults and not stage:
        stage = check_stage(
            baseline, model.on("reference").with_fault(*blamed.faults[: 1 + (blamed.verdict == "fault")])
        )
    reason = f"The server gives no log-probabilities for a prompt of ids. By its text: {blamed.summary}."
    vouched = blamed.ok and any("logprobs" in sample for sample in samples)
    return Check(
        baseline.about.name, server.root, stage, blamed.faults, None, [], notes=blamed.signs, checked=blamed.checked,
        unchecked=[Skipped("the stages one by one", reason, essential=not vouched)], _baseline=baseline,
        _tied=blamed.verdict == "ambiguous",
    )  # fmt: skip


def check_stage(baseline: Baseline, faulty: Model) -> str | None:
    failing = Ladder(baseline, own_engine(faulty)).climb()
    return failing and failing.stage
