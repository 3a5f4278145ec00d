"""A change to a file's keys and tensors, made to its view in memory."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from workbench.files.container import GGUFFile
from workbench.files.writer import encode_value
from workbench.kernels.quantized import QuantizedTensor


@dataclass(frozen=True, eq=False)
class Edit:
    """New values for keys and tensors. None removes one."""

    description: str
    keys: Mapping[str, Any] = field(default_factory=dict)
    tensors: Mapping[str, QuantizedTensor | None] = field(default_factory=dict)
    names: Mapping[str, str] = field(default_factory=dict)  # new ones, for keys and tensors that keep their values

    def apply(self, file: GGUFFile) -> GGUFFile:
        def changed(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
            renamed = {self.names.get(name, name): value for name, value in old.items()}
            return {name: value for name, value in {**renamed, **new}.items() if value is not None}

        encoded = {key: None if value is None else memoryview(encode_value(value)) for key, value in self.keys.items()}
        return replace(
            file,
            metadata=changed(file.metadata, self.keys),
            encoded=changed(file.encoded, encoded),
            tensors=changed(file.tensors, self.tensors),
        )


def set_key(key: str, value: Any) -> Edit:
    return Edit(f"Removed {key}." if value is None else f"Set {key} to {value}.", {key: value})
