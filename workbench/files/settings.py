"""Typed reads of a file's keys, each recorded as read or assumed."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

import numpy as np

from workbench.errors import Unsupported, WorkbenchError
from workbench.files.families import Family

T = TypeVar("T")
REQUIRED: Any = object()


@dataclass(frozen=True)
class Setting:
    name: str
    value: Any
    origin: Literal["read", "assumed", "repaired", "ignored"]
    note: str = ""


@dataclass
class Settings:
    metadata: dict[str, Any]
    prefix: str
    family: Family | None = None  # its assumed keys come before any default that a reader gives
    log: list[Setting] = field(default_factory=list)

    @property
    def as_in_family(self) -> str:
        return f"as in every {self.family.title}" if self.family else ""

    def __contains__(self, key: str) -> bool:
        return self.prefix + key in self.metadata

    def first_present(self, *keys: str) -> str:
        return next((key for key in keys if key in self), keys[0])

    def assume(self, name: str, value: T, note: str) -> T:
        self.log.append(Setting(name, value, "assumed", note))
        return value

    def repair(self, name: str, value: T, note: str) -> T:
        self.log.append(Setting(name, value, "repaired", note))
        return value

    def unsupported(self, key: str, limit: str) -> Unsupported:
        return Unsupported(
            f"The setting {self.prefix}{key} is {self.metadata.get(self.prefix + key)!r:.60}, but {limit}."
        )

    def impossible(self, key: str, need: str) -> WorkbenchError:
        value = self.metadata.get(self.prefix + key)
        return WorkbenchError(f"The setting {self.prefix}{key} is {value!r:.60}, but {need}. Convert the model again.")

    def get(self, key: str, kinds: tuple[type, ...], need: str, default: Any = REQUIRED, note: str = "") -> Any:
        name = self.prefix + key
        if name not in self.metadata:
            if self.family and key in self.family.assumed_keys:
                return self.assume(name, self.family.assumed_keys[key], self.as_in_family)
            if default is REQUIRED:
                raise WorkbenchError(f"The required key {name} is missing. Convert the model again.")
            return self.assume(name, default, note or "not in the file")
        value = self.metadata[name]
        if isinstance(value, np.ndarray) and np.ndarray not in kinds and len(np.unique(value)) == 1:
            value = value[0].item()  # one value for each layer, all the same
        if isinstance(value, np.ndarray) and np.ndarray not in kinds and value.size and str not in kinds:
            raise self.unsupported(key, "the workbench runs only models with one value for all layers")
        if type(value) not in kinds:
            raise self.impossible(key, f"it must be {need}")
        self.log.append(
            Setting(name, f"{len(value):,} items" if isinstance(value, list | np.ndarray) else value, "read")
        )
        return value

    def size(self, key: str, default: Any = REQUIRED, note: str = "", *, least: int = 1, most: int = 1 << 27) -> int:
        value = self.get(key, (int,), "one integer for all layers", default, note)
        if key in self and not least <= value <= most:
            raise self.impossible(key, f"it must lie between {least} and {most:,}")
        return value

    def array(self, key: str) -> list[Any]:
        return self.get(key, (np.ndarray,), "an array of numbers").tolist()

    def sizes(self, key: str, layers: int, used: Iterable[int], *, most: int = 1 << 27) -> list[int]:
        """Returns a size for each layer, from one for all or from an array. Those that are not `used` may be 0."""
        if not isinstance(given := self.metadata.get(self.prefix + key), np.ndarray) or len(np.unique(given)) == 1:
            return [self.size(key, most=most)] * layers
        values = self.array(key)
        if len(values) != layers or not all(type(value) is int and 0 <= value <= most for value in values):
            raise self.impossible(key, f"it must have a size for each of the {layers} layers")
        if not all(values[layer] for layer in used):
            raise self.unsupported(key, "the workbench cannot run a layer without that part")
        return values

    def _is_on(self, key: str) -> bool:
        return bool(self.family and self.family.reads(key) and (key in self or self.family.assumed_keys.get(key) != 0))

    def optional_size(self, key: str) -> int:
        """Returns a size that only some families have, or 0."""
        return self.size(key, least=0) if self._is_on(key) else 0

    def optional_number(self, key: str) -> float:
        """Returns a number that only some families have, or 0."""
        return self.number(key, zero=True) if self._is_on(key) else 0.0

    def number(self, key: str, default: Any = REQUIRED, note: str = "", *, zero: bool = False) -> float:
        value = float(self.get(key, (float, int), "a number", default, note))
        if not (math.isfinite(value) and (value > 0 or (zero and value == 0))):
            raise self.impossible(key, "it must be positive and finite")
        return value

    def flag(self, key: str, default: bool, note: str = "") -> bool:
        return bool(self.get(key, (bool, int), "true or false", default, note))

    def text(self, key: str, default: Any = REQUIRED, note: str = "") -> str:
        return self.get(key, (str,), "a string", default, note)
