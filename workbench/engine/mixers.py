"""What mixes the tokens: attention to earlier keys and values, or a recurrence with a state of a fixed size."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn.functional import pad

from workbench.engine.cache import CHUNK
from workbench.engine.step import RotaryEmbedding, Step
from workbench.engine.taps import QUERIES, RESULTS
from workbench.engine.weights import Weights
from workbench.files.specs import AttentionSpec, DeltaNetSpec, LatentSpec, MixerSpec, Rope
from workbench.kernels.reference import KV, CosSin, Decay, Scoring

L2_EPS = 1e-6
LATENT_EPS = 1e-6  # of the latent vectors' norms, whatever the config says, as in DeepSeek's code and transformers


class Attention:
    fuses_rope = True  # `attend` can rotate as it writes the cache

    def __init__(self, layer: int, spec: AttentionSpec, rope: RotaryEmbedding, weights: Weights, eps: float) -> None:
        self.spec, self.rope, self.eps, self.ops, self.name = spec, rope, eps, weights.ops, weights.prefix
        self.kv_layer = layer if spec.kv_layer is None else spec.kv_layer
        self.qkv = weights.linear(*self.projections())
        self.q_norm, self.k_norm = weights.optional("attn_q_norm.weight"), weights.optional("attn_k_norm.weight")
        self.v_norm = torch.ones(spec.head_dim, device=self.ops.device) if spec.v_norm else None
        sinks = weights.optional("attn_sinks.weight")
        self.scoring = Scoring(spec.cached_dim, spec.scale, spec.softcap, spec.window, sinks)
        self.output = weights.linear("attn_output")

    def projections(self) -> list[str]:
        """Returns the matrices that take the layer's input."""
        letters = "q" if self.spec.kv_layer is not None else "qk" if self.spec.k_as_v else "qkv"
        return [f"attn_{letter}" for letter in letters]

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        tap, name = step.tap, self.name
        q, gate, kv = self.project(x)
        cos_sin: CosSin | None = step.cos_sin[self.rope]
        if cos_sin and (tap or not self.fuses_rope):
            q = tap(name, QUERIES, tap(name, "q", self.rotate(q, cos_sin)))
            if kv:
                kv = tap(name, "k", self.rotate(kv[0], cos_sin)), tap(name, "v", kv[1])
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

    def rotate(self, x: Tensor, cos_sin: CosSin) -> Tensor:
        return self.ops.rotate(x, cos_sin, self.spec.head_dim)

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
            q, kv = self.rotate(q, cos_sin), kv and (self.rotate(kv[0], cos_sin), kv[1])
        heads = []
        for cache, rows, start in step.runs:
            own, queries = cache.kv[self.kv_layer], q[rows]
            for first in range(0, len(queries), CHUNK) if kv else ():
                part = slice(rows.start + first, min(rows.start + first + CHUNK, rows.stop))
                self.ops.attend(q[part], kv and (kv[0][part], kv[1][part]), None, own, start + first, self.scoring)
            last = start + len(queries) - 1
            heads += [self.ops.attend(query, None, None, own, last, self.scoring) for query in queries.split(1)]
        return torch.cat(heads)


class LatentAttention(Attention):
    """It expands every head's keys and values and caches those, so that it attends as any other layer does."""

    fuses_rope = False  # the kernels turn the start of a head

    def __init__(
        self, layer: int, spec: AttentionSpec, latent: LatentSpec, rope: RotaryEmbedding, weights: Weights, eps: float
    ) -> None:
        self.latent = latent
        super().__init__(layer, spec, rope, weights, eps)
        if latent.query_rank:
            self.query_norm, self.to_queries = weights.floats("attn_q_a_norm.weight"), weights.linear("attn_q_b")
        self.latent_norm = weights.floats("attn_kv_a_norm.weight")
        if latent.split:
            keys, values = (weights.tensors[f"{self.name}attn_{letter}_b.weight"] for letter in "kv")
            self.to_kv = self.ops.matrix(keys.transposed.stacked), self.ops.matrix(values.stacked)
        else:
            self.to_both = weights.linear("attn_kv_b")

    def projections(self) -> list[str]:
        return ["attn_q_a" if self.latent.query_rank else "attn_q", "attn_kv_a_mqa"]

    def project(self, x: Tensor) -> tuple[Tensor, Tensor | None, KV | None]:
        q, compressed = self.qkv(x)
        if self.latent.query_rank:
            (q,) = self.to_queries(self.ops.rms_norm(q, self.query_norm, LATENT_EPS))
        vector, ending = compressed[:, : self.latent.rank].contiguous(), compressed[:, None, self.latent.rank :]
        k, v = self.expand(self.ops.rms_norm(vector, self.latent_norm, LATENT_EPS))
        k = torch.cat([k, ending.expand(-1, self.spec.num_heads, -1)], 2)
        return q, None, (k.flatten(1), v.contiguous().flatten(1))

    def expand(self, vector: Tensor) -> list[Tensor]:
        """Returns the keys without their ends, and the values, as [tokens, heads, features]."""
        if self.latent.split:
            return [self.by_head(each) for each in self.ops.linear(vector, *self.to_kv)]
        return list(self.by_head(self.to_both(vector)[0]).tensor_split([-self.latent.value_dim], 2))

    def by_head(self, x: Tensor) -> Tensor:
        return x.view(len(x), self.spec.num_heads, -1)

    def rotate(self, x: Tensor, cos_sin: CosSin) -> Tensor:
        end_first = self.by_head(x).roll(self.latent.rope_dim, 2).flatten(1)
        return self.by_head(super().rotate(end_first, cos_sin)).roll(-self.latent.rope_dim, 2).flatten(1)

    def resized(self, x: Tensor, size: int) -> Tensor:
        """Returns each head cut to that size, or padded to it with zeros."""
        heads = self.by_head(x)
        return pad(heads, (0, size - heads.shape[2])).flatten(1)

    def attend(self, q: Tensor, kv: KV | None, cos_sin: CosSin | None, step: Step) -> Tensor:
        q, k, v = (self.resized(x, self.spec.cached_dim) for x in (q, *(kv or ())))
        return self.resized(super().attend(q, (k, v), cos_sin, step), self.latent.value_dim)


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


class ShortConv:
    """out(c * conv(b * x)), where one projection gives b, c and x."""

    def __init__(self, layer: int, weights: Weights) -> None:
        self.layer, self.ops, self.name = layer, weights.ops, weights.prefix
        self.input, self.output = weights.linear("shortconv.in_proj"), weights.linear("shortconv.out_proj")
        self.conv = weights.floats("shortconv.conv.weight").T.contiguous()

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        before, after, values = self.input(x)[0].chunk(3, 1)
        gated = before * values
        runs = [(rows, cache.states[self.layer]) for cache, rows, _ in step.runs]
        mixed = joined([self.ops.convolve(gated[rows], self.conv, state.history) for rows, state in runs])
        return self.output(step.tap(self.name, "attn_heads", after * mixed))[0]


def mixer_of(
    layer: int, spec: MixerSpec, ropes: Mapping[Rope, RotaryEmbedding], weights: Weights, eps: float
) -> Attention | DeltaNet | ShortConv:
    match spec:
        case AttentionSpec(latent=LatentSpec() as latent):
            return LatentAttention(layer, spec, latent, ropes[spec.rope], weights, eps)
        case AttentionSpec():
            return Attention(layer, spec, ropes[spec.rope], weights, eps)
        case DeltaNetSpec():
            return DeltaNet(layer, spec, weights, eps)
    return ShortConv(layer, weights)
