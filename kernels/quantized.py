"""A tensor as a GGUF stores it: rows of quantized blocks, in a file that is mapped into memory."""

from __future__ import annotations

import math
import mmap
import os
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import BinaryIO, Self

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Quant

from workbench.errors import WorkbenchError

MOST_RESIDENT = 256 << 20  # bytes of one file


def stamp(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns


class MappedFile(mmap.mmap):
    """It holds on to the file that was opened, even if another is moved to its path."""

    path: Path
    descriptor: int
    opened: tuple[int, int, int]
    resident = 0  # the bytes that were decoded since its pages were last let go

    @classmethod
    def of(cls, stream: BinaryIO) -> Self:
        mapping = cls(stream.fileno(), 0, access=mmap.ACCESS_READ)
        mapping.path, mapping.descriptor = Path(stream.name).absolute(), os.dup(stream.fileno())
        mapping.opened = stamp(os.fstat(mapping.descriptor))
        weakref.finalize(mapping, os.close, mapping.descriptor)
        return mapping

    def check_unchanged(self) -> None:
        """To be called before a read, since one past the end of a shortened file kills the process with SIGBUS."""
        if stamp(status := os.fstat(self.descriptor)) != self.opened:
            how = "cut short" if status.st_size < len(self) else "written to"
            raise WorkbenchError(f"{self.path} was {how} while it was in use. Open it again.")

    def passed_over(self, size: int) -> None:
        """Mapped pages count as this process's memory, so a pass over a large file lets go of them now and then."""
        self.resident += size
        if self.resident > MOST_RESIDENT:
            self.madvise(mmap.MADV_DONTNEED)
            self.resident = 0

    @property
    def still_at_path(self) -> bool:
        return self.path.exists() and stamp(self.path.stat()) == self.opened


FLOATS = frozenset({Quant.F32, Quant.F16, Quant.BF16})
DECODABLE = FLOATS | frozenset(gguf.quants._type_traits) | {Quant.Q1_0}
CODEBOOKS = frozenset(q for q in Quant if q.name[:3] in ("IQ1", "IQ2", "IQ3"))  # these round several weights together
SLICE_WEIGHTS = 1 << 21  # 8 MB as float32


def row_bytes(quant: Quant, columns: int) -> int:
    weights, size = gguf.GGML_QUANT_SIZES[quant]
    return columns // weights * size


@cache
def grid_ranks(quant: Quant) -> np.ndarray:
    """A codebook type's [points, weights in a point], each as its rank among the grid's values."""
    kind = getattr(gguf.quants, quant.name)
    kind.init_grid()
    points = kind.grid[0, 0]
    return np.searchsorted(np.unique(points), points).astype(np.uint8)


def dequantize(data: np.ndarray, quant: Quant) -> np.ndarray:
    if quant != Quant.Q1_0:  # which the gguf package names, and cannot decode
        return gguf.dequantize(data, quant)
    blocks = data.reshape(-1, 18)  # a float16 scale, then 128 signs from the lowest bit up
    signs = 2 * np.unpackbits(blocks[:, 2:], axis=1, bitorder="little").astype(np.float32) - 1
    return blocks[:, :2].view(np.float16) * signs


@dataclass(frozen=True, eq=False, repr=False)
class QuantizedTensor:
    """Bytes, and how to read them. `shape` is in PyTorch's order; blocks run along its last axis."""

    quant: Quant
    shape: tuple[int, ...]
    data: np.ndarray  # uint8 [rows, bytes in a row]
    mapping: MappedFile | None = None  # the mapped file that `data` is a view of,
    offset: int = 0  # and where in it

    @classmethod
    def of(cls, values: np.ndarray, quant: Quant = Quant.F32) -> QuantizedTensor:
        rows = np.ascontiguousarray(values, np.float32).reshape(-1, values.shape[-1])
        return cls(quant, values.shape, gguf.quantize(rows, quant).view(np.uint8))

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def columns(self) -> int:
        return self.shape[-1]

    @property
    def block_weights(self) -> int:
        return gguf.GGML_QUANT_SIZES[self.quant][0]

    def read(self) -> np.ndarray:
        """`data`, unless its file has changed since it was opened."""
        if self.mapping is not None:
            self.mapping.check_unchanged()
        return self.data

    def values(self) -> np.ndarray:
        """The weights as float32. Change a copy: an F32 tensor in memory gives its own bytes."""
        with np.errstate(all="ignore"):  # a damaged file decodes to NaN
            values = np.require(dequantize(self.read(), self.quant), np.float32, ["W", "C"]).reshape(self.shape)
        if self.mapping is not None:
            self.mapping.passed_over(self.data.size)
        return values

    def take(self, rows: np.ndarray) -> QuantizedTensor:
        """A copy of these rows, still quantized."""
        return QuantizedTensor(self.quant, (len(rows), self.columns), self.read()[rows])

    def view(self, start: int, stop: int) -> QuantizedTensor:
        data = self.read()[start:stop]
        return QuantizedTensor(
            self.quant, (len(data), self.columns), data, self.mapping, self.offset + start * data.shape[1]
        )

    def band(self, start: int, stop: int) -> QuantizedTensor:
        """Returns a view of these rows of the matrix, or of each matrix in a stack."""
        if len(self.shape) < 3:
            return self.view(start, stop)
        data = self.read().reshape(-1, self.shape[-2], self.data.shape[1])[:, start:stop]
        shape = (*self.shape[:-2], stop - start, self.columns)
        return Bands(self.quant, shape, data, self.mapping, self.offset + start * data.shape[2])

    def slices(self, rows: int | None = None) -> Iterator[QuantizedTensor]:
        """Views of a few rows each, for work that should never hold the whole tensor as floats."""
        rows = rows or max(1, SLICE_WEIGHTS // max(1, self.columns))
        return (self.view(start, start + rows) for start in range(0, self.rows, rows))

    @cached_property
    def matrices(self) -> list[QuantizedTensor]:
        """The matrices in a stack of experts."""
        return list(self.slices(self.shape[-2]))

    @cached_property
    def stacked(self) -> QuantizedTensor:
        """A stack's matrices as one, each below the last."""
        return self.view(0, self.rows)

    @cached_property
    def transposed(self) -> QuantizedTensor:
        """A copy with each matrix transposed. Blocks no longer run along its rows, so it is in float32."""
        return QuantizedTensor.of(self.values().swapaxes(-1, -2))

    def release(self) -> None:
        """Let the mapped pages leave this process's memory. They come back if they are read again."""
        if self.mapping is not None and self.data.size:
            start = self.offset - self.offset % mmap.PAGESIZE
            self.mapping.madvise(mmap.MADV_DONTNEED, start, self.offset + self.data.nbytes - start)

    def __repr__(self) -> str:
        return f"QuantizedTensor({self.quant.name}, {list(self.shape)})"


class Bands(QuantizedTensor):
    """A stack whose matrices lie apart, as fused experts' halves do. `data` is [matrices, rows, bytes in a row]."""

    def read(self) -> np.ndarray:
        return super().read().reshape(self.rows, -1)

    def view(self, start: int, stop: int) -> QuantizedTensor:
        """Returns a view if the rows lie in one matrix, and otherwise a copy."""
        first, last = start // self.shape[-2], (stop - 1) // self.shape[-2]
        spanned, skipped = super().read()[first : last + 1], first * self.shape[-2]
        data = spanned.reshape(-1, self.data.shape[2])
        mapping, offset = self.mapping if first == last else None, self.offset + first * self.data.strides[0]
        matrices = QuantizedTensor(self.quant, (len(data), self.columns), data, mapping, offset)
        return matrices.view(start - skipped, stop - skipped)
