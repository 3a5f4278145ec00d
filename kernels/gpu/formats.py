"""Every tuned GGUF type, taken apart into one form: weight = (scale * level + bias) / divisor.

A level is code - zero, or where a type's levels are uneven, the entry of their table that the code names.

Scale and bias are shared by a group of columns. Each is a float16 for the block, which the K types multiply by a
small integer for the group. The two stay apart, so that nothing is rounded. MXFP4's scale is a bfloat16, for its range.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from workbench.kernels.quantized import Quant, grid_ranks

IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
FP4_LEVELS = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)  # twice the E2M1 values
IQ1_LEVELS = (-7, 1, 9, -9, -1, 7)  # in eighths: -1, 0 and 1, moved up by one eighth and then down
IQ2_LEVELS = (8, 25, 43, 0, -8, -25, -43)
IQ3_XXS_LEVELS = tuple(sign * level for sign in (1, -1) for level in (4, 12, 20, 28, 36, 44, 52, 62))
IQ3_S_LEVELS = tuple(sign * level for sign in (1, -1) for level in range(1, 16, 2))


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
    levels: tuple[int, ...] = ()  # up to 16
    divisor: int = 1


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


def iq4_xs(blocks: Tensor) -> Pieces:
    d, sh, sl, qs = blocks.split([2, 2, 4, 128], 1)
    return Pieces(fields(qs, 4, 16), half(d), group_scales=(fields(sl, 4, 1) | fields(sh, 2, 1) << 4) - 32)


def mxfp4(blocks: Tensor) -> Pieces:
    e, qs = blocks.split([1, 16], 1)
    bits = torch.where(e < 2, (e.short() + 1) << 5, (e.short() - 1) << 7)  # of 2^(e - 128), which may be subnormal
    return Pieces(fields(qs, 4, 16), bits.view(torch.bfloat16))


def nvfp4(blocks: Tensor) -> Pieces:
    e4m3, qs = blocks.split([4, 32], 1)  # moved into a float16's fields, a scale is too small by 2^8
    scales = (torch.where(e4m3 == 127, 0, e4m3 & 127).short() << 7).view(torch.float16) * 2**8
    return Pieces(fields(qs, 4, 8), scales)


# In the IQ1, IQ2 and IQ3 types an index names four or eight weights at once, as a point of a grid. The points are
# looked up once, here. That takes more bits, and spares the kernels a gather from memory.


@cache
def grid(quant: Quant, device: torch.device) -> Tensor:
    return torch.from_numpy(grid_ranks(quant)).to(device)


def points(quant: Quant, low: Tensor, high: Tensor | None = None) -> Tensor:
    """The weights that these indices name, from their low bytes and any bits above those."""
    return grid(quant, low.device)[low.int() if high is None else low.int() | high.int() << 8].flatten(1)


def split_words(packed: Tensor, word: torch.dtype, bits: int) -> tuple[Tensor, Tensor]:
    """Each word has four fields, which this gives a byte each, and four bits above them."""
    words = packed.contiguous().view(word)[..., None]
    low = words >> torch.arange(0, 4 * bits, bits, device=packed.device) & (1 << bits) - 1
    return low.flatten(1).byte(), (words >> 4 * bits & 15).flatten(1).byte()


def even_signs(sevens: Tensor) -> Tensor:
    """Eight sign bits from each seven: the last makes their count even."""
    signs = fields(sevens, 1, 1).unflatten(1, (-1, 8))
    signs[..., 7] = signs.sum(2) & 1
    return signs.flatten(1)


def iq1_s(blocks: Tensor) -> Pieces:
    d, qs, qh = blocks.split([2, 32, 16], 1)
    high, top = split_words(qh, torch.int16, 3)
    odd = 2 * (top & 7) + 1  # the shift by an eighth is the same for a whole group, so it can be a bias
    return Pieces(points(Quant.IQ1_S, qs, high), half(d), half(d), 8 * odd, torch.where(top < 8, odd, -odd))


def iq1_m(blocks: Tensor) -> Pieces:
    qs, qh, sc = blocks.split([32, 16, 8], 1)
    high, (scales, nibbles) = fields(qh, 4, 1), split_words(sc, torch.int16, 3)
    codes = points(Quant.IQ1_M, qs, high & 7) + 3 * (high >> 3).repeat_interleave(8, 1)
    return Pieces(codes, half(nibbles[:, ::2] | nibbles[:, 1::2] << 4), group_scales=2 * scales + 1)


def iq2_xxs(blocks: Tensor) -> Pieces:
    d, pairs = blocks.split([2, 64], 1)
    qs, rest = (words.flatten(1) for words in pairs.unflatten(1, (8, 2, 4)).unbind(2))
    sevens, scales = split_words(rest, torch.int32, 7)
    return Pieces(points(Quant.IQ2_XXS, qs) | even_signs(sevens) << 2, half(d), group_scales=2 * scales + 1)


def iq2_xs(blocks: Tensor) -> Pieces:
    d, pairs, sc = blocks.split([2, 64, 8], 1)
    codes = points(Quant.IQ2_XS, pairs[:, ::2], pairs[:, 1::2] & 1) | even_signs(pairs[:, 1::2] >> 1) << 2
    return Pieces(codes, half(d), group_scales=2 * fields(sc, 4, 1) + 1)


def iq2_s(blocks: Tensor) -> Pieces:
    d, qs, signs, qh, sc = blocks.split([2, 32, 32, 8, 8], 1)
    codes = points(Quant.IQ2_S, qs, fields(qh, 2, 1)) | fields(signs, 1, 1) << 2
    return Pieces(codes, half(d), group_scales=2 * fields(sc, 4, 1) + 1)


def iq3_xxs(blocks: Tensor) -> Pieces:
    d, qs, rest = blocks.split([2, 64, 32], 1)
    sevens, scales = split_words(rest, torch.int32, 7)
    return Pieces(points(Quant.IQ3_XXS, qs) | even_signs(sevens) << 3, half(d), group_scales=2 * scales + 1)


def iq3_s(blocks: Tensor) -> Pieces:
    d, qs, qh, signs, sc = blocks.split([2, 64, 8, 32, 4], 1)
    codes = points(Quant.IQ3_S, qs, fields(qh, 1, 1)) | fields(signs, 1, 1) << 3
    return Pieces(codes, half(d), group_scales=2 * fields(sc, 4, 1) + 1)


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
    Quant.IQ4_NL: Format(q4_0, 4, levels=IQ4_LEVELS),
    Quant.IQ4_XS: Format(iq4_xs, 4, block=256, levels=IQ4_LEVELS),
    Quant.MXFP4: Format(mxfp4, 4, levels=FP4_LEVELS),
    Quant.NVFP4: Format(nvfp4, 4, block=16, group=16, levels=FP4_LEVELS, divisor=2),
    Quant.IQ1_S: Format(iq1_s, 2, zero=1, block=256, biased=True, divisor=8),
    Quant.IQ1_M: Format(iq1_m, 4, block=256, group=16, levels=IQ1_LEVELS, divisor=8),
    Quant.IQ2_XXS: Format(iq2_xxs, 4, block=256, levels=IQ2_LEVELS, divisor=8),
    Quant.IQ2_XS: Format(iq2_xs, 4, block=256, group=16, levels=IQ2_LEVELS, divisor=8),
    Quant.IQ2_S: Format(iq2_s, 4, block=256, group=16, levels=IQ2_LEVELS, divisor=8),
    Quant.IQ3_XXS: Format(iq3_xxs, 4, block=256, levels=IQ3_XXS_LEVELS, divisor=4),
    Quant.IQ3_S: Format(iq3_s, 4, block=256, levels=IQ3_S_LEVELS),
}
