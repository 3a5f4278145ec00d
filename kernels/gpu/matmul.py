"""Matrix times matrix, for prefill: out = x @ matrix.T, a tile of weights being dequantized once for many tokens.

The tensor cores take bfloat16, which has the range of float32: Gemma 3 needs that. Its rounding is finer than that of
the 8-bit activations in llama.cpp. Unquantized weights and a precise twin take three TF32 products, which together are
about as accurate as float32.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from workbench.kernels.gpu.dequantize import dequantize, locate
from workbench.kernels.gpu.gate import gated
from workbench.kernels.gpu.launch import COMPILED, await_inputs, ceil_div, launch, three
from workbench.kernels.gpu.planes import Planes
from workbench.kernels.gpu.tiles import Tiles
from workbench.kernels.reference import BATCH, Activation


@triton.jit
def multiply(inputs: tl.tensor, matrix: tl.tensor, row: tl.tensor, L: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    """[rows, tokens], for `inputs` that point to each token's row.

    The weights are the left operand, because that is the one that an H100 can take from registers.
    """
    rows = locate(matrix, row, L)
    total = tl.zeros((row.shape[0], inputs.shape[1]), tl.float32)
    for first in range(0, L.columns, COLUMNS):
        column, octet = first + tl.arange(0, COLUMNS)[:, None], first // 8 + tl.arange(0, COLUMNS // 8)[None, :]
        if L.columns % COLUMNS:
            x, octet = tl.load(inputs + column, column < L.columns, 0.0), tl.minimum(octet, L.octets - 1)
        else:
            x = tl.load(inputs + column)
        total = tl.dot(dequantize(rows, octet, L).to(x.dtype), x, total, input_precision="tf32x3")
    return total


@triton.jit
def store(out: tl.tensor, token: tl.tensor, tokens: tl.tensor, row: tl.tensor, y: tl.tensor, L: tl.constexpr) -> None:
    tl.store(out + token * L.rows + row, y, (token < tokens) & (row < L.rows))


@triton.jit
def project(
    inputs: tl.tensor, matrix: tl.tensor, out: tl.tensor, token: tl.tensor, tokens: tl.tensor, first: tl.tensor,
    L: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Does the rows from `first`, if this matrix has them. Returns `first` as the next matrix counts it."""
    if (first >= 0) & (first < L.rows):
        row = first + tl.arange(0, ROWS)[:, None]
        store(out, token, tokens, row, multiply(inputs, matrix, row, L, COLUMNS), L)
    return first - (L.rows + ROWS - 1) // ROWS * ROWS


@triton.jit(do_not_specialize=["tokens"])
def matmul_kernel(
    x: tl.tensor, a: tl.tensor, b: tl.tensor, c: tl.tensor, out_a: tl.tensor, out_b: tl.tensor, out_c: tl.tensor,
    tokens: tl.tensor, A: tl.constexpr, B: tl.constexpr, C: tl.constexpr,
    ACTIVATION: tl.constexpr, TOKENS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Tokens are the grid's first axis, so that programs with the same weights run together and share them in L2."""
    await_inputs()
    token, first = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[None, :], tl.program_id(1) * ROWS
    inputs = x + tl.minimum(token, tokens - 1) * A.columns
    if ACTIVATION is not None:
        row = first + tl.arange(0, ROWS)[:, None]
        gate = multiply(inputs, a, row, A, COLUMNS)
        store(out_a, token, tokens, row, gated(gate, multiply(inputs, b, row, B, COLUMNS), ACTIVATION), A)
    else:
        first = project(inputs, a, out_a, token, tokens, first, A, ROWS, COLUMNS)
        if B is not None:
            first = project(inputs, b, out_b, token, tokens, first, B, ROWS, COLUMNS)
        if C is not None:
            project(inputs, c, out_c, token, tokens, first, C, ROWS, COLUMNS)


def matmul(
    x: Tensor, matrices: Sequence[Planes], activation: Activation | None, precise: bool, tiles: Tiles
) -> list[Tensor]:
    """As `matvec`, for many tokens."""
    data, layouts, _ = zip(*matrices, strict=True)
    outs = [x.new_empty(len(x), layout.rows) for layout in layouts[: 1 if activation else None]]
    tokens, rows, columns = tiles.matmul_tokens, tiles.matmul_rows, tiles.matmul_columns
    warps, stages = tiles.matmul_warps, tiles.matmul_stages
    if precise or not all(layout.scale for layout in layouts):
        # Floats are wider, and each is split in two for the three products, so the registers have room for less.
        tokens, rows, columns, warps, stages = 32, 64 if COMPILED else rows, 64 if COMPILED else columns, 4, 2
    elif COMPILED:  # the interpreter cannot multiply bfloat16
        x = x.bfloat16()
        if len(x) <= BATCH:
            tokens, rows, columns, warps = BATCH, tiles.batch_rows, tiles.batch_columns, tiles.batch_warps
    grid = ceil_div(len(x), tokens), sum(ceil_div(out.shape[1], rows) for out in outs)
    launch(
        matmul_kernel, grid, x, *three(data), *three(outs), len(x), *three(layouts),
        ACTIVATION=activation, TOKENS=tokens, ROWS=rows, COLUMNS=columns, num_warps=warps,
        num_stages=stages, maxnreg=255,  # left to itself, ptxas spills in order to fit one more program on a processor
    )  # fmt: skip
    return outs
