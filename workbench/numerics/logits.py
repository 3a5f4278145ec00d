"""How far apart two models' predictions are."""

import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from typing import Self

import numpy as np
from torch import Tensor

from workbench.display.document import Row
from workbench.numerics.statistics import Estimate, mean, wilson_interval


def kl_divergence(p: Tensor, q: Tensor, least: float = -math.inf) -> Tensor:
    """KL(p ‖ q) of each row of log-probabilities, in nats, over the tokens to which p gives more than `least`."""
    return (p - q).mul_(p.exp()).masked_fill_(p <= least, 0).sum(-1)


def by_position(a: Tensor, b: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """The KL of two sets of logits, and whether they have the same top token."""
    rows = ((x.double().log_softmax(-1), y.double().log_softmax(-1)) for x, y in zip(a, b, strict=True))
    return np.maximum([float(kl_divergence(p, q)) for p, q in rows], 0), (a.argmax(-1) == b.argmax(-1)).numpy()


def row(measure: str, values: np.ndarray, estimate: Estimate, rounding: np.ndarray | None) -> Row:
    interval = f"{max(estimate.low, 0):.3g} to {estimate.high:.3g}" if math.isfinite(estimate.high) else ""
    alone = None if rounding is None else float(rounding.mean())
    return {"measure": measure, "value": float(values.mean()), "95% interval": interval, "rounding alone": alone}


@dataclass(frozen=True, eq=False)
class LogitDifference:
    """Each is by position."""

    kl: np.ndarray
    agrees: np.ndarray
    kl_of_rounding: np.ndarray | None = None  # what rounding alone gives
    agrees_of_rounding: np.ndarray | None = None

    @classmethod
    def of(cls, a: Tensor, b: Tensor, rounded: Tensor | None) -> Self:
        """`rounded` is A with the effect of rounding alone, where that can be simulated."""
        return cls(*by_position(a, b)) if rounded is None else cls(*by_position(a, b), *by_position(a, rounded))

    @classmethod
    def joined(cls, slices: Sequence[Self]) -> Self:
        return cls(*(np.hstack(parts) for parts in zip(*map(astuple, slices), strict=True) if parts[0] is not None))

    @property
    def top_agreement(self) -> float:
        return float(self.agrees.mean())

    def rows(self) -> list[Row]:
        share = wilson_interval(int(self.agrees.sum()), len(self.agrees))
        return [
            row("mean KL(A ‖ B), nats", self.kl, mean(self.kl), self.kl_of_rounding),
            row("same top token", self.agrees, share, self.agrees_of_rounding),
        ]
