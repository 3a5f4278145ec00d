"""`check`: opens the source and the engine, whatever form they are given in."""

import os
import re
from dataclasses import replace
from typing import Annotated, Any

import torch

from workbench.arguments import Within, as_path, public
from workbench.diagnostics.check.baseline import Baseline
from workbench.diagnostics.check.endpoint import check_server
from workbench.diagnostics.check.logits import check_logits
from workbench.diagnostics.check.prober import Ladder
from workbench.diagnostics.check.result import Check
from workbench.diagnostics.check.sources import open_source, with_serving
from workbench.errors import WorkbenchError, unknown
from workbench.model import Model
from workbench.result import Skipped
from workbench.runners.engines import Engine, answered, own_engine, transformers_engine
from workbench.runners.importing import imported
from workbench.runners.rounding import PRECISIONS
from workbench.runners.runner import Options
from workbench.runners.server import Server

IMPORT_PATH = re.compile(r"[^:]+:[^\W\d]\w*")  # MODULE:FUNCTION, where a server has a number after its colon


@public
def check(
    source: Any, engine: Any = None, precision: str | None = None, *,
    context: Annotated[int, Within(1)] | None = None, served_model: str | None = None, timeout: float = 120,
    backend: str = "auto",
) -> Check:  # fmt: skip
    """Questions an engine, and reports the first stage that fails, with the smallest input that shows it.

    `source` is a GGUF, a checkpoint or a saved baseline. `engine` is a transformers model, a server's URL, the path of
    a file of answers, or a function `engine(chunks) -> logits` that runs the lists of ids in `chunks` one after another
    on a fresh cache, or its name as "MODULE:FUNCTION". Without one, the result is only good for `save_baseline` and
    `save_probes`. `context` is the length of the longest probe. `backend` is where known faults are fitted.
    """
    if precision not in (None, *PRECISIONS):
        raise unknown("precision", precision, PRECISIONS)
    if isinstance(engine, str) and IMPORT_PATH.fullmatch(engine) and not as_path(engine).exists():
        engine = imported(engine)
    baseline = open_source(source, engine, context, backend)
    if engine is None:
        gap = Skipped("an engine", "None was given.", essential=True)
        checked = Check(baseline.about.name, "no engine", None, [], None, [], unchecked=[gap], _baseline=baseline)
    elif isinstance(engine, str) and "://" in engine:
        checked = check_server(
            with_serving(baseline), Server(engine, Options(backend, served_model, timeout)), precision
        )
    else:
        checked = check_logits(Ladder(baseline, open_engine(engine, baseline)), precision)
    inputs = [each for each in (source, engine) if isinstance(each, str | os.PathLike)]
    return replace(checked, backend=baseline.model.backend.name if baseline.model else None, _inputs=inputs)


def open_engine(given: Any, baseline: Baseline) -> Engine:
    if isinstance(given, Model):
        return own_engine(given)
    if isinstance(given, torch.nn.Module) and hasattr(given, "config") and hasattr(given, "generate"):
        return transformers_engine(given)
    if isinstance(given, str | os.PathLike):
        return answered(as_path(given), list(map(baseline.chunks, baseline.probes)), baseline.about.vocab_size)
    if not callable(given):
        kind = type(given).__name__
        raise WorkbenchError(
            f"An engine is a function, a transformers model, a URL or a file of answers, not a {kind}."
        )
    return Engine(getattr(given, "__name__", type(given).__name__), given)
