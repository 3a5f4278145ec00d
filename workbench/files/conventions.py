"""How llama.cpp's converter changes a checkpoint's tensors."""

import numpy as np

from workbench.kernels.quantized import QuantizedTensor


def interleaved_rows(rows: int, heads: int) -> np.ndarray:
    """For each row of a llama GGUF's Q or K, the checkpoint's: in a head of size D, row 2j + p is row p * D/2 + j."""
    return np.arange(rows).reshape(heads, 2, -1).swapaxes(1, 2).ravel()


def reordered(tensor: QuantizedTensor, order: np.ndarray) -> QuantizedTensor:
    """Moves whole rows, so quantized bytes stay as they are. A bias has one value for each row."""
    return tensor.take(order) if len(tensor.shape) > 1 else QuantizedTensor.of(tensor.values()[order], tensor.quant)
