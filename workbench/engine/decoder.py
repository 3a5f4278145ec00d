"""The forward pass of every family."""

import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from workbench.engine.cache import CHUNK, Cache
from workbench.engine.layer import Layer, PerLayerEmbedding
from workbench.engine.parts import Parts
from workbench.engine.step import RotaryEmbedding, Run, Step
from workbench.engine.taps import ReachedError, Taps
from workbench.engine.weights import Weights
from workbench.kernels.quantized import FLOATS
from workbench.kernels.reference import Backend
from workbench.progress import progress

Feeds = Sequence[tuple[Cache, Sequence[int]]]  # for each sequence, its cache and its next tokens


class Decoder:
    def __init__(self, parts: Parts, backend: Backend) -> None:
        self.config, self.ops, self.taps = parts.config, backend, Taps(parts.hooks)
        config, tensors = parts.config, parts.tensors
        weights = Weights(backend, {"output.weight": tensors["token_embd.weight"], **tensors})
        self.embedding = backend.matrix(tensors["token_embd.weight"])
        self.per_layer_embedding = PerLayerEmbedding(weights, config) if config.per_layer_size else None
        self.ropes = {rope: RotaryEmbedding(rope, weights) for rope in {s.rope for s in config.attention.values()}}
        self.layers = [
            Layer(index, config.in_layer(index), replace(weights, prefix=f"blk.{index}."), self.ropes)
            for index in progress(range(config.num_layers), "Loading layer")
        ]
        self.output_norm, self.output = weights.floats(f"{config.family.output_norm}.weight"), weights.linear("output")

        shared = [index for index, spec in config.attention.items() if spec.kv_layer is not None]
        self.last_to_cache = [layer for layer in self.layers if layer.index not in shared][-1]
        types = {tensor.quant for tensor in tensors.values() if len(tensor.shape) > 1}
        self.unquantized = types <= FLOATS
        stacks = [tensor for name, tensor in tensors.items() if name.endswith("_exps.weight")]
        hooked = self.taps or any(rope.angles for rope in self.ropes)  # a fault's function may do anything
        self.capturable = types <= backend.tuned and all(map(backend.chooser, stacks)) and not hooked
        # Tokens that see those after them must go in one pass.
        self.chunk = CHUNK if all(spec.causal for spec in config.attention.values()) else sys.maxsize

        self._decoding = parts.decoding and Decoder(parts.decoding, backend)
        # Two phases may differ in what they keep, so then the cache keeps everything.
        self.cached = parts.with_attention(window=None, kv_layer=None).config if parts.decoding else config

    @property
    def decoding(self) -> "Decoder":
        """What runs the tokens that follow a prompt, on the same cache."""
        return self._decoding or self

    @property
    def keeps_steps(self) -> bool:
        """Whether a step is to outlive its sequences. Recording a graph costs two passes in Python and a wait."""
        return self.ops.on_gpu and self.capturable and not (self._decoding or self.config.primed_by)

    def forward(self, ids: Tensor, runs: Sequence[Run], tap: Taps, last_only: bool = False) -> Tensor:
        """Returns [tokens, hidden_size] states after the final norm, or with `last_only` a row for each run."""
        ops, step = self.ops, Step(runs, self.ropes.values(), tap)
        norms = [(layer.attn_norm, layer.eps) for layer in self.layers] + [(self.output_norm, self.config.norm_eps)]

        x = tap("", "embed", ops.embed(self.embedding, ids) * self.config.embedding_scale)
        per_layer = self.per_layer_embedding(ids, x) if self.per_layer_embedding else None
        first, x = tap.resumed(x)
        normed = ops.rms_norm(x, *norms[first])
        for layer, next_norm in zip(progress(self.layers[first:], "Layer"), norms[first + 1 :], strict=True):
            if tap.inputs is not None:
                tap.inputs.setdefault(layer.index, []).append(x)
            mixed = tap(layer.name, "attn_out", layer.mixer(tap(layer.name, "attn_norm", normed), step))
            x, normed = ops.add_norm(x, layer.scaled(mixed), layer.post_attention_norm, layer.ffn_norm, layer.eps)

            if last_only and layer is self.last_to_cache:  # the other tokens have left all that they will leave
                step, rows = step.last_rows()
                x, normed, per_layer = x[rows], normed[rows], None if per_layer is None else per_layer[:, rows]

            fed = tap(layer.name, "ffn_out", layer.feed_forward(tap(layer.name, "ffn_norm", normed), x, tap))
            x, normed = ops.add_norm(x, layer.scaled(fed), layer.post_ffw_norm, *next_norm)

            if per_layer is not None and (branch := layer.per_layer_input):
                x, normed = ops.add_norm(x, branch(x, per_layer[layer.index]), branch.post_norm, *next_norm)
            if tap or layer.output_scale is not None:  # both lie between the two halves of the fused operation
                x = tap(layer.name, "out", x if layer.output_scale is None else x * layer.output_scale)
                normed = ops.rms_norm(x, *next_norm)
        return tap("", "output_norm", normed)

    def logits(self, states: Tensor) -> Tensor:
        with self.ops.own_threads():
            (logits,) = self.output(states.contiguous())
            if self.config.logit_scale != 1:
                logits.div_(self.config.logit_scale)
            if cap := self.config.final_softcap:
                logits.div_(cap).tanh_().mul_(cap)
        return self.taps("", "logits", logits)

    def new_cache(self, planned: int | None = None) -> Cache:
        """Returns the cache of a new sequence, which is to have so many tokens, or else may fill the context."""
        cache = Cache(self.ops, self.cached, planned or self.config.context_length, exact=self.unquantized)
        if self.config.primed_by:
            self.prefill([(cache, self.config.primed_by)])
            cache.length = 0
        return cache

    def passes(self, feeds: Feeds) -> Iterator[tuple[Tensor, list[Run]]]:
        """Yields the ids and runs of forward passes of up to a chunk of tokens, which the sequences share."""
        for cache, ids in feeds:
            cache.reserve(cache.length + len(ids))
            if self._decoding:
                cache.prompt_length = cache.length + len(ids)
        flat = torch.tensor([id for _, ids in feeds for id in ids], device=self.ops.device)
        for first in progress(range(0, len(flat), self.chunk), "Chunk"):
            runs, offset = [], -first
            for cache, ids in feeds:
                rows = slice(max(offset, 0), min(offset + len(ids), self.chunk))
                offset += len(ids)
                if rows.start < rows.stop:
                    runs.append(Run(cache, rows, torch.tensor([cache.length], device=self.ops.device)))
                    cache.length += rows.stop - rows.start
            yield flat[first : first + self.chunk], runs

    def extend(self, feeds: Feeds, tap: Taps | None = None) -> Sequence[Tensor]:
        """Adds ids to each cache. Returns each sequence's states."""
        states = []
        with self.ops.own_threads():
            for ids, runs in self.passes(feeds):
                try:
                    states.append(self.forward(ids, runs, self.taps if tap is None else tap))
                except ReachedError as reached:
                    states.append(reached.args[0])
        return torch.cat(states).split([len(ids) for _, ids in feeds])

    def prefill(self, feeds: Feeds) -> Tensor:
        """Adds ids to each cache. Returns only the state of each sequence's last token, which takes less work."""
        if self.taps:  # a hook is to see every token
            return torch.stack([states[-1] for states in self.extend(feeds)])
        last: dict[Cache, Tensor] = {}
        with self.ops.own_threads():
            for ids, runs in self.passes(feeds):
                states = self.forward(ids, runs, self.taps, len(ids) > len(runs))
                last.update(zip((run.cache for run in runs), states, strict=True))
        return torch.stack([last[cache] for cache, _ in feeds])

    def stepper(self, *caches: Cache) -> Callable[..., Tensor]:
        """Returns a function from each sequence's next token to [sequences, vocab_size] logits. It may be captured."""
        inputs = torch.zeros(2, len(caches), dtype=torch.int64, device=self.ops.device)  # the ids, and their positions
        runs = [Run(cache, slice(i, i + 1), inputs[1, i : i + 1]) for i, cache in enumerate(caches)]
        captured: dict[object, Callable[[], Tensor]] = {}  # by all that a captured step has built in
        long_after = self.config.rope.long_after or 0

        def run() -> Tensor:
            with self.ops.own_threads():
                return self.logits(self.forward(inputs[0], runs, self.taps))

        def step(*tokens: int) -> Tensor:
            inputs.copy_(torch.tensor([tokens, [cache.length for cache in caches]]), non_blocking=True)
            for cache in caches:
                cache.reserve(cache.length + 1)
            # A cache moves when it grows, and LongRoPE's factors go by the length that is planned.
            built_in = tuple((cache.capacity, cache.planned > long_after > 0) for cache in caches)
            if built_in not in captured:
                captured.clear()
                changing = [x for cache in caches for state in cache.states.values() for x in state]
                captured[built_in] = self.ops.capture(run, changing) if self.capturable else run
            for cache in caches:
                cache.length += 1
            return captured[built_in]()

        return step
