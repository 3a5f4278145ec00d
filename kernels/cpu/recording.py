"""A decoding step as a list of calls on fixed buffers, as a CUDA graph is on a GPU.

In a small model, the Python between the kernels takes a third of a step. It does the same for every token, so it
runs once, and later steps repeat only the calls that it made.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

Calls = list[Callable[[], object]]
CALLS: ContextVar[Calls | None] = ContextVar("calls", default=None)  # of the step that this thread is recording


def call(function: Callable[..., object], *arguments: object) -> None:
    """For work that PyTorch does not see. It must leave its results in its arguments."""
    function(*arguments)
    if (calls := CALLS.get()) is not None:
        calls.append(partial(function, *arguments))


def is_view(out: Tensor, of: object) -> bool:
    return isinstance(of, Tensor) and out.untyped_storage().data_ptr() == of.untyped_storage().data_ptr()


class TorchCalls(TorchFunctionMode):
    """Adds PyTorch's operations to the list. A view needs no repeating, and nor does a question about a shape."""

    def __init__(self, calls: Calls) -> None:
        super().__init__()
        self.calls = calls

    def __torch_function__(self, func: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        again, first = partial(func, *args, **kwargs or {}), args[0] if args else None
        out = again()
        if out is None or out is first:  # in place
            self.calls.append(again)
        elif isinstance(out, Tensor) and not is_view(out, first):
            self.calls.append(lambda: out.copy_(again()))
        return out


def recorded(step: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """The first run records. The step must not branch on a tensor's values, nor take them out as Python numbers."""
    calls, outs = Calls(), list[Tensor]()

    def replay() -> Tensor:
        if outs:
            for each in calls:
                each()
        else:
            calls.clear()  # of a run that was interrupted
            token = CALLS.set(calls)
            try:
                with TorchCalls(calls):
                    outs.append(step())
            finally:
                CALLS.reset(token)
        return outs[0].clone()  # the next run overwrites it

    return replay
