"""A checkpoint of a known family as its GGUF would have it: the weights, the settings and every tap."""

import importlib
import inspect
import re
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from workbench.files.conventions import VALUE_COLUMNS, VALUE_HEAD_KINDS, interleaved_rows, tiled_rows, value_head_order
from workbench.files.families import TABLE, Has
from workbench.kernels.quantized import QuantizedTensor
from workbench.runners.torch_module import Hooks

FAMILY_OF_TYPE = {model_type: family for family in TABLE for model_type in family.checkpoint_types}
MODEL_SETTINGS = {"hidden_size": "hidden_size", "norm_eps": "rms_norm_eps", "final_softcap": "final_logit_softcapping"}
LAYER_SETTINGS = {
    "head_dim": "head_dim",
    "scale": "scaling",
    "softcap": "attn_logit_softcapping",
    "window": "sliding_window",
}
WEIGHT_NAME = re.compile(r"(?:layers\.(?P<layer>\d+)\.)?(?P<module>.+?)(?P<suffix>\.weight|\.bias)?")


class Conversion:
    def __init__(self, model: Any) -> None:
        self.model, self.body = model, model.get_decoder()
        self.config = self.body.config
        self.family = FAMILY_OF_TYPE[self.config.model_type]

    def settings(self) -> Iterator[tuple[tuple[str, int | None], Any]]:
        """Yields those that a conversion tends to get wrong, by the engine's name for each and its layer."""
        config = self.config
        yield ("num_layers", None), len(self.body.layers)
        yield from (((ours, None), getattr(config, theirs, None)) for ours, theirs in MODEL_SETTINGS.items())
        for index, layer in enumerate(self.body.layers):
            if attention := getattr(layer, "self_attn", None):
                found = {
                    ours: vars(attention)[name] for ours, name in LAYER_SETTINGS.items() if name in vars(attention)
                }
                ropes = config.rope_parameters
                rope = ropes if "rope_theta" in ropes else ropes[config.layer_types[index]]
                found["rope.base"] = rope["rope_theta"]
                if rope["rope_type"] in ("default", "linear", "yarn"):  # a GGUF holds the others as tensors
                    found["rope.factor"] = 1.0 if rope["rope_type"] == "default" else rope["factor"]
                yield from (((name, index), value) for name, value in found.items())

    def in_file_order(self, x: Tensor, axis: int, attention: Any) -> Tensor:
        """Returns Q or K features as the GGUF orders them."""
        if not self.family.rope_interleaved:
            return x
        order = interleaved_rows(x.shape[axis], x.shape[axis] // attention.head_dim)
        return x.index_select(axis, torch.from_numpy(order).to(x.device))

    def split_qkv(self, fused: Tensor, axis: int, attention: Any) -> tuple[Tensor, ...]:
        keys = self.config.num_key_value_heads * attention.head_dim
        return fused.split_with_sizes([fused.shape[axis] - 2 * keys, keys, keys], axis)

    def tensors(self) -> dict[str, QuantizedTensor]:
        """Returns the weights as the converter would write them and the loader would split them, in float32."""
        head = self.model.get_output_embeddings().weight
        weights = {} if head is self.body.embed_tokens.weight else {"output.weight": head}
        for source, weight in self.body.state_dict().items():
            match = WEIGHT_NAME.fullmatch(source)
            if match and (kind := self.family.checkpoint_names.get(match["module"])):
                prefix = f"blk.{match['layer']}." if match["layer"] else ""
                layer = self.body.layers[int(match["layer"] or 0)]
                converted = self.converted(kind + (match["suffix"] or ""), weight.float(), layer)
                weights |= {prefix + name: value for name, value in converted}
        return {name: QuantizedTensor.of(weight.detach().float().cpu().numpy()) for name, weight in weights.items()}

    def converted(self, name: str, weight: Tensor, layer: Any) -> Iterator[tuple[str, Tensor]]:
        """Yields what one weight becomes, with names that have no layer."""
        kind, transposed = name.partition(".")[0], self.family.has(Has.TRANSPOSED_EXPERTS)
        if transposed and name.endswith("_exps.weight"):
            weight = weight.mT
        if "norm" in kind:
            yield name, weight + self.family.offset_of(name)
        elif name in VALUE_HEAD_KINDS and hasattr(layer, "linear_attn"):
            yield name, delta_net_weight(name, weight, layer.linear_attn)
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

    def record_layer(self, hooks: Hooks, prefix: str, layer: Any) -> None:
        recurrent = hasattr(layer, "linear_attn")
        mixer = layer.linear_attn if recurrent else layer.self_attn
        for tap, name in ({"qkv": "in_proj_qkv"} if recurrent else {t: f"{t}_proj" for t in ("qkv", *"qkv")}).items():
            if getattr(mixer, name, None) is not None:
                hooks.record(prefix + tap, getattr(mixer, name))
        hooks.watch(mixer, partial(self.finish_delta_net if recurrent else self.finish_attention, hooks.taps, prefix))

        output = mixer.out_proj if recurrent else mixer.o_proj
        hooks.record(prefix + "attn_norm", layer.input_layernorm)
        hooks.record(prefix + "attn_heads", output, of_input=True)
        hooks.record(prefix + "attn_out", output)
        hooks.record(prefix + "ffn_norm", layer.mlp, of_input=True)
        if hasattr(layer.mlp, "down_proj"):
            hooks.record(prefix + "ffn_act", layer.mlp.down_proj, of_input=True)
        if self.family.has(Has.POST_NORMS):  # experts may have been added by then
            hooks.record(prefix + "ffn_out", layer.post_feedforward_layernorm, of_input=True)
        else:
            hooks.record(prefix + "ffn_out", layer.mlp)
        hooks.record(prefix + "out", layer)

    def finish_attention(self, taps: dict, prefix: str, attention: Any, _: tuple, kwargs: dict, __: Any) -> None:
        """No module's output is Q or K after RoPE, so this repeats those steps with the model's own functions."""
        if prefix + "qkv" in taps:
            parts = self.split_qkv(taps.pop(prefix + "qkv"), -1, attention)
            taps |= {prefix + tap: part for tap, part in zip("qkv", parts, strict=True)}
        if prefix + "k" in taps:
            taps.setdefault(prefix + "v", taps[prefix + "k"])
        for tap in (tap for tap in "qkv" if prefix + tap in taps):
            heads = taps[prefix + tap].unflatten(-1, (-1, attention.head_dim))
            if tap == "q" and self.family.has(Has.ATTENTION_GATE):
                heads = heads[..., ::2, :]
            heads = getattr(attention, f"{tap}_norm", torch.nn.Identity())(heads)
            if tap != "v":
                turned = rotated(attention, heads, *kwargs["position_embeddings"])
                heads = self.in_file_order(turned.flatten(-2), -1, attention)
            taps[prefix + tap] = heads

    def finish_delta_net(self, taps: dict, prefix: str, net: Any, *_: Any) -> None:
        """The same for the convolution and the L2 norms. The value heads are put in the GGUF's order."""
        projected = taps.pop(prefix + "qkv")
        mixed = torch.nn.functional.silu(net.conv1d(projected.mT)[..., : projected.shape[1]].mT)
        q, k, v = mixed.split([net.key_dim, net.key_dim, net.value_dim], -1)
        l2_norm = importlib.import_module(type(net).__module__).l2norm
        order = tiled_rows(net.value_dim, net.num_v_heads, net.num_k_heads)
        for tap, x in ("q", q), ("k", k):
            taps[prefix + tap] = l2_norm(x.unflatten(-1, (-1, net.head_k_dim)))
        for tap, x in ("v", v), ("attn_heads", taps[prefix + "attn_heads"]):
            taps[prefix + tap] = x[..., order]


def delta_net_weight(name: str, weight: Tensor, net: Any) -> Tensor:
    if name == "ssm_a":
        weight = -weight.exp()  # the checkpoint has the logarithm of the rate
    elif name == "ssm_conv1d.weight":
        weight = weight[:, 0]
    order = value_head_order(name, tuple(weight.shape), net.num_v_heads, net.num_k_heads, net.head_v_dim)
    return weight[:, order] if name == VALUE_COLUMNS else weight[order]


def rotated(attention: Any, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    apply_rope = importlib.import_module(type(attention).__module__).apply_rotary_pos_emb
    if "k" in inspect.signature(getattr(apply_rope, "forward", apply_rope)).parameters:  # it may be a module
        return apply_rope(heads, heads, cos, sin, unsqueeze_dim=2)[0]
    return apply_rope(heads, cos, sin, unsqueeze_dim=2)
