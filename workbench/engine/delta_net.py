"""The mixer that recurs: a gated delta-net, which folds all earlier tokens into a state of a fixed size."""

import torch
from torch import Tensor

from workbench.engine.step import Step
from workbench.engine.weights import Weights
from workbench.files.specs import DeltaNetSpec
from workbench.kernels.reference import Decay

L2_EPS = 1e-6


def joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


class DeltaNet:
    def __init__(self, layer: int, spec: DeltaNetSpec, weights: Weights, eps: float) -> None:
        self.layer, self.spec, self.eps, self.ops, self.name = layer, spec, eps, weights.ops, weights.prefix
        self.qkv, self.gates = weights.linear("attn_qkv"), weights.linear("attn_gate", "ssm_alpha", "ssm_beta")
        self.conv = weights.floats("ssm_conv1d.weight").T.contiguous()
        self.decay = Decay(weights.floats("ssm_a"), weights.floats("ssm_dt.bias"))
        self.to_unit = torch.full((spec.key_dim,), spec.key_dim**-0.5, device=self.ops.device)
        self.norm, self.output = weights.floats("ssm_norm.weight"), weights.linear("ssm_out")

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        ops, tap, name = self.ops, step.tap, self.name
        runs = [(rows, cache.states[self.layer]) for cache, rows, _ in step.runs]
        (qkv,), (gate, alpha, beta) = self.qkv(x), self.gates(x)
        qkv = joined([ops.causal_conv(qkv[rows], self.conv, state.history) for rows, state in runs])
        q, k, v = (part.contiguous() for part in qkv.split_with_sizes(self.spec.sizes, 1))
        q, k, v = tap(name, "q", self.l2_norm(q)), tap(name, "k", self.l2_norm(k)), tap(name, "v", v)
        if not self.spec.tiled:
            q, k = self.grouped(q), self.grouped(k)
        heads = joined(
            [ops.delta_rule(q[r], k[r], v[r], alpha[r], beta[r], self.decay, state.memory) for r, state in runs]
        )
        heads = ops.gate(gate, ops.rms_norm(heads, self.norm, self.eps), "silu")
        return self.output(tap(name, "attn_heads", heads))[0]

    def l2_norm(self, heads: Tensor) -> Tensor:
        """Returns x / sqrt(sum(x^2) + eps) for each head, which is its RMS norm over sqrt(key_dim)."""
        return self.ops.rms_norm(heads, self.to_unit, L2_EPS / self.spec.key_dim)

    def grouped(self, heads: Tensor) -> Tensor:
        """Returns each key head once for every value head of its group."""
        group = self.spec.num_value_heads // self.spec.num_key_heads
        return heads.view(len(heads), -1, self.spec.key_dim).repeat_interleave(group, 1).flatten(1)
