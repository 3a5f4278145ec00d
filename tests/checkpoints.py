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
LONG_ROPE = {
    "rope_type": "longrope", "rope_theta": 1e4, "partial_rotary_factor": 0.75, "original_max_position_embeddings": 32,
    "short_factor": np.linspace(1, 2, 6).tolist(), "long_factor": np.linspace(1.5, 30, 6).tolist(),
}  # fmt: skip
LOCAL, GLOBAL = "sliding_attention", "full_attention"
GEMMA4 = {"sliding_window": 8, "global_head_dim": 64, "final_logit_softcapping": 6.0}
GEMMA4_KEYS = {
    "attention.sliding_window": 8, "rope.freq_base": 1e6, "final_logit_softcapping": 6.0, "attention.key_length": 64,
    "attention.value_length": 64, "attention.key_length_swa": 32, "attention.value_length_swa": 32,
    "rope.dimension_count_swa": 32,
}  # fmt: skip
DELTA_NET = {
    "num_hidden_layers": 3, "full_attention_interval": 2, "linear_conv_kernel_dim": 3, "linear_key_head_dim": 16,
    "linear_value_head_dim": 32, "linear_num_key_heads": 2, "linear_num_value_heads": 6,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "mrope_section": [2, 1, 1]},
}  # fmt: skip
DELTA_NET_KEYS = {
    "full_attention_interval": 2, "ssm.conv_kernel": 3, "ssm.state_size": 16, "ssm.group_count": 2,
    "ssm.time_step_rank": 6, "ssm.inner_size": 192, "rope.freq_base": 1e7, "rope.dimension_count": 8,
    "rope.dimension_sections": [2, 1, 1, 0],
}  # fmt: skip
ROUTED = {
    "n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 32, "n_shared_experts": 2, "n_group": 4,
    "topk_group": 2, "routed_scaling_factor": 2.5, "first_k_dense_replace": 1, "num_hidden_layers": 3,
}  # fmt: skip
ROUTED_KEYS = {
    "expert_count": 8, "expert_used_count": 3, "expert_feed_forward_length": 32, "expert_shared_count": 2,
    "expert_group_count": 4, "expert_group_used_count": 2, "expert_weights_scale": 2.5, "leading_dense_block_count": 1,
}  # fmt: skip
SIGMOID_KEYS = {"expert_gating_func": 2, "expert_weights_norm": True}
LATENT = ROUTED | {
    "num_key_value_heads": 4, "kv_lora_rank": 32, "qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 32,
    "head_dim": 16, "rope_parameters": YARN | {"mscale": 0.707, "mscale_all_dim": 0.707},
}  # fmt: skip
LATENT_KEYS = ROUTED_KEYS | YARN_KEYS | {
    "attention.kv_lora_rank": 32, "attention.key_length": 48, "rope.dimension_count": 16, "rope.freq_base": 1e4,
    "rope.scaling.yarn_log_multiplier": 0.0707,
}  # fmt: skip
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
EXPERTS_KEYS = {"expert_count": 5, "expert_used_count": 2, "expert_feed_forward_length": 32}
VISION = {"depth": 1, "num_heads": 2, "hidden_size": 16, "intermediate_size": 16, "deepstack_visual_indexes": [0]}
MROPE = {"rope_parameters": BASE["rope_parameters"] | {"mrope_section": [6, 5, 5]}}
MROPE_KEYS = {"rope.freq_base": 1e6, "rope.dimension_sections": [6, 5, 5, 0], "n_deepstack_layers": 1}
HALF_ROPE = {"rope_parameters": BASE["rope_parameters"] | {"partial_rotary_factor": 0.5}}
HALF_ROPE_KEYS = {"rope.freq_base": 1e6, "rope.dimension_count": 16}
NARROW_KEYS = {"rope.freq_base": 1e6, "attention.key_length": 16, "attention.value_length": 16}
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
    "mistral3": (
        "mistral3", "Ministral3Config",
        {"rope_parameters": YARN | {
            "original_max_position_embeddings": 12, "mscale": 1.0, "mscale_all_dim": 0.5, "llama_4_scaling_beta": 0.3,
        }},
        YARN_KEYS | {
            "rope.freq_base": 1e4, "rope.scaling.original_context_length": 12, "rope.scaling.yarn_log_multiplier": 0.5,
            "attention.temperature_scale": 0.3,
        },
    ),
    "phi3": (
        "phi3", "Phi3Config",
        {
            "rope_parameters": LONG_ROPE, "original_max_position_embeddings": 32, "sliding_window": 20, "head_dim": 16,
            "pad_token_id": 0, "eos_token_id": 1,
        },
        {
            "rope.dimension_count": 12, "rope.scaling.original_context_length": 32, "attention.sliding_window": 20,
            "rope.scaling.attn_factor": 2**0.5, "attention.key_length": 16, "attention.value_length": 16,
        },
    ),
    "gpt-oss": (
        "gpt-oss", "GptOssConfig",
        {"num_local_experts": 5, "num_experts_per_tok": 3, "sliding_window": 8, "num_hidden_layers": 3},
        YARN_KEYS | {
            "rope.freq_base": 1.5e5, "rope.scaling.factor": 32.0, "rope.scaling.original_context_length": 4096,
            "attention.sliding_window": 8, "expert_count": 5, "expert_used_count": 3, "expert_feed_forward_length": 96,
        },
    ),
    "gemma4": (
        "gemma4", "Gemma4TextConfig",
        GEMMA4 | {
            "num_hidden_layers": 6, "layer_types": [LOCAL, GLOBAL, LOCAL, LOCAL, LOCAL, GLOBAL],
            "num_kv_shared_layers": 2, "use_double_wide_mlp": True, "hidden_size_per_layer_input": 32,
            "vocab_size_per_layer_input": 4096,
        },
        GEMMA4_KEYS | {
            "attention.sliding_window_pattern": [True, False, True, True, True, False], "attention.shared_kv_layers": 2,
            "feed_forward_length": [96] * 4 + [192] * 2, "embedding_length_per_layer_input": 32,
        },
    ),
    "gemma4-experts": (
        "gemma4", "Gemma4TextConfig",
        GEMMA4 | {
            "layer_types": [LOCAL, GLOBAL], "hidden_size_per_layer_input": 0, "attention_k_eq_v": True,
            "num_global_key_value_heads": 1, "enable_moe_block": True, "num_experts": 5, "top_k_experts": 3,
            "moe_intermediate_size": 32,
        },
        GEMMA4_KEYS | {
            "attention.sliding_window_pattern": [True, False], "attention.head_count_kv": [2, 1], "expert_count": 5,
            "expert_used_count": 3, "expert_feed_forward_length": 32,
        },
    ),
    "qwen35": ("qwen35", "Qwen3_5TextConfig", DELTA_NET, DELTA_NET_KEYS),
    "qwen35moe": (
        "qwen35moe", "Qwen3_5MoeTextConfig",
        DELTA_NET | {
            "num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 32,
            "shared_expert_intermediate_size": 64,
        },
        DELTA_NET_KEYS | {
            "expert_count": 5, "expert_used_count": 2, "expert_feed_forward_length": 32,
            "expert_shared_feed_forward_length": 64,
        },
    ),
    # These two are written as the first converters did: with ssm_in, and with attn_kv_b and no gating key.
    "qwen3next": (
        "qwen3next", "Qwen3NextConfig",
        DELTA_NET | EXPERTS | BASE | {"shared_expert_intermediate_size": 64},
        {key: value for key, value in DELTA_NET_KEYS.items() if "sections" not in key} | EXPERTS_KEYS
        | {"expert_shared_feed_forward_length": 64, "rope.freq_base": 1e6},
    ),
    "deepseek-v2": (
        "deepseek2", "DeepseekV2Config", LATENT | {"q_lora_rank": None, "topk_method": "group_limited_greedy"},
        LATENT_KEYS | {"attention.head_count_kv": 4},
    ),
    "deepseek-v3": (
        "deepseek2", "DeepseekV3Config", LATENT | {"q_lora_rank": 64},
        LATENT_KEYS | SIGMOID_KEYS | {
            "attention.q_lora_rank": 64, "attention.head_count_kv": 1, "attention.key_length_mla": 48,
            "attention.value_length_mla": 32,
        },
    ),
    "glm4moe": (
        "glm4moe", "Glm4MoeConfig", ROUTED | HALF_ROPE | {"attention_bias": True, "use_qk_norm": True},
        ROUTED_KEYS | SIGMOID_KEYS | HALF_ROPE_KEYS,
    ),
    "minimax-m2": (
        "minimax-m2", "MiniMaxM2Config",
        HALF_ROPE | {"num_local_experts": 5, "num_experts_per_tok": 2, "bos_token_id": 2, "eos_token_id": 1},
        HALF_ROPE_KEYS | EXPERTS_KEYS | {"expert_feed_forward_length": 96, "expert_gating_func": 2},
    ),
    "qwen3vl": ("qwen3vl", "Qwen3VLConfig", MROPE, MROPE_KEYS),
    "qwen3vlmoe": ("qwen3vlmoe", "Qwen3VLMoeConfig", MROPE | EXPERTS, MROPE_KEYS | EXPERTS_KEYS),
    "smollm3": (
        "smollm3", "SmolLM3Config",
        BASE | {"num_hidden_layers": 5, "pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 1},
        {"rope.freq_base": 1e6},
    ),
    "granite": (
        "granite", "GraniteConfig",
        BASE | {
            "embedding_multiplier": 12.0, "residual_multiplier": 0.25, "attention_multiplier": 0.1,
            "logits_scaling": 4.0,
        },
        {
            "rope.freq_base": 1e6, "embedding_scale": 12.0, "residual_scale": 0.25, "attention.scale": 0.1,
            "logit_scale": 4.0,
        },
    ),
    "lfm2": (
        "lfm2", "Lfm2Config",
        BASE | {
            "num_hidden_layers": 3, "full_attn_idxs": [1], "block_auto_adjust_ff_dim": False, "norm_eps": 1e-6,
            "head_dim": 16,
        },
        NARROW_KEYS | {"attention.head_count_kv": [0, 2, 0], "shortconv.l_cache": 3},
    ),
}  # fmt: skip
PLUS_ONE = ("gemma", "gemma2", "gemma3", "qwen35", "qwen35moe", "qwen3next")
INTERLEAVED = ("llama", "mistral3", "smollm3", "granite")
OWN_NAMES = {
    "sinks": "attn_sinks.weight", "layer_scalar": "layer_output_scale.weight", "router.scale": "ffn_gate_inp.scale",
    "per_expert_scale": "ffn_down_exps.scale", "dt_bias": "ssm_dt.bias", "correction_bias": "exp_probs_b.bias",
    "qkvz.weight": "ssm_in.weight",
}  # fmt: skip


def random_model(case):
    _, config, options, _ = CASES[case]
    settings = {"text_config": SIZES | options, "vision_config": VISION} if "VL" in config else SIZES | options
    return perturbed(getattr(hf, config)(**settings))


def perturbed(config):
    """A model in which every weight matters, as a freshly made one's zeros and ones do not."""
    torch.manual_seed(0)
    causal = type(config) in hf.MODEL_FOR_CAUSAL_LM_MAPPING
    model = (hf.AutoModelForCausalLM if causal else hf.AutoModelForImageTextToText).from_config(
        config, attn_implementation="eager"
    )
    for weight in model.parameters():
        weight.data += torch.randn_like(weight) * (0.2 if weight.ndim == 1 else 0.1)
    for name, weight in model.state_dict().items():
        if name.endswith("layer_scalar"):
            weight.uniform_(0.5, 1.5)
        elif name.endswith("A_log"):
            weight.uniform_(-4, 0)  # so that the state remembers something
        elif name.endswith("correction_bias"):
            weight.normal_(0, 0.1)
        elif name.endswith("gate_up_proj_bias"):
            weight *= 40  # so that the clamps bite
    return model.eval()


def tiled(name, values):
    """A delta-net's value heads, from 2 groups of 3 to 3 tiles of 2."""
    axis, skipped = (1 if "out_proj" in name else 0), (64 if "qkv" in name or "conv1d" in name else 0)
    qk, heads = np.split(values.swapaxes(0, axis), [skipped])
    return np.concatenate([qk, heads.reshape(2, 3, -1).swapaxes(0, 1).reshape(heads.shape)]).swapaxes(0, axis)


def converted(model, family):
    architecture = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == family)
    names = gguf.get_tensor_name_map(architecture, model.config.get_text_config().num_hidden_layers)
    for source, weight in model.state_dict().items():
        source = source.replace("language_model.", "")
        values, layer = weight.numpy(), f"blk.{source.split('.')[2:3] and source.split('.')[2]}."
        if "visual" in source or (source == "lm_head.weight" and model.config.tie_word_embeddings):
            continue
        if "kv_b_proj" in source and model.config.q_lora_rank:
            keys, values = np.split(values.reshape(4, 64, -1), 2, 1)
            yield from {f"{layer}attn_k_b.weight": keys.swapaxes(1, 2), f"{layer}attn_v_b.weight": values}.items()
            continue
        if ".experts." in source:
            suffix = "bias" if source.endswith("bias") else "weight"
            values = values.swapaxes(1, 2) if family == "gpt-oss" and suffix == "weight" else values
            if "down" in source or family == "gemma4":
                yield f"{layer}ffn_{'down' if 'down' in source else 'gate_up'}_exps.{suffix}", values
            else:
                halves = (values[:, ::2], values[:, 1::2]) if family == "gpt-oss" else np.split(values, 2, 1)
                yield from zip([f"{layer}ffn_{kind}_exps.{suffix}" for kind in ("gate", "up")], halves, strict=True)
            continue
        if family in INTERLEAVED and ("q_proj" in source or "k_proj" in source):
            values = values.reshape(-1, 2, 16, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
        if ("linear_attn" in source and "norm" not in source) or "conv.conv" in source:
            values = -np.exp(values) if "A_log" in source else values.squeeze()
            values = tiled(source, values) if "qwen35" in family else values
        elif "norm" in source and "linear_attn" not in source and family in PLUS_ONE:
            values = values + 1
        own = [layer + name for ending, name in OWN_NAMES.items() if source.endswith(ending)]
        yield own[0] if own else names.get_name(source, try_suffixes=[".weight", ".bias"]), values
    if family == "llama":
        yield "rope_freqs.weight", (5e5 ** (-torch.arange(16) / 16) / model.model.rotary_emb.inv_freq).numpy()
    if family == "gemma4":
        yield "rope_freqs.weight", np.array([1.0] * 8 + [1e30] * 24)
    if family == "phi3":
        yield from (
            (f"rope_factors_{kind}.weight", np.array(LONG_ROPE[f"{kind}_factor"])) for kind in ("long", "short")
        )


def write(path, case, model, quant=gguf.GGMLQuantizationType.F32):
    family, _, _, keys = CASES[case]
    writer, config = gguf.GGUFWriter(path, family), model.config.get_text_config()
    sizes = {
        "block_count": config.num_hidden_layers, "context_length": 1024, "embedding_length": 64,
        "feed_forward_length": 96, "attention.head_count": 4, "attention.head_count_kv": 2, "attention.key_length": 32,
        "attention.value_length": 32, "attention.layer_norm_rms_epsilon": 1e-6,
    }  # fmt: skip
    for key, value in (sizes | keys).items():
        adders = {int: writer.add_uint32, float: writer.add_float32, str: writer.add_string, bool: writer.add_bool}
        adders[list] = writer.add_array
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
        is_matrix = values.ndim > 1 and not any(word in name for word in ("gate_inp", "conv1d", "conv.conv", "bias"))
        kind = quant if is_matrix else gguf.GGMLQuantizationType.F32
        kind = gguf.GGMLQuantizationType.Q8_0 if kind and "token_embd" in name else kind
        writer.add_tensor(name, gguf.quantize(np.ascontiguousarray(values, np.float32), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
