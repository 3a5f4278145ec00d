"""One layer: its norms, and the branches that its spec calls for."""

from collections.abc import Mapping

from workbench.engine.attention import Attention
from workbench.engine.delta_net import DeltaNet
from workbench.engine.feed_forward import feed_forward
from workbench.engine.per_layer import PerLayerInput
from workbench.engine.rope import RotaryEmbedding
from workbench.engine.weights import Weights
from workbench.files.families import Has
from workbench.files.specs import AttentionSpec, Config, Rope


class Layer:
    def __init__(self, index: int, config: Config, weights: Weights, ropes: Mapping[Rope, RotaryEmbedding]) -> None:
        spec, family = config.layer_specs[index], config.family
        self.index, self.name, self.eps = index, weights.prefix, config.norm_eps
        self.mixer: Attention | DeltaNet
        if isinstance(spec.mixer, AttentionSpec):
            self.mixer = Attention(index, spec.mixer, ropes[spec.mixer.rope], weights, config.norm_eps)
        else:
            self.mixer = DeltaNet(index, spec.mixer, weights, config.norm_eps)
        self.feed_forward = feed_forward(spec, weights, config)
        self.per_layer_input = PerLayerInput(weights, config) if config.per_layer_size else None
        self.attn_norm, self.ffn_norm = weights.floats("attn_norm.weight"), weights.floats(f"{family.ffn_norm}.weight")
        self.post_attention_norm = (
            weights.optional("post_attention_norm.weight") if family.has(Has.POST_NORMS) else None
        )
        self.post_ffw_norm = weights.optional("post_ffw_norm.weight")
        self.output_scale = weights.optional("layer_output_scale.weight")
