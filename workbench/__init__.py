"""Find out why a GGUF language model prints gibberish, and show a reviewer."""

import importlib
from typing import TYPE_CHECKING, Any

from workbench import released  # noqa: F401
from workbench.errors import WorkbenchError

if TYPE_CHECKING:
    from workbench.diagnose.blame.verdict import blame
    from workbench.diagnose.compare.comparison import compare
    from workbench.diagnose.doctor.examination import doctor
    from workbench.diagnose.inspection import inspect
    from workbench.diagnose.judge.judgement import judge
    from workbench.engine.model import load
    from workbench.faults.catalogue import FAULTS
    from workbench.faults.fault import Fault
    from workbench.measure.evaluation.evaluate import evaluate
    from workbench.measure.perplexity import perplexity
    from workbench.measure.sweeps.sweep import sweep
    from workbench.measure.throughput import benchmark
    from workbench.text.tokenizer import load_tokenizer

__version__ = "0.1.0"
__all__ = [
    "FAULTS", "Fault", "WorkbenchError", "benchmark", "blame", "compare", "doctor", "evaluate", "inspect", "judge",
    "load", "load_tokenizer", "perplexity", "sweep",
]  # fmt: skip

# Each name is imported on first use, so that reading a header does not wait for PyTorch.
_HOMES = {
    "FAULTS": "faults.catalogue",
    "Fault": "faults.fault",
    "benchmark": "measure.throughput",
    "blame": "diagnose.blame.verdict",
    "compare": "diagnose.compare.comparison",
    "doctor": "diagnose.doctor.examination",
    "evaluate": "measure.evaluation.evaluate",
    "inspect": "diagnose.inspection",
    "judge": "diagnose.judge.judgement",
    "load": "engine.model",
    "load_tokenizer": "text.tokenizer",
    "perplexity": "measure.perplexity",
    "sweep": "measure.sweeps.sweep",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'workbench' has no attribute {name!r}")
    return getattr(importlib.import_module(f"workbench.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
