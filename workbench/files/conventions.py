"""The orders in which programs lay out a tensor's rows, columns and nibbles: llama.cpp's converter's, and others'."""

from collections.abc import Callable, Sequence

import numpy as np

from workbench.kernels.quantized import Quant, QuantizedTensor, row_bytes

# The tensors of a delta-net that have rows for each value head, and the one that has columns.
VALUE_COLUMNS = "ssm_out.weight"
VALUE_HEAD_KINDS = (
    "attn_qkv.weight", "ssm_conv1d.weight", "attn_gate.weight", "ssm_alpha.weight", "ssm_beta.weight", "ssm_a",
    "ssm_dt.bias", VALUE_COLUMNS,
)  # fmt: skip


def interleaved_rows(rows: int, heads: int) -> np.ndarray:
    """Returns the checkpoint's row for each of Q's or K's, once interleaved: a head's row 2j + p is p * D/2 + j."""
    return np.arange(rows).reshape(heads, 2, -1).swapaxes(1, 2).ravel()


def tiled_rows(rows: int, heads: int, key_heads: int) -> np.ndarray:
    """Returns the checkpoint's row for each of a delta-net's values: there, the heads of one key head lie together."""
    return np.arange(rows).reshape(key_heads, heads // key_heads, -1).swapaxes(0, 1).ravel()


def value_head_order(kind: str, shape: tuple[int, ...], heads: int, key_heads: int, value_dim: int) -> np.ndarray:
    """Returns that order for one of VALUE_HEAD_KINDS. Where Q and K come first, they stay as they are."""
    size = shape[-1] if kind == VALUE_COLUMNS else shape[0]
    values = min(size, heads * value_dim)
    return np.r_[: size - values, size - values + tiled_rows(values, heads, key_heads)]


def ungrouped_rows(sizes: Sequence[int], groups: int) -> np.ndarray:
    """Returns the order that puts parts of these sizes one after another, where each group has a share of each."""
    rows, stops = np.arange(sum(sizes)).reshape(groups, -1), np.cumsum(sizes)[:-1] // groups
    return np.concatenate([shares.ravel() for shares in np.split(rows, stops, axis=1)])


def reordered(tensor: QuantizedTensor, order: np.ndarray) -> QuantizedTensor:
    """Returns the rows in that order, with their quantized bytes as they are. A bias has one value for each row."""
    return tensor.take(order) if len(tensor.shape) > 1 else QuantizedTensor.of(tensor.values()[order], tensor.quant)


def reordered_columns(tensor: QuantizedTensor, order: np.ndarray) -> QuantizedTensor:
    """Returns the columns in that order: with their bytes as they are if whole blocks move, and otherwise as floats."""
    blocks = order.reshape(-1, tensor.block_weights) // tensor.block_weights
    if (blocks != blocks[:, :1]).any():
        return QuantizedTensor.of(tensor.values()[:, order], Quant.F16)
    data = tensor.read().reshape(tensor.rows, len(blocks), -1)[:, blocks[:, 0]]
    return QuantizedTensor(tensor.quant, tensor.shape, np.ascontiguousarray(data).reshape(tensor.rows, -1))


# Where a block's nibbles start, how many bytes they fill, and the length of a run. A run of n bytes holds
# n weights in its low nibbles and the next n in its high ones.
NIBBLES = {
    Quant.Q4_0: (2, 16, 16), Quant.Q4_1: (4, 16, 16), Quant.Q5_0: (6, 16, 16), Quant.Q5_1: (8, 16, 16),
    Quant.IQ4_NL: (2, 16, 16), Quant.Q4_K: (16, 128, 32), Quant.Q5_K: (48, 128, 32), Quant.IQ4_XS: (8, 128, 16),
}  # fmt: skip
REPACKED_AT_ONCE = 1 << 19  # bytes, which stay in the processor's cache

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
    import torch  # only here, since reading a file's header must not wait for it

    start, size, run = NIBBLES[tensor.quant]
    blocks = tensor.read().reshape(-1, row_bytes(tensor.quant, 2 * size)).copy()
    tensor.release()
    # As a product, which is faster than any gathering of bytes: what each nibble adds to each new byte of its run.
    goes_to = torch.eye(2 * run)[:, ORDERS[order](np.arange(2 * run), run)]
    adds = goes_to[:, :run] + 16 * goes_to[:, run:]
    for some in torch.from_numpy(blocks)[:, start : start + size].split(REPACKED_AT_ONCE // size):
        old = some.reshape(-1, run)
        some.copy_(((old & 15).float() @ adds[::2]).addmm_((old >> 4).float(), adds[1::2]).view(some.shape))
        some ^= 0x88 if signed else 0
    return QuantizedTensor(tensor.quant, tensor.shape, blocks.reshape(tensor.rows, -1))
