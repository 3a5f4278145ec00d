"""What the two attention kernels share: reading the cache, the soft cap, and a softmax taken a tile at a time.

The softmax keeps its `peak` score so far, and sums of exp(score - peak). When the peak rises, the sums shrink to match.
"""

import triton
import triton.language as tl

from workbench.kernels.gpu.gate import sigmoid

NO_PEAK = tl.constexpr(-3e38)  # finite, because a tile may be wholly masked, and -inf - -inf is NaN
NO_WINDOW = 1 << 30


@triton.jit
def cached(
    head: tl.tensor, position: tl.tensor, feature: tl.tensor, end: tl.tensor, slots: tl.tensor, SIZE: tl.constexpr
) -> tl.tensor:
    """float32 [positions, features] from one head's ring buffer. From `end` on it gives 0, not what a slot holds."""
    inside = (position < end)[:, None] & (feature < SIZE)[None, :]
    return tl.load(head + (position % slots)[:, None] * SIZE + feature[None, :], inside, 0.0).to(tl.float32)


@triton.jit
def capped(scores: tl.tensor, SOFTCAP: tl.constexpr) -> tl.tensor:
    """cap * tanh(scores / cap), where tanh(x) = 2 sigmoid(2x) - 1."""
    if SOFTCAP is not None:
        scores = SOFTCAP * (2 * sigmoid(scores * (2 / SOFTCAP)) - 1)
    return scores


@triton.jit
def advance(scores: tl.tensor, peak: tl.tensor, mass: tl.tensor) -> tl.tuple:
    """Takes in scores whose last axis is the keys. Gives their weights, the shrinkage, and the new peak and mass."""
    higher = tl.maximum(peak, tl.max(scores, -1, keep_dims=True))
    weights, shrinkage = tl.exp(scores - higher), tl.exp(peak - higher)
    return weights, shrinkage, higher, mass * shrinkage + tl.sum(weights, -1, keep_dims=True)
