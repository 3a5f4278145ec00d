"""`check`: questions an engine, and holds its answers against a baseline. A server is also held against itself."""

import os
from contextlib import suppress
from dataclasses import replace
from typing import Annotated, Any

from workbench.arguments import Within, as_path, public
from workbench.diagnostics.check.baseline import Baseline, load_baseline, make_baseline
from workbench.diagnostics.check.logits import check_logits
from workbench.diagnostics.check.prober import Prober
from workbench.diagnostics.check.result import Check
from workbench.diagnostics.check.server_stages import check_server
from workbench.errors import WorkbenchError
from workbench.kernels.select import make_backend, meaning_of
from workbench.model import as_model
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

    With None as the source, a server is held only against itself: `history`, `request`, `stream` and `batch`.
    """
    check_precision(precision)
    # The engine under test often holds most of the card, and a check that passes would run nothing there.
    options = Options(make_backend().name if meaning_of(backend) == "auto" else backend, served_model, timeout)
    runner = None if engine is None else open_runner(engine, Can.LOGITS, options, other_paths=Answers)
    if source is None and isinstance(runner, Server):
        return check_server(runner, None, precision, context)
    if source is None:
        raise WorkbenchError("Only a server can be checked with no source. Give a GGUF, a checkpoint or a baseline.")
    baseline = open_baseline(source, runner, context, options)
    if runner is None:
        skipped = Skipped("an engine", "None was given.", essential=True)
        checked = Check(baseline.about.name, "no engine", unchecked=[skipped], _baseline=baseline)
    elif isinstance(runner, Server):
        checked = check_server(runner, baseline, precision, len(baseline.about.texts["long"]))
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
