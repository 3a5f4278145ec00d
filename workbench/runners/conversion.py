"""Reads the taps off a transformers model as it runs."""

import importlib
import inspect
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from workbench.errors import WorkbenchError
from workbench.files.conventions import tiled_rows
from workbench.files.families import Has
from workbench.runners.checkpoint import Checkpoint


class Recorder(ExitStack):
    """Holds forward hooks until it is closed."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__()
        self.checkpoint, self.taps = checkpoint, dict[str, Tensor]()

    def watch(self, module: Any, then: Callable[..., None]) -> None:
        self.callback(module.register_forward_hook(then, with_kwargs=True).remove)

    def record(self, tap: str, module: Any, side: str = "output") -> None:
        def keep(_: Any, args: tuple, kwargs: dict, output: Any) -> None:
            value = output if side == "output" else args or kwargs["hidden_states"]
            self.taps[tap] = (value[0] if isinstance(value, tuple) else value).clone()

        self.watch(module, keep)

    def record_layer(self, prefix: str, layer: Any) -> None:
        recurrent = hasattr(layer, "linear_attn")
        mixer = layer.linear_attn if recurrent else layer.self_attn
        for tap, name in ({"qkv": "in_proj_qkv"} if recurrent else {t: f"{t}_proj" for t in ("qkv", *"qkv")}).items():
            if getattr(mixer, name, None) is not None:
                self.record(prefix + tap, getattr(mixer, name))
        self.watch(mixer, partial(self.finish_delta_net if recurrent else self.finish_attention, prefix))

        output = mixer.out_proj if recurrent else mixer.o_proj
        self.record(prefix + "attn_norm", layer.input_layernorm)
        self.record(prefix + "attn_heads", output, "input")
        self.record(prefix + "attn_out", output)
        self.record(prefix + "ffn_norm", layer.mlp, "input")
        if hasattr(layer.mlp, "down_proj"):
            self.record(prefix + "ffn_act", layer.mlp.down_proj, "input")
        if self.checkpoint.family.has(Has.POST_NORMS):  # experts may have been added by then
            self.record(prefix + "ffn_out", layer.post_feedforward_layernorm, "input")
        else:
            self.record(prefix + "ffn_out", layer.mlp)
        self.record(prefix + "out", layer)

    def finish_attention(self, prefix: str, attention: Any, _: tuple, kwargs: dict, __: Any) -> None:
        """No module's output is Q or K after RoPE, so this repeats those steps with the model's own functions."""
        taps, checkpoint = self.taps, self.checkpoint
        if prefix + "qkv" in taps:
            parts = checkpoint.split_qkv(taps.pop(prefix + "qkv"), -1, attention)
            taps |= {prefix + tap: part for tap, part in zip("qkv", parts, strict=True)}
        if prefix + "k" in taps:
            taps.setdefault(prefix + "v", taps[prefix + "k"])
        for tap in (tap for tap in "qkv" if prefix + tap in taps):
            heads = taps[prefix + tap].unflatten(-1, (-1, attention.head_dim))
            if tap == "q" and checkpoint.family.has(Has.ATTENTION_GATE):
                heads = heads[..., ::2, :]
            heads = getattr(attention, f"{tap}_norm", torch.nn.Identity())(heads)
            if tap != "v":
                turned = rotated(attention, heads, *kwargs["position_embeddings"])
                heads = checkpoint.in_file_order(turned.flatten(-2), -1, attention)
            taps[prefix + tap] = heads

    def finish_delta_net(self, prefix: str, net: Any, *_: Any) -> None:
        """The same for the convolution and the L2 norms. The value heads are put in the GGUF's order."""
        projected = self.taps.pop(prefix + "qkv")
        mixed = torch.nn.functional.silu(net.conv1d(projected.mT)[..., : projected.shape[1]].mT)
        q, k, v = mixed.split([net.key_dim, net.key_dim, net.value_dim], -1)
        l2_norm = importlib.import_module(type(net).__module__).l2norm
        order = tiled_rows(net.value_dim, net.num_v_heads, net.num_k_heads)
        for tap, x in ("q", q), ("k", k):
            self.taps[prefix + tap] = l2_norm(x.unflatten(-1, (-1, net.head_k_dim)))
        for tap, x in ("v", v), ("attn_heads", self.taps[prefix + "attn_heads"]):
            self.taps[prefix + tap] = x[..., order]


def rotated(attention: Any, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    apply_rope = importlib.import_module(type(attention).__module__).apply_rotary_pos_emb
    if "k" in inspect.signature(getattr(apply_rope, "forward", apply_rope)).parameters:  # it may be a module
        return apply_rope(heads, heads, cos, sin, unsqueeze_dim=2)[0]
    return apply_rope(heads, cos, sin, unsqueeze_dim=2)


def trace(checkpoint: Checkpoint, ids: list[int]) -> dict[str, Tensor]:
    """Returns float32 [tokens, features] by tap."""
    model, body = checkpoint.model, checkpoint.body
    if max(ids) >= checkpoint.config.vocab_size:
        raise WorkbenchError(f"Token id {max(ids)} is outside the checkpoint's vocabulary. Is it the same model?")
    with Recorder(checkpoint) as recorder, torch.no_grad():
        recorder.record("embed", body.layers[0], "input")
        for index, layer in enumerate(body.layers):
            recorder.record_layer(f"blk.{index}.", layer)
        recorder.record("output_norm", body.norm)
        recorder.taps["logits"] = model(input_ids=torch.tensor([ids], device=model.device), use_cache=False).logits
    return {tap: value.reshape(len(ids), -1).float().cpu() for tap, value in recorder.taps.items()}
