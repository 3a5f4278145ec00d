"""The tokens that prompts begin with alike, such as a benchmark's worked examples, are run once."""

from collections.abc import Sequence

from more_itertools import longest_common_prefix, map_reduce

from workbench.engine.cache import CHUNK, Cache
from workbench.engine.decoder import Decoder


class Stems:
    """It keeps the last stem, with which the next prompts often begin too."""

    def __init__(self, decoder: Decoder) -> None:
        self.decoder = decoder
        self.last: tuple[list[int], Cache] | None = None

    def is_long(self, planned: int) -> bool:
        """LongRoPE turns a long sequence in its own way."""
        limit = self.decoder.config.rope.long_after
        return limit is not None and planned > limit

    def groups(self, planned: Sequence[int]) -> list[list[int]]:
        """Returns the indices of the sequences that can share a stem, given the length that each is to have."""
        return list(map_reduce(range(len(planned)), lambda index: self.is_long(planned[index])).values())

    def of(self, prompts: Sequence[Sequence[int]], planned: int) -> Cache:
        """Returns a cache to fork. It leaves each prompt a token or more."""
        causal = self.decoder.chunk == CHUNK  # or what a token leaves would depend on those after it
        shared = list(longest_common_prefix(ids[:-1] for ids in prompts)) if causal else []
        ids, cache = self.last or ([], None)
        if not (cache and shared[: len(ids)] == ids and self.is_long(cache.planned) == self.is_long(planned)):
            ids, cache = [], self.decoder.new_cache(planned)
        self.last = None  # in case of an interrupt
        if prompts[1:] and shared[len(ids) :]:
            self.decoder.prefill([(cache, shared[len(ids) :])])
            ids = shared
        self.last = ids, cache
        return cache
