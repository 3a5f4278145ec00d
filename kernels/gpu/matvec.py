"""Matrix times vector, for decoding: out[row] = sum over octets of scale * (levels . x) + bias * sum(x), in float32.

Every weight is read once, so the limit is memory. On a GPU a program takes one panel, and each of its threads one
octet at a step: loads are 16 bytes wide and side by side, and the threads meet only for the final sum.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from workbench.kernels.gpu.dequantize import UNIT, factor, levels, locate
from workbench.kernels.gpu.gate import gated
from workbench.kernels.gpu.launch import Tiles, ceil_div, launch, power_of_two, three
from workbench.kernels.gpu.planes import Planes
from workbench.kernels.reference import Activation


@triton.jit
def four_inputs(x: tl.tensor, first: tl.tensor, L: tl.constexpr, RAGGED: tl.constexpr) -> tl.tuple:
    """x[first], x[first + 1], x[first + 2] and x[first + 3], from one load."""
    column = first + tl.arange(0, 4)[None, :]
    values = tl.load(x + column, column < L.columns, 0.0) if RAGGED else tl.load(x + column)
    evens, odds = tl.split(tl.reshape(values, (first.shape[0], 2, 2)))
    a, c = tl.split(evens)
    b, d = tl.split(odds)
    return a[:, None], b[:, None], c[:, None], d[:, None]


@triton.jit
def accumulate(
    total: tl.tensor, x: tl.tensor, rows: tl.tuple, octet: tl.tensor, L: tl.constexpr, RAGGED: tl.constexpr
) -> tl.tensor:
    """Adds each octet's share, in the levels' unit, to [octets, rows]. A RAGGED step may pass the end of the row."""
    stored = tl.minimum(octet, L.octets - 1) if RAGGED else octet
    weights = levels(rows, stored, L)
    scale = factor(rows, stored, L.scale, L.group_scales, L) if L.scale else 1.0
    bias = factor(rows, stored, L.bias, L.group_biases, L) if L.bias else None
    inputs = four_inputs(x, 8 * octet, L, RAGGED) + four_inputs(x, 8 * octet + 4, L, RAGGED)
    product, plain = weights[0] * inputs[0], inputs[0]
    for i in tl.static_range(1, 8):
        product += weights[i] * inputs[i]
        plain += inputs[i]
    total += product * scale
    if L.bias:
        total += plain * UNIT * bias
    return total


@triton.jit
def multiply(x: tl.tensor, matrix: tl.tensor, row: tl.tensor, L: tl.constexpr, OCTETS: tl.constexpr) -> tl.tensor:
    rows, octet = locate(matrix, row[None, :], L), tl.arange(0, OCTETS)[:, None]
    total = tl.zeros((OCTETS, row.shape[0]), tl.float32)
    STEPS: tl.constexpr = L.columns // (8 * OCTETS)
    for step in range(STEPS):
        total = accumulate(total, x, rows, step * OCTETS + octet, L, False)
    if L.columns % (8 * OCTETS):
        total = accumulate(total, x, rows, STEPS * OCTETS + octet, L, True)
    return tl.sum(total, 0) * (1 / UNIT if L.scale else 1)


@triton.jit
def store(out: tl.tensor, row: tl.tensor, y: tl.tensor, L: tl.constexpr) -> None:
    tl.store(out + tl.program_id(1).to(tl.int64) * L.rows + row, y, row < L.rows)


@triton.jit
def project(
    x: tl.tensor, matrix: tl.tensor, out: tl.tensor, first: tl.tensor,
    L: tl.constexpr, ROWS: tl.constexpr, OCTETS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Does the rows from `first`, if this matrix has them. Returns `first` as the next matrix counts it."""
    if (first >= 0) & (first < L.rows):
        row = first + tl.arange(0, ROWS)
        store(out, row, multiply(x, matrix, row, L, OCTETS), L)
    return first - (L.rows + ROWS - 1) // ROWS * ROWS


@triton.jit
def matvec_kernel(
    x: tl.tensor, a: tl.tensor, b: tl.tensor, c: tl.tensor, out_a: tl.tensor, out_b: tl.tensor, out_c: tl.tensor,
    A: tl.constexpr, B: tl.constexpr, C: tl.constexpr,
    ACTIVATION: tl.constexpr, ROWS: tl.constexpr, OCTETS: tl.constexpr,
) -> None:  # fmt: skip
    """The first axis of the grid runs through the rows of each output in turn; the second through the tokens."""
    first = tl.program_id(0) * ROWS
    x += tl.program_id(1) * A.columns
    if ACTIVATION is not None:
        row = first + tl.arange(0, ROWS)
        store(out_a, row, gated(multiply(x, a, row, A, OCTETS), multiply(x, b, row, B, OCTETS), ACTIVATION), A)
    else:
        first = project(x, a, out_a, first, A, ROWS, OCTETS)
        if B is not None:
            first = project(x, b, out_b, first, B, ROWS, OCTETS)
        if C is not None:
            project(x, c, out_c, first, C, ROWS, OCTETS)


def matvec(x: Tensor, matrices: Sequence[Planes], activation: Activation | None, tiles: Tiles) -> list[Tensor]:
    """x @ matrix.T for up to three matrices in one launch; or, with an activation, only act(x @ a.T) * (x @ b.T)."""
    data, layouts = zip(*matrices, strict=True)
    outs = [x.new_empty(len(x), layout.rows) for layout in layouts[: 1 if activation else None]]
    programs = sum(ceil_div(out.shape[1], tiles.matvec_rows) for out in outs)
    # Few rows need more warps each to keep the memory busy, but a warp should have about two steps to take.
    warps = min(power_of_two(ceil_div(tiles.matvec_warps, programs)), power_of_two(1 + layouts[0].octets // 128), 8)
    launch(
        matvec_kernel, (programs, len(x)), x, *three(data), *three(outs), *three(layouts),
        ACTIVATION=activation, ROWS=tiles.matvec_rows, OCTETS=32 * warps, num_warps=warps,
        maxnreg=64,  # so that 32 warps fit on a processor: their loads hide each other's latency
    )  # fmt: skip
    return outs
