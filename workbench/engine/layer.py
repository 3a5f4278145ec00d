"""One layer: its norms, and the branches that its spec calls for."""

from collections.abc import Mapping

import torch
from torch import Tensor

from workbench.engine.mixers import mixer_of
from workbench.engine.step import RotaryEmbedding
from workbench.engine.taps import Taps
from workbench.engine.weights import Linear, Weights
from workbench.files.families import Has
from workbench.files.specs import Config, ExpertsSpec, LayerSpec, Rope
from workbench.files.tensors import CHOICE_BIAS
from workbench.kernels.reference import BATCH, Activation

LEAST_TOTAL = 2**-14  # of the chosen experts' weights, as in llama.cpp
NO_TAPS = Taps()


class MLP:
    """down(act(gate(x)) * up(x))"""

    def __init__(self, gate_up: Linear, down: Linear, activation: Activation, name: str = "") -> None:
        self.gate_up, self.down, self.activation, self.name = gate_up, down, activation, name

    @classmethod
    def of(cls, weights: Weights, suffix: str, activation: Activation) -> "MLP":
        gate_up = weights.linear(f"ffn_gate{suffix}", f"ffn_up{suffix}")
        return cls(gate_up, weights.linear(f"ffn_down{suffix}"), activation, weights.prefix)

    def hidden(self, x: Tensor) -> Tensor:
        return self.gate_up.gated(x, self.activation)

    def __call__(self, x: Tensor, residual: Tensor, tap: Taps) -> Tensor:
        return self.down(tap(self.name, "ffn_act", self.hidden(x)))[0]


class Mixture:
    """Each token goes to its top experts alone, and through any shared one."""

    def __init__(self, spec: ExpertsSpec, weights: Weights, activation: Activation) -> None:
        self.spec, self.weights, self.activation = spec, weights, activation
        self.router, self.router_bias = weights.floats("ffn_gate_inp.weight"), weights.optional("ffn_gate_inp.bias")
        self.choice_bias = weights.optional(CHOICE_BIAS)
        self.experts: dict[int, MLP] = {}
        gate_up, down = weights.chooser("ffn_gate_exps", "ffn_up_exps"), weights.chooser("ffn_down_exps")
        self.choosers = (gate_up, down) if gate_up and down else None
        if spec.shared_size:
            self.shared = MLP.of(weights, "_shexp", activation)
            self.shared_gate = weights.optional("ffn_gate_inp_shexp.weight")

    def expert(self, index: int) -> MLP:
        """An expert is packed when it is first chosen."""
        if index not in self.experts:
            gate_up = self.weights.linear("ffn_gate_exps", "ffn_up_exps", expert=index)
            self.experts[index] = MLP(gate_up, self.weights.linear("ffn_down_exps", expert=index), self.activation)
        return self.experts[index]

    def route(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the weights of each token's experts, and which they are: both [tokens, used]."""
        spec, logits = self.spec, torch.nn.functional.linear(x, self.router, self.router_bias)
        scores = logits.sigmoid() if spec.sigmoid else logits.softmax(-1)
        merits = scores if self.choice_bias is None else scores + self.choice_bias
        chosen = self.in_best_groups(merits).topk(spec.used).indices
        probs = (merits if spec.weighs_bias else scores).gather(1, chosen)
        if spec.renormalize:
            probs = probs / probs.sum(-1, keepdim=True).clamp(min=LEAST_TOTAL)
        return probs if spec.scale == 1 else probs * spec.scale, chosen

    def in_best_groups(self, merits: Tensor) -> Tensor:
        """Returns -inf outside them. A group is as good as its best expert, or with a bias as its best two."""
        if self.spec.groups_used == self.spec.groups:
            return merits
        groups = merits.view(len(merits), self.spec.groups, -1)
        best = groups.topk(min(groups.shape[2], 1 if self.choice_bias is None else 2)).values.sum(2)
        barred = torch.full_like(best, -torch.inf).scatter(1, best.topk(self.spec.groups_used).indices, 0.0)
        return (groups + barred[..., None]).flatten(1)

    def mix(self, x: Tensor, probs: Tensor, chosen: Tensor, tap: Taps) -> Tensor:
        """Returns the weighted sum of each token's experts."""
        few = len(x) <= BATCH or chosen.numel() <= self.weights.ops.most_per_expert * self.spec.count
        if self.choosers and few:
            gate_up, down = (choose(chosen.flatten()) for choose in self.choosers)
            hidden = gate_up.gated(x.repeat_interleave(self.spec.used, 0), self.activation)
            (outs,) = down(tap(self.weights.prefix, "ffn_act", hidden.view(len(x), -1)).view_as(hidden))
        else:
            outs = self.expert_by_expert(x, chosen, tap)
        return (outs.view(*chosen.shape, -1) * probs[..., None]).sum(1)

    def expert_by_expert(self, x: Tensor, chosen: Tensor, tap: Taps) -> Tensor:
        """Returns a row for each pair of token and expert. The pairs are sorted, so that each expert runs once."""
        indices, order = chosen.flatten().sort(stable=True)
        present, counts = (each.tolist() for each in indices.unique_consecutive(return_counts=True))
        experts, unsort = list(map(self.expert, present)), order.argsort()
        inputs = x[order // self.spec.used].split_with_sizes(counts)
        hidden = [expert.hidden(rows) for expert, rows in zip(experts, inputs, strict=True)]
        if tap:
            tapped = tap(self.weights.prefix, "ffn_act", torch.cat(hidden)[unsort].view(len(x), -1))
            hidden = list(tapped.view(len(order), -1)[order].split_with_sizes(counts))
        return torch.cat([expert.down(rows)[0] for expert, rows in zip(experts, hidden, strict=True)])[unsort]

    def __call__(self, x: Tensor, residual: Tensor, tap: Taps) -> Tensor:
        out = self.mix(x, *self.route(x), tap)
        if self.spec.shared_size:
            shared = self.shared(x, residual, NO_TAPS)
            out += shared if self.shared_gate is None else (x @ self.shared_gate).sigmoid()[:, None] * shared
        return out


class MLPBesideMixture:
    """The experts and their router each take the residual stream through a norm of their own."""

    def __init__(self, mlp: MLP, mixture: Mixture, weights: Weights, config: Config) -> None:
        self.mlp, self.mixture, self.ops, self.eps = mlp, mixture, weights.ops, config.norm_eps
        self.router_norm = weights.floats("ffn_gate_inp.scale") * config.hidden_size**-0.5
        self.after_mlp, self.before_experts, self.after_experts = (
            weights.floats(f"{name}.weight") for name in ("post_ffw_norm_1", "pre_ffw_norm_2", "post_ffw_norm_2")
        )

    def __call__(self, x: Tensor, residual: Tensor, tap: Taps) -> Tensor:
        norm, eps = self.ops.rms_norm, self.eps
        dense = self.mlp(x, residual, tap)
        probs, chosen = self.mixture.route(norm(residual, self.router_norm, eps))
        routed = self.mixture.mix(norm(residual, self.before_experts, eps), probs, chosen, NO_TAPS)
        return norm(dense, self.after_mlp, eps) + norm(routed, self.after_experts, eps)


def feed_forward(spec: LayerSpec, weights: Weights, config: Config) -> MLP | Mixture | MLPBesideMixture:
    """Returns a function of the normed stream and the stream itself."""
    if spec.experts is None:
        return MLP.of(weights, "", config.activation)
    mixture = Mixture(spec.experts, weights, config.activation)
    if not spec.intermediate_size:
        return mixture
    return MLPBesideMixture(MLP.of(weights, "", config.activation), mixture, weights, config)


class PerLayerEmbedding:
    """Each token brings a small vector for every layer, which the residual stream there gates."""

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


class Layer:
    def __init__(self, index: int, config: Config, weights: Weights, ropes: Mapping[Rope, RotaryEmbedding]) -> None:
        spec, family = config.layer_specs[index], config.family
        self.index, self.name, self.eps = index, weights.prefix, config.norm_eps
        self.mixer = mixer_of(index, spec.mixer, ropes, weights, config.norm_eps)
        self.feed_forward = feed_forward(spec, weights, config)
        self.per_layer_input = PerLayerInput(weights, config) if config.per_layer_size else None
        self.attn_norm, self.ffn_norm = weights.floats("attn_norm.weight"), weights.floats(f"{family.ffn_norm}.weight")
        post_norms = family.has(Has.POST_NORMS)  # without them, post_attention_norm may be the name of ffn_norm
        self.post_attention_norm = weights.optional("post_attention_norm.weight") if post_norms else None
        self.post_ffw_norm = weights.optional("post_ffw_norm.weight")
        self.output_scale = weights.optional("layer_output_scale.weight")
        self.residual_scale = config.residual_scale

    def scaled(self, branch: Tensor) -> Tensor:
        return branch if self.residual_scale == 1 else branch * self.residual_scale
