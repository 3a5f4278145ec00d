"""Per-layer embeddings: each token brings a small vector for every layer, which the residual stream there gates."""

from torch import Tensor

from workbench.engine.weights import Weights
from workbench.files.specs import Config


class PerLayerEmbedding:
    def __init__(self, weights: Weights, config: Config) -> None:
        self.ops, self.config = weights.ops, config
        self.table = weights.ops.table(weights.tensors["per_layer_token_embd.weight"])
        self.projection = weights.linear("per_layer_model_proj")
        self.norm = weights.floats("per_layer_proj_norm.weight")

    def __call__(self, ids: Tensor, embedded: Tensor) -> Tensor:
        """Returns [layers, tokens, per_layer_size]: the table's rows, blended with a projection of the embedding."""
        config = self.config
        projected = self.projection(embedded)[0] * config.hidden_size**-0.5
        looked_up = self.ops.embed(self.table, ids) * config.per_layer_size**0.5
        blended = (self.ops.rms_norm(projected, self.norm, config.norm_eps) + looked_up) * 2**-0.5
        return blended.view(len(ids), config.num_layers, -1).transpose(0, 1).contiguous()


class PerLayerInput:
    """A third branch of a layer."""

    def __init__(self, weights: Weights, config: Config) -> None:
        self.ops, self.activation = weights.ops, config.activation
        self.gate, self.projection = weights.linear("inp_gate"), weights.linear("proj")
        self.post_norm = weights.floats("post_norm.weight")

    def __call__(self, x: Tensor, embedding: Tensor) -> Tensor:
        return self.projection(self.ops.gate(self.gate(x)[0], embedding, self.activation))[0]
