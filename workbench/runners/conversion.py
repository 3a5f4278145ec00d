"""A checkpoint of a known family as its GGUF would have it: the weights, the settings and every tap."""

import importlib
import inspect
import re
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from workbench.files.conventions import (
    VALUE_COLUMNS,
    VALUE_HEAD_KINDS,
    interleaved_rows,
    tiled_rows,
    ungrouped_rows,
    value_head_order,
)
from workbench.files.families import TABLE, Has
from workbench.kernels.quantized import Quant, QuantizedTensor
from workbench.runners.deferred import as_gguf_tensor
from workbench.runners.torch_module import Hooks

FAMILY_OF_TYPE = {model_type: family for family in TABLE for model_type in family.checkpoint_types}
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
            if match and (kind := self.family.checkpoint_names.get(match["module"])):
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

    def record_mixer(self, hooks: Hooks, prefix: str, mixer: Any) -> None:
        """Records the products that Q, K and V come from, and makes those of them once the mixer has run."""
        if hasattr(mixer, "conv1d"):
            finish, products = self.finish_delta_net, {"qkv": child(mixer, "in_proj_qkv", "in_proj_qkvz")}
        elif is_latent(mixer):
            products = {"q": child(mixer, "q_proj", "q_b_proj"), "k": mixer.kv_a_proj_with_mqa, "v": mixer.kv_b_proj}
            finish = self.finish_latent
        else:
            finish, products = self.finish_attention, {tap: child(mixer, f"{tap}_proj") for tap in ("qkv", *"qkv")}
        for tap, module in products.items():
            if module is not None:
                hooks.record(prefix + tap, module)
        hooks.watch(mixer, partial(finish, hooks.taps, prefix))

    def record_layer(self, hooks: Hooks, prefix: str, layer: Any) -> None:
        mixer, network = child(layer, "linear_attn", "self_attn", "conv"), network_of(layer)
        self.record_mixer(hooks, prefix, mixer)
        output = child(mixer, "o_proj", "out_proj")
        hooks.record(prefix + "attn_norm", child(layer, "input_layernorm", "operator_norm"))
        hooks.record(prefix + "attn_heads", output, of_input=True)
        hooks.record(prefix + "attn_out", output)
        hooks.record(prefix + "ffn_norm", network, of_input=True)
        if down := child(network, "down_proj", "w2", "output_linear"):
            hooks.record(prefix + "ffn_act", down, of_input=True)
        if self.family.has(Has.POST_NORMS):  # experts may have been added by then
            hooks.record(prefix + "ffn_out", layer.post_feedforward_layernorm, of_input=True)
        else:
            hooks.record(prefix + "ffn_out", network)
        hooks.record(prefix + "out", layer)

    def finish_attention(self, taps: dict, prefix: str, attention: Any, _: tuple, kwargs: dict, __: Any) -> None:
        """No module's output is Q or K after RoPE, so this repeats those steps with the model's own functions."""
        if prefix + "qkv" in taps:
            parts = self.split_qkv(taps.pop(prefix + "qkv"), -1, attention)
            taps |= {prefix + tap: part for tap, part in zip("qkv", parts, strict=True)}
        if prefix + "k" in taps:
            taps.setdefault(prefix + "v", taps[prefix + "k"])
        for tap in (tap for tap in "qkv" if prefix + tap in taps):
            wide = self.family.has(Has.WIDE_QK_NORM)
            heads = taps[prefix + tap].unflatten(-1, (1, -1) if wide else (-1, attention.head_dim))
            if tap == "q" and self.family.has(Has.ATTENTION_GATE):
                heads = heads[..., ::2, :]
            if norm := child(attention, f"{tap}_norm", f"{tap}_layernorm"):
                heads = norm(heads)
            heads = heads.flatten(-2).unflatten(-1, (-1, attention.head_dim))
            if tap != "v" and getattr(attention, "use_rope", True) and kwargs["position_embeddings"]:
                heads = rotated(attention, heads, *kwargs["position_embeddings"])
            taps[prefix + tap] = heads if tap == "v" else self.in_file_order(heads.flatten(-2), -1, attention)

    def finish_latent(self, taps: dict, prefix: str, attention: Any, _: tuple, kwargs: dict, __: Any) -> None:
        """The same for each head's key, which ends in the part that all share, and its value."""
        q, compressed, expanded = (taps[prefix + tap] for tap in "qkv")
        heads, turning = (*q.shape[:2], attention.num_heads, -1), attention.qk_rope_head_dim
        q, (k, v) = q.view(heads), expanded.view(heads).tensor_split([-attention.v_head_dim], -1)
        k = torch.cat([k, compressed[..., None, -turning:].expand(heads)], -1)
        for tap, x in ("q", q), ("k", k):
            end = rotated_in_place(attention, x[..., -turning:], kwargs["position_embeddings"])
            taps[prefix + tap] = torch.cat([x[..., :-turning], end], -1)
        taps[prefix + "v"] = v

    def finish_delta_net(self, taps: dict, prefix: str, net: Any, *_: Any) -> None:
        """The same for the convolution and the L2 norms. The value heads are put in the GGUF's order."""
        projected, grouped = taps.pop(prefix + "qkv"), self.family.has(Has.GROUPED_DELTA_NET)
        if grouped:
            projected = ungrouped("ssm_in", projected, -1, net)["attn_qkv.weight"]
        mixed = torch.nn.functional.silu(net.conv1d(projected.mT)[..., : projected.shape[1]].mT)
        q, k, v = mixed.split([net.key_dim, net.key_dim, net.value_dim], -1)
        l2_norm = importlib.import_module(type(net).__module__).l2norm
        order = slice(None) if grouped else tiled_rows(net.value_dim, net.num_v_heads, net.num_k_heads)
        for tap, x in ("q", q), ("k", k):
            taps[prefix + tap] = l2_norm(x.unflatten(-1, (-1, net.head_k_dim)))
        for tap, x in ("v", v), ("attn_heads", taps[prefix + "attn_heads"]):
            taps[prefix + tap] = x[..., order]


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


def rotated_in_place(attention: Any, heads: Tensor, angles: Any) -> Tensor:
    """Leaves each pair where it was, as a GGUF's engine does. transformers moves neighbours apart as it turns them."""
    if not getattr(attention.config, "rope_interleave", True):
        return rotated(attention, heads, *angles)
    turns = angles if isinstance(angles, Tensor) else torch.complex(*(x.float() for x in angles)).chunk(2, -1)[0]
    pairs = torch.view_as_complex(heads.float().unflatten(-1, (-1, 2)).contiguous())
    return torch.view_as_real(pairs * turns[:, :, None]).flatten(-2).to(heads.dtype)


def rotated(attention: Any, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    apply_rope = importlib.import_module(type(attention).__module__).apply_rotary_pos_emb
    if "k" in inspect.signature(getattr(apply_rope, "forward", apply_rope)).parameters:  # it may be a module
        return apply_rope(heads, heads, cos, sin, unsqueeze_dim=2)[0]
    return apply_rope(heads, cos, sin, unsqueeze_dim=2)
