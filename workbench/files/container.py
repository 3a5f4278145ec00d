"""An open GGUF: its keys, and its tensors as views of the mapped file or of the parts of a split."""

import hashlib
import itertools
import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from workbench.errors import WorkbenchError, explained
from workbench.files.header import AGAIN, OpaqueTensor, parse_header
from workbench.files.source import Source, resolve
from workbench.kernels.quantized import MappedFile, QuantizedTensor, row_bytes

if TYPE_CHECKING:
    from workbench.files.quirks import Adaptation

SPLIT_NAME = re.compile(r"(?P<stem>.*)-\d{5}-of-\d{5}(?P<suffix>\.gguf)", re.IGNORECASE | re.DOTALL)
HASHED_AT_ONCE = 16 << 20  # bytes


@dataclass(frozen=True, repr=False)
class GGUFFile:
    paths: tuple[Path, ...]
    mappings: tuple[MappedFile, ...]
    version: int
    metadata: dict[str, Any]
    encoded: dict[str, memoryview]
    tensors: dict[str, QuantizedTensor]
    opaque: dict[str, OpaqueTensor]  # the rest of the tensors
    original: "GGUFFile | None" = None  # the file as it is stored, if this is the view that `adapted` gives
    adaptations: "tuple[Adaptation, ...]" = ()

    @property
    def name(self) -> str:
        return self.paths[0].name

    @property
    def architecture(self) -> str:
        architecture = self.metadata.get("general.architecture")
        return architecture if isinstance(architecture, str) else ""

    @property
    def size(self) -> int:
        return sum(map(len, self.mappings))

    def check_unchanged(self) -> None:
        for mapping in self.mappings:
            mapping.check_unchanged()

    def sha256(self) -> str:
        """Of the file that was opened, whatever is at its path now; or of a split's parts one after another."""
        digest = hashlib.sha256()
        for mapping in self.mappings:
            for start in range(0, len(mapping), HASHED_AT_ONCE):
                digest.update(os.pread(mapping.descriptor, HASHED_AT_ONCE, start))
        self.check_unchanged()
        return digest.hexdigest()

    def overlaps(self) -> list[tuple[str, str]]:
        stored = (self.original or self).tensors
        placed = sorted((id(t.mapping), t.offset, t.data.size, name) for name, t in stored.items() if t.data.size)
        return [
            (first, second)
            for (part, start, size, first), (next_part, next_start, _, second) in itertools.pairwise(placed)
            if part == next_part and start + size > next_start
        ]


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Puts the file's path before the message of an error about its contents."""
    try:
        yield
    except WorkbenchError as error:
        raise type(error)(f"{path}: {error}") from None


def open_part(path: Path) -> GGUFFile:
    with explained(f"read {path}"), path.open("rb") as stream, naming(path):
        if path.stat().st_size == 0:
            raise WorkbenchError(f"The file is empty (0 bytes). {AGAIN}")
        mapping = MappedFile.of(stream)
        header = parse_header(mapping)
        end = max((header.data_start + info.offset + info.size for info in header.tensors.values()), default=0)
        if end > len(mapping):
            raise WorkbenchError(
                f"The file is cut off: it is {end - len(mapping):,} bytes short of the {end:,} that its tensors need. "
                "Resume or repeat the download."
            )
    tensors, opaque = {}, {}
    for name, info in header.tensors.items():
        if isinstance(info, OpaqueTensor):
            opaque[name] = info
            continue
        offset = header.data_start + info.offset
        data = np.frombuffer(mapping, np.uint8, info.size, offset)
        rows = data.reshape(math.prod(info.shape[:-1]), row_bytes(info.quant, info.shape[-1]))
        tensors[name] = QuantizedTensor(info.quant, info.shape, rows, mapping, offset)
    return GGUFFile((path,), (mapping,), header.version, header.metadata, header.encoded, tensors, opaque)


def join_parts(path: Path, count: int) -> GGUFFile:
    name = SPLIT_NAME.fullmatch(path.name)
    if name is None:
        raise WorkbenchError(
            f"{path}: This is one of {count} parts of a split model, and its name does not lead to the others. "
            f"Name the parts NAME-00001-of-{count:05}.gguf and so on."
        )
    parts, tensors = [], dict[str, QuantizedTensor]()
    for index in range(count):
        sibling = path.with_name(f"{name['stem']}-{index + 1:05}-of-{count:05}{name['suffix']}")
        if not sibling.exists():
            raise WorkbenchError(f"Part {index + 1} of {count} of this split model is missing. Download {sibling}.")
        part = open_part(sibling)
        if not np.array_equal(part.metadata.get("split.no", index), index):
            raise WorkbenchError(f"{sibling}: Its split.no says that it is another part of the split. {AGAIN}")
        if repeated := tensors.keys() & part.tensors.keys():
            raise WorkbenchError(f"{sibling}: {min(repeated)!r} is a duplicate of a tensor in an earlier part. {AGAIN}")
        parts.append(part)
        tensors |= part.tensors
    opaque = {name: tensor for part in parts for name, tensor in part.opaque.items()}
    expected = parts[0].metadata.get("split.tensors.count", held := len(tensors) + len(opaque))
    if not np.array_equal(expected, held):
        raise WorkbenchError(f"{path}: The parts of the split hold {held} tensors, not {expected}. {AGAIN}")
    paths, mappings = tuple(part.paths[0] for part in parts), tuple(part.mappings[0] for part in parts)
    return replace(parts[0], paths=paths, mappings=mappings, tensors=tensors, opaque=opaque)


def open_gguf(source: Source) -> GGUFFile:
    path = resolve(source)
    file = open_part(path)
    count = file.metadata.get("split.count")
    return join_parts(path, count) if isinstance(count, int) and count > 1 else file
