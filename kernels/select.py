"""Choosing a back end, and showing its kernels."""

import importlib.util
import os
import pkgutil
import warnings
from collections.abc import Iterable
from pathlib import Path

import torch

from workbench.arguments import public
from workbench.errors import WorkbenchError, unknown
from workbench.kernels.gpu.card import check_card, free_bytes
from workbench.kernels.gpu.planes import packed_bytes
from workbench.kernels.quantized import QuantizedTensor
from workbench.kernels.reference import Backend

Device = str | int | torch.device
# Either of the faster ones may be absent, so each is imported on first use.
BACKENDS = {"reference": "reference:Backend", "cpu": "cpu.backend:CpuBackend", "triton": "gpu.backend:TritonBackend"}
VARIABLE = "WORKBENCH_BACKEND"
NOT_BUILT = "The C kernels are not built. Install a C compiler, then install gguf-workbench again."


def why_unavailable(name: str) -> str | None:
    if name == "cpu" and importlib.util.find_spec("workbench.kernels.cpu._native") is None:
        return NOT_BUILT
    if name == "triton" and importlib.util.find_spec("triton") is None:
        return "The triton package is not installed; it exists for Linux only."
    if name == "triton" and not torch.cuda.is_available() and os.environ.get("TRITON_INTERPRET") != "1":
        return "Triton needs a CUDA GPU, or TRITON_INTERPRET=1 to run slowly without one."
    return None


def meaning_of(name: str) -> str:
    """The name, or for "auto" what the environment makes of it."""
    chosen = (os.environ.get(VARIABLE) or name) if name == "auto" else name
    if chosen not in ("auto", *BACKENDS):
        raise unknown("back end" if chosen == name else f"back end in {VARIABLE},", chosen, ("auto", *BACKENDS))
    return chosen


def kind_of(device: Device | None) -> str | None:
    """A number is a card's."""
    return None if device is None else "cuda" if isinstance(device, int) else str(device).partition(":")[0]


def offers_card(device: Device | None = None) -> bool:
    """Whether there is a card to consider. Triton's interpreter would run far slower on it than the CPU's kernels."""
    return kind_of(device) in (None, "cuda") and torch.cuda.is_available() and os.environ.get("TRITON_INTERPRET") != "1"


def usable_backends() -> list[str]:
    """Those that need no card, fastest first. Only a self-test on a file shows whether a card is usable."""
    return [name for name in ("cpu", "reference") if not why_unavailable(name)]


def choose_device(name: str, device: Device | None) -> torch.device:
    usual = "cuda" if name == "triton" and torch.cuda.is_available() else "cpu"
    try:
        chosen = torch.device(f"cuda:{device}" if isinstance(device, int) else device or usual)
        if name == "triton" and chosen.type == "cuda":
            check_card(chosen)
        torch.empty(1, device=chosen)
    except (RuntimeError, AssertionError, ImportError, ValueError) as error:
        shown = str(usual if device is None else device)
        raise WorkbenchError(f"The device {shown!r} cannot be used: {str(error).splitlines()[0]}") from None
    if name != "reference" and chosen.type != usual:
        raise WorkbenchError(f"The {name} back end cannot run on the device {chosen}. Leave the device out.")
    return chosen


def check_room_on_card(device: torch.device, tensors: Iterable[QuantizedTensor], copies: int) -> None:
    if (size := sum(map(packed_bytes, tensors))) * copies > (free := free_bytes(device)):
        raise WorkbenchError(
            f"The card has {free / 1e9:.3g} GB of memory free, and the model needs {size * copies / 1e9:.3g} GB: "
            f"{size / 1e9:.3g} GB, and room for the copies that faults make. The back end triton, asked for by name, "
            "needs no such room."
        )


def backend_class(name: str) -> type[Backend]:
    if name not in BACKENDS:
        raise unknown("back end", name, ("auto", *BACKENDS))
    if reason := why_unavailable(name):
        raise WorkbenchError(f"The {name} back end is not available. {reason}")
    return pkgutil.resolve_name(f"workbench.kernels.{BACKENDS[name]}")


def make_backend(name: str = "auto", device: Device | None = None, threads: int | None = None) -> Backend:
    """Untested, so "auto" takes a card here only if `device` names one. engine/placement.py tests it on a file."""
    if name == "auto":
        fitting = {None: "cpu", "cpu": "cpu", "cuda": "triton"}.get(kind_of(device), "reference")
        name = "reference" if why_unavailable(fitting) else fitting
        if (fitting, name) == ("cpu", "reference"):
            warnings.warn(f"Using the slow reference back end. {NOT_BUILT}", stacklevel=1)
    return backend_class(name)(choose_device(name, device), threads)


def dequantized(tensor: QuantizedTensor) -> torch.Tensor:
    """Returns `tensor.values()`, several times faster where the C kernels are built."""
    return backend_class(usable_backends()[0])().floats(tensor)


@public
def triton_source(kernel: str) -> str:
    """Returns the file that holds a Triton kernel and its launcher, such as "norm" or "matvec". It needs no Triton."""
    files = {path.stem: path for path in sorted(Path(__file__).with_name("gpu").glob("*.py"))}
    sources = {name: text for name, path in files.items() if "@triton.jit" in (text := path.read_text("utf-8"))}
    if kernel not in sources:
        raise unknown("kernel", kernel, sources)
    return sources[kernel]


def __getattr__(name: str) -> type[Backend]:
    """For `wb.kernels.CpuBackend` and `wb.kernels.TritonBackend`."""
    for backend, home in BACKENDS.items():
        if home.endswith(f":{name}"):
            return backend_class(backend)
    raise AttributeError(name)
