"""All that defines a model, as one value for faults to transform."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
from torch import Tensor

from workbench.engine.taps import Hook, hook_points
from workbench.errors import WorkbenchError
from workbench.files.config import Config
from workbench.kernels.quantized import QuantizedTensor
from workbench.text.tokenizer import Tokenizer


@dataclass(frozen=True, repr=False)
class Parts:
    """Each method returns a changed copy that shares the rest. Patterns are shell-style: "blk.*.ffn_up.weight"."""

    config: Config
    tensors: Mapping[str, QuantizedTensor]
    tokenizer: Tokenizer
    hooks: tuple[tuple[str, Hook], ...] = ()

    def with_config(self, **changes: Any) -> Parts:
        return replace(self, config=replace(self.config, **changes))

    def with_ropes(self, **changes: Any) -> Parts:
        """Changes the global and the local RoPE alike."""
        rope, local_rope = (dataclasses.replace(r, **changes) for r in (self.config.rope, self.config.local_rope))
        return self.with_config(rope=rope, local_rope=local_rope)

    def with_tokenizer(self, **changes: Any) -> Parts:
        return replace(self, tokenizer=replace(self.tokenizer, **changes))

    def with_tensors(self, tensors: Mapping[str, QuantizedTensor]) -> Parts:
        return replace(self, tensors={**self.tensors, **tensors})

    def without(self, pattern: str) -> Parts:
        return replace(self, tensors={name: t for name, t in self.tensors.items() if not fnmatchcase(name, pattern)})

    def matching(self, pattern: str) -> dict[str, QuantizedTensor]:
        return {name: tensor for name, tensor in self.tensors.items() if fnmatchcase(name, pattern)}

    def map_values(self, pattern: str, change: Callable[[np.ndarray], np.ndarray]) -> Parts:
        """Replaces each matching tensor with a function of its float32 values."""
        if not (tensors := self.matching(pattern)):
            raise WorkbenchError(f"No tensor matches {pattern!r}. Names look like blk.0.attn_norm.weight.")
        return self.with_tensors({name: QuantizedTensor.of(change(t.values().copy())) for name, t in tensors.items()})

    def at(self, pattern: str, change: Callable[[Tensor], Tensor]) -> Parts:
        """Passes the activations at each matching tap through a function."""
        if not (points := [name for name in hook_points(self.config.layers) if fnmatchcase(name, pattern)]):
            raise WorkbenchError(f"No tap matches {pattern!r}. Names look like blk.0.attn_out.")
        return replace(self, hooks=(*self.hooks, *((name, change) for name in points)))
