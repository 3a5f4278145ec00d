"""`check`: questions an engine, and holds its answers against a baseline. A server has stages around its logits."""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import PurePath
from typing import Annotated, Any

import numpy as np

from workbench.arguments import Within, as_path, public
from workbench.diagnostics.blame.blame import blame, blame_server
from workbench.diagnostics.blame.collect import NO_LOGPROBS
from workbench.diagnostics.check.advice import STAGES
from workbench.diagnostics.check.baseline import Baseline, load_baseline, make_baseline
from workbench.diagnostics.check.logits import check_logits
from workbench.diagnostics.check.precision import infer_precision
from workbench.diagnostics.check.prober import Prober
from workbench.diagnostics.check.result import Check
from workbench.diagnostics.check.serving import Failure, Serving, with_serving
from workbench.errors import WorkbenchError
from workbench.faults.catalogue import faults_named
from workbench.kernels.select import make_backend, meaning_of
from workbench.model import Model, as_model
from workbench.numerics.weights import NOISE, compare_weights, with_weights
from workbench.result import Skipped
from workbench.runners.opening import open_runner
from workbench.runners.own import Own
from workbench.runners.rounding import check_precision
from workbench.runners.runner import Can, Options, Runner
from workbench.runners.saved import Answers, is_npz
from workbench.runners.server import Server


@public
def check(
    source: Any, engine: Any = None, precision: str | None = None, *,
    context: Annotated[int, Within(1)] | None = None, served_model: str | None = None, timeout: float = 120,
    backend: str = "auto",
) -> Check:  # fmt: skip
    """Questions an engine, and reports the first stage that fails, with the smallest input that shows it.

    `source` is a GGUF, a checkpoint or a saved baseline. `engine` is another such model, a server's URL, the path of
    a file of answers, or a function `engine(chunks) -> logits` that runs the lists of ids in `chunks` one after another
    on a fresh cache, or its name as "MODULE:FUNCTION". Without one, the result is only good for `save_baseline` and
    `save_probes`. `context` is the length of the longest probe. `backend` is where known faults are fitted.
    """
    check_precision(precision)
    # The engine under test often holds most of the card, and a check that passes would run nothing there.
    options = Options(make_backend().name if meaning_of(backend) == "auto" else backend, served_model, timeout)
    runner = None if engine is None else open_runner(engine, Can.LOGITS, options, other_paths=Answers)
    baseline = open_baseline(source, runner, context, options)
    if runner is None:
        skipped = Skipped("an engine", "None was given.", essential=True)
        checked = Check(baseline.about.name, "no engine", unchecked=[skipped], _baseline=baseline)
    elif isinstance(runner, Server):
        checked = with_served_name(check_server(Prober(baseline, runner), runner, precision), runner)
        checked = replace(checked, _served=True)
    else:
        checked = check_logits(Prober(baseline, runner), precision)
    inputs = [each for each in (source, engine) if isinstance(each, str | os.PathLike)]
    return replace(checked, backend=baseline.model.backend.name if baseline.model else None, _inputs=inputs)


def open_baseline(source: Any, engine: Runner | None, context: int | None, options: Options) -> Baseline:
    if is_npz(source):
        if context:
            raise WorkbenchError("A baseline has the context that it was saved with. Save another for a new one.")
        return load_baseline(as_path(source))
    reference = open_runner(source, Can.SIMULATE, options)
    if not reference.model:
        return make_baseline(reference, context)
    model = as_model(reference.model)
    if engine and engine.module and not model.decoder.unquantized:
        # Each of a checkpoint's tensors that the file has merely rounded is taken over, so that tolerances stay low.
        with suppress(AttributeError):  # its modules were replaced
            rounded = [each.name for each in compare_weights(model.tensors, engine.weights) if each.difference == NOISE]
            model = replace(model, parts=with_weights(model.parts, engine.weights, rounded))
    return make_baseline(Own(model), context)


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


def with_served_name(checked: Check, server: Server) -> Check:
    """Another model fails as a broken engine does."""
    served = server.client.hidden(PurePath(server.named.get("model", checked.source)).name)
    if not checked.stage or checked.faults or served == checked.source:
        return checked
    doubt = f"The server calls its model {served}: if that is not {checked.source}, nothing else need be wrong."
    return replace(checked, detail=f"{checked.detail} {doubt}".strip())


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
