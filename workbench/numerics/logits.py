"""How far apart two sides' predictions are."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from torch import Tensor

from workbench.display.document import Row


def divergence(a: Tensor, b: Tensor) -> np.ndarray:
    """KL(a || b) at each position, in nats."""
    rows = ((x.double().log_softmax(-1), y.double().log_softmax(-1)) for x, y in zip(a, b, strict=True))
    return np.array([float((p.exp() * (p - q)).sum().clamp(min=0)) for p, q in rows])


def agreement(a: Tensor, b: Tensor) -> float:
    return float((a.argmax(-1) == b.argmax(-1)).float().mean())


def interval(mean: float, variance: float, count: int, most: float = math.inf) -> str:
    half = 1.96 * math.sqrt(variance / count)
    return f"{max(0, mean - half):.3g} to {min(most, mean + half):.3g}" if math.isfinite(half) else ""


@dataclass(frozen=True, eq=False)
class LogitDifference:
    kl: np.ndarray  # by position
    top_agreement: float
    kl_floor: np.ndarray | None  # what rounding alone gives
    top_agreement_floor: float | None

    @classmethod
    def of(cls, a: Tensor, b: Tensor, rounded: Tensor | None) -> Self:
        """`rounded` is A with the effect of rounding alone, where that can be simulated."""
        if rounded is None:
            return cls(divergence(a, b), agreement(a, b), None, None)
        return cls(divergence(a, b), agreement(a, b), divergence(a, rounded), agreement(a, rounded))

    @classmethod
    def joined(cls, slices: Sequence[Self]) -> Self:
        kl, counts = np.concatenate([each.kl for each in slices]), [len(each.kl) for each in slices]
        top = float(np.average([each.top_agreement for each in slices], weights=counts))
        if slices[0].kl_floor is None:
            return cls(kl, top, None, None)
        top_floor = float(np.average([each.top_agreement_floor or 0 for each in slices], weights=counts))
        return cls(kl, top, np.hstack([each.kl_floor for each in slices if each.kl_floor is not None]), top_floor)

    def rows(self) -> list[Row]:
        count, share = len(self.kl), self.top_agreement
        return [
            {
                "measure": "mean KL(A ‖ B), nats",
                "value": float(self.kl.mean()),
                "95% interval": interval(self.kl.mean(), self.kl.var(), count),
                "rounding alone": None if self.kl_floor is None else float(self.kl_floor.mean()),
            },
            {
                "measure": "same top token",
                "value": share,
                "95% interval": interval(share, max(share * (1 - share), 2 / count), count, most=1),
                "rounding alone": self.top_agreement_floor,
            },
        ]
