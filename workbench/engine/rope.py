"""Rotary position embedding: how far each pair of features turns at each position."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from workbench.engine.weights import Weights
from workbench.files.rope import LONG_FACTORS, SHORT_FACTORS
from workbench.files.specs import Rope
from workbench.kernels.reference import CosSin


def frequencies(rope: Rope, divisors: Tensor | None) -> Tensor:
    """Returns radians per position for each pair. `divisors` is the file's rope_freqs, or LongRoPE's factors."""
    pair = torch.arange(rope.pairs, dtype=torch.float64)
    plain = rope.base ** (-pair / rope.pairs) / (1 if divisors is None else divisors.cpu())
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
    """One for all the layers that rotate alike."""

    def __init__(self, spec: Rope, weights: Weights) -> None:
        names = ("rope_freqs.weight",) * 2 if spec.long_after is None else (SHORT_FACTORS, LONG_FACTORS)
        divisors = [weights.optional(name) if spec.divided else None for name in names]
        self.spec = spec
        self.short, self.long = (frequencies(spec, each).to(weights.ops.device) for each in divisors)

    def cos_sin(self, positions: Tensor, runs: Sequence[tuple[int, int]]) -> CosSin:
        """`runs` has, for each sequence in turn, how many of the positions are its own and how long it is to be."""
        radians = self.short
        if (limit := self.spec.long_after) is not None:
            radians = torch.cat([(self.long if length > limit else self.short).expand(n, -1) for n, length in runs])
        angles = positions[:, None] * radians
        return CosSin(torch.stack([angles.cos(), angles.sin()], dim=1) * self.spec.magnitude, self.spec.interleaved)

    def temperature(self, positions: Tensor) -> Tensor | None:
        """Returns the [tokens, 1] factors that sharpen attention as the context grows, if the model has them."""
        if not self.spec.temperature_scale:
            return None
        return 1 + self.spec.temperature_scale * (positions[:, None] // self.spec.temperature_length).log1p()
