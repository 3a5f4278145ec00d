"""Starting a kernel."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor


def ceil_div(count: int, step: int) -> int:
    return -(-count // step)


def power_of_two(count: int) -> int:
    """The least one that is `count` or more."""
    return 1 << (count - 1).bit_length()


def three(items: Sequence[Any]) -> list[Any]:
    """For a kernel that takes up to three matrices. Triton compiles the absent ones away."""
    return [*items, *[None] * (3 - len(items))]


@cache
def overlaps(device: torch.device) -> bool:
    """Whether kernels may start early here, as overlap.py describes."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0)


def launch(kernel: Any, grid: tuple[int, ...], first: Tensor, /, *arguments: Any, **constants: Any) -> None:
    with torch.cuda.device_of(first):  # Triton launches on the current device, wherever the tensors are
        kernel[grid](first, *arguments, enable_fp_fusion=True, launch_pdl=overlaps(first.device), **constants)
