"""Choosing a back end."""

import importlib.util
import os
import warnings

import torch

from workbench.errors import WorkbenchError, unknown
from workbench.kernels.reference import Backend

Device = str | int | torch.device
BACKENDS = ("reference", "cpu", "triton")
NOT_BUILT = "The C kernels are not built. Install a C compiler, then install gguf-workbench again."


def why_unavailable(name: str) -> str | None:
    if name == "cpu" and importlib.util.find_spec("workbench.kernels.cpu._native") is None:
        return NOT_BUILT
    if name == "triton" and importlib.util.find_spec("triton") is None:
        return "The triton package is not installed; it exists for Linux only."
    if name == "triton" and not torch.cuda.is_available() and os.environ.get("TRITON_INTERPRET") != "1":
        return "Triton needs a CUDA GPU, or TRITON_INTERPRET=1 to run slowly without one."
    return None


def usable_backends() -> list[str]:
    """Those worth timing here, fastest first: Triton's interpreter is not."""
    return [
        name for name in BACKENDS[::-1] if not why_unavailable(name) and (name != "triton" or torch.cuda.is_available())
    ]


def choose_device(name: str, device: Device | None) -> torch.device:
    try:
        chosen = torch.device(device or ("cuda" if name == "triton" and torch.cuda.is_available() else "cpu"))
        torch.empty(1, device=chosen)
    except (RuntimeError, AssertionError, ImportError, ValueError) as error:
        raise WorkbenchError(f"The device {str(device)!r} cannot be used: {str(error).splitlines()[0]}") from None
    needed = {"cpu": "cpu", "triton": "cuda" if torch.cuda.is_available() else "cpu"}.get(name, chosen.type)
    if chosen.type != needed:
        raise WorkbenchError(f"The {name} back end cannot run on the device {chosen}. Leave the device out.")
    return chosen


def backend_class(name: str) -> type[Backend]:
    if name not in BACKENDS:
        raise unknown("back end", name, ("auto", *BACKENDS))
    if reason := why_unavailable(name):
        raise WorkbenchError(f"The {name} back end is not available. {reason}")
    kind = Backend
    if name == "cpu":
        from workbench.kernels.cpu.backend import CpuBackend as kind
    elif name == "triton":
        from workbench.kernels.gpu.backend import TritonBackend as kind
    return kind


def make_backend(name: str = "auto", device: Device | None = None, threads: int | None = None) -> Backend:
    if name == "auto":
        kind = str(device).partition(":")[0] if device else None
        fitting = {None: BACKENDS, "cpu": ("cpu",), "cuda": ("triton",)}.get(kind, ())
        name = next((usable for usable in usable_backends() if usable in fitting), "reference")
        if name == "reference" and "cpu" in fitting:
            warnings.warn(f"Using the slow reference back end. {NOT_BUILT}", stacklevel=1)
    return backend_class(name)(choose_device(name, device), threads)
