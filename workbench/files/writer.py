"""Writing files so that an interrupt or a full disk leaves nothing half-written."""

import os
import struct
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from gguf import GGUFValueType as Value

from workbench.errors import explained
from workbench.files.header import SCALARS
from workbench.kernels.blocks import Blocks

NATURAL_TYPES = {bool: Value.BOOL, int: Value.UINT32, float: Value.FLOAT32}


@contextmanager
def atomic(path: Path) -> Iterator[BinaryIO]:
    """A stream whose contents appear at `path` once they are complete."""
    draft = path.parent / f".{uuid.uuid4().hex}.partial"
    with explained(f"write {path}"):
        try:
            with draft.open("xb") as stream:
                yield stream
                stream.flush()
                os.fsync(stream.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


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


def write_gguf(path: Path, metadata: Mapping[str, Any], tensors: Mapping[str, Blocks], alignment: int = 32) -> None:
    with atomic(path) as out:
        out.write(b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(metadata)))
        for key, value in metadata.items():
            out.write(encode_string(key) + encode_value(value))
        offset = 0
        for name, tensor in tensors.items():
            sizes = tensor.shape[::-1]
            out.write(encode_string(name) + struct.pack(f"<I{len(sizes)}QIQ", len(sizes), *sizes, tensor.quant, offset))
            offset += tensor.data.size + -tensor.data.size % alignment
        out.write(bytes(-out.tell() % alignment))
        for tensor in tensors.values():
            for part in tensor.slices():
                out.write(np.ascontiguousarray(part.data).data)
                part.release()
            out.write(bytes(-out.tell() % alignment))
