"""What makes one family of models differ from another. families.py is the table of them."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Flag, auto
from typing import Literal


class Has(Flag):
    """What a family adds to the plainest decoder, where no key of its files says so."""

    NOTHING = 0
    QK_NORM = auto()  # on each head of Q and K, before RoPE
    V_NORM = auto()  # on each head of V, with no weight
    K_AS_V = auto()  # its global layers may have no attn_v, and then take attn_k's product
    QKV_BIASES = auto()
    OUTPUT_BIASES = auto()  # on attn_output, the router and the experts
    ATTENTION_SINKS = auto()
    ATTENTION_GATE = auto()  # attn_q gives each head a query, and then a sigmoid gate for its result
    POST_NORMS = auto()  # on each branch, before it joins the residual stream
    LAYER_SCALE = auto()  # one factor on each layer's output
    FUSED_GATE_UP = auto()  # ffn_up holds the gate's rows, and then its own
    MLP_BESIDE_EXPERTS = auto()  # each with norms of its own
    SHARED_EXPERT = auto()  # which every token passes, under a sigmoid gate
    TRANSPOSED_EXPERTS = auto()  # in the checkpoint: [in, out], with gate and up alternating
    PROPORTIONAL_ROPE = auto()  # rope_freqs holds most of the global layers' pairs still
    LONG_ROPE = auto()  # a file may have divisors for short sequences, and others for long ones
    TIED_OUTPUT = auto()  # always, even in a file that has output.weight


@dataclass(frozen=True, kw_only=True)
class WindowRule:
    """Which layers are local, and how their RoPE differs."""

    period: int  # the last of so many layers is global; with 0, none is
    rope_base: float | None  # of the local layers, which then have no scaling; None if they turn as global ones do


@dataclass(frozen=True, kw_only=True)
class TokenizerDefaults:
    """What the family's own tokenizer does, for files that do not say."""

    bos_id: int  # these three are for SentencePiece
    eos_id: int
    unknown_id: int
    space_prefix: bool
    fragile: bool  # the model prints junk with no BOS, or with a space before the text
    whole_tags: bool  # tags and runs of white space are matched whole
    strips_after_specials: bool  # SentencePiece drops the white space after an added token
    turn_markers: tuple[str, ...]  # that every engine knows by name
    chat_template: str | None
    pre_tokenizer: str | None


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Family:
    """No field has a default: a new family that inherited a rule in silence would be a porting fault of our own."""

    architecture: str  # general.architecture
    title: str
    norm_offset: int  # the checkpoint's norms are x * (offset + w), and a GGUF stores that sum
    unshifted_norms: tuple[str, ...]  # but for these kinds
    ffn_norm: str  # what a file calls the norm before the feed-forward network
    rope_interleaved: bool  # the converter reorders Q and K, so that pair j is (2j, 2j + 1)
    activation: Literal["gelu", "silu", "clamped_swiglu"]
    scales_embedding: bool  # by sqrt(hidden_size)
    attention_scale: float | None  # None for 1/sqrt(head_dim)
    window: WindowRule | None
    features: Has
    tokenizer: TokenizerDefaults
    checkpoint_types: tuple[str, ...]  # transformers' model_type
    checkpoint_names: Mapping[str, str]  # from a weight's name there, without its layer, to the GGUF's
    required_keys: tuple[str, ...]  # that a sound file has, beside the sizes that every model needs
    assumed_keys: Mapping[str, float]  # the further keys that are read, and what each is when absent; 0 is off

    def __repr__(self) -> str:
        return f"Family({self.architecture})"

    def has(self, feature: Has) -> bool:
        return feature in self.features

    def reads(self, key: str) -> bool:
        return key in self.required_keys or key in self.assumed_keys

    def is_unshifted(self, norm: str) -> bool:
        return any(kind in norm.split(".") for kind in self.unshifted_norms)

    def offset_of(self, norm: str) -> int:
        """Returns what the converter adds to the norm of this name."""
        return 0 if self.is_unshifted(norm) else self.norm_offset
