"""`check`: questions an engine, and holds its answers against a baseline. A server is also held against itself."""

import os
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Annotated, Any

from workbench.arguments import PathLike, Within, as_path, public
from workbench.diagnostics.check.baseline import Baseline, load_baseline, make_baseline
from workbench.diagnostics.check.bisection.launched import check_launched
from workbench.diagnostics.check.logits import check_logits
from workbench.diagnostics.check.prober import Prober
from workbench.diagnostics.check.result import Check
from workbench.diagnostics.check.server_stages import check_server
from workbench.errors import WorkbenchError
from workbench.kernels.select import make_backend, meaning_of
from workbench.model import as_model
from workbench.numerics.weights import NOISE, compare_weights, with_weights
from workbench.progress import announce
from workbench.result import Skipped
from workbench.runners.launch import Launch, launcher
from workbench.runners.opening import open_runner, runner_for
from workbench.runners.own import Own
from workbench.runners.rounding import check_precision
from workbench.runners.runner import Can, Options, Runner
from workbench.runners.saved import Answers, is_npz
from workbench.runners.server import Server


@public
def check(
    source: Any, engine: Any = None, precision: str | None = None, *,
    context: Annotated[int, Within(1)] | None = None, served_model: str | None = None, timeout: float = 120,
    backend: str = "auto", llama_cpp: PathLike | None = None, launch: Launch | None = None,
) -> Check:  # fmt: skip
    """Questions an engine, and reports the first stage that fails, with the smallest input that shows it.

    `source` is a GGUF, a checkpoint or a saved baseline. `engine` is another such model, a server's URL, the path of
    a file of answers, or a function `engine(chunks) -> logits` that runs the lists of ids in `chunks` one after another
    on a fresh cache, or its name as "MODULE:FUNCTION". Without one, the result is only good for `save_baseline` and
    `save_probes`. `context` is the length of the longest probe. `backend` is where known faults are fitted.
    `llama_cpp` is your own build, which then runs a GGUF of any architecture as the reference.

    With `launch` in place of an engine, the workbench starts one itself, and finds the wrong block on muted copies of
    the source. It is a server's command, with {model} and {port}, or a function from a model's path to an engine.

    With None as the source, a server is held only against itself: `history`, `request`, `stream` and `batch`.
    """
    check_precision(precision)
    # The engine under test often holds most of the card, and a check that passes would run nothing there.
    options = Options(
        make_backend().name if meaning_of(backend) == "auto" else backend, served_model, timeout, llama_cpp
    )
    if llama_cpp and not (isinstance(source, str | os.PathLike) and runner_for(source) in (Own, None)):
        raise WorkbenchError("llama.cpp can be the reference only where the source names a GGUF.")
    if launch is not None and (engine is not None or source is None or is_npz(source)):
        raise WorkbenchError("To launch an engine, give a GGUF or a checkpoint as the source, and no other engine.")
    start = None if launch is None else launcher(launch, options)
    runner = None if engine is None else open_runner(engine, Can.LOGITS, options, other_paths=Answers)
    if source is None and isinstance(runner, Server):
        return check_server(runner, None, precision, context)
    if source is None:
        raise WorkbenchError("Only a server can be checked with no source. Give a GGUF, a checkpoint or a baseline.")
    baseline = open_baseline(source, runner, context, options)
    if start:
        checked = check_launched(source, baseline, start, partial(question, precision=precision), options)
    elif runner:
        checked = question(baseline, runner, precision)
    else:
        skipped = Skipped("an engine", "None was given.", essential=True)
        checked = Check(baseline.about.name, "no engine", unchecked=[skipped], _baseline=baseline)
    inputs = [each for each in (source, engine) if isinstance(each, str | os.PathLike)]
    return replace(checked, backend=baseline.model.backend.name if baseline.model else None, _inputs=inputs)


def question(baseline: Baseline, engine: Runner, precision: str | None) -> Check:
    if isinstance(engine, Server):
        return check_server(engine, baseline, precision, len(baseline.about.texts["long"]))
    return check_logits(Prober(baseline, engine, lambda *said: announce(": ".join(said))), precision)


def open_baseline(source: Any, engine: Runner | None, context: int | None, options: Options) -> Baseline:
    if is_npz(source):
        if context:
            raise WorkbenchError("A baseline has the context that it was saved with. Save another for a new one.")
        return load_baseline(as_path(source))
    reference = open_runner(source, Can.SIMULATE, options)
    if not isinstance(reference, Own):
        return make_baseline(reference, context)
    model = as_model(reference.model)
    if engine and engine.module and not model.decoder.unquantized:
        # Each of a checkpoint's tensors that the file has merely rounded is taken over, so that tolerances stay low.
        with suppress(AttributeError):  # its modules were replaced
            rounded = [each.name for each in compare_weights(model.tensors, engine.weights) if each.difference == NOISE]
            model = replace(model, parts=with_weights(model.parts, engine.weights, rounded))
    return make_baseline(Own(model, quick_backend=reference.quick_backend), context)
