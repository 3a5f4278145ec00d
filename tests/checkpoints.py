"""Tiny random transformers models of every family, and their GGUFs, written here as llama.cpp's converter would."""

import gguf
import numpy as np
import torch
import transformers as hf

from workbench.files.container import open_gguf

SIZES = {
    "vocab_size": 4096, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2, "head_dim": 32, "max_position_embeddings": 1024, "rms_norm_eps": 1e-6,
}  # fmt: skip
WINDOWED = {"sliding_window": 8, "query_pre_attn_scalar": 32}
GEMMA3_ROPE = {
    "full_attention": {"rope_type": "linear", "rope_theta": 1e6, "factor": 8.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}
GEMMA3_KEYS = {"attention.sliding_window": 8, "rope.freq_base": 1e6, "rope.scaling.factor": 8.0}
LLAMA3_ROPE = {
    "rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}  # fmt: skip
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 256}
YARN_KEYS = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 256}
BASE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}
# name: architecture, config class, its options, and the keys that say the same
CASES = {
    "gemma": ("gemma", "GemmaConfig", {}, {}),
    "gemma2": (
        "gemma2", "Gemma2Config", WINDOWED | {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 4.0},
        {"attention.sliding_window": 8, "attn_logit_softcapping": 3.0, "final_logit_softcapping": 4.0},
    ),
    "gemma2-27b": (
        "gemma2", "Gemma2Config", WINDOWED | {"num_hidden_layers": 46, "query_pre_attn_scalar": 16},
        {"attention.sliding_window": 8},
    ),
    "gemma3": (
        "gemma3", "Gemma3TextConfig", WINDOWED | {"num_hidden_layers": 6, "rope_parameters": GEMMA3_ROPE}, GEMMA3_KEYS,
    ),
    "gemma3-27b": (
        "gemma3", "Gemma3TextConfig",
        WINDOWED | {"num_hidden_layers": 62, "query_pre_attn_scalar": 16, "rope_parameters": GEMMA3_ROPE}, GEMMA3_KEYS,
    ),
    "llama3": ("llama", "LlamaConfig", {"rope_parameters": LLAMA3_ROPE}, {"rope.freq_base": 5e5}),
    "qwen2": ("qwen2", "Qwen2Config", BASE, {"rope.freq_base": 1e6}),
    "qwen3-yarn": ("qwen3", "Qwen3Config", {"rope_parameters": YARN}, YARN_KEYS | {"rope.freq_base": 1e4}),
    "qwen3-yarn-tuned": (
        "qwen3", "Qwen3Config",
        {"rope_parameters": YARN | {"beta_fast": 8.0, "beta_slow": 2.0, "attention_factor": 0.9, "truncate": False}},
        YARN_KEYS | {
            "rope.freq_base": 1e4, "rope.scaling.beta_fast": 8.0, "rope.scaling.yarn_beta_slow": 2.0,
            "rope.scaling.yarn_attn_factor": 0.9, "rope.scaling.yarn_truncate": False,
        },
    ),
    "qwen3moe": (
        "qwen3moe", "Qwen3MoeConfig",
        BASE | {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True},
        {"rope.freq_base": 1e6, "expert_count": 6, "expert_used_count": 2, "expert_feed_forward_length": 32},
    ),
}  # fmt: skip


def random_model(case):
    _, config, options, _ = CASES[case]
    torch.manual_seed(0)
    model = hf.AutoModelForCausalLM.from_config(getattr(hf, config)(**SIZES | options), attn_implementation="eager")
    for weight in model.parameters():
        weight.data += torch.randn_like(weight) * (0.2 if weight.ndim == 1 else 0.1)
    return model.eval()


def converted(model, family):
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[family.upper()], model.config.num_hidden_layers)
    for source, weight in model.named_parameters():
        values, layer = weight.detach().numpy(), source.split(".")[2:3]
        if "experts" in source:
            kinds = ["down"] if "down" in source else ["gate", "up"]
            yield from zip(
                [f"blk.{layer[0]}.ffn_{k}_exps.weight" for k in kinds], np.split(values, len(kinds), 1), strict=True
            )
            continue
        if family == "llama" and ("q_proj" in source or "k_proj" in source):
            values = values.reshape(-1, 2, 16, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
        yield (
            names.get_name(source, try_suffixes=[".weight", ".bias"]),
            values + (family[0] == "g" and "norm" in source),
        )
    if family == "llama":
        yield "rope_freqs.weight", (5e5 ** (-torch.arange(16) / 16) / model.model.rotary_emb.inv_freq).numpy()


def write(path, case, model, quant=gguf.GGMLQuantizationType.F32):
    family, _, _, keys = CASES[case]
    writer, config = gguf.GGUFWriter(path, family), model.config
    sizes = {
        "block_count": config.num_hidden_layers, "context_length": 1024, "embedding_length": 64,
        "feed_forward_length": 96, "attention.head_count": 4, "attention.head_count_kv": 2, "attention.key_length": 32,
        "attention.value_length": 32, "attention.layer_norm_rms_epsilon": 1e-6,
    }  # fmt: skip
    for key, value in (sizes | keys).items():
        adders = {int: writer.add_uint32, float: writer.add_float32, str: writer.add_string, bool: writer.add_bool}
        adders[type(value)](f"{family}.{key}", value)
    vocabulary = open_gguf("specimen:gemma2").metadata
    writer.add_tokenizer_model("llama")
    writer.add_token_list(vocabulary["tokenizer.ggml.tokens"])
    writer.add_token_scores(vocabulary["tokenizer.ggml.scores"].tolist())
    writer.add_token_types(vocabulary["tokenizer.ggml.token_type"].tolist())
    writer.add_bos_token_id(2)
    writer.add_eos_token_id(1)
    writer.add_add_space_prefix(False)
    for name, values in converted(model, family):
        kind = quant if values.ndim > 1 and "gate_inp" not in name else gguf.GGMLQuantizationType.F32
        kind = gguf.GGMLQuantizationType.Q8_0 if kind and "token_embd" in name else kind
        writer.add_tensor(name, gguf.quantize(np.ascontiguousarray(values, np.float32), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
