"""Tensors that a file stores joined, and that the decoder takes apart. The parts are views of the file's bytes."""

import re
from collections.abc import Mapping, Set
from itertools import accumulate

import numpy as np

from workbench.files.family import Has
from workbench.files.specs import Config, DeltaNetSpec
from workbench.kernels.quantized import DECODABLE, QuantizedTensor

Tensors = Mapping[str, QuantizedTensor]
LAYER_TENSOR = re.compile(r"blk\.(?P<layer>\d{1,9})\.(?P<kind>[^.]+)(?:\.(?P<suffix>.+))?")


def fusions(config: Config, layer: int) -> dict[str, dict[str, int]]:
    """Returns, for each kind of tensor that may be fused in this layer, the kinds and rows of its parts."""
    spec, fused = config.layer_specs[layer], {}
    if isinstance(mixer := spec.mixer, DeltaNetSpec):
        fused["attn_qkv_gate"] = {"attn_qkv": sum(mixer.sizes), "attn_gate": mixer.sizes[2]}
        fused["ssm_beta_alpha"] = dict.fromkeys(["ssm_beta", "ssm_alpha"], mixer.num_value_heads)
    else:
        queries, keys = mixer.num_heads * mixer.head_dim, mixer.num_kv_heads * mixer.head_dim
        fused["attn_qkv"] = {"attn_q": 2 * queries if mixer.gated else queries, "attn_k": keys, "attn_v": keys}
    if config.family.has(Has.FUSED_GATE_UP):
        fused["ffn_up"] = dict.fromkeys(["ffn_gate", "ffn_up"], spec.intermediate_size)
    if spec.experts:
        fused["ffn_gate_up_exps"] = dict.fromkeys(["ffn_gate_exps", "ffn_up_exps"], spec.experts.intermediate_size)
    return fused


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
            found[name] = QuantizedTensor(original.quant, original.shape, data.reshape(original.data.shape))
    return found
