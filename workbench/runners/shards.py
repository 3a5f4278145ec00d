"""A checkpoint's safetensors as deferred weights, with FP8 and MXFP4 undone as they are read."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from workbench.errors import Unsupported, WorkbenchError, explained
from workbench.kernels.quantized import stamp
from workbench.runners.deferred import Deferred, Reader, new_recall

TYPES = {
    "F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "BOOL": torch.bool,
    "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "F8_E8M0": torch.float8_e8m0fnu, "U8": torch.uint8,
    "I8": torch.int8, "I16": torch.int16, "I32": torch.int32, "I64": torch.int64,
}  # fmt: skip
QUANTIZATIONS = ("fp8", "mxfp4")  # as a config's quant_method
FP4 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)
LEAST_MAPPED = 32 << 20  # bytes. A mapping keeps its file open, and a layer can have hundreds of small experts.
LONGEST_HEADER = 100_000_000  # bytes, as the format has it


class Stored(NamedTuple):
    path: Path
    opened: tuple[int, int, int]
    kind: torch.dtype
    shape: list[int]
    offset: int

    def read(self) -> Tensor:
        """Mapped pages leave memory with the tensor."""
        size = math.prod(self.shape) * self.kind.itemsize
        with explained(f"read {self.path}"):
            if stamp(self.path.stat()) != self.opened:
                raise WorkbenchError(f"{self.path} was written to while it was in use. Open it again.")
            if size < LEAST_MAPPED:
                data = np.fromfile(self.path, np.uint8, size, offset=self.offset)
            else:
                data = np.memmap(self.path, np.uint8, "c", self.offset, size)
        return torch.from_numpy(data).view(self.kind).view(self.shape) if size else torch.empty(self.shape)


def read_shard(path: Path) -> Iterator[tuple[str, Stored]]:
    """The file has the length of its header, that header in JSON, and then the tensors' bytes."""
    broken = WorkbenchError(f"{path} is cut off, or no file of safetensors. Download it again.")
    with explained(f"read {path}"), path.open("rb") as stream:
        status, length = path.stat(), int.from_bytes(stream.read(8), "little")
        try:
            header = json.loads(stream.read(min(length, LONGEST_HEADER)))
        except ValueError:
            raise broken from None
    header.pop("__metadata__", None)
    for name, entry in header.items():
        start, end = (8 + length + offset for offset in entry["data_offsets"])
        if entry["dtype"] not in TYPES:
            raise Unsupported(f"{name} in {path} has the type {entry['dtype']}, which the workbench cannot read.")
        if end > status.st_size:
            raise broken
        yield name, Stored(path, stamp(status), TYPES[entry["dtype"]], entry["shape"], start)


def from_fp8(weight: Stored, scales: Stored, block: Sequence[int] | None) -> Tensor:
    """There is a scale for each block of rows and columns, or else one for each row or each matrix."""
    factors = scales.read().float()
    if block and factors.ndim == len(weight.shape):
        rows, columns = weight.shape[-2:]
        factors = factors.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)[..., :rows, :columns]
    return weight.read().float().mul_(factors.view(*factors.shape, *[1] * (len(weight.shape) - factors.ndim)))


def from_mxfp4(blocks: Stored, scales: Stored) -> Tensor:
    """[experts, outputs, groups, 16] bytes to [experts, inputs, outputs], in bfloat16, which holds them exactly.

    A byte has two neighbours, the first in its low nibble. A group's scale is a power of two, with a bias of 127.
    """
    experts, outputs, groups, _ = blocks.shape
    weights, levels = torch.empty(experts, 32 * groups, outputs, dtype=torch.bfloat16), torch.tensor(FP4)
    for expert, (packed, powers) in enumerate(zip(blocks.read(), scales.read(), strict=True)):
        nibbles = torch.stack([packed & 15, packed >> 4], -1).flatten(-2)
        weights[expert] = (levels[nibbles.long()] * 2.0 ** (powers[..., None].float() - 127)).flatten(1).T
    return weights


def deferred_weights(paths: Iterable[Path], quantization: Mapping[str, Any]) -> dict[str, Tensor]:
    """Returns a state dict, in which only vectors and integers have been read."""
    tensors, recall = {name: stored for path in paths for name, stored in read_shard(path)}, new_recall()
    weights = dict[str, Tensor]()

    def defer(name: str, shape: Sequence[int], read: Reader) -> None:
        weights[name] = Deferred(torch.empty(*shape, device="meta"), read, recall)

    for name, stored in tensors.items():
        if quantization and name.endswith(("_scale_inv", "activation_scale", "_scales")):
            continue
        if quantization and name.endswith("_blocks"):
            matrix, (experts, outputs, groups, _) = name.removesuffix("_blocks"), stored.shape
            read = partial(from_mxfp4, stored, tensors[f"{matrix}_scales"])
            defer(matrix, (experts, 32 * groups, outputs), partial(recall, read))
        elif stored.kind.is_floating_point and stored.kind.itemsize == 1:
            if not ((scales := tensors.get(f"{name}_scale_inv")) and scales.kind.is_floating_point):
                raise Unsupported(f"{name} is in FP8, with no floats in {name}_scale_inv. Give the 16-bit checkpoint.")
            read = partial(from_fp8, stored, scales, quantization.get("weight_block_size"))
            defer(name, stored.shape, partial(recall, read))
        elif stored.kind.is_floating_point and len(stored.shape) > 1:
            defer(name, stored.shape, stored.read)
        else:
            weights[name] = stored.read()
    return weights
