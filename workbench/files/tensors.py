"""Which tensors a model needs, in which shapes, and why it leaves any out.

Some are stored fused, and the decoder takes them apart. The parts are views of the file's bytes, or copies where
their rows alternate.
"""

import math
import re
from collections.abc import Iterator, Mapping, Set
from dataclasses import replace
from itertools import accumulate
from typing import Literal, NamedTuple

import numpy as np

from workbench.errors import Unsupported, WorkbenchError
from workbench.files import keys as key
from workbench.files.container import GGUFFile
from workbench.files.conventions import reordered, ungrouped_rows
from workbench.files.families import Has
from workbench.files.specs import LONG_ROPE, AttentionSpec, Config, DeltaNetSpec, ExpertsSpec, LatentSpec, LayerSpec
from workbench.kernels.quantized import DECODABLE, QuantizedTensor

Tensors = Mapping[str, QuantizedTensor]
LAYER_TENSOR = re.compile(r"blk\.(?P<layer>\d{1,9})\.(?P<kind>[^.]+)(?:\.(?P<suffix>.+))?")
OTHER_TOWERS = ("v.", "mm.", "a.", "model.vision_tower.", "model.audio_tower.")
DRAFT_HEAD = "mtp."  # as ollama keeps it, outside the layers
DRAFTING = "belongs to a head that drafts further tokens"
EXPANSIONS = ("attn_kv_b", "attn_k_b", "attn_v_b")  # of latent attention: the first holds what the other two do
CHOICE_BIAS = "exp_probs_b.bias"
# A "usual" tensor is one that the family's models have, and that llama.cpp can do without.
Need = Literal["required", "usual", "optional"]


class Expected(NamedTuple):
    name: str
    shape: tuple[int, ...]
    need: Need = "required"


def norms(size: int, *names: str) -> Iterator[Expected]:
    return (Expected(f"{name}.weight", (size,)) for name in names)


def matrix(name: str, *shape: int, bias: Need = "optional", scale: Need = "optional") -> Iterator[Expected]:
    """Yields a matrix or a stack of them, with the bias and the scale that any may have. NVFP4 needs the scale."""
    yield Expected(f"{name}.weight", shape)
    yield Expected(f"{name}.bias", shape[:-1], bias)
    yield Expected(f"{name}.scale", shape[:-2] or (1,), scale)


def output_bias(config: Config) -> Need:
    return "required" if config.family.has(Has.OUTPUT_BIASES) else "optional"


def attention_tensors(spec: AttentionSpec, config: Config) -> Iterator[Expected]:
    has, hidden = config.family.has, config.hidden_size
    queries, keys = spec.num_heads * spec.head_dim, spec.num_kv_heads * spec.head_dim
    bias: Need = "usual" if has(Has.QKV_BIASES) else "optional"
    yield from matrix("attn_q", 2 * queries if spec.gated else queries, hidden, bias=bias)
    if spec.kv_layer is None:
        yield from matrix("attn_k", keys, hidden, bias=bias)
        if not spec.k_as_v:
            yield from matrix("attn_v", keys, hidden, bias=bias)
    if spec.qk_norm:
        yield from norms(queries if has(Has.WIDE_QK_NORM) else spec.head_dim, "attn_q_norm")
        if spec.kv_layer is None:
            yield from norms(keys if has(Has.WIDE_QK_NORM) else spec.head_dim, "attn_k_norm")
    if has(Has.ATTENTION_SINKS):
        yield Expected("attn_sinks.weight", (spec.num_heads,))
    yield from matrix("attn_output", hidden, queries, bias=output_bias(config))


def latent_tensors(spec: AttentionSpec, latent: LatentSpec, hidden: int) -> Iterator[Expected]:
    heads, still = spec.num_heads, spec.head_dim - latent.rope_dim
    if latent.query_rank:
        yield from matrix("attn_q_a", latent.query_rank, hidden)
        yield from norms(latent.query_rank, "attn_q_a_norm")
    yield from matrix("attn_q_b" if latent.query_rank else "attn_q", heads * spec.head_dim, latent.query_rank or hidden)
    yield from matrix("attn_kv_a_mqa", latent.rank + latent.rope_dim, hidden)
    yield from norms(latent.rank, "attn_kv_a_norm")
    if latent.split:
        yield Expected("attn_k_b.weight", (heads, latent.rank, still))  # transposed: llama.cpp applies it to queries
        yield Expected("attn_v_b.weight", (heads, latent.value_dim, latent.rank))
    else:
        yield from matrix("attn_kv_b", heads * (still + latent.value_dim), latent.rank)
    yield from matrix("attn_output", hidden, heads * latent.value_dim)


def delta_net_tensors(spec: DeltaNetSpec, config: Config) -> Iterator[Expected]:
    hidden, heads, values = config.hidden_size, spec.num_value_heads, spec.sizes[2]
    yield from matrix("attn_qkv", sum(spec.sizes), hidden)
    yield Expected("ssm_conv1d.weight", (sum(spec.sizes), spec.conv_taps))
    yield from matrix("attn_gate", values, hidden)
    yield from matrix("ssm_alpha", heads, hidden)
    yield from matrix("ssm_beta", heads, hidden)
    yield Expected("ssm_a", (heads,))
    yield Expected("ssm_dt.bias", (heads,))
    yield from norms(spec.value_dim, "ssm_norm")
    yield from matrix("ssm_out", hidden, values)


def mlp_tensors(suffix: str, size: int, hidden: int) -> Iterator[Expected]:
    yield from matrix(f"ffn_gate{suffix}", size, hidden)
    yield from matrix(f"ffn_up{suffix}", size, hidden)
    yield from matrix(f"ffn_down{suffix}", hidden, size)


def expert_tensors(spec: ExpertsSpec, config: Config) -> Iterator[Expected]:
    hidden, bias, beside = config.hidden_size, output_bias(config), config.family.has(Has.MLP_BESIDE_EXPERTS)
    yield Expected("ffn_gate_inp.weight", (spec.count, hidden))
    yield Expected("ffn_gate_inp.bias", (spec.count,), bias)
    if config.family.reads(key.GATING):
        yield Expected(CHOICE_BIAS, (spec.count,), "usual" if spec.sigmoid else "optional")
    yield from matrix("ffn_gate_exps", spec.count, spec.intermediate_size, hidden, bias=bias)
    yield from matrix("ffn_up_exps", spec.count, spec.intermediate_size, hidden, bias=bias)
    scale: Need = "usual" if beside else "optional"
    yield from matrix("ffn_down_exps", spec.count, hidden, spec.intermediate_size, bias=bias, scale=scale)
    if beside:
        yield Expected("ffn_gate_inp.scale", (hidden,))  # the weight of the router's own norm
        yield from norms(hidden, "post_ffw_norm_1", "pre_ffw_norm_2", "post_ffw_norm_2")
    if config.family.has(Has.SHARED_EXPERT):
        yield Expected("ffn_gate_inp_shexp.weight", (hidden,))
    if spec.shared_size:
        yield from mlp_tensors("_shexp", spec.shared_size, hidden)


def layer_tensors(spec: LayerSpec, config: Config) -> Iterator[Expected]:
    family, hidden = config.family, config.hidden_size
    yield from norms(hidden, "attn_norm")
    match spec.mixer:
        case AttentionSpec(latent=LatentSpec() as latent):
            yield from latent_tensors(spec.mixer, latent, hidden)
        case AttentionSpec():
            yield from attention_tensors(spec.mixer, config)
        case DeltaNetSpec():
            yield from delta_net_tensors(spec.mixer, config)
        case _:
            yield from matrix("shortconv.in_proj", 3 * hidden, hidden)
            yield Expected("shortconv.conv.weight", (hidden, spec.mixer.conv_taps))
            yield from matrix("shortconv.out_proj", hidden, hidden)
    yield from norms(hidden, family.ffn_norm)
    if spec.intermediate_size:
        yield from mlp_tensors("", spec.intermediate_size, hidden)
    if spec.experts:
        yield from expert_tensors(spec.experts, config)
    if family.has(Has.POST_NORMS):
        yield from norms(hidden, "post_attention_norm", "post_ffw_norm")
    if config.per_layer_size:
        yield from matrix("inp_gate", config.per_layer_size, hidden)
        yield from matrix("proj", hidden, config.per_layer_size)
        yield from norms(hidden, "post_norm")
    if family.has(Has.LAYER_SCALE):
        yield Expected("layer_output_scale.weight", (1,), "usual")


def expected_tensors(config: Config) -> Iterator[Expected]:
    """Yields every tensor that has a place in the model, in the order of the forward pass."""
    has, hidden, pairs = config.family.has, config.hidden_size, (config.rope.pairs,)
    yield Expected("token_embd.weight", (config.vocab_size, hidden))
    if per_token := config.num_layers * config.per_layer_size:
        yield Expected("per_layer_token_embd.weight", (config.vocab_size, per_token))
        yield from matrix("per_layer_model_proj", per_token, hidden)
        yield from norms(config.per_layer_size, "per_layer_proj_norm")
    if config.rope.long_after:
        yield from (Expected(name, pairs) for name in LONG_ROPE)
    else:
        yield Expected("rope_freqs.weight", pairs, "required" if has(Has.PROPORTIONAL_ROPE) else "optional")
    for layer, spec in enumerate(config.layer_specs):
        yield from (each._replace(name=f"blk.{layer}.{each.name}") for each in layer_tensors(spec, config))
    yield from norms(hidden, config.family.output_norm)
    if not has(Has.TIED_OUTPUT):
        yield Expected("output.weight", (config.vocab_size, hidden), "optional")
    yield Expected("output.bias", (config.vocab_size,), "optional")
    yield Expected("output.scale", (1,), "optional")


def tensor_problems(file: GGUFFile, config: Config) -> Iterator[tuple[str, str]]:
    """Yields each tensor that keeps the model from running, and what is wrong with it."""
    tensors = split_fused(file.tensors, config)
    for name, shape, need in expected_tensors(config):
        if name not in tensors:
            if need == "required":
                yield name, "is missing"
        elif (found := tensors[name].shape)[-len(shape) :] != shape or tensors[name].rows != math.prod(shape[:-1]):
            yield name, f"has the shape {list(found)}, but the settings call for {list(shape)}"


def beside_the_model(file: GGUFFile) -> list[str]:
    """The encoders and draft heads that ollama packs with a language model, and with which llama.cpp refuses it."""
    packed = [name for name in file.tensors if name.startswith((*OTHER_TOWERS, DRAFT_HEAD))]
    return packed if "token_embd.weight" in file.tensors else []


def why_unused(name: str, config: Config) -> str | None:
    """Returns why leaving the tensor out changes no logit, or None if that is not known."""
    if name.startswith(OTHER_TOWERS):
        return "belongs to the vision or audio encoder"
    if name.startswith(DRAFT_HEAD):
        return DRAFTING
    if name.startswith("cls."):
        return "belongs to a head that classifies or ranks"
    if name.endswith((".input_scale", ".k_scale", ".v_scale")):
        return "is for engines that keep activations or the cache in 8 bits or fewer"
    if name == "output.weight":
        return f"{config.architecture} always uses the embedding as its output matrix"
    if match := LAYER_TENSOR.fullmatch(name):
        layer, attention = int(match["layer"]), config.attention
        if config.num_layers <= layer < config.num_layers + config.draft_layers:
            return DRAFTING
        source = attention[layer].kv_layer if layer in attention else None
        if source is not None and match["kind"] in ("attn_k", "attn_v", "attn_k_norm"):
            return f"the layer reads the keys and values of layer {source}"
        if layer in attention and attention[layer].latent and match["kind"] in EXPANSIONS:
            return "the layer has the same weights in another form"
    return None


def unused_tensors(file: GGUFFile, config: Config) -> dict[str, str | None]:
    expected = {name for name, _, _ in expected_tensors(config)}
    return {name: why_unused(name, config) for name in split_fused(file.tensors, config) if name not in expected}


def past_the_last_layer(name: str, config: Config) -> bool:
    match = LAYER_TENSOR.fullmatch(name)
    return bool(match and int(match["layer"]) >= config.num_layers + config.draft_layers)


def select_tensors(file: GGUFFile, config: Config) -> tuple[dict[str, QuantizedTensor], dict[str, str]]:
    """Returns the tensors that the model uses, and the reason for each that it does not."""
    for first, second in file.overlaps():
        raise WorkbenchError(f"The tensors {first!r} and {second!r} overlap: an offset is wrong. Convert it again.")
    tensors, unused = split_fused(file.tensors, config), unused_tensors(file, config)
    used = {name: replace(tensors[name], shape=shape) for name, shape, _ in expected_tensors(config) if name in tensors}
    for name, tensor in file.tensors.items():
        if tensor.quant not in DECODABLE and not unused.get(name):
            raise Unsupported(f"The tensor {name} has the type {tensor.quant.name}, which cannot be dequantized.")
    if problems := list(tensor_problems(file, config)):
        others = f" {len(problems) - 1} more tensors are wrong too; `doctor` lists them." if problems[1:] else ""
        raise WorkbenchError(f"The tensor {' '.join(problems[0])}.{others} Convert the model again.")
    if unknown := [name for name, reason in unused.items() if reason is None]:
        raise Unsupported(
            f"The tensor {unknown[0]}{f' (and {len(unknown) - 1} more)' if unknown[1:] else ''} has no place in the "
            f"workbench's {config.architecture} of {config.num_layers} layers, and results might be wrong without it."
        )
    return used, {name: reason for name, reason in unused.items() if reason}


def fusions(config: Config, layer: int) -> dict[str, dict[str, int]]:
    """Returns, for each kind of tensor that may be fused in this layer, the kinds and rows of its parts."""
    spec, fused = config.layer_specs[layer], {}
    if isinstance(mixer := spec.mixer, DeltaNetSpec):
        inputs, gates = ("attn_qkv_gate", "ssm_beta_alpha") if mixer.tiled else ("ssm_in", "ssm_ba")
        fused[inputs] = {"attn_qkv": sum(mixer.sizes), "attn_gate": mixer.sizes[2]}
        fused[gates] = dict.fromkeys(["ssm_beta", "ssm_alpha"], mixer.num_value_heads)
    elif isinstance(mixer, AttentionSpec):
        queries, keys = mixer.num_heads * mixer.head_dim, mixer.num_kv_heads * mixer.head_dim
        fused["attn_qkv"] = {"attn_q": 2 * queries if mixer.gated else queries, "attn_k": keys, "attn_v": keys}
    if config.family.has(Has.FUSED_GATE_UP):
        fused["ffn_up"] = dict.fromkeys(["ffn_gate", "ffn_up"], spec.intermediate_size)
    if spec.experts:
        fused["ffn_gate_up_exps"] = dict.fromkeys(["ffn_gate_exps", "ffn_up_exps"], spec.experts.intermediate_size)
    return fused


def order_of_parts(name: str, config: Config) -> np.ndarray | None:
    """Returns the rows of a fused tensor part by part, if it holds them key head by key head."""
    _, layer, kind, _ = name.split(".", 3)
    if kind not in ("ssm_in", "ssm_ba"):
        return None
    net = config.delta_nets[int(layer)]
    sizes = (*net.sizes, net.sizes[2]) if kind == "ssm_in" else (net.num_value_heads,) * 2
    return ungrouped_rows(sizes, net.num_key_heads)


def parts_of(name: str, tensor: QuantizedTensor, config: Config) -> dict[str, QuantizedTensor]:
    """Returns the parts of a fused tensor by name. One that is not fused, or not of the right size, has none."""
    match = LAYER_TENSOR.fullmatch(name)
    if not match or int(match["layer"]) >= config.num_layers or tensor.quant not in DECODABLE:
        return {}
    kinds = fusions(config, int(match["layer"])).get(match["kind"], {})
    rows = {name.replace(match["kind"], kind): count for kind, count in kinds.items()}
    if match["suffix"] not in ("weight", "bias"):  # a scale serves each part
        return dict.fromkeys(rows, tensor)
    if not rows or tensor.shape[-1 if match["suffix"] == "bias" else -2 :][0] != sum(rows.values()):
        return {}
    stops = list(accumulate(rows.values()))
    if (order := order_of_parts(name, config)) is not None:
        tensor = reordered(tensor, order)
    if match["suffix"] == "bias":
        return dict(zip(rows, map(QuantizedTensor.of, np.split(tensor.values(), stops[:-1], -1)), strict=True))
    return {part: tensor.band(stop - rows[part], stop) for part, stop in zip(rows, stops, strict=True)}


def split_fused(tensors: Tensors, config: Config) -> dict[str, QuantizedTensor]:
    """Returns the tensors with each fused one replaced by its parts."""
    split: dict[str, QuantizedTensor] = {}
    for name, tensor in tensors.items():
        split |= parts_of(name, tensor, config) or {name: tensor}
    return split


def as_stored(names: Set[str], tensors: Tensors, stored: Tensors, config: Config) -> dict[str, QuantizedTensor]:
    """Returns the named tensors as the file has them: where it is fused, joined again to their other parts."""
    found = {}
    for name, original in stored.items():
        parts = parts_of(name, original, config)
        if not parts and name in names:
            found[name] = tensors[name]
        elif parts.keys() & names and name.endswith(".bias"):
            joined = np.concatenate([tensors[part].values() for part in parts], -1)
            found[name] = QuantizedTensor.of(joined, original.quant)
        elif parts.keys() & names:
            data = np.concatenate([tensors[part].read().reshape(*parts[part].shape[:-1], -1) for part in parts], -2)
            if (order := order_of_parts(name, config)) is not None:
                data = data[np.argsort(order)]
            found[name] = QuantizedTensor(original.quant, original.shape, data.reshape(original.data.shape))
    return found
