"""Attention for one token of each of several sequences: softmax(cap(scale * q . keys)) @ values, in float32.

A few heads cannot fill a GPU, so each head's cached positions are split among programs. A second kernel merges their
partial softmaxes with the new token's own score, and caches that token. Both rotate what they load. The positions are
read on the device and the grid does not depend on them, as a CUDA graph needs.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from workbench.kernels.gpu.launch import launch, power_of_two
from workbench.kernels.gpu.overlap import await_inputs
from workbench.kernels.gpu.rope import turned
from workbench.kernels.gpu.softmax import NO_PEAK, NO_WINDOW, advance, cached, capped
from workbench.kernels.gpu.tiles import Tiles
from workbench.kernels.reference import BATCH, KV, CosSin, KVCache, Scoring


@triton.jit
def own_ring(caches: tl.tuple, sequence: tl.tensor, kv_head: tl.tensor, SIZE: tl.constexpr) -> tl.tuple:
    """The keys, values and slot count of one head of one sequence."""
    keys, values, slots = caches[0]
    for i in tl.static_range(1, len(caches)):
        if sequence == i:
            keys, values, slots = caches[i]
    ring = kv_head.to(tl.int64) * slots * SIZE
    return keys + ring, values + ring, slots


@triton.jit
def visible(positions: tl.tensor, sequence: tl.tensor, window: tl.tensor, CACHED: tl.constexpr) -> tl.tuple:
    """The range of positions to read from the cache. The token's own is there only if another layer has CACHED it."""
    position = tl.load(positions + sequence).to(tl.int32)
    return tl.maximum(position + 1 - window, 0), position + CACHED


@triton.jit(do_not_specialize=["positions", "window"])
def decode_kernel(
    q: tl.tensor, table: tl.tensor, caches: tl.tuple, sums: tl.tensor, peaks: tl.tensor, masses: tl.tensor,
    positions: tl.tensor, window: tl.tensor, scale: tl.tensor, CACHED: tl.constexpr, SOFTCAP: tl.constexpr,
    GROUP: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr,
    KEYS: tl.constexpr, SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    """The programs of a head take turns at its tiles of keys. Heads of one group run together, and share them in L2."""
    head, sequence, split, feature = tl.program_id(0), tl.program_id(1), tl.program_id(2), tl.arange(0, PADDED)
    keys, values, slots = own_ring(caches, sequence, head // GROUP, SIZE)
    head += sequence * tl.num_programs(0)
    await_inputs()
    query = turned(q + head * SIZE, table, sequence, feature, feature < SIZE, PAIRS, INTERLEAVED) * scale
    first, end = visible(positions, sequence, window, CACHED)
    first += split * KEYS

    peak, mass, total = tl.full((1,), NO_PEAK, tl.float32), tl.zeros((1,), tl.float32), tl.zeros((PADDED,), tl.float32)
    while first < end:
        position = first + tl.arange(0, KEYS)
        key = cached(keys, position, feature, end, slots, SIZE)
        value = cached(values, position, feature, end, slots, SIZE)
        scores = tl.where(position < end, capped(tl.sum(key * query[None, :], 1), SOFTCAP), -float("inf"))
        weights, shrinkage, peak, mass = advance(scores, peak, mass)
        total = total * shrinkage + tl.sum(weights[:, None] * value, 0)
        first += SPLITS * KEYS

    part = head * SPLITS + split
    tl.store(sums + part * PADDED + feature, total)
    tl.store(peaks + part + tl.arange(0, 1), peak)
    tl.store(masses + part + tl.arange(0, 1), mass)


@triton.jit(do_not_specialize=["positions"])
def merge_kernel(
    q: tl.tensor, table: tl.tensor, caches: tl.tuple, sums: tl.tensor, peaks: tl.tensor, masses: tl.tensor,
    positions: tl.tensor, k: tl.tensor, v: tl.tensor, sinks: tl.tensor, out: tl.tensor, scale: tl.tensor,
    SOFTCAP: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr, PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr, SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    head, sequence, feature = tl.program_id(0), tl.program_id(1), tl.arange(0, PADDED)
    keys, values, slots = own_ring(caches, sequence, head // GROUP, SIZE)
    await_inputs()
    sink = -float("inf") if sinks is None else tl.load(sinks + head)
    head += sequence * tl.num_programs(0)
    part, inside = head * SPLITS + tl.arange(0, SPLITS), feature < SIZE
    peak, mass = tl.load(peaks + part), tl.load(masses + part)
    totals = tl.load(sums + part[:, None] * PADDED + feature[None, :])

    score, value = -float("inf"), 0.0
    if k is not None:  # rounded as the cache rounds them, so that a prefill of the same tokens would see the same
        query = turned(q + head * SIZE, table, sequence, feature, inside, PAIRS, INTERLEAVED) * scale
        key = turned(k + head // GROUP * SIZE, table, sequence, feature, inside, PAIRS, INTERLEAVED)
        key = key.to(keys.dtype.element_ty)
        value = tl.load(v + head // GROUP * SIZE + feature, inside, 0.0).to(values.dtype.element_ty)
        cell = tl.load(positions + sequence).to(tl.int32) % slots * SIZE + feature
        if head % GROUP == 0:
            tl.store(keys + cell, key, inside)
            tl.store(values + cell, value, inside)
        score, value = capped(tl.sum(query * key.to(tl.float32), 0), SOFTCAP), value.to(tl.float32)

    top = tl.maximum(tl.maximum(tl.max(peak, 0), sink), score)
    shrinkage, own = tl.exp(peak - top), tl.exp(score - top)
    merged = tl.sum(totals * shrinkage[:, None], 0) + own * value
    tl.store(out + head * SIZE + feature, merged / (tl.sum(mass * shrinkage, 0) + own + tl.exp(sink - top)), inside)


def decode_attention(
    q: Tensor, kv: KV | None, cos_sin: CosSin | None, caches: Sequence[KVCache], positions: Tensor,
    scoring: Scoring, tiles: Tiles,
) -> Tensor:  # fmt: skip
    """Takes up to BATCH sequences. More than one are padded to that many, so that the kernels compile only twice."""
    kv_heads, _, size = caches[0].keys.shape
    heads, padded, out = q.shape[1] // size, power_of_two(size), torch.empty_like(q)
    rings = tuple((cache.keys, cache.values, cache.keys.shape[1]) for cache in caches)
    splits = tiles.splits
    if len(q) > 1:
        rings, splits = (rings * BATCH)[:BATCH], max(1, splits // 4)
    parts = q.new_empty(len(q), heads, splits, padded), *(q.new_empty(len(q), heads, splits) for _ in range(2))
    (k, v), (table, interleaved) = kv or (None, None), cos_sin or (None, False)
    shared = {
        "SOFTCAP": scoring.softcap or None, "GROUP": heads // kv_heads, "SIZE": size, "PADDED": padded,
        "PAIRS": 0 if table is None else table.shape[2], "INTERLEAVED": interleaved, "SPLITS": splits,
        "num_warps": tiles.decode_warps if padded > 128 else 4,
    }  # fmt: skip
    inputs, scale = (table, rings, *parts, positions), float(scoring.scale)
    launch(
        decode_kernel, (heads, len(q), splits), q, *inputs, scoring.window or NO_WINDOW, scale,
        CACHED=int(kv is None), KEYS=tiles.decode_keys, **shared,
    )  # fmt: skip
    launch(merge_kernel, (heads, len(q)), q, *inputs, k, v, scoring.sinks, out, scale, **shared)
    return out
