"""An importance matrix, as llama-imatrix writes it: for each column of each matrix, how large its inputs are."""

import io
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from workbench.errors import WorkbenchError, explained
from workbench.files.container import GGUFFile, open_gguf

SUMS = ".in_sum2"  # ends the name of a matrix's sums of squares, in a GGUF
BLOCK = 32  # the weights that share a scale in most types
# Under this spread, the importance is that of a sink token's massive activations, and says nothing of other tokens.
LEAST_SPREAD = 0.05
MAKE_ONE = "llama-imatrix makes one."


class Imatrix(NamedTuple):
    path: Path  # absolute
    columns: dict[str, np.ndarray]  # by tensor, with a mean of 1. The first expert stands for a stack.

    def spread(self, tensor: str) -> float | None:
        """Returns the share of the importance that lies outside each block's most important column, if it tells."""
        if (columns := self.columns.get(tensor)) is None or len(columns) % BLOCK:
            return None
        spread = float(1 - columns.reshape(-1, BLOCK).max(1).sum() / columns.sum())
        return spread if spread >= LEAST_SPREAD else None


def older_format(data: bytes) -> Iterator[tuple[str, np.ndarray]]:
    """A count of entries. Each is a name after its length, a count of calls, and float32 values after their count."""
    stream = io.BytesIO(data)

    def number() -> int:
        return struct.unpack("<I", stream.read(4))[0]

    for _ in range(number()):
        name, _, count = stream.read(number()).decode(), number(), number()
        yield name, np.frombuffer(stream.read(4 * count), "<f4", count)


def sums_in(path: Path) -> dict[str, np.ndarray]:
    with explained(f"read {path}"), path.open("rb") as stream:
        data = None if stream.peek(4).startswith(b"GGUF") else stream.read()
    if data is None:
        tensors = open_gguf(path).tensors
        return {name.removesuffix(SUMS): t.values().ravel() for name, t in tensors.items() if name.endswith(SUMS)}
    try:
        return dict(older_format(data))
    except (struct.error, ValueError):
        raise WorkbenchError(f"{path} is no importance matrix, or it is cut off. {MAKE_ONE}") from None


def read_imatrix(path: Path, reference: GGUFFile) -> Imatrix:
    if not (sums := sums_in(path)):
        raise WorkbenchError(f"{path} is no importance matrix. {MAKE_ONE}")
    other, columns = f"{path} was made from another model than {reference.name}", {}
    for name, values in sums.items():
        if (tensor := reference.tensors.get(name)) is None:
            raise WorkbenchError(f"{other}, which has no {name}.")
        if len(values) != (size := tensor.columns * (tensor.shape[0] if tensor.shape[2:] else 1)):
            raise WorkbenchError(f"{other}: it has {len(values):,} columns for {name}, not {size:,}.")
        if not (np.isfinite(values) & (values >= 0)).all():
            raise WorkbenchError(f"{path} is damaged: its values for {name} are not all finite and positive.")
        first = values[: tensor.columns].astype(float)
        columns[name] = first / first.mean() if first.any() else np.ones_like(first)  # an expert that was never chosen
    return Imatrix(path.absolute(), columns)
