"""Find out why a GGUF language model prints gibberish, and show a reviewer."""

import importlib
from typing import TYPE_CHECKING, Any

from workbench import kernels
from workbench.errors import WorkbenchError

if TYPE_CHECKING:
    from workbench import notebook
    from workbench.diagnostics.blame.blame import blame
    from workbench.diagnostics.check.check import check
    from workbench.diagnostics.compare.compare import compare
    from workbench.diagnostics.doctor.doctor import doctor
    from workbench.diagnostics.inspect import inspect
    from workbench.diagnostics.judge.judge import judge
    from workbench.faults.catalogue import FAULTS
    from workbench.faults.fault import Fault
    from workbench.measure.benchmark import benchmark
    from workbench.measure.evaluation.evaluate import evaluate
    from workbench.measure.evaluation.validate import validate
    from workbench.measure.perplexity import perplexity
    from workbench.measure.quants.quants import quants
    from workbench.measure.sweeps.sweep import sweep
    from workbench.model import load
    from workbench.runners.llama_cpp.llama_cpp import llama_cpp
    from workbench.text.load_tokenizer import load_tokenizer

__version__ = "0.1.0"
__all__ = [
    "FAULTS", "Fault", "WorkbenchError", "benchmark", "blame", "check", "compare", "doctor", "evaluate", "inspect",
    "judge", "kernels", "llama_cpp", "load", "load_tokenizer", "notebook", "perplexity", "quants", "sweep",
    "validate",
]  # fmt: skip

# Each name is imported on first use, so that reading a header does not wait for PyTorch.
_HOMES = {
    "FAULTS": "faults.catalogue",
    "Fault": "faults.fault",
    "benchmark": "measure.benchmark",
    "blame": "diagnostics.blame.blame",
    "check": "diagnostics.check.check",
    "compare": "diagnostics.compare.compare",
    "doctor": "diagnostics.doctor.doctor",
    "evaluate": "measure.evaluation.evaluate",
    "inspect": "diagnostics.inspect",
    "judge": "diagnostics.judge.judge",
    "llama_cpp": "runners.llama_cpp.llama_cpp",
    "load": "model",
    "load_tokenizer": "text.load_tokenizer",
    "perplexity": "measure.perplexity",
    "quants": "measure.quants.quants",
    "sweep": "measure.sweeps.sweep",
    "validate": "measure.evaluation.validate",
}
_KERNELS = ["Backend", "CpuBackend", "Quant", "QuantizedTensor", "TritonBackend", "triton_source"]


def __getattr__(name: str) -> Any:
    if name == "notebook":
        return importlib.import_module("workbench.notebook")
    if name not in _HOMES:
        raise AttributeError(f"module 'workbench' has no attribute {name!r}")
    return getattr(importlib.import_module(f"workbench.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def _in_kernels(name: str) -> Any:
    if name not in _KERNELS:
        raise AttributeError(f"module 'workbench.kernels' has no attribute {name!r}")
    return getattr(importlib.import_module("workbench.kernels.public"), name)


vars(kernels).update(__getattr__=_in_kernels, __dir__=lambda: _KERNELS, __doc__="The back ends and their operations.")
