"""The GGUF header: keys and tensor descriptions, parsed from bytes that are not trusted.

Little-endian: "GGUF", u32 version, u64 tensor count, u64 key count, the keys (string, u32 type, value), the tensors
(string, u32 rank, u64 sizes with the contiguous one first, u32 type, u64 offset), padding, data.
"""

import math
import mmap
import re
import struct
from dataclasses import dataclass
from typing import Any

import gguf
import numpy as np
from gguf import GGUFValueType as Value

from workbench.errors import WorkbenchError
from workbench.kernels.quantized import Quant, row_bytes

MOST_KEYS = 1 << 16
MOST_TENSORS = 1 << 17
MOST_ITEMS = 1 << 23  # in one array
LONGEST_NAME = 1 << 12  # bytes, of a key or a tensor
LONGEST_STRING = 1 << 26
MOST_NESTING = 4
MOST_DIMENSIONS = 4

SCALARS = {
    Value.UINT8: "<B", Value.INT8: "<b", Value.UINT16: "<H", Value.INT16: "<h", Value.UINT32: "<I", Value.INT32: "<i",
    Value.UINT64: "<Q", Value.INT64: "<q", Value.FLOAT32: "<f", Value.FLOAT64: "<d", Value.BOOL: "<?",
}  # fmt: skip
REMOVED_TYPES = {
    4: "Q4_2", 5: "Q4_3", 31: "Q4_0_4_4", 32: "Q4_0_4_8", 33: "Q4_0_8_8",
    36: "IQ4_NL_4_4", 37: "IQ4_NL_4_8", 38: "IQ4_NL_8_8",
}  # fmt: skip
NEWER_TYPES = {42: "Q2_0", 43: "F8_E4M3"}  # in llama.cpp, and not yet in the gguf package
HIGHEST_TYPE = 1023  # forks of llama.cpp number theirs up to about 400
AGAIN = "Download or convert it again."
NOT_GGUF = {
    rb"version https://git-lfs": "a Git LFS pointer, not the model. Run `git lfs pull`, or download the file itself.",
    rb"(\.\./)*\.git/annex/|/annex/objects/": "a git-annex pointer, not the model. Run `git annex get`.",
    rb"(\xef\xbb\xbf)?\s*<(?i:!doctype|html|head|\?xml|!--)": (
        "a web page (HTML), not the model. On the Hub, download from the /resolve/ link, not the /blob/ one."
    ),
    rb"lmgg|fmgg|tjgg|algg": "in an old GGML format that came before GGUF. Download or convert a GGUF of the model.",
    rb".{4}\0\0\0\0\{": "a safetensors checkpoint. Convert it with llama.cpp's convert_hf_to_gguf.py.",
    rb"PK\x03\x04": "a zip archive or a PyTorch checkpoint. Unpack or convert it first.",
    rb"\x1f\x8b|\x28\xb5\x2f\xfd|\xfd7zXZ": "a compressed archive. Unpack it first.",
    rb"\s*\{\s*\"": "JSON text, perhaps a server's error reply or a manifest. Download the model file itself.",
    rb"\0{16}": "zeros at the start, where the magic should be: a download that never finished. Download it again.",
}


@dataclass(frozen=True)
class OpaqueTensor:
    """Of a type whose block size is unknown, so that it can be listed and not read."""

    kind: str
    shape: tuple[int, ...]
    offset: int
    size = 1  # the least that it can be, in bytes


@dataclass(frozen=True)
class TensorInfo:
    quant: Quant
    shape: tuple[int, ...]  # in PyTorch's order
    offset: int  # from the start of the data

    @property
    def size(self) -> int:
        return math.prod(self.shape[:-1]) * row_bytes(self.quant, self.shape[-1])


@dataclass(frozen=True)
class Header:
    version: int
    metadata: dict[str, Any]  # arrays of numbers are NumPy arrays; bytes that are not UTF-8 are surrogate escapes
    encoded: dict[str, memoryview]  # each value as stored, type first, so that a writer can copy it
    tensors: dict[str, TensorInfo | OpaqueTensor]
    data_start: int


class CutOff(WorkbenchError):
    """The bytes end before the header does."""


def corrupt(cause: str) -> WorkbenchError:
    return WorkbenchError(f"The header is corrupt: {cause}. {AGAIN}")


class Cursor:
    def __init__(self, data: bytes | mmap.mmap) -> None:
        self.data, self.at, self.place = data, 0, "the header"

    def need(self, size: int) -> None:
        if self.at + size > len(self.data):
            raise CutOff(f"The file is cut off: it ends after {len(self.data):,} bytes, in {self.place}. {AGAIN}")

    def take(self, size: int) -> bytes:
        self.need(size)
        self.at += size
        return self.data[self.at - size : self.at]

    def number(self, layout: str) -> Any:
        return struct.unpack(layout, self.take(struct.calcsize(layout)))[0]

    def count(self, what: str, limit: int, layout: str = "<Q") -> int:
        if (count := self.number(layout)) > limit:
            raise corrupt(f"the {what} in {self.place} is {count}, which exceeds the limit of {limit:,}")
        return count

    def string(self, limit: int = LONGEST_STRING) -> str:
        return self.take(self.count("string length", limit)).decode("utf-8", "surrogateescape")

    def strings(self, count: int) -> list[str]:
        """`string`, inlined: a vocabulary is nearly all of a header."""
        self.need(8 * count)
        data, at, end, length_at, strings = self.data, self.at, len(self.data), struct.Struct("<Q").unpack_from, []
        for _ in range(count):
            length = length_at(data, at)[0] if at + 8 <= end else 0
            if length > LONGEST_STRING or at + 8 + length > end:
                self.at = at
                self.string()  # raises the fitting error
            at += 8 + length
            strings.append(data[at - length : at].decode("utf-8", "surrogateescape"))
        self.at = at
        return strings

    def kind(self) -> Value:
        if (kind := self.number("<I")) > max(Value):
            raise corrupt(f"{self.place} has the unknown value type {kind}")
        return Value(kind)

    def value(self, kind: Value, depth: int = 0) -> Any:
        if kind == Value.STRING:
            return self.string()
        if kind != Value.ARRAY:
            return self.number(SCALARS[kind])
        if depth == MOST_NESTING:
            raise corrupt(f"the nesting of arrays in {self.place} exceeds the limit of {MOST_NESTING}")
        item = self.kind()
        count = self.count("array length", MOST_KEYS if item == Value.ARRAY else MOST_ITEMS)
        if item == Value.STRING:
            return self.strings(count)
        if item == Value.ARRAY:
            return [self.value(item, depth + 1) for _ in range(count)]
        return np.frombuffer(self.take(count * struct.calcsize(SCALARS[item])), SCALARS[item])


def describe_stranger(start: bytes) -> str:
    """Completes the sentence "It is ..." for a file that begins with these bytes."""
    for pattern, description in NOT_GGUF.items():
        if re.match(pattern, start, re.DOTALL):
            return description
    return f"of an unknown kind: its magic is {start[:4]!r}, not b'GGUF'. Check the path and the download."


def read_version(cursor: Cursor) -> int:
    if not b"GGUF".startswith(cursor.data[:4]):
        raise WorkbenchError(f"This is not a GGUF file. It is {describe_stranger(cursor.data[:256])}")
    cursor.take(4)
    version = cursor.number("<I")
    if version == 0:
        raise corrupt("there is no GGUF version 0")
    if version == 1:
        raise WorkbenchError("GGUF version 1, of August 2023, is obsolete. Convert the model again, to version 3.")
    if version & 0xFFFF == 0:
        raise WorkbenchError(
            "The header is byte-swapped: this is a big-endian GGUF. Make it little-endian with gguf-convert-endian."
        )
    if version > 3:
        raise WorkbenchError(f"GGUF version {version} is newer than 3, the last that this release reads. Upgrade.")
    return version


def read_tensor(cursor: Cursor, alignment: int) -> TensorInfo | OpaqueTensor:
    rank = cursor.count("dimension count", MOST_DIMENSIONS, "<I")
    shape = tuple(cursor.count("length of a dimension", 1 << 40) for _ in range(rank))[::-1] or (1,)
    kind, offset = cursor.number("<I"), cursor.number("<Q")
    if kind in REMOVED_TYPES:
        raise WorkbenchError(
            f"The type of {cursor.place} is {REMOVED_TYPES[kind]} ({kind}), which was removed from GGUF. "
            "Use a file in another quantization, such as Q4_0."
        )
    if kind > HIGHEST_TYPE:
        raise corrupt(f"the type of {cursor.place} is {kind}, which is unknown")
    if kind not in gguf.GGML_QUANT_SIZES:
        return OpaqueTensor(NEWER_TYPES.get(kind, f"type {kind}"), shape, offset)
    quant, block = Quant(kind), gguf.GGML_QUANT_SIZES[kind][0]
    if shape[-1] % block:
        raise corrupt(f"the shape of {cursor.place} has rows of {shape[-1]}, but a {quant.name} block holds {block}")
    if math.prod(size or 1 for size in shape) > 1 << 48:
        raise corrupt(f"the shape of {cursor.place}, {list(shape)}, is too large")
    if offset % alignment:
        raise corrupt(f"the offset of {cursor.place}, {offset}, is not a multiple of the alignment, {alignment}")
    return TensorInfo(quant, shape, offset)


def alignment_of(metadata: dict[str, Any]) -> int:
    alignment = metadata.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
    if type(alignment) is not int or not 0 < alignment <= 1 << 30 or alignment & (alignment - 1):
        raise corrupt(f"general.alignment is {alignment!r:.40}, and must be a power of two")
    return alignment


def parse_header(data: bytes | mmap.mmap) -> Header:
    cursor = Cursor(data)
    version = read_version(cursor)
    tensor_count, key_count = cursor.count("tensor count", MOST_TENSORS), cursor.count("key count", MOST_KEYS)

    def new_name(kind: str, seen: dict[str, Any]) -> str:
        cursor.place = f"the name of {kind} number {len(seen) + 1}"
        name = cursor.string(LONGEST_NAME)
        if name in seen:
            raise corrupt(f"the {kind} {name!r} is a duplicate: it appears twice")
        cursor.place = f"{kind} {name!r}"
        return name

    metadata: dict[str, Any] = {}
    encoded: dict[str, memoryview] = {}
    for _ in range(key_count):
        key, start = new_name("key", metadata), cursor.at
        metadata[key] = cursor.value(cursor.kind())
        encoded[key] = memoryview(data)[start : cursor.at]
    alignment = alignment_of(metadata)
    tensors: dict[str, TensorInfo | OpaqueTensor] = {}
    for _ in range(tensor_count):
        name = new_name("tensor", tensors)
        tensors[name] = read_tensor(cursor, alignment)
    return Header(version, metadata, encoded, tensors, cursor.at + -cursor.at % alignment)
