"""Intervals, all at 95%, and what they allow one to say about two models that answered the same items."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

Z = 1.959964
BATCHES, T = 20, 2.093024  # Student's t for 19 degrees of freedom
MARGIN = 0.05
LARGEST_EXPONENT = 700  # a little more overflows a float
MATCHES, WORSE, BETTER, TOO_FEW = "matches", "worse", "better", "too few items to tell"


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


class PairedChange(NamedTuple):
    """Candidate minus baseline."""

    estimate: Estimate
    real: bool  # whether chance is an unlikely cause

    def verdict(self, margin: float = MARGIN, higher_is_better: bool = True) -> str:
        """Failing to find a difference is not a match: that takes an interval that rules out one of `margin`."""
        value, low, high = self.estimate
        if self.real and abs(value) >= margin / 5:  # with enough items, even rounding is a real difference
            return BETTER if (value > 0) == higher_is_better else WORSE
        return MATCHES if -margin <= low and high <= margin else TOO_FEW


def exp(nats: float) -> float:
    return math.inf if nats > LARGEST_EXPONENT else math.exp(nats)


def wilson_interval(correct: int, total: int) -> Estimate:
    """Returns a proportion with an interval that holds at 0/10 as well as at 500/1000."""
    centre = (correct + Z**2 / 2) / (total + Z**2)
    half_width = Z * math.sqrt(correct * (total - correct) / total + Z**2 / 4) / (total + Z**2)
    low, high = centre - half_width if correct else 0.0, centre + half_width if correct < total else 1.0
    return Estimate(correct / total, low, high)


def mcnemar(lost: int, gained: int) -> float:
    """The exact, two-sided chance of a split this uneven, if an item were as likely to flip either way."""
    flips = lost + gained
    return min(1.0, 2 * sum(math.comb(flips, k) for k in range(min(lost, gained) + 1)) / 2**flips)


def change_in_proportion(lost: int, gained: int, total: int) -> PairedChange:
    """Bonett and Price's interval, which adds a flip each way, so that ten items with no flip prove nothing."""
    down, up = (lost + 1) / (total + 2), (gained + 1) / (total + 2)
    half_width = Z * math.sqrt((up + down - (up - down) ** 2) / (total + 2))
    estimate = Estimate((gained - lost) / total, max(-1.0, up - down - half_width), min(1.0, up - down + half_width))
    return PairedChange(estimate, mcnemar(lost, gained) < 0.05)


def mean(values: Sequence[float] | np.ndarray) -> Estimate:
    """The interval comes from the means of 20 consecutive batches, since neighbouring tokens are not independent."""
    values = np.asarray(values, np.float64)
    if not np.isfinite(values).all():
        return Estimate(math.nan, -math.inf, math.inf)
    value, half_width = float(values.mean()), math.inf
    if len(values) >= BATCHES:
        means = [batch.mean() for batch in np.array_split(values, BATCHES)]
        half_width = T * float(np.std(means, ddof=1)) / BATCHES**0.5
    return Estimate(value, value - half_width, value + half_width)


def median(values: Sequence[float]) -> Estimate:
    """The interval lies between two of the values, whatever their distribution. Under six are too few for one."""
    ordered, count = [-math.inf, *sorted(values), math.inf], len(values)
    rank = max(rank for rank in range(count // 2 + 1) if not rank or mcnemar(rank - 1, count - rank + 1) <= 0.05)
    return Estimate(float(np.median(values)), ordered[rank], ordered[-1 - rank])


def change_in_mean(differences: Sequence[float] | np.ndarray) -> PairedChange:
    estimate = mean(differences)
    return PairedChange(estimate, estimate.low > 0 or estimate.high < 0)
