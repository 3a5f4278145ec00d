"""The mixer that attends to the keys and values of earlier tokens."""

import torch
from torch import Tensor

from workbench.engine.cache import CHUNK
from workbench.engine.rope import RotaryEmbedding
from workbench.engine.step import Step
from workbench.engine.taps import QUERIES, RESULTS
from workbench.engine.weights import Weights
from workbench.files.specs import AttentionSpec
from workbench.kernels.reference import KV, CosSin, Scoring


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
