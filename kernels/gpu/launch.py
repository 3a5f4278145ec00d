"""Starting a kernel: from sm_90 on, before the one ahead of it has ended, by CUDA's programmatic dependent launch.

A decoding step is some 200 kernels of a few microseconds each, so the gaps between them count. Every kernel calls
`await_inputs` before it writes anything, or reads what another kernel writes. Weights may be fetched before that.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq

COMPILED = tl.constexpr(not triton.knobs.runtime.interpret)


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
    """Whether kernels may start early here."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0)


def launch(kernel: Any, grid: tuple[int, ...], first: Tensor, /, *arguments: Any, **constants: Any) -> None:
    with torch.cuda.device_of(first):  # Triton launches on the current device, wherever the tensors are
        kernel[grid](first, *arguments, enable_fp_fusion=True, launch_pdl=overlaps(first.device), **constants)


@triton.jit
def await_inputs() -> None:
    if COMPILED and cuda_capability_geq(9):
        gdc_launch_dependents()
        gdc_wait()


@triton.jit
def prefetch(start: tl.tensor, size: tl.tensor) -> None:
    """Has one thread ask for these bytes to be brought to the L2 cache, and goes on. Both are multiples of 16."""
    if COMPILED and cuda_capability_geq(9):
        tl.inline_asm_elementwise(
            "{ .reg .pred first; .reg .u32 thread; mov.u32 thread, %tid.x; setp.eq.u32 first, thread, 0;"
            "@first cp.async.bulk.prefetch.L2.global [$1], $2; }",
            "=r,l,r", [start, size], tl.int32, is_pure=False, pack=1,
        )  # fmt: skip
