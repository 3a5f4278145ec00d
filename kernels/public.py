"""The names of `wb.kernels`. This folder can have no __init__.py, so `workbench` looks them up here."""

from pathlib import Path

from workbench.arguments import public
from workbench.errors import unknown
from workbench.kernels.quantized import Quant, QuantizedTensor
from workbench.kernels.reference import Backend
from workbench.kernels.select import backend_class

__all__ = ["Backend", "Quant", "QuantizedTensor", "triton_source"]
OPTIONAL = {"CpuBackend": "cpu", "TritonBackend": "triton"}  # either may be absent, so each is imported on first use


@public
def triton_source(kernel: str) -> str:
    """Returns the file that holds a Triton kernel and its launcher, such as "norm" or "matvec". It needs no Triton."""
    files = {path.stem: path for path in sorted(Path(__file__).with_name("gpu").glob("*.py"))}
    sources = {name: text for name, path in files.items() if "@triton.jit" in (text := path.read_text("utf-8"))}
    if kernel not in sources:
        raise unknown("kernel", kernel, sources)
    return sources[kernel]


def __getattr__(name: str) -> type[Backend]:
    if name not in OPTIONAL:
        raise AttributeError(name)
    return backend_class(OPTIONAL[name])
