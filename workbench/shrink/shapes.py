"""The shape of each tensor of a GGUF, once its settings are shrunk.

Sizes alone would not tell, since the heads of many models add up to their width. But a tensor's name says what its axes
are, and all architectures draw on the same names.
"""

import re
from collections.abc import Mapping

from workbench.shrink import plan as sizes
from workbench.shrink.plan import Settings

Shape = tuple[int, ...]
TENSOR = re.compile(r"(?:blk\.(?P<layer>\d{1,9})\.)?(?P<kind>.*?)(?:\.(?P<suffix>weight|bias|\w*scale))?", re.DOTALL)
HEADS, KV_HEADS = "attention.head_count", "attention.head_count_kv"
MOST_STREAMS = 8  # an axis of up to so many widths is taken to be made of them

# The last axes of each kind of tensor, in PyTorch's order. Any before them count experts.
AXES = {
    r"token_embd|output|ffn_gate_inp|attn_kv_a_mqa|indexer\.attn_k": "same width",
    r"attn_q|attn_gate": "queries width",
    r"attn_[kv]": "keys width",
    r"attn_qkv": "qkv width",
    r"attn_output": "width queries",
    r"attn_sinks|attn_q_norm": "queries",
    r"attn_k_norm": "keys",
    r"attn_q_a": "inner width",
    r"attn_q_a_norm|ffn_sub_norm": "inner",
    r"attn_q_b": "queries inner",
    r"attn_kv_b": "queries same",
    r"attn_[kv]_b": "queries same same",
    r"indexer\.attn_q_b": "indexer inner",
    r"indexer\.proj": "indexer width",
    r"attn_kv_a_norm|indexer\.k_norm|exp_probs_b|rope_\w+": "same",
    r"ffn_(gate|up|gate_up)": "inner width",
    r"ffn_down": "width inner",
    r"ffn_(gate|up|gate_up)_exps": "expert width",
    r"ffn_down_exps": "width expert",
    r"ffn_(gate|up|gate_up)_shexp": "shared width",
    r"ffn_down_shexp": "width shared",
    r"per_layer_token_embd": "same per_layer",
    r"per_layer_model_proj|inp_gate": "per_layer width",
    r"proj": "width per_layer",
    r"per_layer_proj_norm": "per_layer",
    r"(?!ssm_)\w*norm(_\d)?|ffn_gate_inp_shexp|layer_output_scale": "width",
    r"ffn_latent_(up|down)|shortconv\.\w+": "width width",
}
RECURRENT_AXES = {
    r"ssm_(in|alpha|beta|ba|beta_alpha)|attn_(qkv|gate|qkv_gate)": "state width",
    r"ssm_out": "width state",
    r"ssm_(conv1d|a|d)": "state same",
    r"ssm_(x|dt|norm|dt_norm)": "state state",
    r"ssm_[bc]_norm": "same",
}


def at_layer(settings: Settings, name: str, layer: int) -> int:
    """A layer with no count of its own has the model's largest."""
    value = settings.get(name, settings.get(HEADS, 0))
    own = value[layer] if isinstance(value, list) and layer < len(value) else 0
    return own or max(sizes.sizes_in(value), default=0)


def state_sizes(settings: Settings) -> list[int]:
    """Returns the sums of which a recurrent layer's axes are made: of its values, keys and heads."""
    values, heads, groups, state = (
        settings.get(f"ssm.{name}", 0) for name in ("inner_size", "time_step_rank", "group_count", "state_size")
    )
    keys = 2 * groups * state
    mixed = [values + keys, 2 * values + keys, 2 * values + keys + heads, heads + 2 * state]
    return [*mixed, values // (groups or 1), groups, 2 * heads, heads, 2 * values, values]


class Reshaper:
    def __init__(self, old: Settings, new: Settings, recurrent: set[int]) -> None:
        """`recurrent` are the layers that have a state."""
        self.old, self.new, self.recurrent = old, new, recurrent if "ssm.inner_size" in old else set()

    def axes(self, name: str) -> list[str] | None:
        """Returns None for a kind of tensor that is not known."""
        kind, layer = kind_of(name), layer_of(name)
        tables = [RECURRENT_AXES] if layer in self.recurrent else []
        found = (axes for table in [*tables, AXES] for pattern, axes in table.items() if re.fullmatch(pattern, kind))
        return next(found, "").split() or None

    def shape(self, name: str, shape: Shape) -> Shape:
        kind, layer, axes = kind_of(name), layer_of(name) or 0, self.axes(name)
        if axes is None or name.endswith("gate_inp.scale"):
            axes = ["width"] * len(shape)
        elif name.endswith("scale") or self.is_of_one_head(kind, shape):
            return shape
        elif name.endswith("bias") or len(shape) == 1:
            axes = axes[:1]
        elif kind in ("attn_q_norm", "attn_k_norm"):  # a row for each head
            axes = [*axes, "same"]
        axes = ["same"] * len(shape) + axes
        return tuple(self.size(axis, size, layer) for axis, size in zip(axes[-len(shape) :], shape, strict=True))

    def is_of_one_head(self, kind: str, shape: Shape) -> bool:
        if kind == "ssm_norm":
            return len(shape) == 1 and shape[0] != self.old.get("ssm.inner_size")
        stated = sizes.sizes_in(*(size for name, size in self.old.items() if "key_length" in name))
        head_size = max(stated, default=sizes.first(self.old, sizes.WIDTH) // (sizes.query_heads(self.old) or 1))
        return kind in ("attn_q_norm", "attn_k_norm") and len(shape) == 1 and shape[0] <= head_size

    def size(self, axis: str, size: int, layer: int) -> int:
        old, new = (self.units(axis, settings, layer) for settings in (self.old, self.new))
        units = {before: after for before, after in zip(old, new, strict=True) if before}
        if size in units or axis == "state":
            return units.get(size, size)
        if axis == "width":  # or a multiple of it, or the width of something that was not foreseen
            width = old[0]
            is_streams = size % width == 0 and size <= MOST_STREAMS * width
            return size // width * new[0] if is_streams else self.inner_sizes().get(size, size)
        unit = max((each for each in units if size % each == 0), default=None)
        return size // unit * units[unit] if unit else size

    def inner_sizes(self) -> Mapping[int, int]:
        return dict(zip(self.units("inner", self.old, 0), self.units("inner", self.new, 0), strict=True))

    def units(self, axis: str, settings: Settings, layer: int) -> list[int]:
        """Returns the sizes of which an axis may be a multiple."""
        queries, keys = at_layer(settings, HEADS, layer), at_layer(settings, KV_HEADS, layer)
        inner = {name: settings[name] for name in sizes.named(self.old, sizes.INNER)}
        expert = inner.get("expert_feed_forward_length") or inner.get("feed_forward_length", 0)
        per_layer = sizes.first(settings, sizes.PER_LAYER)
        return {
            "same": [],
            "width": [sizes.first(settings, sizes.WIDTH)],
            "queries": [queries],
            "keys": [keys],
            "qkv": [queries + 2 * keys, 2 * queries + 2 * keys],
            "indexer": [settings.get("attention.indexer.head_count", 0)],
            "inner": self.kept(*inner.values()),
            "expert": self.kept(expert),
            "shared": self.kept(inner.get("expert_shared_feed_forward_length", expert)),
            "per_layer": [per_layer, per_layer * sizes.first(settings, sizes.DEPTH)],
            "state": state_sizes(settings),
        }[axis]

    def kept(self, *values: int | list[int]) -> list[int]:
        """A list with an entry for each layer counts as far as the stand-in has layers."""
        depth = sizes.first(self.new, sizes.DEPTH)
        return sizes.sizes_in(*(value[:depth] if isinstance(value, list) else value for value in values))


def kind_of(name: str) -> str:
    return match["kind"] if (match := TENSOR.fullmatch(name)) else name


def layer_of(name: str) -> int | None:
    return int(match["layer"]) if (match := TENSOR.fullmatch(name)) and match["layer"] else None
