"""The tokens of one forward pass: which sequences they continue, from where, and how far RoPE turns each."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from workbench.engine.cache import Cache
from workbench.engine.taps import Taps
from workbench.engine.weights import Weights
from workbench.files.specs import LONG_ROPE, Rope
from workbench.kernels.reference import CosSin


def frequencies(rope: Rope, divisors: Tensor | None) -> Tensor:
    """Returns radians per position for each pair. `divisors` is the file's rope_freqs, or LongRoPE's factors."""
    pair = torch.arange(rope.pairs, dtype=torch.float64)
    plain = rope.base ** (-pair / rope.pairs)
    if divisors is not None:
        plain[: len(divisors)] /= divisors.cpu()[: rope.pairs]
    if (context := rope.yarn_context) is None:
        return (plain / rope.factor).float()

    def pair_that_turns(times: float) -> float:
        return rope.pairs * math.log(context / (2 * math.pi * times)) / math.log(rope.base)

    # YaRN spares the pairs below `low`, stretches those above `high`, and blends between.
    low, high = pair_that_turns(rope.beta_fast), pair_that_turns(rope.beta_slow)
    if rope.truncate:
        low, high = math.floor(low), math.ceil(high)
    low, high = max(0, low), min(2 * rope.pairs - 1, high)
    return torch.lerp(plain, plain / rope.factor, ((pair - low) / max(1e-3, high - low)).clamp(0, 1)).float()


class RotaryEmbedding:
    """How far each pair of features turns at each position. There is one for all the layers that rotate alike."""

    def __init__(self, spec: Rope, weights: Weights) -> None:
        names = ("rope_freqs.weight",) * 2 if spec.long_after is None else LONG_ROPE
        divisors = [weights.optional(name) if spec.divided else None for name in names]
        self.spec = spec
        self.short, self.long = (frequencies(spec, each).to(weights.ops.device) for each in divisors)

    def cos_sin(self, positions: Tensor, runs: Sequence[tuple[int, Cache]]) -> CosSin:
        """`runs` has, for each sequence in turn, how many of the positions are its own, and its cache."""
        radians = self.short
        if (limit := self.spec.long_after) is not None:
            radians = torch.cat([(self.long if c.planned > limit else self.short).expand(n, -1) for n, c in runs])
        if self.spec.angles is None:
            angles = positions[:, None] * radians
        else:
            prompts = torch.cat([positions.new_full((n, 1), cache.prompt_length) for n, cache in runs])
            angles = self.spec.angles(positions[:, None], radians, prompts)
        return CosSin(torch.stack([angles.cos(), angles.sin()], dim=1) * self.spec.magnitude, self.spec.interleaved)

    def temperature(self, positions: Tensor) -> Tensor | None:
        """Returns the [tokens, 1] factors that sharpen attention as the context grows, if the model has them."""
        if not self.spec.temperature_scale:
            return None
        return 1 + self.spec.temperature_scale * (positions[:, None] // self.spec.temperature_length).log1p()


class Run(NamedTuple):
    """The rows that continue one sequence."""

    cache: Cache
    rows: slice
    start: Tensor  # the position of the first row, as a tensor so that a captured pass can be replayed

    @property
    def tokens(self) -> int:
        return self.rows.stop - self.rows.start

    @property
    def positions(self) -> Tensor:
        return self.start if self.tokens == 1 else self.start + torch.arange(self.tokens, device=self.start.device)


class Step:
    """What every layer needs beside its input."""

    def __init__(self, runs: Sequence[Run], ropes: Iterable[RotaryEmbedding], tap: Taps) -> None:
        self.runs, self.tap = runs, tap
        self.positions = positions = torch.cat([run.positions for run in runs])
        caches = [(run.tokens, run.cache) for run in runs]
        self.cos_sin = {rope: rope.cos_sin(positions, caches) for rope in ropes}
        self.temperatures = {rope: rope.temperature(positions) for rope in self.cos_sin}

    def last_rows(self) -> tuple["Step", list[int]]:
        """Returns the step of each sequence's last token alone, and the rows of those."""
        runs = [Run(run.cache, slice(i, i + 1), run.start + run.tokens - 1) for i, run in enumerate(self.runs)]
        return Step(runs, self.cos_sin, self.tap), [run.rows.stop - 1 for run in self.runs]
