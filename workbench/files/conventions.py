"""How llama.cpp's converter reorders a checkpoint's tensors."""

import numpy as np

from workbench.kernels.quantized import Quant, QuantizedTensor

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
