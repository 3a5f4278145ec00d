"""Tells which runner takes what the user gave. No other code looks at an engine's type or a file's suffix."""

import os
import reprlib
from typing import Any

from workbench.errors import WorkbenchError
from workbench.files.container import open_gguf
from workbench.kernels.select import make_backend
from workbench.model import Model, load
from workbench.runners.checkpoint import Checkpoint
from workbench.runners.function import Function, imported
from workbench.runners.llama_cpp.llama_cpp import LlamaCpp, llama_cpp
from workbench.runners.llama_cpp.log import Log
from workbench.runners.llama_cpp.logits import SavedLogits
from workbench.runners.own import Own
from workbench.runners.runner import Can, Options, Runner
from workbench.runners.saved import Answers, SavedTrace
from workbench.runners.server import Server
from workbench.runners.torch_module import TorchModule

RUNNERS: list[type[Runner]] = [  # the first that recognizes a thing takes it
    Own,
    Checkpoint,
    TorchModule,
    LlamaCpp,
    SavedTrace,
    SavedLogits,
    Log,
    Server,
    Function,
    Answers,
]
ANYTHING = ~Can(0)
PACKED_AT_ONCE = 2 << 30  # bytes. A larger reference stays in its file, and is read a slice at a time.


def runner_for(given: Any, need: Can = ANYTHING) -> type[Runner] | None:
    """Returns the runner that would open this, of those that can do something that is needed. It loads nothing."""
    able = (kind for kind in RUNNERS if kind.can & need)
    return next((kind for kind in able if type(given) is kind or kind.recognizes(given)), None)


def gguf_as_reference(source: Any, options: Options) -> Runner:
    if options.llama_cpp:
        return llama_cpp(source, options.llama_cpp)
    if open_gguf(source).size <= PACKED_AT_ONCE:
        return Own(source, options)
    sparing = make_backend("reference" if options.backend == "reference" else "auto").sparing()
    return Own(load(source, sparing), quick_backend=options.backend)


def open_runner(
    given: Any, need: Can = ANYTHING, options: Options | None = None, other_paths: type[Runner] = Own
) -> Runner:
    """A path that nobody recognizes goes to `other_paths`, which knows best what is wrong with it."""
    if isinstance(given, str) and runner_for(given, need) is Function:
        given = imported(given)  # which may be a model too
    if isinstance(given, Runner) and given.can & need:
        return given
    options = options or Options()
    kind = runner_for(given, need) or (isinstance(given, str | os.PathLike) and other_paths)
    if kind is Own and need == Can.SIMULATE and not isinstance(given, Model):
        return gguf_as_reference(given, options)
    if kind:
        return kind(given, options)
    choices = "; ".join(kind.takes for kind in RUNNERS if kind.can & need)
    raise WorkbenchError(f"Cannot run {reprlib.repr(given)} ({type(given).__name__}) here. Give one of: {choices}.")
