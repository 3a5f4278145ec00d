"""What mixes the tokens: attention to earlier keys and values, or a gated delta-net's state of a fixed size."""

import torch
from torch import Tensor

from workbench.engine.cache import CHUNK
from workbench.engine.step import RotaryEmbedding, Step
from workbench.engine.taps import QUERIES, RESULTS
from workbench.engine.weights import Weights
from workbench.files.specs import AttentionSpec, DeltaNetSpec
from workbench.kernels.reference import KV, CosSin, Decay, Scoring

L2_EPS = 1e-6


class Attention:
    def __init__(self, layer: int, spec: AttentionSpec, rope: RotaryEmbedding, weights: Weights, eps: float) -> None:
        self.spec, self.rope, self.eps, self.ops, self.name = spec, rope, eps, weights.ops, weights.prefix
        self.kv_layer = layer if spec.kv_layer is None else spec.kv_layer
        projections = "q" if spec.kv_layer is not None else "qk" if spec.k_as_v else "qkv"
        self.qkv = weights.linear(*(f"attn_{letter}" for letter in projections))
        self.q_norm, self.k_norm = weights.optional("attn_q_norm.weight"), weights.optional("attn_k_norm.weight")
        self.v_norm = torch.ones(spec.head_dim, device=self.ops.device) if spec.v_norm else None
        sinks = weights.optional("attn_sinks.weight")
        self.scoring = Scoring(spec.head_dim, spec.scale, spec.softcap, spec.window, sinks)
        self.output = weights.linear("attn_output")

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        tap, name = step.tap, self.name
        q, gate, kv = self.project(x)
        cos_sin: CosSin | None = step.cos_sin[self.rope]
        if tap and cos_sin:  # untapped, `attend` rotates as it writes the cache
            q = tap(name, QUERIES, tap(name, "q", self.ops.rotate(q, cos_sin, self.spec.head_dim)))
            if kv:
                kv = tap(name, "k", self.ops.rotate(kv[0], cos_sin, self.spec.head_dim)), tap(name, "v", kv[1])
            cos_sin = None
        if (temperature := step.temperatures[self.rope]) is not None:
            q = q * temperature
        heads = tap(name, RESULTS, self.attend(q, kv, cos_sin, step))
        if gate is not None:
            heads = heads * gate.sigmoid()
        return self.output(tap(name, "attn_heads", heads))[0]

    def project(self, x: Tensor) -> tuple[Tensor, Tensor | None, KV | None]:
        """Returns the queries, any gate, and any keys and values of this layer's own, each after its norm."""
        q, *kv = self.qkv(x)
        gate = None
        if self.spec.gated:
            halves = q.view(len(x), -1, 2, self.spec.head_dim).unbind(2)
            q, gate = (half.contiguous().view(len(x), -1) for half in halves)
        if not kv:
            return self.norm(q, self.q_norm), gate, None
        k, v = (kv[0], kv[0].clone()) if self.spec.k_as_v else kv
        return self.norm(q, self.q_norm), gate, (self.norm(k, self.k_norm), self.norm(v, self.v_norm))

    def norm(self, heads: Tensor, weight: Tensor | None) -> Tensor:
        return heads if weight is None else self.ops.rms_norm(heads, weight, self.eps)

    def attend(self, q: Tensor, kv: KV | None, cos_sin: CosSin | None, step: Step) -> Tensor:
        """Returns the heads, with each sequence's rows attending to its own cache."""
        if not self.spec.causal:
            return self.attend_both_ways(q, kv, cos_sin, step)
        if len(step.runs) == 1:
            cache, _, start = step.runs[0]
            return self.ops.attend(q, kv, cos_sin, cache.kv[self.kv_layer], start, self.scoring)
        runs = [(cache.kv[self.kv_layer], rows) for cache, rows, _ in step.runs]
        return self.ops.attend_many(q, kv, cos_sin, runs, step.positions, self.scoring)

    def attend_both_ways(self, q: Tensor, kv: KV | None, cos_sin: CosSin | None, step: Step) -> Tensor:
        """The kernels are causal, so this fills the cache and then asks each query from the last position."""
        if cos_sin:
            q = self.ops.rotate(q, cos_sin, self.spec.head_dim)
            kv = kv and (self.ops.rotate(kv[0], cos_sin, self.spec.head_dim), kv[1])
        heads = []
        for cache, rows, start in step.runs:
            own, queries = cache.kv[self.kv_layer], q[rows]
            for first in range(0, len(queries), CHUNK) if kv else ():
                part = slice(rows.start + first, min(rows.start + first + CHUNK, rows.stop))
                self.ops.attend(q[part], kv and (kv[0][part], kv[1][part]), None, own, start + first, self.scoring)
            last = start + len(queries) - 1
            heads += [self.ops.attend(query, None, None, own, last, self.scoring) for query in queries.split(1)]
        return torch.cat(heads)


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
