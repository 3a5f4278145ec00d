"""A decoding step as a list of calls on fixed buffers, as a CUDA graph is on a GPU.

In a small model, the Python between the kernels takes a third of a step. It does the same for every token, so it
runs once, and later steps repeat only the calls that it made. A stretch of kernels then runs without leaving C.
"""

from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from functools import partial
from itertools import groupby
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from workbench.kernels.cpu import _native

Calls = list[Any]  # each is a function with no arguments, or a call from _native
CALLS: ContextVar[Calls | None] = ContextVar("calls", default=None)  # of the step that this thread is recording


def call(work: Any) -> None:
    """For work that PyTorch does not see. It must leave its results in buffers that it holds."""
    if callable(work):
        work()
    else:
        _native.run(work)
    if (calls := CALLS.get()) is not None:
        calls.append(work)


def joined(calls: Calls) -> Iterator[Callable[[], object]]:
    for in_python, stretch in groupby(calls, callable):
        each = list(stretch)
        yield from each if in_python else [partial(_native.run, *each)]


def is_new(out: object, given: object) -> bool:
    """Whether it is a tensor, and no view of what was given."""
    if not isinstance(out, Tensor):
        return False
    return not (isinstance(given, Tensor) and out.untyped_storage().data_ptr() == given.untyped_storage().data_ptr())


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
        elif is_new(out, first):
            self.calls.append(lambda: out.copy_(again()))
        elif isinstance(out, tuple) and any(is_new(each, first) for each in out):  # as from topk
            self.calls.append(lambda: list(map(Tensor.copy_, out, again())))
        return out


def recorded(step: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """The first run records. The step must not branch on a tensor's values, nor take them out as Python numbers."""
    stretches, outs = list[Callable[[], object]](), list[Tensor]()

    def replay() -> Tensor:
        if outs:
            for each in stretches:
                each()
        else:
            token = CALLS.set(calls := Calls())
            try:
                with TorchCalls(calls):
                    out = step()
            finally:
                CALLS.reset(token)
            stretches[:], outs[:] = joined(calls), [out]
        return outs[0].clone()  # the next run overwrites it

    return replay
