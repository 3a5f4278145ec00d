"""Writes a GGUF with a published model's shapes, the types of Q4_K_M and random weights, for timing alone.

python tools/random_model.py gemma-4-E2B model.gguf
workbench bench model.gguf --against llama-bench
"""

import math
import sys
from pathlib import Path

import gguf
import numpy as np

from workbench.files.config import read_config
from workbench.files.container import open_gguf
from workbench.files.edit import write_gguf
from workbench.files.tensors import expected_tensors
from workbench.kernels.quantized import Quant, QuantizedTensor
from workbench.shrink import weights

COMMON = {"context_length": 32768, "attention.layer_norm_rms_epsilon": 1e-6}
QWEN35 = {
    "attention.key_length": 256, "attention.value_length": 256, "rope.freq_base": 1e7, "rope.dimension_count": 64,
    "rope.dimension_sections": np.array([11, 11, 10, 0], np.int32), "full_attention_interval": 4, "ssm.conv_kernel": 4,
    "ssm.state_size": 128, "ssm.group_count": 16,
}  # fmt: skip
# name: architecture, vocabulary size, keys
MODELS = {
    "gemma-4-E2B": ("gemma4", 262144, {
        "block_count": 35, "embedding_length": 1536, "attention.head_count": 8, "attention.head_count_kv": 1,
        "feed_forward_length": np.array([6144] * 15 + [12288] * 20, np.int32), "attention.shared_kv_layers": 20,
        "attention.key_length": 512, "attention.value_length": 512, "rope.dimension_count": 512,
        "attention.key_length_swa": 256, "attention.value_length_swa": 256, "rope.dimension_count_swa": 256,
        "attention.sliding_window": 512, "attention.sliding_window_pattern": np.arange(35) % 5 != 4,
        "rope.freq_base": 1e6, "rope.freq_base_swa": 1e4, "embedding_length_per_layer_input": 256,
        "final_logit_softcapping": 30.0,
    }),
    "Qwen3-30B-A3B-8-layers": ("qwen3moe", 151936, {  # of its 48
        "block_count": 8, "embedding_length": 2048, "feed_forward_length": 6144, "attention.head_count": 32,
        "attention.head_count_kv": 4, "attention.key_length": 128, "attention.value_length": 128, "rope.freq_base": 1e6,
        "expert_count": 128, "expert_used_count": 8, "expert_feed_forward_length": 768,
    }),
    "Qwen3.5-2B": ("qwen35", 248320, QWEN35 | {
        "block_count": 24, "embedding_length": 2048, "feed_forward_length": 6144, "attention.head_count": 8,
        "attention.head_count_kv": 2, "ssm.time_step_rank": 16, "ssm.inner_size": 2048,
    }),
    "Qwen3.5-4B": ("qwen35", 248320, QWEN35 | {
        "block_count": 32, "embedding_length": 2560, "feed_forward_length": 9216, "attention.head_count": 16,
        "attention.head_count_kv": 4, "ssm.time_step_rank": 32, "ssm.inner_size": 4096,
    }),
}  # fmt: skip
# Where a block keeps its float16 scales, and the values that give its weights a deviation of about 0.02.
SCALES = {Quant.Q4_K: (slice(0, 4), [8e-5, 6e-4]), Quant.Q6_K: (slice(-2, None), [1.5e-5])}
rng = np.random.default_rng(0)


def quant_of(name: str, layers: int) -> Quant:
    """Returns the type that llama-quantize gives a matrix in Q4_K_M."""
    if "conv1d" in name or "ffn_gate_inp" in name:
        return Quant.F32
    if name.startswith("per_layer_model_proj"):
        return Quant.BF16
    if not name.startswith("blk."):
        return Quant.Q6_K
    _, layer, kind, _ = name.split(".")
    index, eighth = int(layer), layers // 8
    favoured = index < eighth or index >= 7 * layers // 8 or (index - eighth) % 3 == 2
    return Quant.Q6_K if favoured and kind in ("attn_v", "attn_qkv", "ffn_down", "ffn_down_exps") else Quant.Q4_K


def random_tensor(name: str, shape: tuple[int, ...], layers: int) -> QuantizedTensor:
    if len(shape) == 1:
        return QuantizedTensor.of(weights.weight(name, shape, weights.Scales(width=shape[0])))
    if (quant := quant_of(name, layers)) not in SCALES:
        return QuantizedTensor.of(rng.normal(0, 0.3 if "conv1d" in name else 0.02, shape), quant)
    (count, size), (place, scales) = gguf.GGML_QUANT_SIZES[quant], SCALES[quant]
    blocks = rng.integers(0, 256, (math.prod(shape) // count, size), np.uint8)
    blocks[:, place] = np.array(scales, np.float16).view(np.uint8)
    return QuantizedTensor(quant, shape, blocks.reshape(math.prod(shape[:-1]), -1))


def write(name: str, path: Path) -> None:
    architecture, vocab_size, keys = MODELS[name]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    metadata = {
        "general.architecture": architecture,
        "general.name": f"{name} shapes, random weights",
        **{f"{architecture}.{key}": value for key, value in (COMMON | keys).items()},
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": tokens + [f"w{id}" for id in range(len(tokens), vocab_size)],
    }
    write_gguf(path, metadata, {"token_embd.weight": QuantizedTensor.of(np.zeros((vocab_size, 1)))})
    file = open_gguf(path)
    file.tensors["blk.4.attn_v.weight"] = file.tensors["token_embd.weight"]  # or its global layers would take K as V
    config, _ = read_config(file)
    needed = [each for each in expected_tensors(config) if each.need != "optional"]
    write_gguf(path, metadata, {each.name: random_tensor(each.name, each.shape, config.num_layers) for each in needed})


if __name__ == "__main__":
    if len(sys.argv) != 3 or sys.argv[1] not in MODELS:
        sys.exit(f"Usage: random_model.py MODEL OUT.gguf, where MODEL is one of {', '.join(MODELS)}.")
    write(sys.argv[1], Path(sys.argv[2]))
