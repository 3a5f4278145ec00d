"""Where published files and models differ from what llama.cpp's converter and their family's record suggest."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np

from workbench.files import keys as key
from workbench.files.container import GGUFFile
from workbench.files.edit import Edit
from workbench.files.families import GEMMA4_LARGE_TEMPLATE, SIGMOID, Family, architectures_where, tokenizer_defaults
from workbench.files.quirks import (
    Adaptation,
    Change,
    Quirk,
    computed,
    dealt,
    dropped,
    given,
    has,
    has_token,
    holds,
    lacks,
    moved,
    reaches,
    renamed,
    renamed_once,
    respelt,
    value_of,
)
from workbench.files.specs import Config
from workbench.files.tensors import CHOICE_BIAS

LAYERS_OF_27B = {"gemma2": 46, "gemma3": 62}
# llama.cpp tells these models by their number of layers, which `tiny` therefore keeps. By architecture or model_type.
KNOWN_BY_DEPTH = {
    "gemma2": (46,), "gemma3": (62,), "gemma3_text": (62,), "exaone4": (64,),
    "deepseek2": (26, 27, 47, 48), "deepseek_v2": (26, 27), "deepseek_v3": (26, 27, 48), "glm4_moe_lite": (47,),
}  # fmt: skip
STATES_HEAD_SIZE = ("llama",)  # engines obey attention.key_length, though older files lack it
WITH_DRAFT_HEAD = ("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text")  # llama.cpp's converter insists on their mtp.*
WITH_TRANSPOSED_EXPERTS = ("qwen3_vl_moe",)  # as published, though transformers does not save them so
USED_OF_8_GROUPS = {(60, 160): 3, (61, 256): 4}  # by the layers and experts of DeepSeek V2 and V3
PUBLISHED_PREFIXES = {  # of tensors' names, in place of those under which transformers saves them
    "kimi_k25": {"language_model.model.blocks.": "language_model.model.layers."},
    "deepseek_v4": {"model.embed_tokens.": "embed.", "model.hc_head.hc_": "hc_head_", "model.": ""},
}
GEMMA2_FINAL_SOFTCAP = 30.0
LONG_CONTEXT = 131072  # of Gemma 3 from 4B up and Llama from 3.1 on, which both scale RoPE to reach it

MODEL, PRE, ADD_BOS = (f"tokenizer.ggml.{name}" for name in ("model", "pre", "add_bos_token"))
TEMPLATE = "tokenizer.chat_template"
SCALING, FACTOR = "rope.scaling.type", "rope.scaling.factor"
GEMMA3, GEMMA4, GPT_OSS, MISTRAL3 = ("gemma3",), ("gemma4",), ("gpt-oss",), ("mistral3",)
QWEN35, QWEN3_VL, DEEPSEEK2, LFM2 = ("qwen35", "qwen35moe"), ("qwen3vl", "qwen3vlmoe"), ("deepseek2",), ("lfm2",)
DELTA_NETS = (*QWEN35, "qwen3next")
IMAGE_KEYS = (
    "mrope_sections", "rope.mrope_section", "rope.mrope_interleaved", "image_token_id", "vision_start_token_id",
    "vision_end_token_id",
)  # fmt: skip
HYBRID_KEYS = [f"ssm.{name}" for name in ("conv_kernel", "state_size", "group_count", "inner_size", "time_step_rank")]
NO_PRE = (holds(MODEL, "gpt2"), holds(PRE, None, "", "default"))
WRONG_SPLIT = "No pre-tokenizer is named, and the default pattern splits text, and digits most of all, wrongly"
OWN_NAME = "ollama has its own name for it"


def scales_by_hidden_size(family: Family, layers: int) -> bool:
    """Whether attention is scaled by 1/sqrt(hidden size / heads). No key says so; llama.cpp counts the layers too."""
    return LAYERS_OF_27B.get(family.architecture) == layers


def own_pre_tokenizer(file: GGUFFile) -> str | None:
    return tokenizer_defaults(file.architecture).pre_tokenizer


def size_of_experts(file: GGUFFile) -> int | None:
    down = file.tensors.get("blk.0.ffn_down_exps.weight")
    return down.columns if down else None


def four_sections(file: GGUFFile) -> np.ndarray | None:
    sections = value_of(file, key.MROPE_SECTIONS)
    return np.pad(sections, (0, 1)) if isinstance(sections, np.ndarray) and len(sections) == 3 else None


def one_head_count(file: GGUFFile) -> int | None:
    counts = value_of(file, key.KV_HEADS)
    by_layer = isinstance(counts, np.ndarray) and counts.min(initial=1) == 0 and len(np.unique(counts)) == 2
    return int(counts.max()) if by_layer and counts.max() < 1 << 32 else None


def true_dense_size(file: GGUFFile) -> int | None:
    gate = file.tensors.get("blk.0.ffn_gate.weight")
    return gate.rows if gate and not holds("feed_forward_length", gate.rows)(file) else None


def latent_sizes_mended(file: GGUFFile) -> Change | None:
    """Sound files have the rank as value_length, and one KV head."""
    rank, names = value_of(file, key.KV_RANK), [f"deepseek2.attention.{kind}_length" for kind in ("key", "value")]
    swaps = {name: f"{name}_mla" for name in names} | {f"{name}_mla": name for name in names}
    if not (isinstance(rank, int) and swaps.keys() <= file.metadata.keys()):
        return None
    if holds("attention.value_length", rank)(file) or not holds("attention.value_length_mla", rank)(file):
        return None
    keys = {name: file.metadata[other] for name, other in swaps.items()} | {f"deepseek2.{key.KV_HEADS}": 1}
    return Change(", ".join(names), "those of _mla", Edit("Swapped the lengths with those of _mla.", keys))


def has_choice_bias(file: GGUFFile) -> bool:
    return any(name.endswith(CHOICE_BIAS) for name in file.tensors)


# Each row sees the file as the rows above it have left it.
# fmt: off
QUIRKS = (
    Quirk(GEMMA3, dropped(key.ATTENTION_SOFTCAP), "misleads", "Gemma 3 has no soft cap",
          (has(key.ATTENTION_SOFTCAP),)),
    Quirk(GEMMA3, dropped(key.FINAL_SOFTCAP), "misreads", "ollama wrote it in error: Gemma 3 has no soft cap",
          (has(key.FINAL_SOFTCAP), lacks(key.ROPE_BASE))),
    Quirk(GEMMA3, given(FACTOR, 8.0), "misreads", "ollama left out the scaling of RoPE that Gemma 3 has from 4B up",
          (lacks(key.ROPE_BASE, FACTOR, "rope.scale_linear"), reaches("context_length", LONG_CONTEXT))),

    Quirk(GEMMA4, given(MODEL, "gemma4"), "misreads", "ollama calls Gemma 4's BPE SentencePiece, with ids for scores",
          (holds(MODEL, "llama"), has("tokenizer.ggml.merges"))),
    Quirk(GEMMA4, given(ADD_BOS, True), "misleads", "It is false, and Gemma 4 prints junk without a BOS",
          (holds(ADD_BOS, False),)),
    Quirk(GEMMA4, renamed("ffn_gate_inp.per_expert_scale", "ffn_down_exps.scale"), "refuses", OWN_NAME),
    Quirk(GEMMA4, given(TEMPLATE, GEMMA4_LARGE_TEMPLATE), None, "The larger models answer after an empty thought",
          (lacks(TEMPLATE), holds(key.PER_LAYER_SIZE, None, 0), has_token("<|turn>"), has_token("<|channel>"))),

    Quirk(("gptoss",), respelt("gpt-oss"), "refuses", "ollama spells gpt-oss with no hyphen"),
    Quirk(GPT_OSS, dealt("ffn_gate_up_exps", "ffn_gate_exps", "ffn_up_exps"), "refuses",
          "ollama kept gate and up in alternate rows, as the checkpoint has them",
          (lambda file: "blk.0.attn_sinks" in file.tensors,)),
    Quirk(GPT_OSS, renamed("attn_out", "attn_output"), "refuses", OWN_NAME),
    Quirk(GPT_OSS, renamed("attn_sinks", "attn_sinks.weight"), "refuses", OWN_NAME),
    Quirk(GPT_OSS, renamed("ffn_norm", "post_attention_norm"), "refuses", OWN_NAME),
    Quirk(GPT_OSS, computed(key.EXPERT_SIZE, size_of_experts), "refuses", "ollama left it out",
          (lacks(key.EXPERT_SIZE),)),
    Quirk(GPT_OSS, given(SCALING, "yarn"), "misreads", "ollama left it out, and the scaling is not linear",
          (lacks(SCALING), has(FACTOR))),
    Quirk(GPT_OSS, given("rope.scaling.yarn_truncate", False), None, "The first gpt-oss files are older than the key",
          (lacks("rope.scaling.yarn_truncate"), holds(FACTOR, 32), holds(key.ORIGINAL_CONTEXT, 4096))),

    Quirk(MISTRAL3, moved("rope.scaling_beta", key.TEMPERATURE_SCALE), "misreads", OWN_NAME),
    Quirk(MISTRAL3, moved("rope.scaling.mscale_all_dim", key.YARN_LOG_MULTIPLIER), "misreads", OWN_NAME),
    Quirk(MISTRAL3, moved("rope.scaling.beta_fast", "rope.scaling.yarn_beta_fast"), "misreads", OWN_NAME),
    Quirk(MISTRAL3, moved("rope.scaling.beta_slow", "rope.scaling.yarn_beta_slow"), "misreads", OWN_NAME),
    Quirk(MISTRAL3, dropped("rope.scaling_beta", "rope.scaling.mscale_all_dim"), None, "It is 0, or has both names"),
    Quirk(MISTRAL3, dropped("rope.scaling.mscale"), None, "It is 1, as in YaRN", (holds("rope.scaling.mscale", 1),)),
    Quirk(MISTRAL3, dropped(SCALING), "refuses", "ollama's word for no scaling", (holds(SCALING, "", "default"),)),
    Quirk(MISTRAL3, dropped("spatial_merge_size", "image_token_index"), None, "It is for images"),

    Quirk(QWEN35, computed(key.MROPE_SECTIONS, four_sections), "refuses", "ollama wrote three sections, for four"),
    Quirk(DELTA_NETS, computed(key.KV_HEADS, one_head_count), "refuses",
          "ollama lists it by layer, with 0 for a delta-net"),
    Quirk(DELTA_NETS, renamed("ssm_dt", "ssm_dt.bias"), "refuses", OWN_NAME),
    Quirk(QWEN35, dropped("ssm.v_head_reordered"), None, "The value heads are in llama.cpp's order",
          (holds("ssm.v_head_reordered", True),)),
    Quirk(QWEN3_VL, computed(key.MROPE_SECTIONS, lambda _: np.array([24, 20, 20, 0], np.int32)), "refuses",
          "ollama left it out", (lacks(key.MROPE_SECTIONS), holds("attention.key_length", 128))),
    Quirk((*QWEN35, *QWEN3_VL), dropped(*IMAGE_KEYS), None, "It is for images"),

    Quirk(LFM2, renamed_once("output_norm.weight", "token_embd_norm.weight"), "refuses", OWN_NAME),
    Quirk(LFM2, computed("feed_forward_length", true_dense_size), "refuses",
          "It is the config's size, which LFM2 shrinks before it uses it"),

    Quirk(("glm4moelite",), respelt("deepseek2"), "refuses", OWN_NAME),
    Quirk(DEEPSEEK2, latent_sizes_mended, "refuses", "ollama swapped the sizes of a head and those of the cache"),
    Quirk(DEEPSEEK2, given(key.GATING, SIGMOID), None, "llama.cpp knows GLM-4.7-Flash's sigmoid by these sizes",
          (holds(key.GATING, None, 0), holds("block_count", 47, 48), holds("vocab_size", 154880))),
    Quirk(DEEPSEEK2, given(key.GATING, SIGMOID), "misreads",
          "No key says sigmoid, so the router takes a softmax, though exp_probs_b shows that it needs a sigmoid",
          (holds(key.GATING, None, 0), has_choice_bias)),
    Quirk(("granite",), dropped(*HYBRID_KEYS, "expert_shared_feed_forward_length"), None,
          "Granite 4's dense models have its hybrids' keys", (has("ssm.conv_kernel"), holds(key.EXPERTS, None, 0))),

    Quirk(architectures_where(lambda family: family.tokenizer.pre_tokenizer), computed(PRE, own_pre_tokenizer),
          "misreads", WRONG_SPLIT, NO_PRE),
    Quirk(("llama",), given(PRE, "llama-bpe"), "misreads", WRONG_SPLIT, (*NO_PRE, has_token("<|begin_of_text|>"))),
    Quirk(("smollm3",), given(ADD_BOS, False), None, "SmolLM3 takes none", (lacks(ADD_BOS), holds(PRE, "smaug-bpe"))),
    Quirk(("smollm3",), given(PRE, "llama-bpe"), None, "SmolLM3 takes a word that is a token whole, as Llama 3 does",
          (holds(PRE, "smaug-bpe"),)),
)
# fmt: on


def adapted(stored: GGUFFile) -> GGUFFile:
    """Returns the file as llama.cpp's converter would have written it, with a record of what that took."""
    if stored.original:
        return stored
    file, made = stored, []
    for quirk in QUIRKS:
        applies = file.architecture in quirk.architectures and all(test(file) for test in quirk.where)
        if applies and (change := quirk.remedy(file)):
            file = change.edit.apply(file)
            made.append(Adaptation(quirk, change))
    return replace(file, original=stored, adaptations=tuple(made))


class Oddity(NamedTuple):
    severity: Literal["warning", "note"]
    subject: str
    message: str
    mendable: bool = False  # by giving the key that is the subject this value; None removes it
    value: float | None = None


def missing(file: GGUFFile, name: str, effect: str, value: float | None = None) -> Iterator[Oddity]:
    if (name := f"{file.architecture}.{name}") not in file.metadata:
        yield Oddity("warning", name, f"The key is missing, so {effect}.", bool(value), value)


def gemma3_oddities(file: GGUFFile, config: Config) -> Iterator[Oddity]:
    if config.final_softcap is None:  # Rnj-1 is a gemma3 with a cap and no window
        yield from missing(file, key.WINDOW, "every layer is taken to be global. Copy it from config.json")
    if config.sliding_window and config.local_rope.base != 10000:
        yield from missing(file, "rope.freq_base_swa", "llama.cpp uses a local base of 10000", config.local_rope.base)
    # Google's has no soft caps, and converters have carried Gemma 2's over. Others' models may have a final one.
    googles, name = config.sliding_window and "tokenizer.ggml.scores" in file.metadata, f"gemma3.{key.FINAL_SOFTCAP}"
    if googles and config.final_softcap == GEMMA2_FINAL_SOFTCAP:
        message = "Gemma 3 has no soft cap, and an engine that obeys this key distorts the scores."
        yield Oddity("warning", name, message, mendable=True)
    elif config.final_softcap:
        yield Oddity("note", name, "Google's Gemma 3 has no soft cap. Other models of this architecture do.")


def gemma4_oddities(file: GGUFFile, config: Config) -> Iterator[Oddity]:
    if (pairs := config.local_rope.pairs) != config.rope.pairs:
        effect = "llama.cpp turns as many features in local heads as in global ones, or aborts"
        yield from missing(file, "rope.dimension_count_swa", effect, 2 * pairs)


def llama_oddities(file: GGUFFile, config: Config) -> Iterator[Oddity]:
    # Only the Llama 1 and 2 generation, with its short context and SentencePiece vocabulary, can do without a base.
    if config.context_length > 4096 or "tokenizer.ggml.merges" in file.metadata:
        yield from missing(file, key.ROPE_BASE, "the RoPE base is taken to be 10000. Copy rope_theta from config.json")
    third = config.rope.base == 500000 and config.rope.factor == 1
    if third and config.context_length >= LONG_CONTEXT and "rope_freqs.weight" not in file.tensors:
        message = "It is missing. Llama 3.1 and later keep their RoPE scaling there, and loop on long prompts without."
        yield Oddity("warning", "rope_freqs.weight", message)


def phi3_oddities(file: GGUFFile, config: Config) -> Iterator[Oddity]:
    if config.sliding_window:
        yield Oddity("note", f"phi3.{key.WINDOW}", "transformers and the workbench obey this, and llama.cpp does not.")
    if config.rope.magnitude != 1 and not (config.rope.long_after or config.rope.yarn_context):
        yield Oddity("warning", "rope_factors_long.weight", "It is missing, though attn_factor is that of LongRoPE.")


def deepseek2_oddities(file: GGUFFile, config: Config) -> Iterator[Oddity]:
    sizes = config.num_layers, config.mixture and config.mixture.count
    if sizes in USED_OF_8_GROUPS and lacks(key.GROUPS, key.GROUPS_USED)(file):
        yield from missing(file, key.GROUPS, "experts are chosen from all of DeepSeek's 8 groups", 8)
        yield from missing(file, key.GROUPS_USED, "nothing limits a token to its best groups", USED_OF_8_GROUPS[sizes])


def oddities(file: GGUFFile, config: Config) -> Iterator[Oddity]:
    """Yields what is amiss in a file, by what is known of the models that are published in its family."""
    notes = {"gemma3": gemma3_oddities, "gemma4": gemma4_oddities, "llama": llama_oddities, "phi3": phi3_oddities}
    notes["deepseek2"] = deepseek2_oddities
    if config.architecture in notes:
        yield from notes[config.architecture](file, config)
