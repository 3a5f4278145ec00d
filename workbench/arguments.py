"""Checks the arguments of a public function against its annotations, so that a wrong one fails at once, by name."""

import functools
import inspect
import math
import numbers
import os
import reprlib
import types
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypeVar, cast

from workbench.errors import WorkbenchError, explaining_a_full_card, unknown
from workbench.progress import working

F = TypeVar("F", bound=Callable[..., Any])
UNIONS, LISTS = (typing.Union, types.UnionType), (Iterable, Sequence, list, tuple)
NAMES = {
    bool: "True or False", int: "a whole number", float: "a number", str: "a string", type(None): "None",
    os.PathLike: "a path", Mapping: "a mapping", Callable: "a function",
}  # fmt: skip


@dataclass(frozen=True)
class Within:
    """The finite numbers from `least` to `most`."""

    least: float
    most: float = math.inf

    def __str__(self) -> str:
        return f"{self.least:g} or more" if self.most == math.inf else f"from {self.least:g} to {self.most:g}"


Count = Annotated[int, Within(0)]
Positive = Annotated[int, Within(1)]
Threads = Annotated[int, Within(1, 1024)]
PathLike = str | os.PathLike[str]


class BadArgument(WorkbenchError, TypeError):
    pass


def as_path(given: PathLike) -> Path:
    """With ~ expanded. It need not exist, but it must be a name that the system can look up."""
    try:
        path = Path(os.path.expanduser(given))  # noqa: PTH111 (Path.expanduser raises on an unknown user)
        with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            path.stat()
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise WorkbenchError(f"{reprlib.repr(os.fspath(given))} cannot be a path: {cause}.") from None
    return path


def describe(hint: Any) -> str:
    origin, parts = typing.get_origin(hint) or hint, typing.get_args(hint)
    if origin is Annotated:
        return f"{describe(parts[0])}, {parts[1]}"
    if origin in UNIONS:
        return " or ".join(describe(part) for part in parts if part is not type(None))
    if origin in LISTS:
        return f"a list (each item {describe(parts[0])})" if parts[1:] in ((), (...,)) else "a pair"
    return NAMES.get(origin) or f"a {origin.__name__}"


def conform(value: Any, hint: Any) -> Any:
    """The value as the plain Python type that `hint` names. Raises ValueError if it is nothing of the kind."""
    origin, parts = typing.get_origin(hint) or hint, typing.get_args(hint)
    if origin is Any:
        return value
    if origin in UNIONS:
        if value is None and type(None) in parts:
            return None
        for part in parts:
            with suppress(ValueError):
                return conform(value, part)
    elif origin is Annotated:
        if parts[1].least <= (number := conform(value, parts[0])) <= parts[1].most and number != math.inf:
            return number
    elif origin is bool:
        if value is None or (isinstance(value, int) and value in (0, 1)):
            return bool(value)
    elif origin in (int, float):
        if isinstance(value, numbers.Integral if origin is int else numbers.Real) and not isinstance(value, bool):
            with suppress(OverflowError):
                return origin(value)
    elif origin in LISTS:
        if isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping):
            items = list(value)
            hints = parts[:1] * len(items) if parts[1:] in ((), (...,)) else parts
            items = [conform(unwrapped(item), each) for item, each in zip(items, hints, strict=True)]
            return tuple(items) if origin is tuple else items
    elif isinstance(value, origin):
        return value
    raise ValueError


def unwrapped(value: Any) -> Any:
    """NumPy's and PyTorch's numbers and arrays as Python's, and an iterator as a list that can be read twice."""
    return value.tolist() if hasattr(type(value), "tolist") else list(value) if isinstance(value, Iterator) else value


def checked(name: str, value: Any, hint: Any) -> Any:
    try:
        return conform(unwrapped(value), hint)
    except ValueError:
        shown = " ".join(reprlib.repr(value).split())
        raise BadArgument(f"{name} must be {describe(hint)}, not {shown} ({type(value).__name__}).") from None


def public(function: F) -> F:
    """For a function, a method or a dataclass."""
    if isinstance(function, type):
        function.__init__ = public(function.__init__)  # type: ignore[misc]
        return function
    signature = inspect.signature(function)
    hints = functools.cache(lambda: typing.get_type_hints(function, include_extras=True))  # once all names exist
    kinds = {name: parameter.kind for name, parameter in signature.parameters.items()}

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if inspect.Parameter.VAR_KEYWORD not in kinds.values():
            for name in kwargs.keys() - kinds.keys():
                raise BadArgument(*unknown("argument", name, [each for each in kinds if each in hints()]).args)
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError as error:
            raise BadArgument(f"{function.__name__}: {error}.") from None
        for name, value in bound.arguments.items():
            if kinds[name] == inspect.Parameter.VAR_POSITIONAL:
                bound.arguments[name] = tuple(checked(f"Each of {name}", item, hints()[name]) for item in value)
            elif kinds[name] != inspect.Parameter.VAR_KEYWORD and name in hints():
                bound.arguments[name] = checked(name, value, hints()[name])
        with explaining_a_full_card(), working(function.__name__):
            return function(*bound.args, **bound.kwargs)

    return cast(F, call)
