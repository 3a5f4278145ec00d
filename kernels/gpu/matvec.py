"""Matrix times vector, for decoding: out[row] = sum over groups of scale * (levels . x) + bias * sum(x), in float32.

Every weight is read once, so the limit is memory. On a GPU a program takes one panel, and each of its threads one
group at a step, so that it decodes each scale once. Loads are 16 bytes wide, and threads meet only for the final sum.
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
def accumulate(product: tl.tensor, inputs: tl.tuple, rows: tl.tuple, octet: tl.tensor, L: tl.constexpr) -> tl.tensor:
    """Adds each octet's codes times its inputs to [threads, rows]."""
    weights = codes(rows, octet, L)
    for i in tl.static_range(8):
        product += weights[i] * (raised(inputs[i], i, UNIT, L) if L.scale else inputs[i])
    return product


@triton.jit
def scaled(product: tl.tensor, plain: tl.tensor, rows: tl.tuple, octet: tl.tensor, L: tl.constexpr) -> tl.tensor:
    """From the sums over some octets of one group, of the codes times the inputs and of the inputs alone."""
    if L.zero:
        product += plain * (-L.zero * UNIT)
    if L.scale:
        product *= factor(rows, octet, L.scale, L.group_scales, L)
    if L.bias:
        product += plain * UNIT * factor(rows, octet, L.bias, L.group_biases, L)
    return product


@triton.jit
def step(
    totals: tl.tuple, x: tl.tensor, rows: tl.tuple, first: tl.tensor, thread: tl.tensor,
    A: tl.constexpr, B: tl.constexpr, SPAN: tl.constexpr, RAGGED: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Each thread takes SPAN octets that share their scales. A RAGGED step may pass the end of the row."""
    start, plain = first + SPAN * thread, tl.zeros(thread.shape, tl.float32)
    a, b = tl.zeros_like(totals[0]), tl.zeros_like(totals[0])
    for i in tl.static_range(SPAN):
        octet = start + (
            i ^ thread // 2 % SPAN
        )  # neighbours go in other orders, or they would meet in the cache's banks
        inputs = four_inputs(x, 8 * octet, A, RAGGED) + four_inputs(x, 8 * octet + 4, A, RAGGED)
        for column in tl.static_range(8):
            plain += inputs[column]
        stored = tl.minimum(octet, A.octets - 1) if RAGGED else octet
        a = accumulate(a, inputs, rows[0], stored, A)
        if B is not None:
            b = accumulate(b, inputs, rows[1], stored, B)
    group = tl.minimum(start, A.octets - 1) if RAGGED else start
    second = totals[1] if B is None else totals[1] + scaled(b, plain, rows[1], group, B)
    return totals[0] + scaled(a, plain, rows[0], group, A), second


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
    A: tl.constexpr, B: tl.constexpr, ACTIVATION: tl.constexpr, ROWS: tl.constexpr, THREADS: tl.constexpr,
    UNROLL: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Does the rows from `first`, if `a` has them, gated if there is a `b`. Returns `first` for the next matrix."""
    if (first >= 0) & (first < A.rows):
        own = fetch(a, first, expert, A, ROWS)
        rows = own, own if B is None else fetch(b, first, expert, B, ROWS)
        await_inputs()
        thread, zeros = tl.arange(0, THREADS)[:, None], tl.zeros((THREADS, ROWS), tl.float32)
        totals = zeros, zeros
        SPAN: tl.constexpr = max(1, (A.group if B is None else min(A.group, B.group)) // 8)
        STEPS: tl.constexpr = A.columns // (8 * SPAN * THREADS)
        for index in tl.range(STEPS, loop_unroll_factor=UNROLL):
            totals = step(totals, x, rows, index * SPAN * THREADS, thread, A, B, SPAN, False)
        DONE: tl.constexpr = STEPS * SPAN * THREADS
        REST: tl.constexpr = (A.columns - 8 * DONE) // (8 * THREADS)
        for index in tl.range(REST, loop_unroll_factor=1):  # an octet each, so that few threads idle
            totals = step(totals, x, rows, DONE + index * THREADS, thread, A, B, 1, False)
        if A.columns % (8 * THREADS):
            totals = step(totals, x, rows, DONE + REST * THREADS, thread, A, B, 1, True)
        y, row = finished(totals[0], A), first + tl.arange(0, ROWS)
        if B is not None:
            y = gated(y, finished(totals[1], B), ACTIVATION)
        tl.store(out + tl.program_id(1).to(tl.int64) * A.rows + row, y, row < A.rows)
    return first - (A.rows + ROWS - 1) // ROWS * ROWS


@triton.jit
def matvec_kernel(
    x: tl.tensor, a: tl.tensor, b: tl.tensor, c: tl.tensor, out_a: tl.tensor, out_b: tl.tensor, out_c: tl.tensor,
    chosen: tl.tensor, A: tl.constexpr, B: tl.constexpr, C: tl.constexpr,
    ACTIVATION: tl.constexpr, ROWS: tl.constexpr, THREADS: tl.constexpr, UNROLL: tl.constexpr,
) -> None:  # fmt: skip
    """The first axis of the grid runs through the rows of each output in turn; the second through the tokens."""
    first, expert = tl.program_id(0) * ROWS, 0
    x += tl.program_id(1) * A.columns
    if chosen is not None:
        await_inputs()
        expert = tl.load(chosen + tl.program_id(1))
    if ACTIVATION is not None:
        project(x, a, b, out_a, first, expert, A, B, ACTIVATION, ROWS, THREADS, UNROLL)
    else:
        first = project(x, a, None, out_a, first, expert, A, None, None, ROWS, THREADS, UNROLL)
        if B is not None:
            first = project(x, b, None, out_b, first, expert, B, None, None, ROWS, THREADS, UNROLL)
        if C is not None:
            project(x, c, None, out_c, first, expert, C, None, None, ROWS, THREADS, UNROLL)


def matvec(x: Tensor, matrices: Sequence[Planes], activation: Activation | None, tiles: Tiles) -> list[Tensor]:
    """x @ matrix.T for up to three matrices in one launch; or, with an activation, only act(x @ a.T) * (x @ b.T)."""
    data, layouts, chosen = zip(*matrices, strict=True)
    outs = [x.new_empty(len(x), layout.rows) for layout in layouts[: 1 if activation else None]]
    programs = sum(ceil_div(out.shape[1], tiles.matvec_rows) for out in outs)
    # Few rows need more warps each to keep the memory busy, as long as each has its steps and its groups to take.
    most = power_of_two(1 + layouts[0].octets // max(64 * tiles.matvec_steps, 256))
    warps = min(power_of_two(ceil_div(tiles.matvec_warps, programs)), most, 8)
    launch(
        matvec_kernel, (programs, len(x)), x, *three(data), *three(outs), chosen[0], *three(layouts),
        ACTIVATION=activation, ROWS=tiles.matvec_rows, THREADS=32 * warps, UNROLL=tiles.matvec_unroll,
        num_warps=warps, maxnreg=tiles.matvec_registers,
    )  # fmt: skip
    return outs
