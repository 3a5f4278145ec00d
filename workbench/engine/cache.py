"""What one sequence leaves behind: keys and values where a layer attends, and a state where it recurs."""

from __future__ import annotations

import copy
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from workbench.errors import WorkbenchError
from workbench.files.specs import Config
from workbench.kernels.reference import CACHE_MULTIPLE, Backend, KVCache

CHUNK = 256  # the most tokens in one forward pass


def check_fits(tokens: int, config: Config) -> None:
    if tokens > config.context_length:
        raise WorkbenchError(
            f"The input is too long: {tokens:,} tokens, for a context of {config.context_length:,}. Shorten it."
        )


class RecurrentState(NamedTuple):
    history: Tensor  # [taps - 1, features]: the last inputs of the convolution
    memory: Tensor  # [value heads, key_dim, value_dim]; empty where the layer is only a convolution


class Snapshot(NamedTuple):
    length: int
    copies: list[Tensor]


class Cache:
    """It grows on demand. A sliding layer stops at its window plus one chunk, and then wraps around."""

    def __init__(self, backend: Backend, config: Config, planned: int, *, exact: bool) -> None:
        self.backend, self.config, self.exact = backend, config, exact
        self.planned = planned  # how long the sequence is to be, by which LongRoPE chooses its factors
        self.length = self.capacity = self.prompt_length = 0
        self.kv: dict[int, KVCache] = {}
        self.states = {
            layer: RecurrentState(*(torch.zeros(shape, device=backend.device) for shape in spec.state_shapes))
            for layer, spec in config.recurrences.items()
        }

    def reserve(self, length: int) -> None:
        check_fits(length, self.config)
        if length > self.capacity:
            self._reallocate(min(max(length, self.capacity * 3 // 2, 64), self.config.context_length))

    def fork(self) -> Cache:
        """Returns an independent copy, for another continuation of the same prefix."""
        twin = copy.copy(self)
        twin.kv = {layer: KVCache(kv.keys.clone(), kv.values.clone()) for layer, kv in self.kv.items()}
        twin.states = {layer: RecurrentState(*(x.clone() for x in state)) for layer, state in self.states.items()}
        return twin

    def restart(self, planned: int, stem: Cache | None = None) -> None:
        """Becomes a new cache, or a copy of `stem`, in place: a captured step still finds everything where it was."""
        self.reserve(stem.capacity if stem else 0)
        self.planned, self.length = (stem.planned, stem.length) if stem else (planned, 0)
        for x in self._tensors():
            x.zero_()
        for x, given in zip(self._tensors(), stem._tensors() if stem else (), strict=False):  # it may have no keys yet
            x[:, : given.shape[1]] = given

    def _tensors(self) -> list[Tensor]:
        return [*chain(*self.states.values(), *self.kv.values())]

    def save(self) -> Snapshot:
        """Returns what `restore` needs to take back any number of later tokens."""
        return Snapshot(self.length, [x.clone() for x in self._overwritten()])

    def restore(self, snapshot: Snapshot) -> None:
        """Goes back in place, so that a captured step still finds everything where it was."""
        for x, saved in zip(self._overwritten(), snapshot.copies, strict=False):  # it may have had no keys yet
            x[:, : saved.shape[1]] = saved
        self.length = snapshot.length

    def truncate(self, length: int) -> None:
        """Takes back up to a chunk of tokens at no cost, which only attention can do."""
        assert not self.states and 0 <= self.length - length <= CHUNK
        self.length = length

    def _overwritten(self) -> list[Tensor]:
        """Returns what later tokens may write over. A global layer only ever appends."""
        sliding = [self.kv[i] for i, spec in self.config.attention.items() if spec.window and i in self.kv]
        return [*chain(*self.states.values(), *sliding)]

    def _reallocate(self, capacity: int) -> None:
        for layer, spec in self.config.attention.items():
            slots = min(capacity, (spec.window or capacity) + CHUNK)
            slots += -slots % CACHE_MULTIPLE
            old = self.kv.get(layer)
            if spec.kv_layer is not None or (old and old.keys.shape[1] == slots):
                continue
            new = self.kv[layer] = self.backend.new_cache(spec.num_kv_heads, slots, spec.cached_dim, exact=self.exact)
            if old:  # it has not wrapped yet, so each position keeps its slot
                new.keys[:, : old.keys.shape[1]], new.values[:, : old.keys.shape[1]] = old.keys, old.values
        self.capacity = capacity
