"""Typed reads of a file's keys, each recorded as read or assumed."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

import numpy as np

from workbench.errors import Unsupported, WorkbenchError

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
    log: list[Setting] = field(default_factory=list)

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

    def ignore(self, name: str, note: str) -> None:
        self.log.append(Setting(name, f"{self.metadata[name]!r:.60}", "ignored", note))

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

    def number(self, key: str, default: Any = REQUIRED, note: str = "", *, zero: bool = False) -> float:
        value = float(self.get(key, (float, int), "a number", default, note))
        if not (math.isfinite(value) and (value > 0 or (zero and value == 0))):
            raise self.impossible(key, "it must be positive and finite")
        return value

    def flag(self, key: str, default: bool, note: str = "") -> bool:
        return bool(self.get(key, (bool, int), "true or false", default, note))

    def text(self, key: str, default: Any = REQUIRED, note: str = "") -> str:
        return self.get(key, (str,), "a string", default, note)
