"""When an error is more than rounding."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from workbench.result import Skipped
from workbench.runners.rounding import PRECISIONS

MARGIN = 3.0  # an error is a fault once it is so many times what rounding or luck would give
OUTLIER = 2.5 * MARGIN  # for one token alone, since rounding's errors have a long tail
RUN = 8  # neighbouring tokens, whose errors are averaged before they are held against MARGIN
REROUTED = 0.25  # the share of tokens that coarse rounding may send to other experts
LEFT = 0.5  # the most of an error that its explanation may leave, however high the noise is
TOP_K = 8  # the likeliest tokens, whose logits decide what is printed
SAME_ARITHMETIC = 1e-6  # the tolerance where one back end runs both models on the same weights
# Two correct programs differ so much in float32, by their sines and exponentials, as a share of a value's size. At a
# late position they differ by more, since an angle's error grows with it.
LEAST_NOISE, LEAST_NOISE_BY_POSITION = 1e-5, 1e-7
SINK_NOISE = 2.0  # at position 0, whose huge activations cancel, transformers in bfloat16 is so far past the simulation
FEWEST_TOKENS = 3  # that must be left once those with a routing tie are set aside


def pooled(noise: np.ndarray, typical: float | np.ndarray) -> np.ndarray:
    """One draw of a position's noise may be small by chance, so it is averaged with what is typical of all."""
    return np.hypot(noise, typical) / math.sqrt(2)


@dataclass(frozen=True, eq=False)
class Tolerance:
    """How far rounding may move a value. It comes from the reference, and never from the engine under test."""

    noise: np.ndarray  # the error to expect at each token; infinite where rounding may change the token's experts

    @classmethod
    def estimated(cls, error: float, steps: int, tokens: int = 1) -> Self:
        """Where nothing can be simulated. The errors of so many steps add up like a random walk."""
        return cls(np.full(tokens, error * math.sqrt(steps)))

    @classmethod
    def of_activations(cls, drawn: ArrayLike) -> Self:
        """From one simulation's relative errors. No token's counts as less than the typical one."""
        noise = np.asarray(drawn)
        if len(settled := noise[np.isfinite(noise)]) < min(FEWEST_TOKENS, len(noise)):
            return cls(np.full_like(noise, math.inf))
        least = max(LEAST_NOISE, 2 * LEAST_NOISE_BY_POSITION * len(noise))  # an angle moves both Q and K
        return cls(noise.clip(min=max(least, float(np.quantile(settled, 0.5, method="lower")))))

    @classmethod
    def of_logits(cls, drawn: np.ndarray, typical: float, spread: np.ndarray, in_floats: bool) -> Self:
        """From one simulation's errors, in logits, and the spread of each token's logits."""
        noise = pooled(drawn, typical)
        noise[0] *= SINK_NOISE if in_floats else 1
        return cls(np.hypot(noise, spread * (LEAST_NOISE + LEAST_NOISE_BY_POSITION * np.arange(len(spread)))))

    @property
    def by_token(self) -> np.ndarray:
        return MARGIN * self.noise

    @property
    def overall(self) -> float:
        """For the root mean square of all tokens' errors."""
        return max(SAME_ARITHMETIC, MARGIN * float(np.sqrt(np.square(self.noise).mean())))


def excess(ratios: np.ndarray, tolerated: float = 0.0) -> float:
    """How many times their tolerance these errors are, given in units of the noise. NaN could not be compared.

    With a `tolerated` share, so many of a run's worst tokens are set aside, and always one.
    """
    if not len(ratios := ratios[~np.isnan(ratios)]):
        return 0.0
    if tolerated and np.isfinite(ratios).all():
        runs = np.array_split(ratios, max(1, len(ratios) // (4 * RUN)))
        return float(max(np.sort(run)[: -max(1, int(tolerated * len(run)))].max(initial=0) for run in runs) / MARGIN)
    run = min(RUN, len(ratios))
    return float(max(ratios.max() / OUTLIER, np.sqrt(np.convolve(ratios**2, [1 / run] * run).max()) / MARGIN))


def exceeds(ratios: np.ndarray, tolerated: float = 0.0) -> bool:
    """Whether errors, in units of the noise, are more than rounding."""
    return excess(ratios, tolerated) > 1


def unproven_precision(values: str, precision: str) -> Skipped:
    """A fault must not pass for coarse arithmetic, so that is allowed for only where it is stated or shows itself."""
    reason = (
        f"{values} agree only if the arithmetic is {precision} or coarser; in anything finer, this much error is a "
        f"fault. State the precision, as `precision` or --precision: {', '.join(PRECISIONS)}."
    )
    return Skipped(f"whether the error is rounding in {precision} (state the precision)", reason, essential=True)
