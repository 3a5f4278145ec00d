"""How a matrix lies on the GPU, and the repacking that puts it there.

Read in place, blocks of 18 or 210 bytes compile to single-byte loads. So each kind of field gets an aligned plane.

A panel is four rows. It holds its planes one after another, and each plane is [items, 4 rows]. A thread takes an
octet, eight neighbouring columns, of all four rows: 16 bytes of 4-bit codes in one load, beside those of the next
thread. The eight activations that it loads then serve 32 weights.

    plane                       item      columns in an item
    low, high                   int32     32 / bits; field f of byte i is column 4f + i
    scale, bias                 float16   a block
    group_scales, group_biases  int8      a group

Where an octet is several words (8-bit codes, and floats), `low` has every octet's first word, then every second word.
"""

from dataclasses import dataclass
from functools import cache
from math import ceil
from typing import NamedTuple

import gguf
import torch
from torch import Tensor
from torch.nn.functional import pad

from workbench.kernels.gpu.formats import FORMATS
from workbench.kernels.quantized import FLOATS, Quant, QuantizedTensor

PACKABLE = FLOATS | frozenset(FORMATS)
PANEL_ROWS = 4
ALIGNMENT = 32  # one sector of the GPU's memory
PACK_WEIGHTS = 1 << 25  # how many are unpacked at once


@dataclass(frozen=True)
class Layout:
    """A kernel's compile-time view of a matrix. Planes are byte offsets in a panel, or 0 if absent; `low` is first."""

    quant: str
    rows: int
    columns: int
    octets: int
    panel_bytes: int
    low_bits: int
    high_bits: int = 0
    zero: int = 0
    block: int = 0
    group: int = 0
    divisor: int = 1
    low_levels: int = 0  # a table of levels, a byte each with `zero` added: its first eight,
    high_levels: int = 0  # and the rest
    high: int = 0
    scale: int = 0
    bias: int = 0
    group_scales: int = 0
    group_biases: int = 0


class Planes(NamedTuple):
    data: Tensor  # uint8 [panels, panel_bytes]
    layout: Layout
    chosen: Tensor | None = None  # where `data` is a stack of such matrices, the one that each token takes


@cache
def lay_out(quant: Quant, rows: int, columns: int) -> Layout:
    octets = ceil(columns / 8)
    if quant in FLOATS:
        bits = 8 * gguf.GGML_QUANT_SIZES[quant][1]
        return Layout(quant.name, rows, columns, octets, PANEL_ROWS * octets * bits, bits)
    form = FORMATS[quant]
    row_bytes = {"high": octets * form.high_bits, "scale": 2 * columns // form.block}
    if form.biased:
        row_bytes["bias"] = row_bytes["scale"]
    if form.group < form.block:
        row_bytes["group_scales"] = columns // form.group
        if form.biased:
            row_bytes["group_biases"] = row_bytes["group_scales"]
    offsets, end = {}, PANEL_ROWS * octets * form.low_bits
    for plane, size in row_bytes.items():
        if size:
            offsets[plane] = end
            end += ceil(PANEL_ROWS * size / ALIGNMENT) * ALIGNMENT
    zero = -min(form.levels) if form.levels else form.zero
    table = bytes(level + zero for level in form.levels)
    return Layout(
        quant.name, rows, columns, octets, end, form.low_bits, form.high_bits, zero, form.block, form.group,
        form.divisor, int.from_bytes(table[:8], "little"), int.from_bytes(table[8:], "little"), **offsets,
    )  # fmt: skip


def packed_bytes(tensor: QuantizedTensor) -> int:
    """What it takes on a card. A type with no kernel stays on the host."""
    if tensor.quant not in PACKABLE:
        return 0
    return tensor.rows * lay_out(tensor.quant, tensor.rows, tensor.columns).panel_bytes // PANEL_ROWS


def words(values: Tensor, bits: int) -> Tensor:
    """uint8 rows to the int32 items of a plane. Values under 8 bits come a byte each; wider ones as their bytes."""
    if bits >= 8:
        return values.view(torch.int32).unflatten(1, (-1, bits // 4)).transpose(1, 2).flatten(1)
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=values.device)
    shifted = values.unflatten(1, (-1, len(shifts), 4)) << shifts[:, None]
    return shifted.sum(2, dtype=torch.uint8).flatten(1).view(torch.int32)


def split(stored: Tensor, quant: Quant, layout: Layout) -> dict[int, Tensor]:
    """Rows of a GGUF's bytes to each plane's [rows, items], by offset."""
    if quant in FLOATS:
        return {0: words(pad(stored, (0, layout.octets * layout.low_bits - stored.shape[1])), layout.low_bits)}
    pieces = FORMATS[quant].unpack(stored.view(-1, gguf.GGML_QUANT_SIZES[quant][1]))._asdict()
    rows = {name: piece.reshape(len(stored), -1) for name, piece in pieces.items() if piece is not None}
    codes = rows.pop("codes")
    planes = {0: words(codes & (1 << layout.low_bits) - 1, layout.low_bits)}
    if layout.high:
        planes[layout.high] = words(codes >> layout.low_bits, layout.high_bits)
    return planes | {getattr(layout, name): items for name, items in rows.items()}


def repack(tensor: QuantizedTensor, device: torch.device) -> Planes:
    """Sends the file's bytes to the device a slice at a time, and rearranges them there."""
    layout = lay_out(tensor.quant, tensor.rows, tensor.columns)
    data = torch.zeros(ceil(tensor.rows / PANEL_ROWS), layout.panel_bytes, dtype=torch.uint8, device=device)
    at_once = ceil(PACK_WEIGHTS / (PANEL_ROWS * tensor.columns))
    for panels, part in zip(data.split(at_once), tensor.slices(PANEL_ROWS * at_once), strict=True):
        stored = pad(torch.from_numpy(part.data.copy()).to(device), (0, 0, 0, -part.rows % PANEL_ROWS))
        part.release()
        for offset, items in split(stored, tensor.quant, layout).items():
            plane = items.unflatten(0, (-1, PANEL_ROWS)).transpose(1, 2).flatten().view(torch.uint8)
            panels[:, offset : offset + len(plane) // len(panels)] = plane.view(len(panels), -1)
    return Planes(data, layout)
