"""A checkpoint of a known family as its GGUF would have it: the weights and the settings."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from workbench.files.conventions import (
    VALUE_COLUMNS,
    VALUE_HEAD_KINDS,
    interleaved_rows,
    ungrouped_rows,
    value_head_order,
)
from workbench.files.families import TABLE, Has
from workbench.kernels.quantized import Quant, QuantizedTensor
from workbench.runners.deferred import as_gguf_tensor

FAMILY_OF_TYPE = {model_type: family for family in TABLE for model_type in family.checkpoint_types}
# From a weight's name in a checkpoint, without its layer, to the GGUF's. A module's name stands for its .weight and
# its .bias. A weight with no module of its own is named in full.
CHECKPOINT_NAMES = {
    "embed_tokens": "token_embd", "norm": "output_norm", "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q", "self_attn.k_proj": "attn_k", "self_attn.v_proj": "attn_v",
    "self_attn.q_norm": "attn_q_norm", "self_attn.k_norm": "attn_k_norm", "self_attn.o_proj": "attn_output",
    "self_attn.qkv_proj": "attn_qkv", "self_attn.sinks": "attn_sinks.weight",
    "pre_feedforward_layernorm": "ffn_norm", "post_feedforward_layernorm": "post_ffw_norm",
    "mlp.gate_proj": "ffn_gate", "mlp.up_proj": "ffn_up", "mlp.down_proj": "ffn_down",
    "mlp.gate_up_proj": "ffn_gate_up",
    # Experts
    "mlp.gate": "ffn_gate_inp", "mlp.router": "ffn_gate_inp", "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    "mlp.experts.gate_up_proj": "ffn_gate_up_exps.weight", "mlp.experts.gate_up_proj_bias": "ffn_gate_up_exps.bias",
    "mlp.experts.down_proj": "ffn_down_exps.weight", "mlp.experts.down_proj_bias": "ffn_down_exps.bias",
    "mlp.shared_expert.gate_proj": "ffn_gate_shexp", "mlp.shared_expert.up_proj": "ffn_up_shexp",
    "mlp.shared_expert.down_proj": "ffn_down_shexp", "mlp.shared_experts.down_proj": "ffn_down_shexp",
    "mlp.shared_experts.gate_proj": "ffn_gate_shexp", "mlp.shared_experts.up_proj": "ffn_up_shexp",
    "mlp.gate.e_score_correction_bias": "exp_probs_b.bias", "mlp.e_score_correction_bias": "exp_probs_b.bias",
    # Gemma 4
    "embed_tokens_per_layer": "per_layer_token_embd", "per_layer_model_projection": "per_layer_model_proj",
    "per_layer_projection_norm": "per_layer_proj_norm", "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj", "post_per_layer_input_norm": "post_norm",
    "layer_scalar": "layer_output_scale.weight", "router.proj": "ffn_gate_inp", "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale", "experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "experts.down_proj": "ffn_down_exps.weight", "post_feedforward_layernorm_1": "post_ffw_norm_1",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2", "post_feedforward_layernorm_2": "post_ffw_norm_2",
    # The delta-net
    "linear_attn.in_proj_qkv": "attn_qkv", "linear_attn.in_proj_z": "attn_gate", "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_b": "ssm_beta", "linear_attn.conv1d": "ssm_conv1d", "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias", "linear_attn.norm": "ssm_norm", "linear_attn.out_proj": "ssm_out",
    "linear_attn.in_proj_qkvz": "ssm_in", "linear_attn.in_proj_ba": "ssm_ba",
    # Latent attention
    "self_attn.q_a_proj": "attn_q_a", "self_attn.q_a_layernorm": "attn_q_a_norm", "self_attn.q_b_proj": "attn_q_b",
    "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa", "self_attn.kv_a_layernorm": "attn_kv_a_norm",
    "self_attn.kv_b_proj": "attn_kv_b",
    # LFM2, and Granite 4
    "embedding_norm": "token_embd_norm", "operator_norm": "attn_norm", "ffn_norm": "ffn_norm",
    "self_attn.q_layernorm": "attn_q_norm", "self_attn.k_layernorm": "attn_k_norm", "self_attn.out_proj": "attn_output",
    "conv.in_proj": "shortconv.in_proj", "conv.conv": "shortconv.conv", "conv.out_proj": "shortconv.out_proj",
    "feed_forward.w1": "ffn_gate", "feed_forward.w3": "ffn_up", "feed_forward.w2": "ffn_down",
    "shared_mlp.input_linear": "ffn_gate_up", "shared_mlp.output_linear": "ffn_down",
}  # fmt: skip
# The engine's name for each of transformers' settings: those of a config, of attention, and of a router.
MODEL_SETTINGS = {
    "hidden_size": "hidden_size", "rms_norm_eps": "norm_eps", "norm_eps": "norm_eps", "logits_scaling": "logit_scale",
    "embedding_multiplier": "embedding_scale", "residual_multiplier": "residual_scale",
}  # fmt: skip
LAYER_SETTINGS = {
    "head_dim": "head_dim", "qk_head_dim": "head_dim", "v_head_dim": "latent.value_dim", "scaling": "scale",
    "attn_logit_softcapping": "softcap", "sliding_window": "window",
}  # fmt: skip
ROUTER_SETTINGS = {
    "top_k": "experts.used", "norm_topk_prob": "experts.renormalize", "routed_scaling_factor": "experts.scale",
    "num_group": "experts.groups", "topk_group": "experts.groups_used",
}  # fmt: skip
HALF_TYPES = {torch.float16: Quant.F16, torch.bfloat16: Quant.BF16}
WEIGHT_NAME = re.compile(r"(?:layers\.(?P<layer>\d+)\.)?(?P<module>.+?)(?P<suffix>\.weight|\.bias)?")


def child(module: Any, *names: str) -> Any:
    """Returns the first of these that it has, or None."""
    return next((found for name in names if (found := getattr(module, name, None)) is not None), None)


def renamed(module: Any, names: Mapping[str, str]) -> dict[str, Any]:
    return {ours: vars(module)[theirs] for theirs, ours in names.items() if theirs in vars(module)}


def network_of(layer: Any) -> Any:
    return child(layer, "mlp", "feed_forward", "shared_mlp")


def is_latent(attention: Any) -> bool:
    return hasattr(attention, "kv_b_proj")


def conversion_of(model: Any) -> "Conversion | None":
    """Returns None if no family is its own. Granite 4's hybrids have the model_type of its dense models."""
    if model.config.get_text_config().model_type not in FAMILY_OF_TYPE:
        return None
    hybrid = any(child(layer, "mamba", "block_sparse_moe") for layer in model.get_decoder().layers)
    return None if hybrid else Conversion(model)


class Conversion:
    def __init__(self, model: Any) -> None:
        self.model, self.body = model, model.get_decoder()
        self.config = self.body.config
        self.family = FAMILY_OF_TYPE[self.config.model_type]
        self.last_norm = child(self.body, "norm", "embedding_norm")
        # Without norms on its branches, a checkpoint's norm after attention is the one before the next branch.
        after_attention = "post_attention_norm" if self.family.has(Has.POST_NORMS) else self.family.ffn_norm
        self.names = CHECKPOINT_NAMES | {"post_attention_layernorm": after_attention}

    def settings(self) -> Iterator[tuple[tuple[str, int | None], Any]]:
        """Yields those that a conversion tends to get wrong, by the engine's name for each and its layer."""
        whole = renamed(self.config, MODEL_SETTINGS) | {"num_layers": len(self.body.layers)}
        whole["final_softcap"] = getattr(self.config, "final_logit_softcapping", None)
        yield from (((name, None), value) for name, value in whole.items())
        for index, layer in enumerate(self.body.layers):
            found = self.attention_settings(index, layer) | router_settings(network_of(layer))
            yield from (((name, index), value) for name, value in found.items())

    def attention_settings(self, index: int, layer: Any) -> dict[str, Any]:
        if not (attention := child(layer, "self_attn")):
            return {}
        found, ropes = renamed(attention, LAYER_SETTINGS), self.config.rope_parameters
        if not getattr(attention, "use_rope", True):
            return found | {"rope.pairs": 0}
        rope = ropes if "rope_theta" in ropes else ropes[self.config.layer_types[index]]
        found["rope.base"] = rope["rope_theta"]
        if rope["rope_type"] in ("default", "linear", "yarn"):  # a GGUF holds the others as tensors
            found["rope.factor"] = 1.0 if rope["rope_type"] == "default" else rope["factor"]
        return found

    def in_file_order(self, x: Tensor, axis: int, attention: Any) -> Tensor:
        """Returns Q or K features as the GGUF orders them."""
        if not self.family.rope_interleaved or is_latent(attention):
            return x
        order = interleaved_rows(x.shape[axis], x.shape[axis] // attention.head_dim)
        return x.index_select(axis, torch.from_numpy(order).to(x.device))

    def split_qkv(self, fused: Tensor, axis: int, attention: Any) -> tuple[Tensor, ...]:
        keys = self.config.num_key_value_heads * attention.head_dim
        return fused.split_with_sizes([fused.shape[axis] - 2 * keys, keys, keys], axis)

    def tensors(self) -> dict[str, QuantizedTensor]:
        """Returns the weights as the converter would write them and the loader would split them."""
        head = self.model.get_output_embeddings().weight
        weights = {} if head is self.body.embed_tokens.weight else {"output.weight": head}
        for source, weight in self.body.state_dict().items():
            match = WEIGHT_NAME.fullmatch(source)
            if match and (kind := self.names.get(match["module"])):
                prefix = f"blk.{match['layer']}." if match["layer"] else ""
                layer = self.body.layers[int(match["layer"] or 0)]
                converted = self.converted(kind + (match["suffix"] or ""), weight.float(), layer)
                weights |= {prefix + name: value for name, value in converted}
        tensors = {name: as_gguf_tensor(weight) for name, weight in weights.items()}
        if quant := HALF_TYPES.get(head.dtype):  # its type says how much of a difference is rounding
            return {name: QuantizedTensor.of(tensor.values(), quant) for name, tensor in tensors.items()}
        return tensors

    def converted(self, name: str, weight: Tensor, layer: Any) -> Iterator[tuple[str, Tensor]]:
        """Yields what one weight becomes, with names that have no layer."""
        kind, transposed = name.partition(".")[0], self.family.has(Has.TRANSPOSED_EXPERTS)
        if transposed and name.endswith("_exps.weight"):
            weight = weight.mT
        if "norm" in kind:
            yield name, weight + self.family.offset_of(name)
        elif kind in ("ssm_in", "ssm_ba"):
            yield from ungrouped(kind, weight, 0, layer.linear_attn).items()
        elif name in VALUE_HEAD_KINDS and hasattr(layer, "linear_attn"):
            yield name, self.delta_net_weight(name, weight, layer.linear_attn)
        elif name == "shortconv.conv.weight":
            yield name, weight[:, 0]
        elif kind == "attn_kv_b":  # a file has the first form or the other two
            keys, values = weight.unflatten(0, (self.config.num_attention_heads, -1)).tensor_split(
                [-self.config.v_head_dim], 1
            )
            yield from {name: weight, "attn_k_b.weight": keys.mT, "attn_v_b.weight": values}.items()
        elif kind in ("attn_q", "attn_k"):
            yield name, self.in_file_order(weight, 0, layer.self_attn)
        elif kind == "attn_qkv":
            parts = self.split_qkv(weight, 0, layer.self_attn)
            yield from zip((name.replace("qkv", letter) for letter in "qkv"), parts, strict=True)
        elif "gate_up" in kind:
            halves = (weight[:, ::2], weight[:, 1::2]) if transposed else weight.chunk(2, -2)
            yield from zip((name.replace("gate_up", half) for half in ("gate", "up")), halves, strict=True)
        else:
            yield name, weight[0] if kind == "ffn_gate_inp_shexp" else weight

    def delta_net_weight(self, name: str, weight: Tensor, net: Any) -> Tensor:
        if name == "ssm_a":
            weight = -weight.exp()  # the checkpoint has the logarithm of the rate
        elif name == "ssm_conv1d.weight":
            weight = weight[:, 0]
        if self.family.has(Has.GROUPED_DELTA_NET):
            return weight
        order = value_head_order(name, tuple(weight.shape), net.num_v_heads, net.num_k_heads, net.head_v_dim)
        return weight[:, order] if name == VALUE_COLUMNS else weight[order]


def router_settings(network: Any) -> dict[str, Any]:
    if not (router := child(network, "gate")):
        return {}
    found = {name: value for name, value in renamed(router, ROUTER_SETTINGS).items() if value is not None}
    biased = any(hasattr(each, "e_score_correction_bias") for each in (router, network))
    return found | {"experts.sigmoid": biased}  # in these families the two go together


def ungrouped(kind: str, fused: Tensor, axis: int, net: Any) -> dict[str, Tensor]:
    """Returns the parts of a delta-net's projection that holds them key head by key head."""
    if kind == "ssm_in":
        sizes, names = [net.key_dim, net.key_dim, net.value_dim, net.value_dim], ("attn_qkv", "attn_gate")
    else:
        sizes, names = [net.num_v_heads] * 2, ("ssm_beta", "ssm_alpha")
    order = torch.from_numpy(ungrouped_rows(sizes, net.num_k_heads)).to(fused.device)
    parts = fused.index_select(axis, order).tensor_split([-sizes[-1]], axis)
    return {f"{name}.weight": part for name, part in zip(names, parts, strict=True)}
