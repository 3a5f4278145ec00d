"""Changing a GGUF's keys and tensors in memory, and writing the result."""

import struct
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGUFValueType as Value

from workbench.files.container import GGUFFile
from workbench.files.header import SCALARS
from workbench.kernels.quantized import QuantizedTensor
from workbench.output import atomic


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


NATURAL_TYPES = {bool: Value.BOOL, int: Value.UINT32, float: Value.FLOAT32}


def encode_string(text: str) -> bytes:
    data = text.encode("utf-8", "surrogateescape")
    return struct.pack("<Q", len(data)) + data


def encode_value(value: Any) -> bytes | memoryview:
    """A key's type and value. A memoryview is one that is encoded already."""
    if isinstance(value, memoryview):
        return value
    if isinstance(value, str):
        return struct.pack("<I", Value.STRING) + encode_string(value)
    if isinstance(value, list):
        return struct.pack("<IIQ", Value.ARRAY, Value.STRING, len(value)) + b"".join(map(encode_string, value))
    if isinstance(value, np.ndarray):
        item = next(kind for kind, layout in SCALARS.items() if value.dtype == layout)
        return struct.pack("<IIQ", Value.ARRAY, item, len(value)) + value.tobytes()
    kind = NATURAL_TYPES[type(value)]
    return struct.pack("<I", kind) + struct.pack(SCALARS[kind], value)


def write_gguf(
    path: Path, metadata: Mapping[str, Any], tensors: Mapping[str, QuantizedTensor], alignment: int = 32
) -> None:
    header, offset = bytearray(b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(metadata))), 0
    for key, value in metadata.items():
        header += encode_string(key) + encode_value(value)
    for name, tensor in tensors.items():
        sizes = tensor.shape[::-1]
        header += encode_string(name) + struct.pack(f"<I{len(sizes)}QIQ", len(sizes), *sizes, tensor.quant, offset)
        offset += tensor.data.size + -tensor.data.size % alignment
    with atomic(path) as out:
        out.write(header + bytes(-len(header) % alignment))
        for tensor in tensors.values():
            for part in tensor.slices():
                out.write(np.ascontiguousarray(part.data).data)
                part.release()
            out.write(bytes(-tensor.data.size % alignment))
