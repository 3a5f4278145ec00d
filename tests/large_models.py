"""The settings of ten large published models, under the names and in the nesting of their config.json."""

import json

LOCAL, GLOBAL = "sliding_attention", "full_attention"


def model(kind, name, layers, width, inner, heads, vocabulary, context, epsilon=1e-6, **more):
    """`heads` are those of queries and of keys, and their size if it is stated."""
    return {
        **({"architectures": [name]} if name else {}), "model_type": kind, "num_hidden_layers": layers,
        "hidden_size": width, **({"intermediate_size": inner} if inner else {}),
        **dict(zip(["num_attention_heads", "num_key_value_heads", "head_dim"], heads, strict=False)),
        "vocab_size": vocabulary, "max_position_embeddings": context, "rms_norm_eps": epsilon, **more,
    }  # fmt: skip


def yarn(factor, beta_fast, **more):
    return {"factor": factor, "beta_fast": beta_fast, "beta_slow": 1.0, "original_max_position_embeddings": 4096} | more


LATENT = {
    "q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128,
    "moe_intermediate_size": 2048, "n_shared_experts": 1, "num_experts_per_tok": 8, "norm_topk_prob": True,
    "scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1,
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    "auto_map": {"AutoConfig": "configuration_deepseek.DeepseekV3Config"},
}  # fmt: skip
LATENT_YARN = {"type": "yarn", "mscale": 1.0, "mscale_all_dim": 1.0}
TOWER = {"hidden_size": 1152, "intermediate_size": 4304}
CONFIGS = {
    "DeepSeek-V3": model(
        "deepseek_v3", "DeepseekV3ForCausalLM", 61, 7168, 18432, (128, 128), 129280, 163840, **LATENT,
        first_k_dense_replace=3, n_routed_experts=256, n_group=8, topk_group=4, routed_scaling_factor=2.5,
        num_nextn_predict_layers=1, rope_theta=10000, rope_scaling=yarn(40, 32, **LATENT_YARN),
    ),
    "Kimi-K2": model(
        "kimi_k2", "DeepseekV3ForCausalLM", 61, 7168, 18432, (64, 64), 163840, 131072, **LATENT,
        first_k_dense_replace=1, n_routed_experts=384, n_group=1, topk_group=1, routed_scaling_factor=2.827,
        num_nextn_predict_layers=0, rope_theta=5e4, rope_scaling=yarn(32.0, 1.0, **LATENT_YARN),
    ),
    "GLM-4.5-Air": model(
        "glm4_moe", "Glm4MoeForCausalLM", 46, 4096, 10944, (96, 8, 128), 151552, 131072, 1e-5, attention_bias=True,
        first_k_dense_replace=1, moe_intermediate_size=1408, n_routed_experts=128, n_shared_experts=1, n_group=1,
        topk_group=1, num_experts_per_tok=8, norm_topk_prob=True, routed_scaling_factor=1.0, use_qk_norm=False,
        num_nextn_predict_layers=1, partial_rotary_factor=0.5, rope_theta=1000000,
    ),
    "Qwen3-235B-A22B": model(
        "qwen3_moe", "Qwen3MoeForCausalLM", 94, 4096, 12288, (64, 4, 128), 151936, 40960, moe_intermediate_size=1536,
        num_experts=128, num_experts_per_tok=8, norm_topk_prob=True, mlp_only_layers=[], rope_theta=1e6,
    ),
    "Qwen3-Next-80B-A3B": model(
        "qwen3_next", "Qwen3NextForCausalLM", 48, 2048, 5120, (16, 2, 256), 151936, 262144, num_experts=512,
        num_experts_per_tok=10, full_attention_interval=4, linear_conv_kernel_dim=4, linear_key_head_dim=128,
        linear_value_head_dim=128, linear_num_key_heads=16,
        linear_num_value_heads=32, moe_intermediate_size=512, shared_expert_intermediate_size=512, norm_topk_prob=True,
        partial_rotary_factor=0.25, rope_theta=10000000,
    ),
    "gpt-oss-120b": model(
        "gpt_oss", "GptOssForCausalLM", 36, 2880, 2880, (64, 8, 64), 201088, 131072, 1e-5, attention_bias=True,
        layer_types=[LOCAL, GLOBAL] * 18, sliding_window=128, num_local_experts=128, num_experts_per_tok=4,
        swiglu_limit=7.0, rope_theta=150000, rope_scaling=yarn(32.0, 32.0, rope_type="yarn", truncate=False),
        quantization_config={"quant_method": "mxfp4"},
    ),
    "Llama-3.1-405B": model(
        "llama", "LlamaForCausalLM", 126, 16384, 53248, (128, 8), 128256, 131072, 1e-5, rope_theta=5e5,
        rope_scaling={
            "rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        },
    ),
    "gemma-3-27b": {
        "architectures": ["Gemma3ForConditionalGeneration"], "model_type": "gemma3",
        "text_config": model(
            "gemma3_text", None, 62, 5376, 21504, (32, 16, 128), 262208, 131072, query_pre_attn_scalar=168,
            sliding_window=1024, rope_scaling={"rope_type": "linear", "factor": 8.0},
        ),
        "vision_config": TOWER | {
            "model_type": "siglip_vision_model", "num_hidden_layers": 27, "num_attention_heads": 16, "image_size": 896,
            "patch_size": 14, "vision_use_head": False,
        },
    },
    "gemma-4-31B": {
        "architectures": ["Gemma4ForConditionalGeneration"], "model_type": "gemma4", "tie_word_embeddings": True,
        "text_config": model(
            "gemma4_text", None, 60, 5376, 21504, (32, 16, 256), 262144, 262144, global_head_dim=512,
            num_global_key_value_heads=4, attention_k_eq_v=True, layer_types=([LOCAL] * 5 + [GLOBAL]) * 10,
            sliding_window=1024, final_logit_softcapping=30.0, hidden_size_per_layer_input=0, num_kv_shared_layers=0,
            rope_parameters={
                GLOBAL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
                LOCAL: {"rope_type": "default", "rope_theta": 1e4},
            },
        ),
        "vision_config": TOWER | {
            "model_type": "gemma4_vision", "num_hidden_layers": 27, "num_attention_heads": 16, "head_dim": 72,
            "num_key_value_heads": 16, "patch_size": 16, "standardize": True,
        },
    },
    "MiniMax-M2.5": model(
        "minimax_m2", "MiniMaxM2ForCausalLM", 62, 3072, 1536, (48, 8, 128), 200064, 196608, num_local_experts=256,
        num_experts_per_tok=8, scoring_func="sigmoid", use_routing_bias=True, rotary_dim=64, rope_theta=5000000,
    ),
}  # fmt: skip


def write_config(folder, config, **text):
    """`text` changes settings of the language model."""
    config = json.loads(json.dumps(config))
    config.get("text_config", config).update(text)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return folder
