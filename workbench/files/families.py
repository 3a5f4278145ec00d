"""What makes one family of models differ from another, and the table of them.

Beside publishers.py, no other code knows an architecture by name.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from enum import Flag, auto
from typing import Literal

from workbench.files import keys as key

Activation = Literal["gelu", "silu", "clamped_swiglu"]


class Has(Flag):
    """What a family adds to the plainest decoder, where no key of its files says so."""

    NOTHING = 0
    QK_NORM = auto()  # on each head of Q and K, before RoPE
    OPTIONAL_QK_NORM = auto()  # only some of its models have that norm
    WIDE_QK_NORM = auto()  # that norm is over all the heads together
    V_NORM = auto()  # on each head of V, with no weight
    K_AS_V = auto()  # its global layers may have no attn_v, and then take attn_k's product
    QKV_BIASES = auto()
    OUTPUT_BIASES = auto()  # on attn_output, the router and the experts
    ATTENTION_SINKS = auto()
    ATTENTION_GATE = auto()  # attn_q gives each head a query, and then a sigmoid gate for its result
    GROUPED_DELTA_NET = auto()  # a file keeps the checkpoint's order, in which all that shares a key head is together
    POST_NORMS = auto()  # on each branch, before it joins the residual stream
    LAYER_SCALE = auto()  # one factor on each layer's output
    FUSED_GATE_UP = auto()  # ffn_up holds the gate's rows, and then its own
    MLP_BESIDE_EXPERTS = auto()  # each with norms of its own
    SHARED_EXPERT = auto()  # which every token passes, under a sigmoid gate
    TRANSPOSED_EXPERTS = auto()  # in the checkpoint: [in, out], with gate and up alternating
    PROPORTIONAL_ROPE = auto()  # rope_freqs holds most of the global layers' pairs still
    LONG_ROPE = auto()  # a file may have divisors for short sequences, and others for long ones
    TIED_OUTPUT = auto()  # always, even in a file that has output.weight


@dataclass(frozen=True, kw_only=True)
class WindowRule:
    """Which layers are local, and how their RoPE differs."""

    period: int  # the last of so many layers is global; with 0, none is
    rope_base: float | None  # of the local layers, which then have no scaling; None if they turn as global ones do


@dataclass(frozen=True, kw_only=True)
class TokenizerDefaults:
    """What the family's own tokenizer does, for files that do not say."""

    bos_id: int  # these three are for SentencePiece
    eos_id: int
    unknown_id: int
    space_prefix: bool
    fragile: bool  # the model prints junk with no BOS, or with a space before the text
    whole_tags: bool  # tags and runs of white space are matched whole
    strips_after_specials: bool  # SentencePiece drops the white space after an added token
    turn_markers: tuple[str, ...]  # that every engine knows by name
    chat_template: str | None
    pre_tokenizer: str | None


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Family:
    """No field has a default: a family states each rule, or names the family that it takes the rest from."""

    architecture: str  # general.architecture
    title: str
    norm_offset: int  # the checkpoint's norms are x * (offset + w), and a GGUF stores that sum
    unshifted_norms: tuple[str, ...]  # but for these kinds
    ffn_norm: str  # what a file calls the norm before the feed-forward network
    output_norm: str  # and the last one
    rope_interleaved: bool  # pair j is (2j, 2j + 1). The converter reorders Q and K for it, unless attention is latent
    activation: Activation
    scales_embedding: bool  # by sqrt(hidden_size)
    attention_scale: float | None  # None for 1/sqrt(head_dim)
    window: WindowRule | None
    features: Has
    tokenizer: TokenizerDefaults
    checkpoint_types: tuple[str, ...]  # transformers' model_type
    required_keys: tuple[str, ...]  # that a sound file has, beside the sizes that every model needs
    assumed_keys: Mapping[str, float]  # the further keys that are read, and what each is when absent; 0 is off

    def __repr__(self) -> str:
        return f"Family({self.architecture})"

    def has(self, feature: Has) -> bool:
        return feature in self.features

    def reads(self, key: str) -> bool:
        return key in self.required_keys or key in self.assumed_keys

    def is_unshifted(self, norm: str) -> bool:
        return any(kind in norm.split(".") for kind in self.unshifted_norms)

    def offset_of(self, norm: str) -> int:
        """Returns what the converter adds to the norm of this name."""
        return 0 if self.is_unshifted(norm) else self.norm_offset


GEMMA_TEMPLATE = (
    "{{ bos_token }}{% set system = messages[0].content ~ '\n\n' if messages[0].role == 'system' else '' %}"
    "{% for turn in messages if turn.role != 'system' %}"
    "<start_of_turn>{{ 'model' if turn.role == 'assistant' else turn.role }}\n"
    "{{ system if loop.first }}{{ turn.content | trim }}<end_of_turn>\n{% endfor %}"
    "{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}"
)
# These cover a conversation in text, with no tools.
GEMMA4_TEMPLATE = (
    "{{ bos_token }}{% set system = messages[0].role in ('system', 'developer') %}"
    "{% if system or enable_thinking %}<|turn>system\n{{ '<|think|>\n' if enable_thinking }}"
    "{{ messages[0].content | trim if system }}<turn|>\n{% endif %}"
    "{% for turn in messages[system | int :] %}<|turn>{{ 'model' if turn.role == 'assistant' else turn.role }}\n"
    "{{ turn.content | trim }}<turn|>\n{% endfor %}{% if add_generation_prompt %}<|turn>model\n{% endif %}"
)
GEMMA4_LARGE_TEMPLATE = (
    GEMMA4_TEMPLATE + "{{ '<|channel>thought\n<channel|>' if add_generation_prompt and not enable_thinking }}"
)
HARMONY_TEMPLATE = (
    "<|start|>system<|message|>Reasoning: {{ reasoning_effort or 'medium' }}\n\n"
    "# Valid channels: analysis, commentary, final.<|end|>{% for turn in messages %}"
    "{% if turn.role == 'assistant' %}<|start|>assistant<|channel|>final<|message|>{{ turn.content }}"
    "{{ '<|return|>' if loop.last and not add_generation_prompt else '<|end|>' }}{% else %}"
    "<|start|>{{ 'developer' if turn.role == 'system' else turn.role }}<|message|>{{ turn.content }}<|end|>{% endif %}"
    "{% endfor %}{{ '<|start|>assistant' if add_generation_prompt }}"
)

# fmt: off
PLAIN_TOKENIZER = TokenizerDefaults(
    bos_id=1, eos_id=2, unknown_id=0, space_prefix=True, fragile=False, whole_tags=False, strips_after_specials=False,
    turn_markers=(), chat_template=None, pre_tokenizer=None,
)
GEMMA_TOKENIZER = TokenizerDefaults(
    bos_id=2, eos_id=1, unknown_id=3, space_prefix=False, fragile=True, whole_tags=True, strips_after_specials=False,
    turn_markers=("<start_of_turn>", "<end_of_turn>"), chat_template=GEMMA_TEMPLATE, pre_tokenizer=None,
)
GEMMA4_TOKENIZER = replace(
    GEMMA_TOKENIZER, whole_tags=False, turn_markers=("<|turn>", "<turn|>"), chat_template=GEMMA4_TEMPLATE,
)
HARMONY_TOKENIZER = replace(
    PLAIN_TOKENIZER, turn_markers=("<|start|>", "<|return|>"), chat_template=HARMONY_TEMPLATE, pre_tokenizer="gpt-4o",
)
PHI3_TOKENIZER = replace(PLAIN_TOKENIZER, strips_after_specials=True, turn_markers=("<|end|>",))
QWEN_TOKENIZER = replace(PLAIN_TOKENIZER, pre_tokenizer="qwen2")
QWEN35_TOKENIZER = replace(PLAIN_TOKENIZER, pre_tokenizer="qwen35")
TEKKEN_TOKENIZER = replace(PLAIN_TOKENIZER, pre_tokenizer="tekken")

SOFTMAX, SIGMOID = 1, 2  # the values of expert_gating_func
# DeepSeek's way of routing, as llama.cpp takes it where a file says nothing.
ROUTING = {
    key.GATING: SOFTMAX, key.WEIGHTS_NORM: 0, key.WEIGHTS_SCALE: 0, key.GROUPS: 0, key.GROUPS_USED: 0,
    key.DENSE_LAYERS: 0, key.SHARED_EXPERTS: 0, key.DRAFT_LAYERS: 0,
}

# The first of a line states every rule. Its successors state what they changed.
GEMMA = Family(
    architecture="gemma", title="Gemma", checkpoint_types=("gemma",), tokenizer=GEMMA_TOKENIZER,
    norm_offset=1, unshifted_norms=(), ffn_norm="ffn_norm", output_norm="output_norm", activation="gelu",
    scales_embedding=True, rope_interleaved=False, attention_scale=None, window=None, features=Has.TIED_OUTPUT,
    required_keys=(key.EPSILON,), assumed_keys={key.EPSILON: 1e-6},
)
GEMMA2 = replace(
    GEMMA, architecture="gemma2", title="Gemma 2", checkpoint_types=("gemma2",),
    window=WindowRule(period=2, rope_base=None), features=Has.POST_NORMS | Has.TIED_OUTPUT,
    required_keys=(key.EPSILON, key.ATTENTION_SOFTCAP, key.FINAL_SOFTCAP, key.WINDOW),
    assumed_keys={key.EPSILON: 1e-6, key.ATTENTION_SOFTCAP: 50.0, key.FINAL_SOFTCAP: 30.0, key.WINDOW: 4096},
)
GEMMA3 = replace(
    GEMMA2, architecture="gemma3", title="Gemma 3", checkpoint_types=("gemma3_text",),
    window=WindowRule(period=6, rope_base=1e4), features=Has.POST_NORMS | Has.QK_NORM,
    required_keys=(key.EPSILON, key.ROPE_BASE),
    assumed_keys={key.EPSILON: 1e-6, key.ROPE_BASE: 1e6, key.FINAL_SOFTCAP: 0, key.WINDOW: 0},
)
GEMMA4 = replace(
    GEMMA3, architecture="gemma4", title="Gemma 4", checkpoint_types=("gemma4_text", "gemma4_unified_text"),
    tokenizer=GEMMA4_TOKENIZER, norm_offset=0, attention_scale=1.0,
    features=GEMMA3.features | Has.V_NORM | Has.K_AS_V | Has.LAYER_SCALE | Has.MLP_BESIDE_EXPERTS
    | Has.PROPORTIONAL_ROPE,
    required_keys=(key.EPSILON, key.ROPE_BASE, key.WINDOW, key.WINDOW_PATTERN, key.LOCAL_HEAD_DIM), assumed_keys={
        key.EPSILON: 1e-6, key.ROPE_BASE: 1e6, key.FINAL_SOFTCAP: 0, key.SHARED_KV_LAYERS: 0, key.PER_LAYER_SIZE: 0,
    },
)
GPT_OSS = Family(
    architecture="gpt-oss", title="gpt-oss", checkpoint_types=("gpt_oss",), tokenizer=HARMONY_TOKENIZER,
    norm_offset=0, unshifted_norms=(), ffn_norm="post_attention_norm", output_norm="output_norm",
    activation="clamped_swiglu", scales_embedding=False, rope_interleaved=False, attention_scale=None,
    window=WindowRule(period=2, rope_base=None),
    features=Has.ATTENTION_SINKS | Has.QKV_BIASES | Has.OUTPUT_BIASES | Has.TRANSPOSED_EXPERTS,
    required_keys=(key.ROPE_BASE, key.WINDOW, key.EXPERTS), assumed_keys={},
)
LLAMA = Family(
    architecture="llama", title="Llama", checkpoint_types=("llama", "mistral"), tokenizer=PLAIN_TOKENIZER,
    norm_offset=0, unshifted_norms=(), ffn_norm="ffn_norm", output_norm="output_norm", activation="silu",
    scales_embedding=False, rope_interleaved=True, attention_scale=None, window=None, features=Has.LONG_ROPE,
    required_keys=(), assumed_keys={},
)
MISTRAL3 = replace(
    LLAMA, architecture="mistral3", title="Mistral 3", checkpoint_types=("ministral3",), tokenizer=TEKKEN_TOKENIZER,
    features=Has.NOTHING,
    required_keys=(key.ROPE_BASE,), assumed_keys={key.TEMPERATURE_SCALE: 0, key.YARN_LOG_MULTIPLIER: 0},
)
PHI3 = replace(
    LLAMA, architecture="phi3", title="Phi-3", checkpoint_types=("phi3",), tokenizer=PHI3_TOKENIZER,
    rope_interleaved=False, window=WindowRule(period=0, rope_base=None), features=Has.FUSED_GATE_UP | Has.LONG_ROPE,
    assumed_keys={key.WINDOW: 0},
)
QWEN2 = replace(
    LLAMA, architecture="qwen2", title="Qwen2", checkpoint_types=("qwen2",), tokenizer=QWEN_TOKENIZER,
    rope_interleaved=False, features=Has.QKV_BIASES, required_keys=(key.ROPE_BASE,),
)
QWEN3 = replace(QWEN2, architecture="qwen3", title="Qwen3", checkpoint_types=("qwen3",), features=Has.QK_NORM)
QWEN3_MOE = replace(
    QWEN3, architecture="qwen3moe", title="Qwen3 MoE", checkpoint_types=("qwen3_moe",),
    required_keys=(*QWEN3.required_keys, key.EXPERTS),
)
QWEN35 = replace(
    QWEN3, architecture="qwen35", title="Qwen3.5", checkpoint_types=("qwen3_5_text",), tokenizer=QWEN35_TOKENIZER,
    norm_offset=1, unshifted_norms=("ssm_norm",), ffn_norm="post_attention_norm",
    features=QWEN3.features | Has.ATTENTION_GATE,
    required_keys=(key.ROPE_BASE, key.MROPE_SECTIONS), assumed_keys={key.ATTENTION_INTERVAL: 4, key.DRAFT_LAYERS: 0},
)
QWEN35_MOE = replace(
    QWEN35, architecture="qwen35moe", title="Qwen3.5 MoE", checkpoint_types=("qwen3_5_moe_text",),
    features=QWEN35.features | Has.SHARED_EXPERT, required_keys=(*QWEN35.required_keys, key.EXPERTS),
)
QWEN3_NEXT = replace(
    QWEN35_MOE, architecture="qwen3next", title="Qwen3-Next", checkpoint_types=("qwen3_next",),
    tokenizer=QWEN_TOKENIZER, features=QWEN35_MOE.features | Has.GROUPED_DELTA_NET,
    required_keys=QWEN3_MOE.required_keys, assumed_keys={**QWEN35.assumed_keys, key.MROPE_SECTIONS: 0},
)
QWEN3_VL = replace(
    QWEN3, architecture="qwen3vl", title="Qwen3-VL", checkpoint_types=("qwen3_vl_text",),
    required_keys=(key.ROPE_BASE, key.MROPE_SECTIONS),
)
QWEN3_VL_MOE = replace(
    QWEN3_VL, architecture="qwen3vlmoe", title="Qwen3-VL MoE", checkpoint_types=("qwen3_vl_moe_text",),
    required_keys=(*QWEN3_VL.required_keys, key.EXPERTS),
)
DEEPSEEK2 = replace(
    LLAMA, architecture="deepseek2", title="DeepSeek", features=Has.NOTHING,
    checkpoint_types=("deepseek_v2", "deepseek_v3", "glm4_moe_lite"), required_keys=(key.KV_RANK, key.SHARED_EXPERTS),
    assumed_keys=ROUTING | {key.YARN_LOG_MULTIPLIER: 0, key.TEMPERATURE_SCALE: 0},
)
GLM4_MOE = replace(
    QWEN3_MOE, architecture="glm4moe", title="GLM-4 MoE", checkpoint_types=("glm4_moe", "glm4v_moe_text"),
    tokenizer=replace(PLAIN_TOKENIZER, pre_tokenizer="glm4"), ffn_norm="post_attention_norm",
    features=Has.QKV_BIASES | Has.QK_NORM | Has.OPTIONAL_QK_NORM,
    required_keys=(*QWEN3_MOE.required_keys, key.SHARED_EXPERTS),
    assumed_keys=ROUTING | {key.GATING: SIGMOID, key.MROPE_SECTIONS: 0},
)
MINIMAX_M2 = replace(
    QWEN3_MOE, architecture="minimax-m2", title="MiniMax M2", checkpoint_types=("minimax_m2",),
    tokenizer=replace(PLAIN_TOKENIZER, pre_tokenizer="minimax-m2"), features=Has.QK_NORM | Has.WIDE_QK_NORM,
    required_keys=(*QWEN3_MOE.required_keys, key.GATING), assumed_keys={key.GATING: SIGMOID},
)
SMOLLM3 = replace(
    LLAMA, architecture="smollm3", title="SmolLM3", checkpoint_types=("smollm3",), features=Has.NOTHING,
    tokenizer=replace(PLAIN_TOKENIZER, pre_tokenizer="smaug-bpe"),
    required_keys=(key.ROPE_BASE,), assumed_keys={key.ROPE_PATTERN: 4},
)
GRANITE = replace(
    LLAMA, architecture="granite", title="Granite", checkpoint_types=("granite", "granitemoehybrid"),
    required_keys=(key.ROPE_BASE, key.LOGIT_SCALE, key.ATTENTION_SCALE, key.EMBEDDING_SCALE, key.RESIDUAL_SCALE),
    assumed_keys={
        key.LOGIT_SCALE: 0, key.ATTENTION_SCALE: 0, key.EMBEDDING_SCALE: 0, key.RESIDUAL_SCALE: 0, key.ROPE_SWITCH: 1,
    },
)
LFM2 = replace(
    QWEN3, architecture="lfm2", title="LFM2", checkpoint_types=("lfm2",), output_norm="token_embd_norm",
    tokenizer=replace(PLAIN_TOKENIZER, pre_tokenizer="lfm2"), required_keys=(key.ROPE_BASE, key.CONV_TAPS),
)

TABLE = (
    DEEPSEEK2, GEMMA, GEMMA2, GEMMA3, GEMMA4, GLM4_MOE, GPT_OSS, GRANITE, LFM2, LLAMA, MINIMAX_M2, MISTRAL3, PHI3,
    QWEN2, QWEN3, QWEN3_MOE, QWEN3_NEXT, QWEN3_VL, QWEN3_VL_MOE, QWEN35, QWEN35_MOE, SMOLLM3,
)
# fmt: on
FAMILIES = {family.architecture: family for family in TABLE}
ARCHITECTURES = tuple(FAMILIES)


def architectures_where(test: Callable[[Family], object]) -> tuple[str, ...]:
    return tuple(family.architecture for family in TABLE if test(family))


def tokenizer_defaults(architecture: str) -> TokenizerDefaults:
    """Returns those of its family, or llama.cpp's own for an architecture that is not in the table."""
    return FAMILIES[architecture].tokenizer if architecture in FAMILIES else PLAIN_TOKENIZER
