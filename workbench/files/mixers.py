"""Reads what mixes the tokens in each layer: attention and how it rotates queries and keys, or a recurrence."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from workbench.files import keys as key
from workbench.files.container import GGUFFile
from workbench.files.families import Family, Has
from workbench.files.publishers import scales_by_hidden_size
from workbench.files.settings import Settings
from workbench.files.specs import LONG_ROPE, AttentionSpec, DeltaNetSpec, LatentSpec, MixerSpec, Rope, ShortConvSpec

HEADS = "attention.head_count"
RECURRENT_LAYERS = "attention.recurrent_layers"
TURNING = "rope.dimension_count"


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
    multiplier = keys.optional_number(key.YARN_LOG_MULTIPLIER)
    in_the_scale = multiplier and key.KV_RANK in keys  # latent attention grows its whole score, and not cos and sin
    usual = 1.0 if in_the_scale else (1 + growth) / (1 + growth * multiplier)
    return replace(
        rope,
        yarn_context=keys.size(key.ORIGINAL_CONTEXT, context),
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
    base = keys.number(keys.first_present(key.ROPE_BASE, "rope.global.freq_base"), 1e4)
    magnitude = keys.number("rope.scaling.attn_factor") if "rope.scaling.attn_factor" in keys else 1.0
    plain = Rope(read_pairs(keys, TURNING, head_dim), family.rope_interleaved, base, magnitude=magnitude)
    if family.has(Has.LONG_ROPE) and any(name in file.tensors for name in LONG_ROPE):
        plain = replace(plain, long_after=keys.size(key.ORIGINAL_CONTEXT, context))
    if temperature := keys.optional_number(key.TEMPERATURE_SCALE):
        plain = replace(
            plain, temperature_scale=temperature, temperature_length=keys.size(key.ORIGINAL_CONTEXT, context)
        )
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


def read_pattern(keys: Settings, name: str, period: int, layers: int) -> list[bool]:
    """Returns the key's flag for each layer. A period sets all but the last flag of each so many."""
    pattern = keys.get(name, (int, np.ndarray), "a period or a flag for each layer", period)
    if isinstance(pattern, int):
        return [pattern == 0 or (layer + 1) % pattern != 0 for layer in range(layers)]
    if len(pattern) != layers:
        raise keys.impossible(name, f"there are {layers} layers")
    return pattern.astype(bool).tolist()


def read_head_dim(keys: Settings, suffix: str, default: int, note: str) -> int:
    size = keys.size(f"attention.key_length{suffix}", default, note)
    if keys.size(value_key := f"attention.value_length{suffix}", size, "the key length") != size:
        raise keys.unsupported(value_key, f"the workbench needs the key length there, {size}")
    return size


def read_latent(keys: Settings) -> tuple[int, LatentSpec]:
    """Returns the size of a head's key too. In newer files the plain keys give the sizes of llama.cpp's cache."""
    split = "attention.key_length_mla" in keys
    for suffix in ("", "_mla") if split else ("",):
        key_dim, value_dim = keys.size(f"attention.key_length{suffix}"), keys.size(f"attention.value_length{suffix}")
    return key_dim, LatentSpec(
        rank=keys.size(key.KV_RANK),
        query_rank=keys.size("attention.q_lora_rank", 0, "the queries come straight from attn_q", least=0),
        rope_dim=keys.size(TURNING, most=key_dim - 1),
        value_dim=value_dim,
        split=split,
    )


def read_scale(keys: Settings, family: Family, blocks: int, head_dim: int, by_heads: float, rope: Rope) -> float:
    """Returns the factor on attention's scores. `by_heads` is the hidden size over the heads."""
    if stated := keys.optional_number(key.ATTENTION_SCALE):
        return stated
    if family.attention_scale:
        return keys.assume("attention scale", family.attention_scale, keys.as_in_family)
    if scales_by_hidden_size(family, blocks):
        return keys.assume("attention scale", by_heads**-0.5, f"1/sqrt(hidden size / heads): {blocks} layers is 27B")
    if family.reads(key.KV_RANK) and (multiplier := keys.optional_number(key.YARN_LOG_MULTIPLIER)):
        mscale = 1 + multiplier * math.log(max(rope.factor, 1))  # here the key holds 0.1 * mscale_all_dim
        return keys.assume("attention scale", mscale**2 * head_dim**-0.5, "YaRN's mscale squared, over sqrt(head size)")
    return keys.assume("attention scale", head_dim**-0.5, "1/sqrt(head size); no key holds it")


def read_turning(keys: Settings, family: Family, blocks: int) -> list[bool]:
    """Returns whether each layer has RoPE."""
    if family.reads(key.ROPE_PATTERN):
        return read_pattern(keys, key.ROPE_PATTERN, 0, blocks)
    return [not family.reads(key.ROPE_SWITCH) or keys.flag(key.ROPE_SWITCH, True)] * blocks


def read_attention(
    file: GGUFFile, keys: Settings, family: Family, layers: Sequence[int], blocks: int, hidden_size: int, context: int
) -> dict[int, AttentionSpec]:
    """Returns the spec of each of these `layers`, in a file of so many `blocks`."""
    heads = keys.sizes(HEADS, blocks, layers, most=hidden_size)
    kv_heads = heads
    if key.KV_HEADS in keys:
        kv_heads = keys.sizes(key.KV_HEADS, blocks, layers)
    else:
        keys.assume(keys.prefix + key.KV_HEADS, heads[layers[0]], "one for each query head")
    if uneven := [heads[layer] for layer in layers if heads[layer] % kv_heads[layer]]:
        raise keys.impossible(key.KV_HEADS, f"it must divide the {uneven[0]} query heads")

    by_heads, latent = hidden_size / heads[layers[0]], None
    if family.reads(key.KV_RANK):
        (head_dim, latent), kv_heads = read_latent(keys), heads
    else:
        head_dim = read_head_dim(keys, "", int(by_heads), "hidden size / heads")
    local_head_dim = head_dim
    if family.reads(key.LOCAL_HEAD_DIM):
        local_head_dim = read_head_dim(keys, "_swa", keys.size(key.LOCAL_HEAD_DIM), "")

    window, local = keys.optional_size(key.WINDOW), [False] * blocks
    if family.window:
        pattern = read_pattern(keys, key.WINDOW_PATTERN, family.window.period, blocks)
        if window and (window < context or not all(pattern)):  # some files say none with a huge one
            local = pattern
    rope, local_rope = read_ropes(file, keys, family, head_dim, local_head_dim, context)
    ropes = [local_rope if each else rope for each in local]
    scale, turning = read_scale(keys, family, blocks, head_dim, by_heads, rope), read_turning(keys, family, blocks)
    normed = not family.has(Has.OPTIONAL_QK_NORM) or any(".attn_q_norm." in name for name in file.tensors)
    softcap = keys.optional_number(key.ATTENTION_SOFTCAP) or None
    values = (f"blk.{i}.{name}.weight" for i in layers if not local[i] for name in ("attn_v", "attn_qkv"))
    k_as_v = family.has(Has.K_AS_V) and not any(name in file.tensors for name in values)
    return {
        layer: AttentionSpec(
            num_heads=heads[layer],
            num_kv_heads=kv_heads[layer],
            head_dim=local_head_dim if local[layer] else head_dim,
            scale=scale,
            softcap=softcap,
            local=local[layer],
            window=window if local[layer] else None,
            rope=ropes[layer] if turning[layer] else replace(rope, pairs=0),
            gated=family.has(Has.ATTENTION_GATE),
            qk_norm=family.has(Has.QK_NORM) and normed,
            v_norm=family.has(Has.V_NORM),
            k_as_v=k_as_v and not local[layer],
            kv_layer=None,
            latent=latent,
        )
        for layer in layers
    }


def share_kv(keys: Settings, specs: dict[int, AttentionSpec]) -> dict[int, AttentionSpec]:
    """Returns the specs with the last few reading the keys and values of the last earlier layer of their kind."""
    first_shared, shared = max(specs) + 1 - keys.optional_size(key.SHARED_KV_LAYERS), {}
    sources = {spec.local: layer for layer, spec in specs.items() if layer < first_shared}
    for layer, spec in specs.items():
        if layer >= first_shared:
            if spec.local not in sources or specs[sources[spec.local]].num_kv_heads != spec.num_kv_heads:
                raise keys.impossible(key.SHARED_KV_LAYERS, f"no earlier layer is of the same kind as layer {layer}")
            shared[layer] = replace(spec, kv_layer=sources[spec.local])
    return specs | shared


def read_delta_net(keys: Settings, family: Family) -> DeltaNetSpec:
    """The keys have the names that they got for Mamba."""
    key_heads, value_heads = keys.size("ssm.group_count"), keys.size("ssm.time_step_rank")
    if value_heads % key_heads:
        raise keys.impossible("ssm.group_count", f"it must divide the {value_heads} value heads")
    if (values := keys.size("ssm.inner_size")) % value_heads:
        raise keys.impossible("ssm.inner_size", f"it must be a multiple of the {value_heads} value heads")
    return DeltaNetSpec(
        num_key_heads=key_heads,
        num_value_heads=value_heads,
        key_dim=keys.size("ssm.state_size"),
        value_dim=values // value_heads,
        conv_taps=keys.size("ssm.conv_kernel", most=64),
        tiled=not family.has(Has.GROUPED_DELTA_NET),
    )


def read_mixers(
    file: GGUFFile, keys: Settings, family: Family, layers: int, blocks: int, hidden_size: int, context: int
) -> list[MixerSpec]:
    """Returns a spec for each of the first so many `layers`, in a file of so many `blocks`."""
    recurrent, said_by = [False] * blocks, key.KV_HEADS
    others = dict[int, MixerSpec]()
    if family.reads(key.ATTENTION_INTERVAL):
        recurrent = read_pattern(keys, RECURRENT_LAYERS, keys.optional_size(key.ATTENTION_INTERVAL), blocks)
        said_by = keys.first_present(RECURRENT_LAYERS, key.ATTENTION_INTERVAL)
        others = dict.fromkeys(range(layers), read_delta_net(keys, family))
    elif family.reads(key.CONV_TAPS):
        recurrent = [not count for count in keys.sizes(key.KV_HEADS, blocks, ())]
        convolution = ShortConvSpec(size=hidden_size, conv_taps=keys.size(key.CONV_TAPS, most=64))
        others = dict.fromkeys(range(layers), convolution)
    if not (attending := [layer for layer in range(layers) if not recurrent[layer]]):
        raise keys.unsupported(said_by, "no layer then attends")
    attention = share_kv(keys, read_attention(file, keys, family, attending, blocks, hidden_size, context))
    return list((others | attention).values())
