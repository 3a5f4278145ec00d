"""The forward pass of every family."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from workbench.engine.cache import CHUNK, Cache
from workbench.engine.layer import Adjustments, Layer
from workbench.engine.parts import Parts
from workbench.engine.rope import cos_sin_at, frequencies
from workbench.engine.taps import UNTRACED, Taps
from workbench.kernels.quantized import FLOATS
from workbench.kernels.reference import Backend, CosSin, Matrix


class Run(NamedTuple):
    """The rows of a forward pass that continue one sequence."""

    cache: Cache
    rows: slice
    start: Tensor  # the position of the first row, as a tensor so that a captured pass can be replayed


class Decoder:
    def __init__(self, parts: Parts, backend: Backend) -> None:
        self.config, self.ops, self.taps = parts.config, backend, Taps(parts.hooks)
        tensors = parts.tensors
        self.embedding = backend.matrix(tensors["token_embd.weight"])
        self.output = backend.matrix(tensors.get("output.weight", tensors["token_embd.weight"]))
        self.adjust = Adjustments("", ["output"], tensors, backend)
        self.output_norm = backend.floats(tensors["output_norm.weight"])
        self.layers = [Layer(index, self.config, tensors, backend) for index in range(self.config.layers)]
        divisors = backend.floats(tensors["rope_freqs.weight"]) if "rope_freqs.weight" in tensors else None
        ropes = list(dict.fromkeys(map(self.config.rope_of, range(self.config.layers))))
        self.ropes = [(rope, frequencies(rope, divisors).to(backend.device)) for rope in ropes]
        self.rope_index = [ropes.index(self.config.rope_of(index)) for index in range(self.config.layers)]
        types = {tensor.quant for tensor in tensors.values() if len(tensor.shape) > 1}
        self.unquantized = types <= FLOATS
        self.capturable = types <= backend.tuned and not self.config.experts and not self.taps

    def forward(self, ids: Tensor, runs: Sequence[Run], tap: Taps) -> Tensor:
        """[tokens] ids to [tokens, width] states, after the final norm."""
        ops, eps = self.ops, self.config.norm_eps
        positions = torch.cat(
            [start + torch.arange(rows.stop - rows.start, device=ops.device) for _, rows, start in runs]
        )
        cos_sin = [cos_sin_at(positions, rope, radians) for rope, radians in self.ropes]
        next_norms = [layer.attn_norm for layer in self.layers[1:]] + [self.output_norm]

        x = tap("", "embed", ops.embed(self.embedding, ids) * self.config.embedding_scale)
        normed = ops.rms_norm(x, self.layers[0].attn_norm, eps)
        for layer, rope, next_norm in zip(self.layers, self.rope_index, next_norms, strict=True):
            attended = self.attention(layer, tap(layer.name, "attn_norm", normed), cos_sin[rope], runs, tap)
            x, normed = ops.add_norm(
                x, tap(layer.name, "attn_out", attended), layer.post_attention_norm, layer.ffn_norm, eps
            )
            fed = self.feed_forward(layer, tap(layer.name, "ffn_norm", normed), tap)
            x, normed = ops.add_norm(x, tap(layer.name, "ffn_out", fed), layer.post_ffw_norm, next_norm, eps)
            if tap:  # `out` lies between the two halves of the fused operation
                x = tap(layer.name, "out", x)
                normed = ops.rms_norm(x, next_norm, eps)
        return tap("", "output_norm", normed)

    def attention(self, layer: Layer, x: Tensor, cos_sin: CosSin | None, runs: Sequence[Run], tap: Taps) -> Tensor:
        ops, config = self.ops, self.config
        q, k, v = ops.linear(x, *layer.qkv)
        q, k, v = layer.adjust("attn_q", q), layer.adjust("attn_k", k), layer.adjust("attn_v", v)
        if layer.q_norm is not None and layer.k_norm is not None:
            q, k = ops.rms_norm(q, layer.q_norm, config.norm_eps), ops.rms_norm(k, layer.k_norm, config.norm_eps)
        if tap and cos_sin:  # untapped, `attend` rotates as it writes the cache
            q, k, cos_sin = ops.rotate(q, cos_sin, config.head_size), ops.rotate(k, cos_sin, config.head_size), None
            q, k, v = (
                tap(layer.name, UNTRACED, tap(layer.name, "q", q)),
                tap(layer.name, "k", k),
                tap(layer.name, "v", v),
            )

        if len(runs) == 1:
            heads = ops.attend(q, (k, v), cos_sin, runs[0].cache.layers[layer.index], runs[0].start, layer.scoring)
        else:
            heads = torch.empty_like(q)
            for cache, rows, start in runs:
                own_cos_sin, own_cache = cos_sin and cos_sin.of(rows), cache.layers[layer.index]
                heads[rows] = ops.attend(q[rows], (k[rows], v[rows]), own_cos_sin, own_cache, start, layer.scoring)
        (out,) = ops.linear(tap(layer.name, "attn_heads", heads), layer.attn_output)
        return layer.adjust("attn_output", out)

    def feed_forward(self, layer: Layer, x: Tensor, tap: Taps) -> Tensor:
        if self.config.experts:
            return self.mixture(layer, x, tap)
        hidden = self.gated(layer, x, layer.ffn_gate, layer.ffn_up)
        (out,) = self.ops.linear(tap(layer.name, "ffn_act", hidden), layer.ffn_down)
        return layer.adjust("ffn_down", out)

    def gated(self, layer: Layer, x: Tensor, gate: Matrix, up: Matrix, expert: int = 0) -> Tensor:
        """act(gate(x)) * up(x): one fused operation, unless a scale or a bias comes between."""
        names = ("ffn_gate_exps", "ffn_up_exps") if self.config.experts else ("ffn_gate", "ffn_up")
        if names[0] not in layer.adjust and names[1] not in layer.adjust:
            return self.ops.gated_linear(x, gate, up, self.config.activation)
        gates, ups = (
            layer.adjust(name, y, expert) for name, y in zip(names, self.ops.linear(x, gate, up), strict=True)
        )
        return self.ops.gate(gates, ups, self.config.activation)

    def mixture(self, layer: Layer, x: Tensor, tap: Taps) -> Tensor:
        """Each token goes to its top experts alone. An expert is packed when it is first chosen."""
        ops, config, (gates, ups, downs) = self.ops, self.config, layer.experts
        shares, chosen = (x @ layer.router.T).softmax(-1).topk(config.experts_used)
        if config.renormalize_experts:
            shares = shares / shares.sum(-1, keepdim=True).clamp(min=2**-14)
        routes = {expert: torch.where(chosen == expert) for expert in chosen.unique().tolist()}  # tokens, ranks
        hidden = x.new_empty(*chosen.shape, config.ffn_width)
        for expert, route in routes.items():
            gate, up = ops.matrix(gates[expert]), ops.matrix(ups[expert])
            hidden[route] = self.gated(layer, x[route[0]], gate, up, expert)
        hidden = tap(layer.name, "ffn_act", hidden.flatten(1)).view_as(hidden)
        outs = x.new_empty(*chosen.shape, config.width)
        for expert, route in routes.items():
            (out,) = ops.linear(hidden[route], ops.matrix(downs[expert]))
            outs[route] = layer.adjust("ffn_down_exps", out, expert)
        return (outs * shares[..., None]).sum(1)

    def logits(self, states: Tensor) -> Tensor:
        with self.ops.own_threads():
            (logits,) = self.ops.linear(states.contiguous(), self.output)
            logits = self.adjust("output", logits)
            if cap := self.config.final_softcap:
                logits.div_(cap).tanh_().mul_(cap)
        return self.taps("", "logits", logits)

    def new_cache(self) -> Cache:
        return Cache(self.ops, self.config, exact=self.unquantized)

    def extend(self, feeds: Sequence[tuple[Cache, Sequence[int]]], tap: Taps | None = None) -> Sequence[Tensor]:
        """Adds ids to each cache and returns their states. The sequences share forward passes of up to CHUNK tokens."""
        for cache, ids in feeds:
            cache.reserve(cache.length + len(ids))
        flat = torch.tensor([id for _, ids in feeds for id in ids], device=self.ops.device)
        states = []
        for first in range(0, len(flat), CHUNK):
            runs, offset = [], -first
            for cache, ids in feeds:
                rows = slice(max(offset, 0), min(offset + len(ids), CHUNK))
                offset += len(ids)
                if rows.start < rows.stop:
                    runs.append(Run(cache, rows, torch.tensor([cache.length], device=self.ops.device)))
                    cache.length += rows.stop - rows.start
            with self.ops.own_threads():
                states.append(self.forward(flat[first : first + CHUNK], runs, tap or self.taps))
        return torch.cat(states).split([len(ids) for _, ids in feeds])

    def stepper(self, cache: Cache) -> Callable[[int], Tensor]:
        """A function from one sequence's next token to its [1, vocabulary] logits, which the back end may capture."""
        ids, start = torch.zeros(2, 1, dtype=torch.int64, device=self.ops.device)
        captured: dict[int, Callable[[], Tensor]] = {}  # by capacity, since a cache moves when it grows

        def run() -> Tensor:
            with self.ops.own_threads():
                return self.logits(self.forward(ids, [Run(cache, slice(0, 1), start)], self.taps))

        def step(token: int) -> Tensor:
            cache.reserve(cache.length + 1)
            ids.fill_(token)
            start.fill_(cache.length)
            if cache.capacity not in captured:
                captured.clear()
                captured[cache.capacity] = self.ops.capture(run) if self.capturable else run
            cache.length += 1
            return captured[cache.capacity]()

        return step
