"""The base of every result: frozen, and able to show itself with the verdict first."""

from __future__ import annotations

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar, dataclass_transform

import numpy as np

from workbench.display import document, markdown
from workbench.display.document import Part, Row, Table

if TYPE_CHECKING:
    import pandas as pd

T = TypeVar("T")


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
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
    _derived: ClassVar[tuple[str, ...]] = ()  # the properties that `to_dict` gives beside the fields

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

    def _document(self) -> Sequence[Part]:
        return self._parts()

    def to_markdown(self) -> str:
        return markdown.to_markdown(self.summary, self._document())

    def __repr__(self) -> str:
        return document.to_text(self.summary, self._document())

    def _repr_html_(self) -> str:
        return document.to_html(self.summary, self._document())


@dataclasses.dataclass(frozen=True)
class Skipped:
    """A check that could not be made. It is neither a pass nor a finding."""

    check: str  # in a few words, for the headline
    reason: str  # and what would let it run
    essential: bool = False  # the answer hangs on it, so without it there is no pass


@dataclasses.dataclass(frozen=True)
class Advice:
    """What a report opens with when a verdict has found something."""

    headline: str
    cause: str
    remedy: str = ""
    command: Sequence[str] = ()  # its words, with the model called by its file's name
    certain: bool = True  # or only a suspicion, which may have nothing to do with what other checks found


@result
class Verdict(Result):
    """A result that can fail. It says what was checked, and its headline names what was not."""

    checked: Sequence[str] = dataclasses.field(default=(), kw_only=True)
    unchecked: Sequence[Skipped] = dataclasses.field(default=(), kw_only=True)
    backend: str | None = dataclasses.field(default=None, kw_only=True)  # on which the workbench ran a model, if it did

    @property
    @abstractmethod
    def _found(self) -> bool:
        """Whether a check that ran found something wrong."""

    @property
    @abstractmethod
    def _headline(self) -> str:
        """What the checks that ran have shown."""

    @property
    def undecided(self) -> bool:
        return not self._found and any(gap.essential for gap in self.unchecked)

    @property
    def ok(self) -> bool:
        return not (self._found or self.undecided)

    def __bool__(self) -> bool:
        """So that an `assert` which forgets `.ok` can still fail."""
        return self.ok

    @property
    def summary(self) -> str:
        if not self.unchecked:
            return self._headline
        gaps = "; ".join(dict.fromkeys(gap.check for gap in self.unchecked))
        if self.undecided:
            return f"Undecided. Not checked: {gaps}. As for the rest: {self._headline}"
        return f"{self._headline}. Not checked: {gaps}"

    def _advice(self) -> Advice | None:
        return None

    def to_dict(self) -> dict[str, Any]:
        return {"summary": self.summary, "ok": self.ok, "undecided": self.undecided} | super().to_dict()

    def _document(self) -> Sequence[Part]:
        gaps = [f"Not checked: {gap.check}. {gap.reason}" for gap in self.unchecked]
        scope = {"Checked": "; ".join(self.checked), "Back end": self.backend}
        return [*gaps, *self._parts(), " ".join(f"{label}: {text}." for label, text in scope.items() if text)]
