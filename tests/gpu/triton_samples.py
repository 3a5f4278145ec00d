"""Random blocks and models for the tests of the `triton` back end, and for tools/gpu_check.py."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np

from workbench.files.edit import write_gguf
from workbench.kernels.quantized import FLOATS, Quant, QuantizedTensor

# Where a block keeps its float16 fields. Any other byte may hold anything.
HALVES = {
    Quant.Q4_1: [0, 2], Quant.Q5_1: [0, 2], Quant.Q4_K: [0, 2], Quant.Q5_K: [0, 2],
    Quant.Q2_K: [80, 82], Quant.Q3_K: [108], Quant.Q6_K: [208], Quant.TQ2_0: [64],
}  # fmt: skip


def random_blocks(quant: Quant, rows: int, columns: int, seed: int = 0) -> QuantizedTensor:
    """Random bytes, with scales of either sign that give the weights a deviation near 1 / sqrt(columns)."""
    rng = np.random.default_rng([seed, quant, rows, columns])
    if quant in FLOATS:
        return QuantizedTensor.of(rng.standard_normal((rows, columns), np.float32) / columns**0.5, quant)
    weights, size = gguf.GGML_QUANT_SIZES[quant]
    data = rng.integers(0, 256, (rows * columns // weights, size), np.uint8)
    if quant == Quant.MXFP4:  # its levels have a deviation of 6, and its scale is 2^(e - 128)
        data[:, 0] = rng.integers(-1, 2, len(data)) + round(128 - np.log2(6 * columns**0.5))
        return QuantizedTensor(quant, (rows, columns), data.reshape(rows, -1))
    if quant == Quant.NVFP4:  # its scales are bytes, of any value
        return QuantizedTensor(quant, (rows, columns), data.reshape(rows, -1))
    if quant == Quant.IQ1_M:  # its scale is the top nibbles of the last four words, and this sets the exponent
        data[:, -1] = data[:, -1] & 0x8F | 0x10
        return QuantizedTensor(quant, (rows, columns), data.reshape(rows, -1))
    fields = [offset // 2 for offset in HALVES.get(quant, [0])]
    scales = rng.uniform(-1, 1, (len(data), len(fields)))
    data.view(np.float16)[:, fields] = scales
    data.view(np.float16)[:, fields] = scales / (gguf.dequantize(data[:64], quant).std() * columns**0.5)
    return QuantizedTensor(quant, (rows, columns), data.reshape(rows, -1))


class Shape(NamedTuple):
    layers: int
    width: int
    ffn_width: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    window: int


GEMMA_2_2B = Shape(26, 2304, 9216, 8, 4, 256, 256000, 4096)
TINY = Shape(2, 256, 256, 2, 1, 128, 300, 8)


def q4_k_m(name: str, layer: int, layers: int) -> Quant:
    """The type that llama.cpp's Q4_K_M preset gives a matrix."""
    eighth = layers // 8
    favoured = layer < eighth or layer >= 7 * layers // 8 or (layer - eighth) % 3 == 2
    return Quant.Q6_K if name == "token_embd" or (favoured and name in ("attn_v", "ffn_down")) else Quant.Q4_K


def write_gemma2(path: Path, shape: Shape, quant_of: Callable[[str, int, int], Quant] = q4_k_m) -> Path:
    """A Gemma 2 with random weights."""
    width, queries, keys = shape.width, shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
    matrices = {
        "attn_q": (queries, width), "attn_k": (keys, width), "attn_v": (keys, width), "attn_output": (width, queries),
        "ffn_gate": (shape.ffn_width, width), "ffn_up": (shape.ffn_width, width), "ffn_down": (width, shape.ffn_width),
    }  # fmt: skip
    rng = np.random.default_rng(0)
    tensors = {
        "token_embd.weight": random_blocks(quant_of("token_embd", 0, shape.layers), shape.vocabulary, width),
        "output_norm.weight": QuantizedTensor.of(rng.uniform(0.5, 1.5, width)),
    }
    for layer in range(shape.layers):
        for name in ("attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm"):
            tensors[f"blk.{layer}.{name}.weight"] = QuantizedTensor.of(rng.uniform(0.5, 1.5, width))
        for name, size in matrices.items():
            quant = quant_of(name, layer, shape.layers)
            tensors[f"blk.{layer}.{name}.weight"] = random_blocks(quant, *size, seed=len(tensors))

    settings = {
        "block_count": shape.layers,
        "context_length": 8192,
        "embedding_length": width,
        "feed_forward_length": shape.ffn_width,
        "attention.head_count": shape.heads,
        "attention.head_count_kv": shape.kv_heads,
        "attention.key_length": shape.head_dim,
        "attention.value_length": shape.head_dim,
        "attention.sliding_window": shape.window,
        "attention.layer_norm_rms_epsilon": 1e-6,
    }
    tokens = ["<pad>", "<eos>", "<bos>", "<unk>", *(f"<0x{byte:02X}>" for byte in range(256))]
    types = [gguf.TokenType.CONTROL] * 3 + [gguf.TokenType.UNKNOWN] + [gguf.TokenType.BYTE] * 256
    words = range(len(tokens), shape.vocabulary)
    tokenizer = {
        "model": "llama",
        "tokens": tokens + [f"w{id}" for id in words],
        "token_type": np.array(types + [gguf.TokenType.NORMAL] * len(words), np.int32),
        "eos_token_id": 1,
        "bos_token_id": 2,
        "unknown_token_id": 3,
    }
    metadata = {
        "general.architecture": "gemma2",
        **{f"gemma2.{key}": value for key, value in settings.items()},
        **{f"tokenizer.ggml.{key}": value for key, value in tokenizer.items()},
    }
    write_gguf(path, metadata, tensors)
    return path
