"""Letting a kernel start before the one ahead of it has ended: CUDA's programmatic dependent launch, from sm_90 on.

A decoding step is some 200 kernels of a few microseconds each, so the gaps between them count. Every kernel calls
`await_inputs` before it writes anything, or reads what another kernel writes. Weights may be fetched before that.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq

COMPILED = tl.constexpr(not triton.knobs.runtime.interpret)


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
