"""The one loop that takes given tokens through a decoder: prefilling chunks, and decoding single tokens."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from workbench.engine.cache import CHUNK
from workbench.engine.decoder import Decoder
from workbench.engine.taps import Taps

Chunks = Sequence[Sequence[int]]  # lists of ids that go one after another onto one fresh cache


@dataclass(frozen=True, eq=False)
class Logits:
    """[tokens, vocab_size], computed for the rows that are asked for. At Gemma's vocabulary, each takes 1 MB."""

    decoder: Decoder
    states: Tensor  # after the final norm, or at the tap where the run was ended
    decoded: Tensor  # for each token, whether it went through `decoder.decoding`

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.states), self.decoder.config.vocab_size

    def __getitem__(self, rows: slice | Tensor) -> Tensor:
        """Returns float32, on the CPU."""
        states, decoded = self.states[rows], self.decoded[rows]
        if 0 < len(states) <= CHUNK and not decoded.any():
            return self.decoder.logits(states).cpu()
        logits = torch.empty(len(states), self.shape[1])
        for phase, its_own in (self.decoder, ~decoded), (self.decoder.decoding, decoded):
            for places in filter(len, its_own.nonzero()[:, 0].split(CHUNK)):
                logits[places] = phase.logits(states[places]).cpu()
        return logits


def then_decoded(prompt: Sequence[int], rest: Sequence[int]) -> Chunks:
    return [prompt, *([id] for id in rest)]


def feeds_of(decoder: Decoder, chunks: Chunks, stepwise: bool, lone_decodes: bool) -> list[tuple[Decoder, list[int]]]:
    """Returns each chunk with the phase that runs it. Decoding is causal, so its tokens can go as one chunk."""
    feeds: list[tuple[Decoder, list[int]]] = []
    for chunk in chunks:
        phase = decoder.decoding if len(chunk) == 1 and (feeds or lone_decodes) else decoder
        if feeds and not stepwise and phase is feeds[-1][0] is decoder.decoding:
            feeds[-1][1].extend(chunk)
        else:
            feeds.append((phase, list(chunk)))
    return feeds


def run(decoder: Decoder, probes: Sequence[Chunks], taps: Taps, stepwise: bool, lone_decodes: bool) -> Logits:
    """The probes share forward passes: first all their first feeds, and so on."""
    queues = [feeds_of(decoder, chunks, stepwise, lone_decodes) for chunks in probes]
    caches = [decoder.new_cache(sum(map(len, chunks))) for chunks in probes]
    states: list[list[Tensor]] = [[] for _ in probes]
    for turn, phase in itertools.product(range(max(map(len, queues))), dict.fromkeys([decoder, decoder.decoding])):
        if due := [n for n, queue in enumerate(queues) if queue[turn:] and queue[turn][0] is phase]:
            taps.hooks = phase.taps.hooks
            for n, rows in zip(due, phase.extend([(caches[n], queues[n][turn][1]) for n in due], taps), strict=True):
                states[n].append(rows)
    decoded = [phase is not decoder for queue in queues for phase, ids in queue for _ in ids]
    return Logits(decoder, torch.cat([rows for own in states for rows in own]), torch.tensor(decoded))
