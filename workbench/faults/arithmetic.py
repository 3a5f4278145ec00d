"""The faults that change the logits."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from workbench.engine.parts import Parts
from workbench.faults import mistakes
from workbench.faults.fault import GITHUB, LLAMA_CPP, TRANSFORMERS, VLLM, Fault
from workbench.files import keys as key
from workbench.files.conventions import NIBBLES
from workbench.files.families import Has, architectures_where
from workbench.files.specs import AttentionSpec, DeltaNetSpec
from workbench.kernels.quantized import DECODABLE, FLOATS, Quant

LONG = "a prompt of several hundred tokens"
LOGPROBS = "a sample with log-probabilities"
SCALED_EMBEDDING = architectures_where(lambda family: family.scales_embedding)
LOCAL_ROPE = architectures_where(mistakes.has_local_rope)


def having(feature: Has) -> tuple[str, ...]:
    return architectures_where(lambda family: family.has(feature))


def reading(name: str) -> tuple[str, ...]:
    return architectures_where(lambda family: family.reads(name))


def in_some_layer(test: Callable[[AttentionSpec], object]) -> Callable[[Parts], bool]:
    return lambda parts: any(map(test, parts.config.attention.values()))


PARTIAL_ROPE = in_some_layer(lambda spec: 0 < 2 * spec.rope.pairs < spec.head_dim)
RECURRENT = reading(key.ATTENTION_INTERVAL) + reading(key.CONV_TAPS)
PLAIN_QKV = architectures_where(lambda family: not family.reads(key.KV_RANK))

# fmt: off
ARITHMETIC = (
    Fault(
        "norm_plus_one", "Adds 1 to norm weights that are already complete as stored.",
        lambda parts: mistakes.shift_norms(parts, +1),
        symptom="Text in many scripts, or nothing but padding.",
        fix="Use a plain RMSNorm, x * w; or keep x * (1 + w) and subtract 1 from each norm weight at load.",
        first_visible_at="attn_norm", report=VLLM + "31464",
    ),
    Fault(
        "norm_minus_one", "Subtracts 1 from the norm weights, or never adds it, and uses a plain norm.",
        lambda parts: mistakes.shift_norms(parts, -1),
        symptom="Junk.",
        fix="Multiply by the norm weights as the GGUF stores them.",
        first_visible_at="attn_norm", report=LLAMA_CPP + "5631",
    ),
    Fault(
        "output_norm_minus_one", "Subtracts 1 from the final norm's weights alone.",
        lambda parts: parts.map_values(f"{parts.config.family.output_norm}.weight", lambda weight: weight - 1),
        symptom="Coherent text, with a far higher perplexity.",
        fix="Treat output_norm as every other norm: multiply by its weights as stored.",
        first_visible_at="output_norm", report=GITHUB + "kekzl/imp/issues/1289",
    ),
    Fault(
        "embedding_bytes_as_floats", "Takes the embedding's quantized bytes for its values.",
        mistakes.embedding_bytes_as_floats,
        needs=("a quantized embedding", lambda parts: parts.tensors[mistakes.EMBEDDING].quant not in FLOATS),
        symptom="Junk in many scripts, though the file loaded cleanly.",
        fix="Dequantize the rows that are looked up, by the type of token_embd.weight.",
        first_visible_at="embed", report=VLLM + "30424",
    ),
    Fault(
        "embedding_not_loaded", "Silences a load error, so the embedding keeps its initial values.",
        mistakes.embedding_not_loaded,
        symptom="Junk.",
        fix="Load token_embd.weight, and make a tensor that fails to load an error.",
        first_visible_at="embed", report=VLLM + "30421",
    ),
    Fault(
        "embedding_scale_missing", "Does not multiply the embeddings by sqrt(hidden size).",
        lambda parts: mistakes.scale_embedding(parts, -0.5),
        symptom="Junk.",
        fix="Multiply the looked-up rows by sqrt(hidden size), on the input side only.",
        first_visible_at="embed", families=SCALED_EMBEDDING, report=VLLM + "48010",
    ),
    Fault(
        "embedding_scale_twice", "Multiplies the embeddings by sqrt(hidden size) twice.",
        lambda parts: mistakes.scale_embedding(parts, +0.5),
        symptom="Junk.",
        fix="Scale in the embedding module or in the model, not in both.",
        first_visible_at="embed", families=SCALED_EMBEDDING, report=GITHUB + "TensorAuto/OpenTau/issues/179",
    ),
    Fault(
        "attention_scale", "Scales the attention scores wrongly, by the given factor.",
        lambda parts, factor: parts.map_mixers(AttentionSpec, lambda spec: replace(spec, scale=spec.scale * factor)),
        default=mistakes.other_attention_scale, values=(0.1, 0.25, 0.5, 0.7, 0.87, 1.15, 1.4, 2, 4, 10),
        symptom="Fluent text that scores slightly worse.",
        fix="Use 1/sqrt(head size); for Gemma 2 and 3 at 27B, 1/sqrt(hidden size / heads); for Gemma 4, 1. "
        "Granite has attention.scale, and DeepSeek multiplies by YaRN's mscale squared.",
        first_visible_at="attn_heads", shown_by=LOGPROBS, report=LLAMA_CPP + "8444",
    ),
    Fault(
        "attention_softcap_missing", "Leaves out the soft cap on attention scores.",
        lambda parts: parts.with_attention(softcap=None),
        needs=("a soft cap on attention", in_some_layer(lambda spec: spec.softcap)),
        symptom="Answers that run on and loop.",
        fix="Apply c * tanh(score / c) after scaling and before the mask. Fused attention kernels often drop it.",
        first_visible_at="attn_heads", families=reading(key.ATTENTION_SOFTCAP), shown_by=LOGPROBS,
        report=LLAMA_CPP + "8156",
    ),
    Fault(
        "final_softcap_missing", "Leaves out the soft cap on the logits.",
        lambda parts: parts.with_config(final_softcap=None),
        needs=("a soft cap on the logits", lambda parts: parts.config.final_softcap),
        symptom="The same greedy text, but other probabilities.",
        fix="Apply c * tanh(logit / c) before sampling.",
        first_visible_at="logits", families=reading(key.FINAL_SOFTCAP), shown_by=LOGPROBS, report=LLAMA_CPP + "8156",
    ),
    Fault(
        "sliding_window_ignored", "Lets local layers see the whole context.",
        lambda parts: parts.with_attention(window=None),
        needs=("a sliding window", lambda parts: parts.config.sliding_window),
        symptom="Right until the text outgrows the window, then junk.",
        fix="In local layers, mask the keys that are `window` or more positions back.",
        first_visible_at="attn_heads", families=reading(key.WINDOW),
        shown_by="a sample longer than the sliding window", report=GITHUB + "sgl-project/sglang/issues/4823",
    ),
    Fault(
        "rope_pairing", "Mixes up interleaved and half-split RoPE pairs.",
        lambda parts: parts.with_ropes(interleaved=not parts.config.rope.interleaved),
        variants={"checkpoint": mistakes.rows_as_in_checkpoint},
        symptom="Right at the first position, and nonsense after it.",
        fix="A GGUF of Llama, Mistral, SmolLM3 or Granite pairs features (2j, 2j + 1), as DeepSeek does everywhere. "
        "Their checkpoints, and the other GGUFs, pair (j, j + rotated size / 2), which is is_neox_style=True in vLLM.",
        first_visible_at="q", report=LLAMA_CPP + "22611",
    ),
    Fault(
        "rope_base", "Uses a default RoPE base in place of the file's.",
        mistakes.rope_base, default=lambda parts: 10000.0, values=(100, 1e3, 3e3, 1e4, 3e4, 1e5, 5e5, 1e6, 1e7),
        variants={"global": mistakes.global_rope_base},
        needs=("a base other than 10000, or a value after a colon", lambda parts: parts.config.rope.base != 10000),
        symptom="Fluent or looping text; perplexity may even fall.",
        fix="Read the base from rope.freq_base.",
        first_visible_at="q", shown_by=LONG, report=LLAMA_CPP + "3401",
    ),
    Fault(
        "rope_local_base_ignored", "Gives local layers the global RoPE base.",
        lambda parts: parts.with_ropes(base=parts.config.rope.base),
        needs=(
            "a local base of its own",
            lambda parts: parts.config.local_rope.base != parts.config.rope.base,
        ),
        symptom="Text that rambles and leaves brackets open.",
        fix="Use rope.freq_base_swa, or 10000 if it is absent, in local layers.",
        first_visible_at="q", families=LOCAL_ROPE, shown_by=LONG, report=GITHUB + "huggingface/candle/issues/2891",
    ),
    Fault(
        "rope_scaling_ignored", "Drops the linear RoPE factor, YaRN, LongRoPE or rope_freqs.",
        mistakes.rope_scaling_ignored,
        needs=("RoPE scaling", lambda parts: parts.config.rope.factor != 1 or parts.matching("rope_f*")),
        symptom="Short texts are fine, and long ones loop.",
        fix="Apply the rope.scaling keys, and divide the frequencies by any rope_freqs or rope_factors tensor.",
        first_visible_at="q", shown_by="a prompt of a few thousand tokens", report=LLAMA_CPP + "8676",
    ),
    Fault(
        "rope_scaling_everywhere", "Applies the global layers' RoPE factor to local layers too.",
        lambda parts: parts.with_ropes(factor=parts.config.rope.factor),
        needs=(
            "a RoPE factor and local layers",
            lambda parts: parts.config.local_rope.factor != parts.config.rope.factor,
        ),
        symptom="Worse text.",
        fix="Scale positions in global layers only.",
        first_visible_at="q", families=LOCAL_ROPE, report=GITHUB + "antonellof/ferrox/issues/39",
    ),
    Fault(
        "activation_swapped", "Uses SiLU for GELU or for clamped SwiGLU, or GELU for SiLU.",
        lambda parts: parts.with_config(activation="gelu" if parts.config.activation == "silu" else "silu"),
        symptom="Text that is a little worse, which is easy to miss.",
        fix="Gemma gates with GELU in its tanh form, and most others with SiLU. gpt-oss clamps gate and up at 7, and "
        "takes gate * sigmoid(1.702 * gate) * (up + 1).",
        first_visible_at="ffn_act", report=GITHUB + "huggingface/candle/issues/3745",
    ),
    Fault(
        "qk_norm_skipped", "Leaves out the norms on queries and keys.",
        lambda parts: parts.without("*.attn_[qk]_norm.weight"),
        needs=("norms on queries and keys", in_some_layer(lambda spec: spec.qk_norm)),
        symptom="Junk.",
        fix="Apply attn_q_norm and attn_k_norm to each head, before RoPE.",
        first_visible_at="q", families=having(Has.QK_NORM), report=GITHUB + "paiml/aprender/issues/2085",
    ),
    Fault(
        "qkv_bias_dropped", "Does not load the biases of Q, K and V.",
        lambda parts: parts.without("*.attn_[qkv].bias"),
        needs=("biases on Q, K and V", lambda parts: parts.matching("*.attn_[qkv].bias")),
        symptom="Tokens of the wrong language.",
        fix="Add attn_q.bias, attn_k.bias and attn_v.bias, before RoPE.",
        first_visible_at="q", report=GITHUB + "onnxruntime/mobius/issues/396",
    ),
    Fault(
        "kv_heads_tiled", "Gives query head h the KV head h % kv_heads.",
        mistakes.kv_heads_tiled,
        needs=(
            "several KV heads, each shared by several query heads",
            in_some_layer(lambda spec: 1 < spec.num_kv_heads < spec.num_heads),
        ),
        symptom="Junk.",
        fix="Use KV head h // (heads / kv_heads): repeat_interleave, not repeat.",
        first_visible_at="attn_heads",
    ),
    Fault(
        "output_tied", "Uses the embedding in place of a separate output matrix.",
        lambda parts: parts.without("output.weight"),
        needs=("an output matrix of its own", lambda parts: "output.weight" in parts.tensors),
        symptom="Wrong logits, though every layer is right.",
        fix="Tie the two only when the file has no output.weight.",
        first_visible_at="logits", report=GITHUB + "1bit-MONSTER/1bit-MONSTER/issues/319",
    ),
    Fault(
        "norm_epsilon", "Uses a constant epsilon in place of the file's.",
        lambda parts, eps: parts.with_config(norm_eps=eps),
        default=lambda parts: 1e-5 if parts.config.norm_eps < 3e-6 else 1e-6, values=(1e-12, 1e-4, 1e-3, 1e-2, 0.1),
        symptom="A slightly higher perplexity.",
        fix="Read it from attention.layer_norm_rms_epsilon.",
        first_visible_at="attn_norm", shown_by=LOGPROBS, report=LLAMA_CPP + "2373",
    ),
    Fault(
        "moe_not_renormalized", "Does not make the chosen experts' weights sum to 1.",
        lambda parts: parts.with_experts(renormalize=False),
        needs=("normalized experts", lambda parts: parts.config.mixture and parts.config.mixture.renormalize),
        symptom="Words that are doubled or misspelt.",
        fix="Divide the top-k weights by their sum (norm_topk_prob).",
        first_visible_at="ffn_out", report=TRANSFORMERS + "41151",
    ),
    Fault(
        "float16_activations", "Keeps the residual stream in float16, which overflows at 65504.",
        lambda parts: parts.at("blk.*.out", lambda x: x.half()),
        symptom="NaN, which prints as padding or as one letter over and over.",
        fix="Keep activations in bfloat16 or float32.",
        first_visible_at="out", shown_by="a sample on which the residual stream passes 65504", report=VLLM + "17364",
    ),
    Fault(
        "kv_cache_4bit", "Caches keys and values in 4 bits.",
        mistakes.kv_cache_4bit,
        symptom="Junk in many scripts, if the keys have large biases.",
        fix="Cache in 8 bits or more, above all where the keys have large biases.",
        first_visible_at="k", shown_by=LONG, report=TRANSFORMERS + "35185",
    ),
    Fault(
        "nibble_order", "Reads a block's nibbles alternating, low then high.",
        mistakes.nibble_order,
        needs=(
            "tensors of a 4-bit or 5-bit type",
            lambda parts: any(t.quant in NIBBLES for t in parts.tensors.values()),
        ),
        symptom="Incoherent text, though every value is finite.",
        fix="A run of bytes holds its first weights in all the low nibbles, and the rest in the high ones.",
        first_visible_at="q", misreads=frozenset(NIBBLES), report=GITHUB + "kekzl/imp/issues/567",
    ),
    Fault(
        "rope_partial", "Turns the given share of each head; without one, all of it where the file says a part.",
        mistakes.rope_partial, default=lambda parts: 1.0, values=(0.25, 0.5, 0.75),
        needs=("partial RoPE, or a value after a colon", PARTIAL_ROPE),
        symptom="Right at the first position, and wrong after it.",
        fix="Turn only the first rope.dimension_count features of each head.",
        first_visible_at="q", report=VLLM + "41185",
    ),
    Fault(
        "rope_partial_frequencies", "Spaces partial RoPE's frequencies as if the whole head turned.",
        mistakes.frequencies_of_whole_head, variants={"pairs": mistakes.pairs_of_whole_head},
        needs=("partial RoPE", PARTIAL_ROPE),
        symptom="Right at the first position, and worse as the text grows.",
        fix="With n = rope.dimension_count, pair j turns by base ** (-2j / n), and its features lie n / 2 apart.",
        first_visible_at="q", report=GITHUB + "pie-project/pie/issues/603",
    ),
    Fault(
        "rope_in_every_layer", "Applies RoPE in the layers that are to have none.",
        lambda parts: parts.with_ropes(pairs=parts.config.rope.pairs),
        needs=("layers without RoPE", in_some_layer(lambda spec: not spec.rope.pairs)),
        symptom="Right at the first position, and wrong after it.",
        fix="Leave Q and K as they are where no_rope_layers has a 0: in SmolLM3, every fourth layer.",
        first_visible_at="q", families=reading(key.ROPE_PATTERN),
    ),
    Fault(
        "longrope_always_long", "Uses LongRoPE's long factors on a short sequence too.",
        lambda parts: parts.with_ropes(long_after=0),
        needs=("LongRoPE", lambda parts: parts.config.rope.long_after),
        symptom="Long texts are right, and short ones are not.",
        fix="Use the short factors up to the original context length. llama.cpp does so if -c is no more than that.",
        first_visible_at="q", families=having(Has.LONG_ROPE), shown_by=LOGPROBS,
    ),
    Fault(
        "attention_temperature_ignored", "Does not sharpen attention past the original context length.",
        lambda parts: parts.with_ropes(temperature_scale=0.0),
        needs=("an attention temperature", lambda parts: parts.config.rope.temperature_scale),
        symptom="Right up to the original context length, and not past it.",
        fix="Multiply the queries by 1 + attention.temperature_scale * log(1 + position // original context length).",
        first_visible_at="attn_heads", families=reading(key.TEMPERATURE_SCALE),
        shown_by="a prompt longer than the original context",
    ),
    Fault(
        "attention_sinks_dropped", "Leaves the sinks out of the softmax.",
        lambda parts: parts.without("*.attn_sinks.weight"),
        symptom="Wrong logits from the first token on.",
        fix="Add exp(sink) to each head's denominator. Fused attention kernels often drop it.",
        first_visible_at="attn_heads", families=having(Has.ATTENTION_SINKS), report=VLLM + "52156",
    ),
    Fault(
        "expert_biases_dropped", "Does not load the biases of the experts.",
        lambda parts: parts.without("*_exps.bias"),
        symptom="Wrong logits from the first token on.",
        fix="Add each expert's own row of ffn_gate_exps.bias, ffn_up_exps.bias and ffn_down_exps.bias.",
        first_visible_at="ffn_act", families=having(Has.OUTPUT_BIASES),
    ),
    Fault(
        "shared_kv_recomputed", "Lets the layers that share keys and values compute their own.",
        mistakes.shared_kv_recomputed,
        needs=("layers that share keys and values", in_some_layer(lambda spec: spec.kv_layer is not None)),
        symptom="Junk, though the early layers are right.",
        fix="The last shared_kv_layers layers read those of the last earlier layer of their kind, cache or no cache.",
        first_visible_at="attn_heads", families=reading(key.SHARED_KV_LAYERS), report=TRANSFORMERS + "45253",
    ),
    Fault(
        "v_norm_skipped", "Leaves out the norm on values, which has no tensor to remind one of it.",
        lambda parts: parts.with_attention(v_norm=False),
        symptom="Text that may stay fluent, with other probabilities.",
        fix="Divide each head of V by its root mean square.",
        first_visible_at="v", families=having(Has.V_NORM),
    ),
    Fault(
        "per_layer_embeddings_dropped", "Leaves out the branch that adds each layer's own embedding.",
        lambda parts: parts.with_config(per_layer_size=0),
        needs=("per-layer embeddings", lambda parts: parts.config.per_layer_size),
        symptom="Junk or a loop.",
        fix="After the feed-forward network, add post_norm(proj(gelu(inp_gate(x)) * the layer's embedding)).",
        first_visible_at="out", families=reading(key.PER_LAYER_SIZE),
    ),
    Fault(
        "layer_scale_dropped", "Does not scale each layer's output.",
        lambda parts: parts.without("*.layer_output_scale.weight"),
        needs=("layer scales", lambda parts: parts.matching("*.layer_output_scale.weight")),
        symptom="Junk or a loop.",
        fix="Multiply the whole residual stream by layer_output_scale. In a checkpoint it is a buffer, layer_scalar.",
        first_visible_at="out", families=having(Has.LAYER_SCALE),
    ),
    Fault(
        "recurrent_state_not_reset", "Starts a prompt from the recurrent state that an earlier one left.",
        mistakes.recurrent_state_kept,
        needs=("recurrent layers", lambda parts: parts.config.recurrences),
        symptom="The first request is right, and later ones are not.",
        fix="Zero the delta-net's state and the convolution's history whenever the KV cache is cleared.",
        first_visible_at="q", families=RECURRENT, report=LLAMA_CPP + "29092",
    ),
    Fault(
        "value_heads_grouped", "Pairs a delta-net's heads in groups where the file has them tiled, or the reverse.",
        lambda parts: parts.map_mixers(DeltaNetSpec, lambda spec: replace(spec, tiled=not spec.tiled)),
        needs=(
            "several key heads, each shared by several value heads",
            lambda parts: any(1 < s.num_key_heads < s.num_value_heads for s in parts.config.delta_nets.values()),
        ),
        symptom="Wrong logits from the first token on.",
        fix="Value head h takes key head h % key_heads: repeat, not repeat_interleave. The converter reorders them, "
        "but not Qwen3-Next's, which need repeat_interleave.",
        first_visible_at="attn_heads", families=reading(key.ATTENTION_INTERVAL),
    ),
    Fault(
        "ssm_norm_plus_one", "Adds 1 to the delta-net's norm, the only one of the checkpoint's that takes none.",
        lambda parts: parts.map_values("*.ssm_norm.weight", lambda weight: weight + 1),
        needs=("recurrent layers", lambda parts: parts.config.recurrences),
        symptom="Wrong logits from the first token on.",
        fix="Multiply by ssm_norm as it is, in the checkpoint and in the GGUF alike.",
        first_visible_at="attn_heads", families=reading(key.ATTENTION_INTERVAL),
    ),
    Fault(
        "attention_gate_dropped", "Does not gate the result of attention.",
        mistakes.attention_gate_dropped,
        needs=("gated attention", in_some_layer(lambda spec: spec.gated)),
        symptom="Wrong logits from the first token on.",
        fix="attn_q gives each head a query and then a gate. Multiply the head's result by sigmoid(gate).",
        first_visible_at="attn_heads", families=having(Has.ATTENTION_GATE),
    ),
    Fault(
        "shared_expert_dropped", "Leaves out the expert that every token passes.",
        lambda parts: parts.with_experts(shared_size=0),
        needs=("a shared expert", lambda parts: parts.config.mixture and parts.config.mixture.shared_size),
        symptom="Wrong logits from the first token on.",
        fix="Add the shared expert's output, times sigmoid(ffn_gate_inp_shexp . x) if the file has that tensor.",
        first_visible_at="ffn_out", families=having(Has.SHARED_EXPERT) + reading(key.SHARED_EXPERTS),
    ),
    Fault(
        "causal_mask_missing", "Lets a prompt's tokens see the ones after them.",
        lambda parts: parts.with_attention(causal=False),
        symptom="Fluent text that echoes the prompt.",
        fix="Mask each query's later keys whenever more than one token is fed.",
        first_visible_at="attn_heads", phase="prefill", report=GITHUB + "huggingface/candle/issues/3518",
    ),
    Fault(
        "position_offset", "Decodes at positions that are off by the given number.",
        mistakes.position_offset, default=lambda parts: 1, whole=True,
        values=("prompt", "-prompt", -8, -4, -2, -1, 1, 2, 4, 8, 16, 64),
        symptom="The first token is right. Then words are skipped or repeated.",
        fix="A new token's position is the number of tokens in the cache before it.",
        first_visible_at="q", phase="decode", report=GITHUB + "skyzh/tiny-llm/issues/46",
    ),
    Fault(
        "rope_low_precision", "Computes RoPE's positions and angles in bfloat16.",
        mistakes.turning(lambda position, radians, _: (position.bfloat16() * radians.bfloat16()).float()),
        variants={
            "positions": mistakes.turning(lambda position, radians, _: position.bfloat16().float() * radians),
            "angles": mistakes.turning(lambda position, radians, _: (position * radians).bfloat16().float()),
        },
        symptom="Short texts are fine, and those past 256 tokens get worse.",
        fix="Compute the angles, their cosines and their sines in float32, with autocast off.",
        first_visible_at="q", shown_by=LONG, report=TRANSFORMERS + "29285",
    ),
    Fault(
        "gate_up_swapped", "Applies the activation to the up projection, and not to the gate.",
        mistakes.gate_up_swapped,
        symptom="Junk, or one token over and over.",
        fix="Compute act(ffn_gate(x)) * ffn_up(x). Where the two are fused, the gate comes first.",
        first_visible_at="ffn_act", report=VLLM + "35019",
    ),
    Fault(
        "qk_row_order", "Reorders the rows of K as if it had the given number of heads.",
        partial(mistakes.qk_row_order, "k"),
        variants={letters: partial(mistakes.qk_row_order, letters) for letters in ("q", "qk")},
        default=lambda parts: 1, whole=True, values=(1, 2, 3, 4, 6, 8, 12, 16, 32),
        symptom="Right at the first position, and loops after it.",
        fix="Reorder Q by the query heads and K by the KV heads, and only for Llama, Mistral and their kin.",
        first_visible_at="k", families=PLAIN_QKV, report=TRANSFORMERS + "31788",
    ),
    Fault(
        "weights_transposed", "Reads the layers' matrices column by column.",
        mistakes.weights_transposed,
        symptom="Junk, though every value is finite.",
        fix="A GGUF lists a tensor's fastest axis first. The bytes are row by row, one row for each output.",
        first_visible_at="q", misreads=DECODABLE, report=GITHUB + "paiml/aprender/issues/155",
    ),
    Fault(
        "nibble_sign", "Reads Q4_0's codes as two's complement.",
        mistakes.nibble_sign,
        needs=("Q4_0 tensors", lambda parts: any(t.quant == Quant.Q4_0 for t in parts.tensors.values())),
        symptom="Junk, though every value is finite.",
        fix="A code is unsigned, and the weight is scale * (code - 8).",
        first_visible_at="q", misreads=frozenset({Quant.Q4_0}), report=GITHUB + "1bit-MONSTER/1bit-MONSTER/issues/572",
    ),
    Fault(
        "shard_repeated", "Has each of the given number of ranks load the first shard of Q, K, V, gate and up.",
        mistakes.shard_repeated, variants={"columns": mistakes.first_shard_alone},
        default=lambda parts: 2, whole=True, values=(2, 3, 4, 8),
        symptom="Right on one device, and junk with tensor parallelism.",
        fix="Rank r takes the r-th slice of each sharded matrix.",
        families=tuple(name for name in PLAIN_QKV if name not in RECURRENT),
        first_visible_at="q", misreads=DECODABLE, report=GITHUB + "vllm-project/vllm-gguf-plugin/issues/103",
    ),
    Fault(
        "flat_logits", "Never loads the weights, so every token is as likely as any other.",
        lambda parts: parts.at("logits", torch.zeros_like),
        symptom="Token 0 for ever if greedy, and random tokens if sampled.",
        fix="Make it an error if any weight is left unloaded.",
        first_visible_at="logits", report=VLLM + "10600",
    ),
)
# fmt: on
