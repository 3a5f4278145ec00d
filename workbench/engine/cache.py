"""The keys and values of one sequence."""

from __future__ import annotations

import copy

from workbench.errors import WorkbenchError
from workbench.files.config import Config
from workbench.kernels.reference import CACHE_MULTIPLE, Backend, KVCache

CHUNK = 256  # the most tokens in one forward pass


def check_fits(tokens: int, config: Config) -> None:
    if tokens > config.context_length:
        raise WorkbenchError(
            f"The input is too long: {tokens:,} tokens, for a context of {config.context_length:,}. Shorten it."
        )


class Cache:
    """It grows on demand. A sliding layer stops at its window plus one chunk, and then wraps around."""

    def __init__(self, backend: Backend, config: Config, *, exact: bool) -> None:
        self.backend, self.config, self.exact = backend, config, exact
        self.length = 0  # lowering this by up to a chunk takes the last tokens back
        self.capacity = 0
        self.layers: list[KVCache] = []

    def reserve(self, length: int) -> None:
        check_fits(length, self.config)
        if length > self.capacity:
            self._reallocate(min(max(length, self.capacity * 3 // 2, 64), self.config.context_length))

    def fork(self) -> Cache:
        """An independent copy, for another continuation of the same prefix."""
        twin = copy.copy(self)
        twin.layers = [KVCache(layer.keys.clone(), layer.values.clone()) for layer in self.layers]
        return twin

    def _reallocate(self, capacity: int) -> None:
        for index in range(self.config.layers):
            slots = min(capacity, (self.config.window(index) or capacity) + CHUNK)
            slots += -slots % CACHE_MULTIPLE
            if index < len(self.layers) and self.layers[index].keys.shape[1] == slots:
                continue
            grown = self.backend.new_cache(self.config.kv_heads, slots, self.config.head_size, exact=self.exact)
            for old in self.layers[index : index + 1]:  # it has not wrapped yet, so each position keeps its slot
                grown.keys[:, : old.keys.shape[1]], grown.values[:, : old.keys.shape[1]] = old.keys, old.values
            self.layers[index : index + 1] = [grown]
        self.capacity = capacity
