"""Every tuned GGUF type, taken apart into one form: weight = scale * (code - zero) + bias.

Scale and bias are shared by a group of columns. Each is a float16 for the block, which the K types multiply by a
small integer for the group. The two stay apart, so that nothing is rounded. MXFP4's scale is a bfloat16, for its range.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from workbench.kernels.quantized import Quant

IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
MXFP4_LEVELS = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)  # twice the E2M1 values


class Pieces(NamedTuple):
    """Each is [blocks, items in a block]."""

    codes: Tensor  # uint8
    scale: Tensor  # float16
    bias: Tensor | None = None  # float16
    group_scales: Tensor | None = None  # one signed byte each
    group_biases: Tensor | None = None


class Format(NamedTuple):
    unpack: Callable[[Tensor], Pieces]  # from uint8 [blocks, bytes in a block]
    low_bits: int  # a code is stored as two fields, each a power of two wide
    high_bits: int = 0
    zero: int = 0
    block: int = 32
    group: int = 32
    biased: bool = False


def fields(packed: Tensor, bits: int, run: int) -> Tensor:
    """Each `run` bytes give their lowest fields, then their next fields, and so on: never one byte's in a row."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=packed.device)
    return (packed.unflatten(1, (-1, 1, run)) >> shifts[:, None] & (1 << bits) - 1).flatten(1)


def half(pair: Tensor) -> Tensor:
    return pair.contiguous().view(torch.float16)


def q4_0(blocks: Tensor) -> Pieces:
    d, qs = blocks.split([2, 16], 1)
    return Pieces(fields(qs, 4, 16), half(d))


def q4_1(blocks: Tensor) -> Pieces:
    d, m, qs = blocks.split([2, 2, 16], 1)
    return Pieces(fields(qs, 4, 16), half(d), half(m))


def q5_0(blocks: Tensor) -> Pieces:
    d, qh, qs = blocks.split([2, 4, 16], 1)
    return Pieces(fields(qs, 4, 16) | fields(qh, 1, 1) << 4, half(d))


def q5_1(blocks: Tensor) -> Pieces:
    d, m, qh, qs = blocks.split([2, 2, 4, 16], 1)
    return Pieces(fields(qs, 4, 16) | fields(qh, 1, 1) << 4, half(d), half(m))


def q8_0(blocks: Tensor) -> Pieces:
    d, qs = blocks.split([2, 32], 1)
    return Pieces(qs ^ 128, half(d))


def q2_k(blocks: Tensor) -> Pieces:
    sc, qs, d, dmin = blocks.split([16, 64, 2, 2], 1)
    return Pieces(fields(qs, 2, 32), half(d), -half(dmin), sc & 15, sc >> 4)


def q3_k(blocks: Tensor) -> Pieces:
    qh, qs, sl, sh, d = blocks.split([32, 64, 8, 4, 2], 1)
    scales = (fields(sl, 4, 8) | fields(sh, 2, 4) << 4) - 32
    return Pieces(fields(qs, 2, 32) | fields(qh, 1, 32) << 2, half(d), group_scales=scales)


def six_bit_pairs(packed: Tensor) -> tuple[Tensor, Tensor]:
    """Eight scales and eight minimums in 12 bytes. The last four of each borrow the top bits of the first four."""
    scales, minimums, rest = packed.split(4, 1)
    return (
        torch.cat([scales & 63, rest & 15 | scales >> 6 << 4], 1),
        torch.cat([minimums & 63, rest >> 4 | minimums >> 6 << 4], 1),
    )


def q4_k(blocks: Tensor) -> Pieces:
    d, dmin, sc, qs = blocks.split([2, 2, 12, 128], 1)
    return Pieces(fields(qs, 4, 32), half(d), -half(dmin), *six_bit_pairs(sc))


def q5_k(blocks: Tensor) -> Pieces:
    d, dmin, sc, qh, qs = blocks.split([2, 2, 12, 32, 128], 1)
    return Pieces(fields(qs, 4, 32) | fields(qh, 1, 32) << 4, half(d), -half(dmin), *six_bit_pairs(sc))


def q6_k(blocks: Tensor) -> Pieces:
    ql, qh, sc, d = blocks.split([128, 64, 16, 2], 1)
    return Pieces(fields(ql, 4, 64) | fields(qh, 2, 32) << 4, half(d), group_scales=sc)


def looked_up(qs: Tensor, levels: tuple[int, ...], zero: int) -> Tensor:
    """The table is looked up once, here. That takes more bits, and spares the kernels a gather for each weight."""
    codes = torch.tensor([level + zero for level in levels], dtype=torch.uint8, device=qs.device)
    return codes[fields(qs, 4, 16).int()]


def iq4_nl(blocks: Tensor) -> Pieces:
    d, qs = blocks.split([2, 16], 1)
    return Pieces(looked_up(qs, IQ4_LEVELS, 128), half(d))


def iq4_xs(blocks: Tensor) -> Pieces:
    d, sh, sl, qs = blocks.split([2, 2, 4, 128], 1)
    return Pieces(looked_up(qs, IQ4_LEVELS, 128), half(d), group_scales=(fields(sl, 4, 1) | fields(sh, 2, 1) << 4) - 32)


def mxfp4(blocks: Tensor) -> Pieces:
    e, qs = blocks.split([1, 16], 1)
    bits = torch.where(e < 2, (e.short() + 1) << 5, (e.short() - 1) << 7)  # of 2^(e - 128), which may be subnormal
    return Pieces(looked_up(qs, MXFP4_LEVELS, 12), bits.view(torch.bfloat16))


FORMATS = {
    Quant.Q4_0: Format(q4_0, 4, zero=8),
    Quant.Q4_1: Format(q4_1, 4, biased=True),
    Quant.Q5_0: Format(q5_0, 4, 1, zero=16),
    Quant.Q5_1: Format(q5_1, 4, 1, biased=True),
    Quant.Q8_0: Format(q8_0, 8, zero=128),
    Quant.Q2_K: Format(q2_k, 2, block=256, group=16, biased=True),
    Quant.Q3_K: Format(q3_k, 2, 1, zero=4, block=256, group=16),
    Quant.Q4_K: Format(q4_k, 4, block=256, biased=True),
    Quant.Q5_K: Format(q5_k, 4, 1, block=256, biased=True),
    Quant.Q6_K: Format(q6_k, 4, 2, zero=32, block=256, group=16),
    Quant.IQ4_NL: Format(iq4_nl, 8, zero=128),
    Quant.IQ4_XS: Format(iq4_xs, 8, zero=128, block=256),
    Quant.MXFP4: Format(mxfp4, 4, 1, zero=12),
}
