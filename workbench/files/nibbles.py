"""Where the 4-bit types keep their codes, and the other orders in which programs have packed them."""

from collections.abc import Callable

import numpy as np

from workbench.kernels.quantized import Quant, QuantizedTensor, row_bytes

# Where a block's nibbles start, how many bytes they fill, and the length of a run. A run of n bytes holds
# n weights in its low nibbles and the next n in its high ones.
NIBBLES = {
    Quant.Q4_0: (2, 16, 16), Quant.Q4_1: (4, 16, 16), Quant.Q5_0: (6, 16, 16), Quant.Q5_1: (8, 16, 16),
    Quant.IQ4_NL: (2, 16, 16), Quant.Q4_K: (16, 128, 32), Quant.Q5_K: (48, 128, 32), Quant.IQ4_XS: (8, 128, 16),
}  # fmt: skip

# For weight w of a run of n bytes, the nibble that holds it. Nibble 2j is the low one of byte j, and 2j + 1 the high.
Order = Callable[[np.ndarray, int], np.ndarray]


def halves(w: np.ndarray, n: int) -> np.ndarray:
    return 2 * (w % n) + w // n


GGUF_ORDER, PAIRS = "in the right order", "in neighbouring pairs"
ORDERS: dict[str, Order] = {
    GGUF_ORDER: halves,
    "with the high nibbles first": lambda w, n: halves(w, n) ^ 1,
    PAIRS: lambda w, n: w,
    "in neighbouring pairs, high nibble first": lambda w, n: w ^ 1,
    "interleaved twice": lambda w, n: halves(halves(w, n), n),
    "in AWQ's order": lambda w, n: w // 8 * 8 + w % 8 // 2 + w % 2 * 4,
}


def repacked(tensor: QuantizedTensor, order: str, signed: bool = False) -> QuantizedTensor:
    """Reads the codes as if they were packed in `order`, and packs them as GGUF does.

    A `signed` code is in two's complement, where Q4_0 has the value plus 8: the two differ in the top bit alone.
    """
    start, size, run = NIBBLES[tensor.quant]
    blocks = tensor.read().reshape(-1, row_bytes(tensor.quant, 2 * size)).copy()
    runs, places = blocks[:, start : start + size].reshape(-1, run), ORDERS[order](np.arange(2 * run), run)
    codes = runs[:, places // 2] >> (places % 2 * 4).astype(np.uint8) & 15
    packed = codes[:, :run] | codes[:, run:] << 4
    blocks[:, start : start + size] = (packed ^ 0x88 if signed else packed).reshape(-1, size)
    return QuantizedTensor(tensor.quant, tensor.shape, blocks.reshape(tensor.rows, -1))
