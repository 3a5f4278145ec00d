"""How far rounding may move a value."""

import math

import numpy as np

MARGIN = 3.0  # an error is a fault once it is so many times what rounding or luck would give
LEFT = 0.5  # the most of an error that its explanation may leave, however high the noise is
TOP_K = 8  # the likeliest tokens, whose logits decide what is printed


def pooled(noise: np.ndarray, typical: float | np.ndarray) -> np.ndarray:
    """One draw of a position's noise may be small by chance, so it is averaged with what is typical of all."""
    return np.hypot(noise, typical) / math.sqrt(2)
