"""The base of every result: frozen, and able to show itself with the verdict first."""

from __future__ import annotations

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, dataclass_transform

import numpy as np

from workbench.display import document
from workbench.display.document import Part, Row, Table

if TYPE_CHECKING:
    import pandas as pd

T = TypeVar("T")


@dataclass_transform(frozen_default=True)
def result(cls: type[T]) -> type[T]:
    """Makes a subclass of Result a frozen dataclass that keeps its own repr."""
    return dataclasses.dataclass(frozen=True, repr=False)(cls)


def plain(value: Any) -> Any:
    """The value in JSON's types. NaN and the infinities, which JSON lacks, become None."""
    if isinstance(value, Result):
        return value.to_dict()
    if dataclasses.is_dataclass(value):
        return _public_fields(value)
    if isinstance(value, np.ndarray | np.generic):
        return plain(value.tolist())
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or isinstance(value, int | str) else str(value)


def _public_fields(value: Any) -> dict[str, Any]:
    return {f.name: plain(getattr(value, f.name)) for f in dataclasses.fields(value) if not f.name.startswith("_")}


class Result(ABC):
    _derived: tuple[str, ...] = ()  # the properties that `to_dict` gives beside the fields

    @property
    @abstractmethod
    def summary(self) -> str:
        """The verdict, in a line."""

    @abstractmethod
    def _rows(self) -> Sequence[Row]: ...

    def _parts(self) -> Sequence[Part]:
        return [Table("Details", self._rows())]

    @property
    def table(self) -> pd.DataFrame:
        import pandas as pd

        return pd.DataFrame(list(self._rows()))

    def to_dict(self) -> dict[str, Any]:
        return {name: plain(getattr(self, name)) for name in ("summary", *self._derived)} | _public_fields(self)

    def to_markdown(self) -> str:
        return document.to_markdown(self.summary, self._parts())

    def __repr__(self) -> str:
        return document.to_text(self.summary, self._parts())

    def _repr_html_(self) -> str:
        return document.to_html(self.summary, self._parts())
