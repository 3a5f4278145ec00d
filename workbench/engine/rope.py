"""Rotary position embedding: how far each pair of features turns at each position."""

import math

import torch
from torch import Tensor

from workbench.files.config import Rope
from workbench.kernels.reference import CosSin


def frequencies(rope: Rope, divisors: Tensor | None) -> Tensor:
    """Radians per position for each pair. `divisors` is the file's rope_freqs."""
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


def cos_sin_at(positions: Tensor, rope: Rope, radians: Tensor) -> CosSin:
    angles = positions[:, None] * radians
    return CosSin(torch.stack([angles.cos(), angles.sin()], dim=1) * rope.magnitude, rope.interleaved)
