"""Reading planes inside a kernel: weight = (scale * level + bias) / divisor. planes.py has the layout.

`row` and `octet` are index tensors that broadcast against each other, and `L` is the matrix's Layout. No load is
masked: callers keep `octet` within the row, and rows past the end read the last panel again.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from workbench.kernels.gpu.launch import COMPILED, await_inputs, ceil_div, launch, power_of_two
from workbench.kernels.gpu.planes import Planes
from workbench.kernels.gpu.tiles import Tiles

UNIT = tl.constexpr(2.0**-22)  # 2^-149 times the largest power of two in float32


@triton.jit
def locate(matrix: tl.tensor, row: tl.tensor, L: tl.constexpr) -> tl.tuple:
    """Each row's panel, and its place there. Only this offset needs 64 bits."""
    panel = tl.minimum(row // 4, (L.rows - 1) // 4)
    return matrix + panel.to(tl.int64) * L.panel_bytes, row % 4


@triton.jit
def read(rows: tl.tuple, PLANE: tl.constexpr, ITEM: tl.constexpr, index: tl.tensor) -> tl.tensor:
    panel, place = rows
    return tl.load((panel + PLANE).to(tl.pointer_type(ITEM)) + place + 4 * index)


@triton.jit
def fields(rows: tl.tuple, octet: tl.tensor, PLANE: tl.constexpr, BITS: tl.constexpr, L: tl.constexpr) -> tl.tuple:
    """An octet's fields from one plane, a byte each, as two words."""
    if BITS == 8:
        first, second = read(rows, PLANE, tl.uint32, octet), read(rows, PLANE, tl.uint32, octet + L.octets)
    else:
        SHARING: tl.constexpr = 4 // BITS  # octets in a word
        MASK: tl.constexpr = 0x01010101 * ((1 << BITS) - 1)
        word = read(rows, PLANE, tl.uint32, octet // SHARING) >> (octet % SHARING * 2 * BITS).to(tl.uint32)
        first, second = word & MASK, word >> BITS & MASK
    return first, second


@triton.jit
def as_float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def from_half(word: tl.tensor) -> tl.tensor:
    return word.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def floats(word: tl.tensor, L: tl.constexpr) -> tl.tuple:
    """The one or two weights in a word of an unquantized matrix."""
    if L.quant == "F32":
        return (as_float(word),)
    elif L.quant == "BF16":
        return as_float(word << 16), as_float(word >> 16 << 16)
    else:
        return from_half(word), from_half(word >> 16)


@triton.jit
def pick_bytes(low: tl.tensor, high: tl.tensor, nibbles: tl.tensor) -> tl.tensor:
    """The four bytes, out of the eight in two words, that the lowest four nibbles name."""
    if COMPILED:
        picked = tl.inline_asm_elementwise(
            "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, nibbles], tl.uint32, is_pure=True, pack=1
        )
    else:
        picked = nibbles * 0
        for i in tl.static_range(4):
            index = nibbles >> 4 * i & 7
            picked |= (tl.where(index < 4, low, high) >> index % 4 * 8 & 0xFF) << 8 * i
    return picked


@triton.jit
def pick_levels(TABLE: tl.constexpr, nibbles: tl.tensor) -> tl.tensor:
    low, high = tl.full(nibbles.shape, TABLE % 2**32, tl.uint32), tl.full(nibbles.shape, TABLE // 2**32, tl.uint32)
    return pick_bytes(low, high, nibbles)


@triton.jit
def look_up(nibbles: tl.tensor, L: tl.constexpr) -> tl.tensor:
    """The table's bytes for the lowest four nibbles. The table lies in registers."""
    if L.high_levels:
        low, high = pick_levels(L.low_levels, nibbles & 0x7777), pick_levels(L.high_levels, nibbles & 0x7777)
        found = pick_bytes(low, high, nibbles >> 1 & 0x4444 | 0x3210)
    else:
        found = pick_levels(L.low_levels, nibbles)
    return found


@triton.jit
def tiny_floats(word: tl.tensor) -> tl.tuple:
    """The four bytes, each times 2^-149, and the middle two also times 2^8 and 2^16.

    A GPU converts integers far more slowly than it multiplies. But the bits of an integer n < 2^24 are already the
    float n * 2^-149, and a GPU takes such tiny floats at full speed: so a mask suffices.
    """
    return as_float(word & 0xFF), as_float(word & 0xFF00), as_float(word & 0xFF0000), as_float(word >> 24)


@triton.jit
def codes(rows: tl.tuple, octet: tl.tensor, L: tl.constexpr) -> tl.tuple:
    """Eight float32 tensors, one for each column of the octet: level + zero, as a tiny float, or a float's weight."""
    if L.low_levels:
        word = read(rows, 0, tl.uint32, octet)
        a, e, b, f = tiny_floats(look_up(word, L))
        c, g, d, h = tiny_floats(look_up(word >> 16, L))
        columns = a, b, c, d, e, f, g, h
    elif L.scale:
        words = fields(rows, octet, 0, L.low_bits, L)
        if L.high:
            high = fields(rows, octet, L.high, L.high_bits, L)
            words = words[0] | high[0] << L.low_bits, words[1] | high[1] << L.low_bits
        columns = tiny_floats(words[0]) + tiny_floats(words[1])
    else:
        columns = floats(read(rows, 0, tl.uint32, octet), L)
        for i in tl.static_range(1, L.low_bits // 4):
            columns = columns + floats(read(rows, 0, tl.uint32, octet + i * L.octets), L)
    return columns


@triton.jit
def raised(x: tl.tensor, COLUMN: tl.constexpr, TO: tl.constexpr, L: tl.constexpr) -> tl.tensor:
    """x, times what turns this column's tiny float into a multiple of TO."""
    BYTE: tl.constexpr = 2 * (COLUMN % 2) + COLUMN // 4 if L.low_levels else COLUMN % 4
    return x * (TO * 2.0 ** (149 - 8 * (BYTE % 3)))


@triton.jit
def factor(rows: tl.tuple, octet: tl.tensor, BLOCKS: tl.constexpr, GROUPS: tl.constexpr, L: tl.constexpr) -> tl.tensor:
    """An octet's scale or bias, from that one's two planes."""
    if L.quant == "MXFP4":
        value = as_float(read(rows, BLOCKS, tl.uint16, octet // (L.block // 8)).to(tl.uint32) << 16)
    else:
        value = read(rows, BLOCKS, tl.float16, octet // (L.block // 8)).to(tl.float32)
    if GROUPS:
        value *= read(rows, GROUPS, tl.int8, octet // (L.group // 8)).to(tl.float32)
    return value


@triton.jit
def dequantize(rows: tl.tuple, octet: tl.tensor, L: tl.constexpr) -> tl.tensor:
    """float32 [R, 8 * C] weights, for rows [R, 1] and octets [1, C]."""
    columns = codes(rows, octet, L)
    if L.scale:
        stored, columns = columns, ()
        for i in tl.static_range(8):
            columns = columns + (raised(stored[i], i, UNIT, L) - L.zero * UNIT,)  # noqa: RUF005
    a, b, c, d, e, f, g, h = columns
    tile = tl.join(tl.join(tl.join(a, e), tl.join(c, g)), tl.join(tl.join(b, f), tl.join(d, h)))  # [R, C, 2, 2, 2]
    if L.scale:
        tile *= (factor(rows, octet, L.scale, L.group_scales, L) * (1 / UNIT / L.divisor))[:, :, None, None, None]
    if L.bias:
        tile += (factor(rows, octet, L.bias, L.group_biases, L) * (1 / L.divisor))[:, :, None, None, None]
    return tl.reshape(tile, (a.shape[0], 8 * a.shape[1]))


@triton.jit(do_not_specialize=["tokens"])
def embed_kernel(
    table: tl.tensor, ids: tl.tensor, out: tl.tensor, tokens: tl.tensor,
    L: tl.constexpr, TOKENS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Embedding lookup: out[token] = table[ids[token]], dequantizing only those rows."""
    await_inputs()
    token = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    octet = tl.program_id(1) * (COLUMNS // 8) + tl.arange(0, COLUMNS // 8)[None, :]
    rows = locate(table, tl.load(ids + token, token < tokens, 0), L)
    weights = dequantize(rows, tl.minimum(octet, L.octets - 1), L)
    tl.store(out + token * L.columns + column, weights, (token < tokens) & (column < L.columns))


def embed(table: Planes, ids: Tensor, tiles: Tiles) -> Tensor:
    out = torch.empty(len(ids), table.layout.columns, device=ids.device)
    columns = min(power_of_two(8 * table.layout.octets), tiles.elements)
    tokens = tiles.elements // columns
    grid = ceil_div(len(ids), tokens), ceil_div(table.layout.columns, columns)
    launch(embed_kernel, grid, table.data, ids, out, len(ids), L=table.layout, TOKENS=tokens, COLUMNS=columns)
    return out
