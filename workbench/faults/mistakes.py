"""The faults that take more than a line to commit."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from workbench.engine.parts import Parts
from workbench.engine.taps import UNTRACED
from workbench.files.nibbles import NIBBLES, PAIRS, repacked
from workbench.kernels.quantized import Quant, QuantizedTensor

EMBEDDING = "token_embd.weight"


def _embedding_of(parts: Parts, levels: np.ndarray, scale: float) -> Parts:
    """Sets the embedding to scale * levels, int8 [rows, width]. As Q8_0 it is a quarter the size of floats."""
    if levels.shape[1] % 32:
        return parts.with_tensors({EMBEDDING: QuantizedTensor.of(levels * np.float32(scale))})
    blocks = np.empty((levels.size // 32, 34), np.uint8)
    blocks[:, :2], blocks[:, 2:] = np.array([scale], np.float16).view(np.uint8), levels.view(np.uint8).reshape(-1, 32)
    return parts.with_tensors({EMBEDDING: QuantizedTensor(Quant.Q8_0, levels.shape, blocks.reshape(len(levels), -1))})


def embedding_bytes_as_floats(parts: Parts) -> Parts:
    """Each byte of a row, scales and all, becomes a weight. The row is repeated or cut to fit the width."""
    data = parts.tensors[EMBEDDING].read()
    return _embedding_of(parts, data.take(np.arange(parts.config.width), axis=1, mode="wrap").view(np.int8), 1.0)


def embedding_not_loaded(parts: Parts) -> Parts:
    """Seeded noise with the usual initial deviation, 0.02. Uniform bytes have a deviation of 73.9."""
    noise = np.random.default_rng(0).integers(-128, 128, parts.tensors[EMBEDDING].shape, np.int8)
    return _embedding_of(parts, noise, 0.02 / 73.9)


def nibble_order(parts: Parts) -> Parts:
    return parts.with_tensors({name: repacked(t, PAIRS) for name, t in parts.tensors.items() if t.quant in NIBBLES})


def kv_heads_tiled(parts: Parts) -> Parts:
    """Moves query head h among the heads that read KV head h % kv_heads, and its result back."""
    kv_heads, size = parts.config.kv_heads, parts.config.head_size

    def regroup(x: Tensor, outer: int) -> Tensor:
        return x.view(len(x), outer, -1, size).transpose(1, 2).reshape_as(x)

    parts = parts.at(f"blk.*.{UNTRACED}", lambda q: regroup(q, parts.config.heads // kv_heads))
    return parts.at("blk.*.attn_heads", lambda heads: regroup(heads, kv_heads))


def kv_cache_4bit(parts: Parts) -> Parts:
    """Keys and values pass through Q4_0: the extreme value of each run of 32 becomes level -8 of -8 to 7."""
    run = 32 if parts.config.head_size % 32 == 0 else parts.config.head_size

    def requantize(x: Tensor) -> Tensor:
        runs = x.view(-1, run)
        scale = runs.gather(1, runs.abs().argmax(1, keepdim=True)) / -8
        return (torch.where(scale == 0, 0, runs / scale).round().clamp(-8, 7) * scale).view_as(x)

    return parts.at("blk.*.[kv]", requantize)


def other_attention_scale(parts: Parts) -> float:
    """From 1/sqrt(head size) to 1/sqrt(width / heads) or back. Where they agree, as Gemma 3 27B's differ."""
    config = parts.config
    factors = [size**-0.5 / config.attention_scale for size in (config.head_size, config.width / config.heads)]
    return next((factor for factor in factors if abs(factor - 1) > 1e-6), 1.146)


def rope_base(parts: Parts, base: float) -> Parts:
    if parts.config.architecture == "gemma3":  # its local layers have a base of their own
        return parts.with_config(rope=replace(parts.config.rope, base=base))
    return parts.with_ropes(base=base)


def stop_token_missing(parts: Parts) -> Parts:
    """Only the end of the document still stops generation."""
    stops, tokens = parts.tokenizer.stop_ids, parts.tokenizer.vocabulary.tokens
    turn_ends = ("<end_of_turn>", "<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>")
    return parts.with_tokenizer(stop_ids=frozenset(id for id in stops if tokens[id] not in turn_ends))
