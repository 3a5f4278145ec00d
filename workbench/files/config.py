"""What the decoder needs to know about a model. Families differ only by these values."""

import math
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from workbench.errors import Unsupported, WorkbenchError
from workbench.files.container import GGUFFile
from workbench.files.settings import REQUIRED, Setting, Settings
from workbench.files.unread import check_unread

GEMMAS = ("gemma", "gemma2", "gemma3")
ARCHITECTURES = (*GEMMAS, "llama", "qwen2", "qwen3", "qwen3moe")
LAYERS_OF_27B = {"gemma2": 46, "gemma3": 62}


@dataclass(frozen=True)
class Rope:
    pairs: int  # how many pairs of features turn in each head
    interleaved: bool
    base: float
    factor: float = 1.0
    yarn_context: int | None = None  # the length before YaRN stretched it; None for linear scaling
    magnitude: float = 1.0  # multiplies cos and sin
    beta_fast: float = 32.0  # YaRN spares the pairs that turned more often than this in the original context,
    beta_slow: float = 1.0  # and stretches those that turned less often than this
    truncate: bool = True  # whether it rounds those two bounds to whole pairs


@dataclass(frozen=True)
class Config:
    architecture: str
    layers: int
    width: int
    ffn_width: int  # of one expert, if there are experts
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    context_length: int
    norm_eps: float
    qk_norms: bool
    post_norms: bool
    embedding_scale: float
    attention_scale: float
    activation: Literal["gelu", "silu"]
    attention_softcap: float | None
    final_softcap: float | None
    sliding_window: int | None
    local_layers: tuple[int, ...]
    rope: Rope
    local_rope: Rope
    experts: int
    experts_used: int
    renormalize_experts: bool = True

    @property
    def norm_offset(self) -> float:
        """What the converter added to the checkpoint's norm weights."""
        return float(self.architecture in GEMMAS)

    def window(self, layer: int) -> int | None:
        """How many positions this layer sees; None means the whole context."""
        return self.sliding_window if layer in self.local_layers else None

    def rope_of(self, layer: int) -> Rope:
        return self.local_rope if layer in self.local_layers else self.rope


def why_not_runnable(file: GGUFFile) -> str | None:
    if str(file.metadata.get("general.type")) == "adapter" or "adapter.type" in file.metadata:
        return "This is a LoRA adapter, not a whole model. Merge it into its base model with llama-export-lora."
    if file.architecture == "clip":
        return "This is a vision or audio projector (mmproj), not a language model. Use the other GGUF of the pair."
    if file.architecture not in ARCHITECTURES:
        found = (
            f"The architecture {file.architecture!r} cannot be run" if file.architecture else "No architecture is named"
        )
        return f"{found}; these can: {', '.join(ARCHITECTURES)}. `inspect` and `doctor` work on any."
    if not (file.tensors or file.opaque):
        return "The file holds a vocabulary and no tensors. Open it with load_tokenizer."
    return None


def read_window(keys: Settings, family: str, layers: int) -> tuple[int | None, tuple[int, ...]]:
    if family not in ("gemma2", "gemma3"):
        return None, ()
    window = keys.size("attention.sliding_window", 4096 if family == "gemma2" else 0, least=0)
    key = "attention.sliding_window_pattern"
    pattern = keys.get(key, (int, np.ndarray), "a period or a flag for each layer", 2 if family == "gemma2" else 6)
    if isinstance(pattern, int):
        pattern = [pattern == 0 or (layer + 1) % pattern != 0 for layer in range(layers)]
    if len(pattern) != layers:
        raise keys.impossible(key, f"there are {layers} layers")
    return (window, tuple(layer for layer in range(layers) if pattern[layer])) if window else (None, ())


def read_yarn(keys: Settings, rope: Rope, context: int) -> Rope:
    """As transformers does. For these families llama.cpp reads only the factor and the original context."""

    def number(name: str, default: float) -> float:
        return keys.number(keys.first_present(f"rope.scaling.yarn_{name}", f"rope.scaling.{name}"), default)  # ollama's

    return replace(
        rope,
        yarn_context=keys.size("rope.scaling.original_context_length", context),
        magnitude=rope.magnitude
        * keys.number("rope.scaling.yarn_attn_factor", 1 + 0.1 * math.log(max(rope.factor, 1))),
        beta_fast=number("beta_fast", rope.beta_fast),
        beta_slow=number("beta_slow", rope.beta_slow),
        truncate=keys.flag("rope.scaling.yarn_truncate", True),
    )


def read_ropes(keys: Settings, family: str, head_size: int, context: int) -> tuple[Rope, Rope]:
    turning = keys.size("rope.dimension_count", head_size, "the head size", most=head_size)
    if turning % 2:
        raise keys.impossible("rope.dimension_count", f"RoPE turns pairs, and {turning} features is an odd number")
    # ollama's Gemma 3 files give the bases other names, or have no RoPE key at all.
    base_key = keys.first_present("rope.freq_base", "rope.global.freq_base")
    base = keys.number(base_key, 1e6, "as in every Gemma 3") if family == "gemma3" else keys.number(base_key, 1e4)
    factor_key = keys.first_present("rope.scaling.factor", "rope.scale_linear")
    if family == "gemma3" and "rope.freq_base" not in keys and context >= 131072:
        factor = keys.number(factor_key, 8.0, "as in every Gemma 3 of this context length", zero=True) or 1.0
    else:
        factor = keys.number(factor_key, 1.0, zero=True) or 1.0
    magnitude = keys.number("rope.scaling.attn_factor") if "rope.scaling.attn_factor" in keys else 1.0
    plain = Rope(turning // 2, family == "llama", base, magnitude=magnitude)
    match keys.text("rope.scaling.type", "linear"):
        case "none":
            rope = plain
        case "linear":
            rope = replace(plain, factor=factor)
        case "yarn" if base > 1:
            rope = read_yarn(keys, replace(plain, factor=factor), context)
        case "yarn":
            raise keys.impossible(base_key, "YaRN needs a base over 1")
        case _:
            raise keys.unsupported("rope.scaling.type", "the workbench runs only none, linear and yarn")
    if family == "gemma3":
        local_key = keys.first_present("rope.freq_base_swa", "rope.local.freq_base")
        return rope, replace(plain, base=keys.number(local_key, 1e4))
    return rope, replace(rope, base=keys.number("rope.freq_base_swa", base)) if family == "gemma2" else rope


def read_softcaps(keys: Settings, family: str) -> tuple[float | None, float | None]:
    attention, final = "attn_logit_softcapping", "final_logit_softcapping"
    if family == "gemma2":
        return keys.number(attention, 50.0, zero=True) or None, keys.number(final, 30.0, zero=True) or None
    if family == "gemma3" and attention in keys:
        keys.repair(keys.prefix + attention, None, "Gemma 3 has no such cap, and llama.cpp does not read it")
    if family != "gemma3" or final not in keys:
        return None, None
    if "rope.freq_base" not in keys:
        return None, keys.repair(keys.prefix + final, None, "ollama wrote this key in error: Gemma 3 has no soft cap")
    return None, keys.number(final, zero=True) or None


def read_experts(keys: Settings, family: str) -> tuple[int, int, int]:
    """The expert count, how many a token uses, and the feed-forward width."""
    mixture = family == "qwen3moe"
    experts = keys.size("expert_count", least=mixture, most=1024) if mixture or "expert_count" in keys else 0
    if not experts:
        return 0, 0, keys.size("feed_forward_length")
    used = keys.size("expert_used_count", most=experts)
    if "expert_feed_forward_length" in keys:
        return experts, used, keys.size("expert_feed_forward_length")
    return experts, used, keys.size("feed_forward_length") // (used if mixture else 1)


def neutral_values(config: Config) -> dict[str, float | str]:
    """For keys that these families do not read, the value that says what the decoder does anyway."""
    ones = (
        "attention.causal", "logit_scale", "residual_scale", "expert_weights_scale", "expert_weights_norm",
        "norm_top_k_prob", "expert_gating_func", "expert_group_count", "expert_group_used_count",
        "rope.scaling.yarn_ext_factor", "rope.scaling.extrapolation_factor",
    )  # fmt: skip
    return {
        **dict.fromkeys(ones, 1),
        "attention.scale": config.attention_scale,
        "attention.sliding_window": config.context_length,
        "attention.key_length_swa": config.head_size,
        "attention.value_length_swa": config.head_size,
        "rope.dimension_count_swa": 2 * config.local_rope.pairs,
        "embedding_scale": config.embedding_scale,
        "hidden_activation": {"gelu": "gelu_pytorch_tanh", "silu": "silu"}[config.activation],
    }


def read_config(file: GGUFFile) -> tuple[Config, list[Setting]]:
    if reason := why_not_runnable(file):
        raise Unsupported(reason)
    if file.opaque:
        name, tensor = next(iter(file.opaque.items()))
        raise Unsupported(
            f"The type of {name} is {tensor.kind}, which the gguf package does not know. If it is new, upgrade that "
            "package; if it belongs to a fork of llama.cpp, use a file in another quantization."
        )
    if "token_embd.weight" not in file.tensors:
        raise WorkbenchError("The tensor token_embd.weight is missing. Convert the model again.")
    family, keys = file.architecture, Settings(file.metadata, f"{file.architecture}.")
    gemma = family in GEMMAS
    layers, width = keys.size("block_count", most=512), keys.size("embedding_length")
    context, heads = keys.size("context_length", most=1 << 32), keys.size("attention.head_count", most=width)
    kv_heads = keys.size("attention.head_count_kv", heads, "one for each query head")
    if heads % kv_heads:
        raise keys.impossible("attention.head_count_kv", f"it must divide the {heads} query heads")
    head_size = keys.size("attention.key_length", width // heads, "width / heads")
    if keys.size("attention.value_length", head_size, "the key length") != head_size:
        raise keys.unsupported("attention.value_length", f"the workbench needs the key length there, {head_size}")
    if LAYERS_OF_27B.get(family) == layers:
        scale = keys.assume(
            "attention scale", (width / heads) ** -0.5, f"1/sqrt(width / heads): {layers} layers is 27B"
        )
    else:
        scale = keys.assume("attention scale", head_size**-0.5, "1/sqrt(head size); no key holds it")
    eps = keys.number("attention.layer_norm_rms_epsilon", 1e-6 if gemma else REQUIRED, "as in every Gemma", zero=True)
    window, local_layers = read_window(keys, family, layers)
    rope, local_rope = read_ropes(keys, family, head_size, context)
    attention_softcap, final_softcap = read_softcaps(keys, family)
    experts, experts_used, ffn_width = read_experts(keys, family)
    config = Config(
        architecture=family,
        layers=layers,
        width=width,
        ffn_width=ffn_width,
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        vocabulary=file.tensors["token_embd.weight"].rows,
        context_length=context,
        norm_eps=eps,
        qk_norms=family in ("gemma3", "qwen3", "qwen3moe"),
        post_norms=family in ("gemma2", "gemma3"),
        embedding_scale=math.sqrt(width) if gemma else 1.0,
        attention_scale=scale,
        activation="gelu" if gemma else "silu",
        attention_softcap=attention_softcap,
        final_softcap=final_softcap,
        sliding_window=window,
        local_layers=local_layers,
        rope=rope,
        local_rope=local_rope,
        experts=experts,
        experts_used=experts_used,
    )
    check_unread(keys, neutral_values(config))
    return config, keys.log
