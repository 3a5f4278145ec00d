"""Attention for one token: softmax(cap(scale * q . keys)) @ values, in float32.

A few heads cannot fill a GPU, so each head's visible positions are split among programs, and a second kernel merges
their partial softmaxes. The position is read on the device and the grid does not depend on it, as a CUDA graph needs.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from workbench.kernels.gpu.launch import Tiles, launch, power_of_two
from workbench.kernels.gpu.softmax import NO_PEAK, NO_WINDOW, advance, cached, capped
from workbench.kernels.reference import KVCache, Scoring


@triton.jit(do_not_specialize=["slots", "window"])
def decode_kernel(
    q: tl.tensor, keys: tl.tensor, values: tl.tensor, sums: tl.tensor, peaks: tl.tensor, masses: tl.tensor,
    start: tl.tensor, slots: tl.tensor, window: tl.tensor, scale: tl.tensor, SOFTCAP: tl.constexpr,
    GROUP: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr, KEYS: tl.constexpr, SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    """The programs of a head take turns at its tiles of keys. Heads of one group run together, and share them in L2."""
    head, split, feature = tl.program_id(0), tl.program_id(1), tl.arange(0, PADDED)
    ring = (head // GROUP).to(tl.int64) * slots * SIZE
    query = tl.load(q + head * SIZE + feature, feature < SIZE, 0.0) * scale
    end = tl.load(start).to(tl.int32) + 1
    first = tl.maximum(end - window, 0) + split * KEYS

    peak, mass, total = tl.full((1,), NO_PEAK, tl.float32), tl.zeros((1,), tl.float32), tl.zeros((PADDED,), tl.float32)
    while first < end:
        position = first + tl.arange(0, KEYS)
        key = cached(keys + ring, position, feature, end, slots, SIZE)
        value = cached(values + ring, position, feature, end, slots, SIZE)
        scores = tl.where(position < end, capped(tl.sum(key * query[None, :], 1), SOFTCAP), -float("inf"))
        weights, shrinkage, peak, mass = advance(scores, peak, mass)
        total = total * shrinkage + tl.sum(weights[:, None] * value, 0)
        first += SPLITS * KEYS

    part = head * SPLITS + split
    tl.store(sums + part * PADDED + feature, total)
    tl.store(peaks + part + tl.arange(0, 1), peak)
    tl.store(masses + part + tl.arange(0, 1), mass)


@triton.jit
def merge_kernel(
    sums: tl.tensor, peaks: tl.tensor, masses: tl.tensor, out: tl.tensor, sinks: tl.tensor,
    SIZE: tl.constexpr, PADDED: tl.constexpr, SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    head, feature = tl.program_id(0), tl.arange(0, PADDED)
    part = head * SPLITS + tl.arange(0, SPLITS)
    peak, mass = tl.load(peaks + part), tl.load(masses + part)
    totals = tl.load(sums + part[:, None] * PADDED + feature[None, :])
    sink = -float("inf") if sinks is None else tl.load(sinks + head)
    top = tl.maximum(tl.max(peak, 0), sink)
    shrinkage = tl.exp(peak - top)
    merged = tl.sum(totals * shrinkage[:, None], 0) / (tl.sum(mass * shrinkage, 0) + tl.exp(sink - top))
    tl.store(out + head * SIZE + feature, merged, feature < SIZE)


def decode_attention(q: Tensor, cache: KVCache, start: Tensor, scoring: Scoring, tiles: Tiles) -> Tensor:
    kv_heads, slots, size = cache.keys.shape
    heads, padded, out = q.shape[1] // size, power_of_two(size), torch.empty_like(q)
    parts = q.new_empty(heads, tiles.splits, padded), q.new_empty(heads, tiles.splits), q.new_empty(heads, tiles.splits)
    shape = {"SIZE": size, "PADDED": padded, "SPLITS": tiles.splits, "num_warps": 8 if padded > 128 else 4}
    launch(
        decode_kernel, (heads, tiles.splits), q, cache.keys, cache.values, *parts,
        start, slots, scoring.window or NO_WINDOW, float(scoring.scale),
        SOFTCAP=scoring.softcap or None, GROUP=heads // kv_heads, KEYS=tiles.keys, **shape,
    )  # fmt: skip
    launch(merge_kernel, (heads,), *parts, out, scoring.sinks, **shape)
    return out
