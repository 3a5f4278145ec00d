"""The base of every result: frozen, and able to show itself with the verdict first."""

from __future__ import annotations

import dataclasses
import enum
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


class Outcome(enum.StrEnum):
    PASS = "Pass"
    PARTIAL = "Partial"  # the checks that ran hold, and the answer does not hang on the others
    FAIL = "Fail"
    UNDECIDED = "Undecided"
    DEMO = "Demo"  # a method was shown on a fault made on purpose, which says nothing about the file


@dataclasses.dataclass(frozen=True)
class Skipped:
    """A check that could not be made. It is neither a pass nor a finding."""

    check: str  # in a few words, for the headline
    reason: str  # and what would let it run
    essential: bool = False  # the answer hangs on it, so without it there is no pass


@dataclasses.dataclass(frozen=True)
class Advice:
    """What a diagnosis or a report opens with when a verdict has found something."""

    headline: str
    cause: str
    remedy: str = ""
    command: Sequence[str] = ()  # its words, with the model called by its file's name
    certain: bool = True  # or only a suspicion, which may have nothing to do with what other checks found
    culprit: str = ""  # the fault, tensor, layer or stage, as nearly as it is known
    named: bool = False  # the culprit is the cause itself, so no other tool need look
    either: bool = False  # it may not be the engine's doing: the other model, or the text, may be of other weights
    faults: Sequence[str] = ()

    @property
    def title(self) -> str:
        return f"{self.headline}: {self.culprit}" if self.culprit else self.headline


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
        return not self._found and any(skipped.essential for skipped in self.unchecked)

    @property
    def ok(self) -> bool:
        return not (self._found or self.undecided)

    def __bool__(self) -> bool:
        """So that an `assert` which forgets `.ok` can still fail."""
        return self.ok

    @property
    def outcome(self) -> Outcome:
        if self.ok:
            return Outcome.PARTIAL if self.unchecked else Outcome.PASS
        return Outcome.UNDECIDED if self.undecided else Outcome.FAIL

    @property
    def summary(self) -> str:
        if not self.unchecked:
            return self._headline
        checks = "; ".join(dict.fromkeys(skipped.check for skipped in self.unchecked))
        if self.undecided:
            return f"Undecided. Not checked: {checks}. As for the rest: {self._headline}"
        return f"{self._headline}. Not checked: {checks}"

    def _advice(self) -> Advice | None:
        return None

    def to_dict(self) -> dict[str, Any]:
        opening = {"summary": self.summary, "ok": self.ok, "undecided": self.undecided, "outcome": self.outcome.value}
        return opening | super().to_dict()

    def _document(self) -> Sequence[Part]:
        reasons = [f"Not checked: {skipped.check}. {skipped.reason}" for skipped in self.unchecked]
        scope = {"Checked": "; ".join(self.checked), "Back end": self.backend}
        return [*reasons, *self._parts(), " ".join(f"{label}: {text}." for label, text in scope.items() if text)]


@result
class Conclusion(Verdict):
    """The record of any verdict, in plain values. A notebook's kernel sends its `to_dict` to the report."""

    MEDIA_TYPE: ClassVar[str] = "application/vnd.gguf-workbench.verdict+json"
    tool: str  # or the notebook
    verdict: str
    advice: Advice | None = None
    failed: Mapping[str, str] = dataclasses.field(default_factory=dict)  # each pass mark missed, and what was found
    on: str = dataclasses.field(default="", kw_only=True)  # the evidence

    @property
    def _found(self) -> bool:
        return bool(self.advice or self.failed)

    @property
    def _headline(self) -> str:
        return self.verdict

    @property
    def summary(self) -> str:
        return self.verdict  # which names what was not checked

    @property
    def said(self) -> str:
        """For a place where its outcome is shown too."""
        return self.verdict.removeprefix("Undecided. ")

    def _advice(self) -> Advice | None:
        return self.advice

    def _rows(self) -> Sequence[Row]:
        return [{"needed": mark, "found": found} for mark, found in self.failed.items()]
