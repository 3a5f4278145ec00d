"""All that the decoder needs to know about a model: a few sizes, and a spec for each layer."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from workbench.files.families import Activation, Family

LONG_ROPE = ("rope_factors_short.weight", "rope_factors_long.weight")  # the tensors of its divisors


@dataclass(frozen=True)
class Rope:
    pairs: int  # how many pairs of features turn in each head; 0 in a layer that has no RoPE
    interleaved: bool
    base: float
    factor: float = 1.0
    magnitude: float = 1.0  # multiplies cos and sin
    divided: bool = True  # by the file's rope_freqs, if it has them
    yarn_context: int | None = None  # the length before YaRN stretched it; None for linear scaling
    beta_fast: float = 32.0  # YaRN spares the pairs that turned more often than this in the original context,
    beta_slow: float = 1.0  # and stretches those that turned less often than this
    truncate: bool = True  # whether it rounds those two bounds to whole pairs
    long_after: int | None = None  # LongRoPE: a longer sequence is divided by rope_factors_long, at every position
    temperature_scale: float = 0.0  # queries are multiplied by 1 + scale * log(1 + position // temperature_length)
    temperature_length: int = 1
    # From positions, radians per position and the lengths of the prompts. None multiplies the first two.
    angles: Callable[[Any, Any, Any], Any] | None = None


@dataclass(frozen=True, kw_only=True)
class LatentSpec:
    """Each head's keys and values are made from one short vector. The end of a key is the same in every head."""

    rank: int  # the length of that vector
    query_rank: int  # of the one that the queries are made from, or 0
    rope_dim: int  # the length of that end, which alone turns
    value_dim: int
    split: bool  # the file has attn_k_b and attn_v_b, where an older one has attn_kv_b


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    num_heads: int
    num_kv_heads: int
    head_dim: int
    scale: float
    softcap: float | None
    local: bool
    window: int | None  # how many positions a query sees; None means the whole context
    rope: Rope
    gated: bool
    qk_norm: bool
    v_norm: bool
    k_as_v: bool
    kv_layer: int | None  # the earlier layer whose keys and values it reads, if it has none of its own
    causal: bool = True  # otherwise a token sees all that is fed with it
    latent: LatentSpec | None = None

    @property
    def value_dim(self) -> int:
        return self.latent.value_dim if self.latent else self.head_dim

    @property
    def cached_dim(self) -> int:
        """The kernels take keys and values of one size, so the shorter are padded."""
        return max(self.head_dim, self.value_dim)


@dataclass(frozen=True, kw_only=True)
class DeltaNetSpec:
    num_key_heads: int
    num_value_heads: int
    key_dim: int
    value_dim: int
    conv_taps: int
    tiled: bool = True  # value head h takes key head h % num_key_heads; a checkpoint has them in groups

    @property
    def sizes(self) -> tuple[int, int, int]:
        """Of Q, K and V."""
        keys = self.num_key_heads * self.key_dim
        return keys, keys, self.num_value_heads * self.value_dim

    @property
    def state_shapes(self) -> tuple[tuple[int, ...], ...]:
        return (self.conv_taps - 1, sum(self.sizes)), (self.num_value_heads, self.key_dim, self.value_dim)


@dataclass(frozen=True, kw_only=True)
class ShortConvSpec:
    size: int
    conv_taps: int

    @property
    def state_shapes(self) -> tuple[tuple[int, ...], ...]:
        return (self.conv_taps - 1, self.size), (0, 0, 0)


MixerSpec = AttentionSpec | DeltaNetSpec | ShortConvSpec


@dataclass(frozen=True, kw_only=True)
class ExpertsSpec:
    count: int
    used: int
    intermediate_size: int
    shared_size: int  # of the expert that every token passes, or 0
    renormalize: bool = True  # the chosen experts' weights, to a sum of 1,
    scale: float = 1.0  # and then multiply them by this
    sigmoid: bool = False  # makes the router's scores; otherwise a softmax does
    groups: int = 1  # of neighbouring experts. A token's all come from its best few
    groups_used: int = 1
    weighs_bias: bool = False  # otherwise exp_probs_b bears only on which experts are chosen


@dataclass(frozen=True)
class LayerSpec:
    mixer: MixerSpec
    intermediate_size: int  # of the dense network, or 0
    experts: ExpertsSpec | None
    own_settings: tuple[tuple[str, Any], ...] = ()  # the fields of the config in which this layer differs


@dataclass(frozen=True, kw_only=True)
class Config:
    family: Family
    layer_specs: tuple[LayerSpec, ...]
    hidden_size: int
    vocab_size: int
    context_length: int
    norm_eps: float
    embedding_scale: float
    residual_scale: float  # multiplies each branch as it joins the residual stream
    logit_scale: float  # divides the logits
    activation: Activation
    final_softcap: float | None
    per_layer_size: int  # of the embedding that each layer is given, or 0
    draft_layers: int  # that follow the last layer in the file, to predict further tokens
    primed_by: tuple[int, ...] = ()  # the tokens whose recurrent state a new sequence starts from

    def in_layer(self, index: int) -> "Config":
        own = self.layer_specs[index].own_settings
        return replace(self, **dict(own)) if own else self

    @property
    def architecture(self) -> str:
        return self.family.architecture

    @property
    def num_layers(self) -> int:
        return len(self.layer_specs)

    @property
    def attention(self) -> dict[int, AttentionSpec]:
        """The layers that attend, by index."""
        return {i: spec.mixer for i, spec in enumerate(self.layer_specs) if isinstance(spec.mixer, AttentionSpec)}

    @property
    def recurrences(self) -> dict[int, DeltaNetSpec | ShortConvSpec]:
        """The other layers, by index."""
        return {i: spec.mixer for i, spec in enumerate(self.layer_specs) if not isinstance(spec.mixer, AttentionSpec)}

    @property
    def delta_nets(self) -> dict[int, DeltaNetSpec]:
        return {i: spec.mixer for i, spec in enumerate(self.layer_specs) if isinstance(spec.mixer, DeltaNetSpec)}

    @property
    def mixture(self) -> ExpertsSpec | None:
        """Of the first layer that has experts."""
        return next((spec.experts for spec in self.layer_specs if spec.experts), None)

    @property
    def sliding_window(self) -> int | None:
        return next((spec.window for spec in self.attention.values() if spec.window), None)

    @property
    def rope(self) -> Rope:
        """Of the global layers, or of the local ones if there are no others."""
        return min(self.attention.values(), key=lambda spec: (not spec.rope.pairs, spec.local)).rope

    @property
    def local_rope(self) -> Rope:
        return max(self.attention.values(), key=lambda spec: (bool(spec.rope.pairs), spec.local)).rope
