"""A card that runs out of memory says nothing about the model or the engine, so it is an error and no finding."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from workbench.errors import WorkbenchError

FULL = "The GPU ran out of memory. Free some, or use the CPU: pass --backend cpu, or set WORKBENCH_BACKEND=cpu."
_inside = ContextVar("inside", default=False)


def is_full(error: BaseException) -> bool:
    """PyTorch's allocator has a class for it. CUDA itself, Triton and cuBLAS have only their words."""
    torch = sys.modules.get("torch")  # some commands never import it
    said = any(words in str(error) for words in (": out of memory", "CUBLAS_STATUS_ALLOC_FAILED"))
    return torch is not None and (isinstance(error, torch.OutOfMemoryError) or said)


@contextmanager
def explaining_a_full_card() -> Iterator[None]:
    """Only the outermost call explains. Further in, a search would take the error for a fault that does not apply."""
    outermost, token = not _inside.get(), _inside.set(True)
    try:
        yield
    except RuntimeError as error:
        if outermost and is_full(error):
            raise WorkbenchError(FULL) from error
        raise
    finally:
        _inside.reset(token)
