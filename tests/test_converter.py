"""Checkpoints of random shapes, written by llama.cpp's own converter. $WORKBENCH_SHAPES draws more of each family."""

import os
import random
import subprocess
import sys

import pytest
import torch
import transformers as hf
from checkpoints import GLOBAL, LOCAL, VISION, perturbed
from support import peer
from test_parity import stepwise

import workbench as wb

pytestmark = pytest.mark.slow
VOCAB_SIZE, IDS = 320, random.Random(0).choices(range(320), k=44)
PLAIN_ROPE = {"rope_type": "default", "rope_theta": 5e4}
# The converter takes only the tokenizers that it knows, so it is given a plain one to write.
CONVERT = f"""
import json, sys
from pathlib import Path
import gguf
from conversion import get_model_class

def set_vocab(self):
    self.gguf_writer.add_tokenizer_model("llama")
    self.gguf_writer.add_token_list([f"w{{id}}" for id in range({VOCAB_SIZE})])

for path in Path(sys.argv[1]).glob("*/config.json"):
    kind = get_model_class(json.loads(path.read_text())["architectures"][0])
    kind.no_mtp, out = True, path.with_name("m.gguf")
    fused = path.parent.name.endswith("1") and "oss" not in path.parent.name  # it cannot fuse gpt-oss's experts
    known = gguf.MODEL_TENSORS[kind.model_arch]
    fusions = dict(fuse_gate_up_exps=gguf.MODEL_TENSOR.FFN_GATE_UP_EXP, fuse_qkv=gguf.MODEL_TENSOR.ATTN_QKV)
    options = {{option: fused and tensor in known for option, tensor in fusions.items()}}
    model = kind(path.parent, gguf.LlamaFileType.ALL_F32, out, **options)
    type(getattr(model, "impl", model)).set_vocab = set_vocab
    counted = path.with_name("tokenizer.json")  # to find the embedding's spare rows
    counted.write_text(json.dumps({{"model": {{"vocab": [0] * {VOCAB_SIZE}}}, "added_tokens": []}}))
    model.write()
    counted.unlink()
"""


def yarn(pick, **more):
    return {
        "rope_type": "yarn", "rope_theta": pick(1e4, 1.5e5), "factor": pick(4.0, 32.0), "beta_slow": 1.0,
        "beta_fast": pick(32.0, 8.0), "original_max_position_embeddings": pick(16, 64, 4096), **more,
    }  # fmt: skip


def gemma4(pick, sizes):
    kinds, experts = [LOCAL, GLOBAL, *(pick(LOCAL, GLOBAL) for _ in range(pick(0, 1, 3))), GLOBAL], pick(False, True)
    k_as_v = pick(False, True)
    return hf.Gemma4TextConfig(**sizes | {
        "num_hidden_layers": len(kinds), "layer_types": kinds, "sliding_window": pick(5, 16, 100),
        "global_head_dim": pick(32, 64, 96), "num_kv_shared_layers": pick(0, 1, len(kinds) - 2),
        "use_double_wide_mlp": pick(False, True), "hidden_size_per_layer_input": pick(0, 8, 32),
        "vocab_size_per_layer_input": VOCAB_SIZE, "final_logit_softcapping": pick(None, 5.0),
        "attention_k_eq_v": k_as_v, "num_global_key_value_heads": 1 if k_as_v else None, "enable_moe_block": experts,
        **({"num_experts": 6, "top_k_experts": pick(1, 4), "moe_intermediate_size": pick(16, 40)} if experts else {}),
        "rope_parameters": {
            LOCAL: {"rope_type": "default", "rope_theta": pick(1e4, 500.0)},
            GLOBAL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": pick(0.25, 0.5)},
        },
    })  # fmt: skip


def qwen35(pick, sizes, kind=hf.Qwen3_5TextConfig, **more):
    key_heads, interval, share = pick(1, 2, 3), pick(2, 3, 4), pick(0.25, 0.5)
    return kind(**sizes | more | {
        "num_hidden_layers": interval + pick(0, 1, 2), "full_attention_interval": interval, "head_dim": 32,
        "linear_conv_kernel_dim": pick(2, 4), "linear_key_head_dim": pick(8, 16, 24),
        "linear_value_head_dim": pick(8, 16, 72), "linear_num_key_heads": key_heads,
        "linear_num_value_heads": key_heads * pick(1, 2, 3),
        "rope_parameters": {
            "rope_type": "default", "rope_theta": pick(1e4, 1e7), "partial_rotary_factor": share,
            "mrope_section": [int(16 * share) - 2, 1, 1], "mrope_interleaved": True,
        },
    })  # fmt: skip


def qwen35moe(pick, sizes):
    return qwen35(
        pick, sizes, hf.Qwen3_5MoeTextConfig, num_experts=pick(4, 9), num_experts_per_tok=pick(1, 3),
        moe_intermediate_size=pick(16, 40), shared_expert_intermediate_size=pick(16, 48),
    )  # fmt: skip


def gpt_oss(pick, sizes):
    return hf.GptOssConfig(
        **sizes, num_local_experts=pick(4, 7), num_experts_per_tok=pick(1, 4), sliding_window=pick(4, 17, 128),
        rope_parameters=yarn(pick, truncate=pick(False, True)),
    )  # fmt: skip


def mistral3(pick, sizes):
    rope = yarn(pick, mscale=1.0, mscale_all_dim=pick(1.0, 0.5), llama_4_scaling_beta=pick(0.1, 0.4))
    return hf.Ministral3Config(**sizes, rope_parameters=rope)


def phi3(pick, sizes):
    heads, size, share = sizes["num_attention_heads"], sizes.pop("head_dim"), pick(1.0, 0.75)
    factors = {
        f"{kind}_factor": [pick(1.0, 1.5, 9.0) for _ in range(int(size * share) // 2)] for kind in ("short", "long")
    }
    rope = {"rope_theta": 1e4, "partial_rotary_factor": share} | pick({}, {"rope_type": "longrope", **factors})
    return hf.Phi3Config(
        **sizes | {"hidden_size": heads * size}, rope_parameters={"rope_type": "default"} | rope,
        original_max_position_embeddings=pick(32, 64), sliding_window=pick(None, 12, 2047),
    )  # fmt: skip


def routing(pick):
    groups = pick(1, 3, 4)
    return {
        "n_routed_experts": 12, "num_experts_per_tok": pick(2, 3), "n_group": groups, "topk_group": min(groups, 2),
        "n_shared_experts": pick(1, 2), "moe_intermediate_size": pick(16, 40), "num_hidden_layers": 3,
        "routed_scaling_factor": pick(1.0, 2.5), "first_k_dense_replace": pick(0, 1, 2), "norm_topk_prob": True,
    }  # fmt: skip


def latent(pick, sizes):
    mscale = pick(1.0, 0.707)
    del sizes["head_dim"]
    return sizes | routing(pick) | {
        "num_key_value_heads": sizes["num_attention_heads"], "q_lora_rank": pick(None, 24),
        "kv_lora_rank": pick(16, 40), "qk_nope_head_dim": pick(8, 24), "qk_rope_head_dim": pick(4, 16),
        "v_head_dim": pick(8, 24, 48),
        "rope_parameters": pick(yarn(pick), *[yarn(pick, mscale=mscale, mscale_all_dim=mscale)] * 3, PLAIN_ROPE.copy()),
    }  # fmt: skip


def deepseek_v2(pick, sizes):
    return hf.DeepseekV2Config(**latent(pick, sizes) | {"topk_method": "group_limited_greedy", "norm_topk_prob": False})


def deepseek_v3(pick, sizes):
    return hf.DeepseekV3Config(**latent(pick, sizes), scoring_func="sigmoid")


def glm4_moe_lite(pick, sizes):
    return hf.Glm4MoeLiteConfig(**latent(pick, sizes) | {"first_k_dense_replace": 1}, scoring_func="sigmoid")


def glm4moe(pick, sizes):
    more = {"use_qk_norm": pick(False, True), "attention_bias": pick(False, True), "norm_topk_prob": pick(False, True)}
    return hf.Glm4MoeConfig(**sizes | routing(pick) | more)


def qwen3next(pick, sizes):
    return qwen35(
        pick, sizes, hf.Qwen3NextConfig, num_experts=pick(4, 9), num_experts_per_tok=pick(1, 3),
        moe_intermediate_size=pick(16, 40), shared_expert_intermediate_size=pick(16, 48),
    )  # fmt: skip


def qwen3vl(pick, sizes, kind=hf.Qwen3VLConfig, **more):
    rope = PLAIN_ROPE | {"mrope_section": [sizes["head_dim"] // 2 - 2, 1, 1], "mrope_interleaved": True}
    text = sizes | more | {"rope_parameters": rope}
    return kind(text_config=text, vision_config=VISION, tie_word_embeddings=sizes["tie_word_embeddings"])


def qwen3vlmoe(pick, sizes):
    experts = {"num_experts": pick(4, 9), "num_experts_per_tok": pick(1, 3), "moe_intermediate_size": pick(16, 40)}
    return qwen3vl(pick, sizes, hf.Qwen3VLMoeConfig, **experts)


def minimax_m2(pick, sizes):
    turning = sizes["head_dim"] // pick(1, 2)
    return hf.MiniMaxM2Config(
        **sizes,
        num_local_experts=pick(4, 9),
        num_experts_per_tok=pick(1, 3),
        rotary_dim=turning,
        scoring_func="sigmoid",
    )


def smollm3(pick, sizes):
    return hf.SmolLM3Config(**sizes | {"num_hidden_layers": 5}, no_rope_layers=[pick(0, 1), 1, pick(0, 1), 0, 1])


def granite(pick, sizes):
    sizes["hidden_size"] = sizes["num_attention_heads"] * sizes.pop("head_dim")
    return hf.GraniteConfig(
        **sizes, embedding_multiplier=pick(1.0, 12.0), residual_multiplier=pick(0.22, 0.5),
        attention_multiplier=pick(0.05, 0.3), logits_scaling=pick(1.0, 8.0), attention_bias=pick(False, True),
    )  # fmt: skip


def lfm2(pick, sizes):
    sizes["hidden_size"], eps = sizes["num_attention_heads"] * sizes.pop("head_dim"), sizes.pop("rms_norm_eps")
    return hf.Lfm2Config(
        **sizes | {"num_hidden_layers": 4}, full_attn_idxs=pick([2], [0, 3], [1, 2]), conv_L_cache=pick(2, 3, 4),
        norm_eps=eps, block_multiple_of=8, block_auto_adjust_ff_dim=pick(False, True),
    )  # fmt: skip


FAMILIES = [
    gemma4, qwen35, qwen35moe, gpt_oss, mistral3, phi3, deepseek_v2, deepseek_v3, glm4_moe_lite, glm4moe, qwen3next,
    qwen3vl, qwen3vlmoe, minimax_m2, smollm3, granite, lfm2,
]  # fmt: skip
DRAWS = [(family, seed) for family in FAMILIES for seed in range(int(os.environ.get("WORKBENCH_SHAPES", 3)))]


def checkpoint(family, seed):
    draws = random.Random(f"{family.__name__} {seed}")
    pick = lambda *choices: draws.choice(choices)  # noqa: E731
    kv_heads = pick(1, 2, 3)
    sizes = {
        "vocab_size": VOCAB_SIZE, "hidden_size": kv_heads * pick(24, 48), "intermediate_size": pick(32, 72),
        "num_hidden_layers": pick(1, 2, 5), "num_key_value_heads": kv_heads, "head_dim": pick(8, 16, 40),
        "num_attention_heads": kv_heads * pick(1, 2, 4), "max_position_embeddings": 256, "pad_token_id": 0,
        "rms_norm_eps": pick(1e-6, 1e-5, 1e-3), "tie_word_embeddings": pick(False, True), "eos_token_id": 1,
    }  # fmt: skip
    return perturbed(family(pick, sizes))


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    source, folder = peer("src/*/vendor/llama.cpp"), tmp_path_factory.mktemp("converted")
    for family, seed in DRAWS:
        model = checkpoint(family, seed)
        for weight in model.parameters() if family is qwen3vlmoe else ():
            weight.data = weight.mT.contiguous() if weight.ndim == 3 else weight  # as the published experts are
        model.save_pretrained(folder / f"{family.__name__}-{seed}")
    environment = os.environ | {"PYTHONPATH": f"{source}{os.pathsep}{source / 'gguf-py'}"}
    done = subprocess.run([sys.executable, "-c", CONVERT, folder], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return folder


@pytest.mark.parametrize(("family", "seed"), DRAWS)
def test_logits_taps_and_weights_match_the_checkpoint(converted, family, seed):
    folder = converted / f"{family.__name__}-{seed}"
    expected = checkpoint(family, seed)(torch.tensor([IDS])).logits[0]
    for backend in "reference", "cpu":
        model = wb.load(folder / "m.gguf", backend)
        assert (model.logits(IDS) - expected).abs().max() < 1e-3
        assert (stepwise(model, IDS, 1) - expected).abs().max() < 1e-3
        assert (model.run([[IDS[:17], IDS[17:19], IDS[19:]]], stepwise=True)[:] - expected).abs().max() < 1e-3
    comparison = wb.compare(folder, folder / "m.gguf", IDS)
    assert comparison.ok, comparison
    assert [each for each in wb.doctor(model, probe=False).findings if each.severity == "error"] == []
