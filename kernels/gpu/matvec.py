"""Matrix times vector, for decoding: out[row] = sum over octets of scale * (levels . x) + bias * sum(x), in float32.

Every weight is read once, so the limit is memory. On a GPU a program takes one panel, and each of its threads one
octet at a step: loads are 16 bytes wide and side by side, and the threads meet only for the final sum.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from workbench.kernels.gpu.dequantize import codes, factor, locate, raised
from workbench.kernels.gpu.gate import gated
from workbench.kernels.gpu.launch import await_inputs, ceil_div, launch, power_of_two, prefetch, three
from workbench.kernels.gpu.planes import Planes
from workbench.kernels.gpu.tiles import Tiles
from workbench.kernels.reference import Activation

# Codes stay tiny floats, and the inputs are raised instead, once for all the rows. Sums then count in this unit, which
# leaves room for inputs from 1e-12 to 1e12.
UNIT = tl.constexpr(2.0**-64)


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
def accumulate(total: tl.tensor, inputs: tl.tuple, rows: tl.tuple, octet: tl.tensor, L: tl.constexpr) -> tl.tensor:
    """Adds each octet's share to [octets, rows]."""
    weights, plain = codes(rows, octet, L), inputs[0]
    if L.scale:
        for i in tl.static_range(1, 8):
            plain += inputs[i]
        product = weights[0] * raised(inputs[0], 0, UNIT, L)
        if L.zero:
            product += plain * (-L.zero * UNIT)
        for i in tl.static_range(1, 8):
            product += weights[i] * raised(inputs[i], i, UNIT, L)
        total += product * factor(rows, octet, L.scale, L.group_scales, L)
        if L.bias:
            total += plain * UNIT * factor(rows, octet, L.bias, L.group_biases, L)
    else:
        for i in tl.static_range(8):
            total += weights[i] * inputs[i]
    return total


@triton.jit
def step(
    totals: tl.tuple, x: tl.tensor, rows: tl.tuple, octet: tl.tensor,
    A: tl.constexpr, B: tl.constexpr, RAGGED: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """A RAGGED step may pass the end of the row."""
    inputs = four_inputs(x, 8 * octet, A, RAGGED) + four_inputs(x, 8 * octet + 4, A, RAGGED)
    stored = tl.minimum(octet, A.octets - 1) if RAGGED else octet
    first, second = accumulate(totals[0], inputs, rows[0], stored, A), totals[1]
    if B is not None:
        second = accumulate(second, inputs, rows[1], stored, B)
    return first, second


@triton.jit
def fetch(matrix: tl.tensor, first: tl.tensor, expert: tl.tensor, L: tl.constexpr, ROWS: tl.constexpr) -> tl.tuple:
    """Sends for the rows from `first`, and returns where they lie."""
    PANELS: tl.constexpr = (L.rows + 3) // 4
    matrix += expert * (PANELS * L.panel_bytes)
    panels = tl.minimum(ROWS // 4, PANELS - first // 4)
    prefetch(matrix + (first // 4).to(tl.int64) * L.panel_bytes, panels * L.panel_bytes)
    return locate(matrix, first + tl.arange(0, ROWS)[None, :], L)


@triton.jit
def finished(total: tl.tensor, L: tl.constexpr) -> tl.tensor:
    return tl.sum(total, 0) * (1 / UNIT / L.divisor if L.scale else 1)


@triton.jit
def project(
    x: tl.tensor, a: tl.tensor, b: tl.tensor, out: tl.tensor, first: tl.tensor, expert: tl.tensor,
    A: tl.constexpr, B: tl.constexpr, ACTIVATION: tl.constexpr, ROWS: tl.constexpr, OCTETS: tl.constexpr,
    UNROLL: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Does the rows from `first`, if `a` has them, gated if there is a `b`. Returns `first` for the next matrix."""
    if (first >= 0) & (first < A.rows):
        own = fetch(a, first, expert, A, ROWS)
        rows = own, own if B is None else fetch(b, first, expert, B, ROWS)
        await_inputs()
        octet, zeros = tl.arange(0, OCTETS)[:, None], tl.zeros((OCTETS, ROWS), tl.float32)
        totals = zeros, zeros
        STEPS: tl.constexpr = A.columns // (8 * OCTETS)
        for index in tl.range(STEPS, loop_unroll_factor=UNROLL):
            totals = step(totals, x, rows, index * OCTETS + octet, A, B, False)
        if A.columns % (8 * OCTETS):
            totals = step(totals, x, rows, STEPS * OCTETS + octet, A, B, True)
        y, row = finished(totals[0], A), first + tl.arange(0, ROWS)
        if B is not None:
            y = gated(y, finished(totals[1], B), ACTIVATION)
        tl.store(out + tl.program_id(1).to(tl.int64) * A.rows + row, y, row < A.rows)
    return first - (A.rows + ROWS - 1) // ROWS * ROWS


@triton.jit
def matvec_kernel(
    x: tl.tensor, a: tl.tensor, b: tl.tensor, c: tl.tensor, out_a: tl.tensor, out_b: tl.tensor, out_c: tl.tensor,
    chosen: tl.tensor, A: tl.constexpr, B: tl.constexpr, C: tl.constexpr,
    ACTIVATION: tl.constexpr, ROWS: tl.constexpr, OCTETS: tl.constexpr, UNROLL: tl.constexpr,
) -> None:  # fmt: skip
    """The first axis of the grid runs through the rows of each output in turn; the second through the tokens."""
    first, expert = tl.program_id(0) * ROWS, 0
    x += tl.program_id(1) * A.columns
    if chosen is not None:
        await_inputs()
        expert = tl.load(chosen + tl.program_id(1))
    if ACTIVATION is not None:
        project(x, a, b, out_a, first, expert, A, B, ACTIVATION, ROWS, OCTETS, UNROLL)
    else:
        first = project(x, a, None, out_a, first, expert, A, None, None, ROWS, OCTETS, UNROLL)
        if B is not None:
            first = project(x, b, None, out_b, first, expert, B, None, None, ROWS, OCTETS, UNROLL)
        if C is not None:
            project(x, c, None, out_c, first, expert, C, None, None, ROWS, OCTETS, UNROLL)


def matvec(x: Tensor, matrices: Sequence[Planes], activation: Activation | None, tiles: Tiles) -> list[Tensor]:
    """x @ matrix.T for up to three matrices in one launch; or, with an activation, only act(x @ a.T) * (x @ b.T)."""
    data, layouts, chosen = zip(*matrices, strict=True)
    outs = [x.new_empty(len(x), layout.rows) for layout in layouts[: 1 if activation else None]]
    programs = sum(ceil_div(out.shape[1], tiles.matvec_rows) for out in outs)
    # Few rows need more warps each to keep the memory busy, as long as each has its steps to take.
    most = power_of_two(1 + layouts[0].octets // (64 * tiles.matvec_steps))
    warps = min(power_of_two(ceil_div(tiles.matvec_warps, programs)), most, 8)
    launch(
        matvec_kernel, (programs, len(x)), x, *three(data), *three(outs), chosen[0], *three(layouts),
        ACTIVATION=activation, ROWS=tiles.matvec_rows, OCTETS=32 * warps, UNROLL=tiles.matvec_unroll,
        num_warps=warps, maxnreg=tiles.matvec_registers,
    )  # fmt: skip
    return outs
