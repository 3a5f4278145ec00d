"""Reads how a model rotates its queries and keys."""

import math
from dataclasses import replace

from workbench.files import keys as key
from workbench.files.container import GGUFFile
from workbench.files.family import Family, Has
from workbench.files.settings import Settings
from workbench.files.specs import Rope

ORIGINAL_CONTEXT = "rope.scaling.original_context_length"
LONG_FACTORS, SHORT_FACTORS = "rope_factors_long.weight", "rope_factors_short.weight"


def read_pairs(keys: Settings, name: str, head_dim: int) -> int:
    turning = keys.size(name, head_dim, "the head size", most=head_dim)
    if turning % 2:
        raise keys.impossible(name, f"RoPE turns pairs, and {turning} features is an odd number")
    return turning // 2


def read_yarn(keys: Settings, rope: Rope, context: int) -> Rope:
    """As transformers does. For most families llama.cpp reads only the factor and the original context."""

    def number(name: str, default: float) -> float:
        return keys.number(keys.first_present(f"rope.scaling.yarn_{name}", f"rope.scaling.{name}"), default)  # ollama's

    growth = 0.1 * math.log(max(rope.factor, 1))
    usual = (1 + growth) / (1 + growth * keys.optional_number(key.YARN_LOG_MULTIPLIER))
    return replace(
        rope,
        yarn_context=keys.size(ORIGINAL_CONTEXT, context),
        magnitude=rope.magnitude * keys.number("rope.scaling.yarn_attn_factor", usual),
        beta_fast=number("beta_fast", rope.beta_fast),
        beta_slow=number("beta_slow", rope.beta_slow),
        truncate=keys.flag("rope.scaling.yarn_truncate", True),
    )


def read_scaling(keys: Settings, plain: Rope, context: int) -> Rope:
    factor = keys.number(keys.first_present("rope.scaling.factor", "rope.scale_linear"), 1.0, zero=True) or 1.0
    match keys.text("rope.scaling.type", "linear"):
        case "none":
            return plain
        case "longrope" if plain.long_after:
            return plain
        case "linear":
            return replace(plain, factor=factor)
        case "yarn" if plain.base > 1:
            return read_yarn(keys, replace(plain, factor=factor), context)
        case "yarn":
            raise keys.impossible(key.ROPE_BASE, "YaRN needs a base over 1")
    raise keys.unsupported("rope.scaling.type", "the workbench runs none, linear, yarn, and longrope with its factors")


def read_ropes(
    file: GGUFFile, keys: Settings, family: Family, head_dim: int, local_head_dim: int, context: int
) -> tuple[Rope, Rope]:
    """Returns the RoPE of the global layers, and that of the local ones."""
    base = keys.number(keys.first_present(key.ROPE_BASE, "rope.global.freq_base"), keys.assumed.get(key.ROPE_BASE, 1e4))
    magnitude = keys.number("rope.scaling.attn_factor") if "rope.scaling.attn_factor" in keys else 1.0
    plain = Rope(read_pairs(keys, "rope.dimension_count", head_dim), family.rope_interleaved, base, magnitude=magnitude)
    if family.has(Has.LONG_ROPE) and (LONG_FACTORS in file.tensors or SHORT_FACTORS in file.tensors):
        plain = replace(plain, long_after=keys.size(ORIGINAL_CONTEXT, context))
    if temperature := keys.optional_number(key.TEMPERATURE_SCALE):
        plain = replace(plain, temperature_scale=temperature, temperature_length=keys.size(ORIGINAL_CONTEXT, context))
    if family.reads(key.MROPE_SECTIONS) and key.MROPE_SECTIONS in keys:
        keys.array(key.MROPE_SECTIONS)  # they share the pairs out among an image's axes, which for text are one
    rope = read_scaling(keys, plain, context)
    if family.window is None or not family.window.period:
        return rope, rope
    base_key = keys.first_present("rope.freq_base_swa", "rope.local.freq_base")
    if family.window.rope_base is None:
        return rope, replace(rope, base=keys.number(base_key, base))
    local = replace(plain, base=keys.number(base_key, family.window.rope_base), divided=False)
    if family.reads(key.LOCAL_HEAD_DIM):
        local = replace(local, pairs=read_pairs(keys, "rope.dimension_count_swa", local_head_dim))
    return rope, local
