"""Every tap of a checkpoint of a known family, with its features in the order that the GGUF has."""

import importlib
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from workbench.files.conventions import tiled_rows
from workbench.files.families import Has
from workbench.runners.conversion import Conversion, child, is_latent, network_of, ungrouped
from workbench.runners.torch_module import Hooks


class Tapping:
    def __init__(self, conversion: Conversion) -> None:
        self.conversion, self.family = conversion, conversion.family

    def record_mixer(self, hooks: Hooks, prefix: str, mixer: Any) -> None:
        """Records the products that Q, K and V come from, and makes those of them once the mixer has run."""
        finish: Callable[..., None]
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
            parts = self.conversion.split_qkv(taps.pop(prefix + "qkv"), -1, attention)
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
            taps[prefix + tap] = (
                heads if tap == "v" else self.conversion.in_file_order(heads.flatten(-2), -1, attention)
            )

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
