"""All that defines a model, as one value for faults to transform."""

from __future__ import annotations

import fnmatch
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np
from torch import Tensor

from workbench.engine.taps import Hook, hook_points
from workbench.errors import WorkbenchError
from workbench.files.specs import AttentionSpec, Config, DeltaNetSpec, LayerSpec
from workbench.kernels.quantized import QuantizedTensor
from workbench.text.tokenizer import Tokenizer

Mixer = TypeVar("Mixer", AttentionSpec, DeltaNetSpec)
Penalty = Callable[[Tensor, Sequence[int], Sequence[int]], Tensor]  # from logits, a prompt and the output so far


@dataclass(frozen=True, repr=False)
class Parts:
    """Each method returns a changed copy that shares the rest. Patterns are shell-style: "blk.*.ffn_up.weight"."""

    config: Config
    tensors: Mapping[str, QuantizedTensor]
    tokenizer: Tokenizer
    hooks: tuple[tuple[str, Hook], ...] = ()
    unused: Mapping[str, QuantizedTensor] = field(default_factory=dict)  # in the file, for an engine to take up wrongly
    penalty: Penalty | None = None  # what comes between the logits and the sampler
    decoding: Parts | None = None  # what runs the tokens that follow a prompt, if not these parts
    spared: frozenset[str] = frozenset()  # the tensors outside the scope of the fault that is being made

    def with_config(self, **changes: Any) -> Parts:
        return replace(self, config=replace(self.config, **changes))

    def map_layers(self, change: Callable[[LayerSpec], LayerSpec]) -> Parts:
        return self.with_config(layer_specs=tuple(map(change, self.config.layer_specs)))

    def map_mixers(self, kind: type[Mixer], change: Callable[[Mixer], Mixer]) -> Parts:
        """Changes the spec of each layer's mixer, where that is of this kind."""
        return self.map_layers(lambda s: replace(s, mixer=change(s.mixer)) if isinstance(s.mixer, kind) else s)

    def with_attention(self, *, where: Callable[[AttentionSpec], bool] = lambda _: True, **changes: Any) -> Parts:
        return self.map_mixers(AttentionSpec, lambda spec: replace(spec, **changes) if where(spec) else spec)

    def with_ropes(self, *, where: Callable[[AttentionSpec], bool] = lambda _: True, **changes: Any) -> Parts:
        return self.map_mixers(AttentionSpec, lambda s: replace(s, rope=replace(s.rope, **changes)) if where(s) else s)

    def with_experts(self, **changes: Any) -> Parts:
        return self.map_layers(lambda spec: replace(spec, experts=spec.experts and replace(spec.experts, **changes)))

    def with_tokenizer(self, **changes: Any) -> Parts:
        return replace(self, tokenizer=replace(self.tokenizer, **changes))

    def with_tensors(self, tensors: Mapping[str, QuantizedTensor]) -> Parts:
        return replace(self, tensors={**self.tensors, **tensors})

    def without(self, pattern: str) -> Parts:
        gone = self.matching(pattern)
        return replace(self, tensors={name: t for name, t in self.tensors.items() if name not in gone})

    def matching(self, pattern: str) -> dict[str, QuantizedTensor]:
        return {name: self.tensors[name] for name in fnmatch.filter(self.tensors, pattern)}

    def map_values(self, pattern: str, change: Callable[[np.ndarray], np.ndarray]) -> Parts:
        """Replaces each matching tensor with a function of its float32 values."""
        if not (tensors := self.matching(pattern)):
            raise WorkbenchError(f"No tensor matches {pattern!r}. Names look like blk.0.attn_norm.weight.")
        return self.with_tensors({name: QuantizedTensor.of(change(t.values().copy())) for name, t in tensors.items()})

    def map_matrices(self, change: Callable[[QuantizedTensor], QuantizedTensor], pattern: str = "*") -> Parts:
        """Replaces each matching matrix, or stack of them, with a function of it, still quantized."""
        matrices = {name: t for name, t in self.matching(pattern).items() if t.shape[1:] and name not in self.spared}
        return self.with_tensors({name: change(tensor) for name, tensor in matrices.items()})

    def at(self, pattern: str, change: Callable[[Tensor], Tensor]) -> Parts:
        """Passes the activations at each matching tap through a function."""
        if not (points := fnmatch.filter(hook_points(self.config.num_layers), pattern)):
            raise WorkbenchError(f"No tap matches {pattern!r}. Names look like blk.0.attn_out.")
        hooks = (*self.hooks, *((name, change) for name in points))
        return replace(self, hooks=hooks, decoding=self.decoding and self.decoding.at(pattern, change))
