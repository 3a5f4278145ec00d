"""Starting a kernel, and how much work each of its programs takes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Tiles(NamedTuple):
    """The defaults suit a GPU of about 128 processors, which wants thousands of small programs."""

    matvec_rows: int = 4
    matvec_warps: int = 4096  # rows are split among warps until a launch has about this many
    matmul_rows: int = 64
    matmul_columns: int = 64
    elements: int = 1024  # of a kernel that works element by element or row by row
    queries: int = 16
    keys: int = 32
    splits: int = 32  # programs that share one head's keys while decoding


# The interpreter runs programs one by one and pays for each operation, whatever its size.
INTERPRETER_TILES = Tiles(matvec_rows=1024, matmul_rows=1024, matmul_columns=256, elements=16384, queries=256, splits=1)


def ceil_div(count: int, step: int) -> int:
    return -(-count // step)


def power_of_two(count: int) -> int:
    """The least one that is `count` or more."""
    return 1 << (count - 1).bit_length()


def three(items: Sequence[Any]) -> list[Any]:
    """For a kernel that takes up to three matrices. Triton compiles the absent ones away."""
    return [*items, *[None] * (3 - len(items))]


def launch(kernel: Any, grid: tuple[int, ...], first: Tensor, /, *arguments: Any, **constants: Any) -> None:
    with torch.cuda.device_of(first):  # Triton launches on the current device, wherever the tensors are
        kernel[grid](first, *arguments, enable_fp_fusion=True, **constants)
