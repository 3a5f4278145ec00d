"""Causal attention, softmax(cap(scale * q @ keys.T)) @ values, with RoPE and the cache's write fused in.

A prefill rotates and caches in one kernel, and attends in a second, on the tensor cores. The scores never reach memory.
A bfloat16 cache takes bfloat16 products, and a float32 one three of TF32.

Decoding is in float32. A few heads cannot fill a GPU, so each head's cached positions are split among programs. A
second kernel merges their partial softmaxes with the new token's own score, and caches that token. Both rotate what
they load. The positions are read on the device and the grid does not depend on them, as a CUDA graph needs.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from workbench.kernels.gpu.gate import sigmoid
from workbench.kernels.gpu.launch import COMPILED, await_inputs, ceil_div, launch, power_of_two
from workbench.kernels.gpu.tiles import Tiles
from workbench.kernels.reference import BATCH, KV, CosSin, KVCache, Scoring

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
    """Takes in scores whose last axis is the keys. Gives their weights, the shrinkage, and the new peak and mass.

    The softmax keeps its `peak` score so far, and sums of exp(score - peak). When the peak rises, the sums shrink.
    """
    higher = tl.maximum(peak, tl.max(scores, -1, keep_dims=True))
    weights, shrinkage = tl.exp(scores - higher), tl.exp(peak - higher)
    return weights, shrinkage, higher, mass * shrinkage + tl.sum(weights, -1, keep_dims=True)


@triton.jit
def turned(
    head: tl.tensor, table: tl.tensor, token: tl.tensor, feature: tl.tensor, inside: tl.tensor,
    PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Loads heads, with each pair (a, b) turned to (a cos - b sin, a sin + b cos).

    Each feature fetches its partner, so that one formula serves both ways of pairing.
    """
    x = tl.load(head + feature, inside, 0.0)
    if PAIRS:
        if INTERLEAVED:
            pair, partner, leads = feature // 2, feature ^ 1, feature % 2 == 0
        else:
            pair, partner, leads = feature % PAIRS, (feature + PAIRS) % (2 * PAIRS), feature < PAIRS
        turning, angle = inside & (feature < 2 * PAIRS), table + token * 2 * PAIRS + pair
        cos, sin = tl.load(angle, turning, 1.0), tl.load(angle + PAIRS, turning, 0.0)
        x = x * cos + tl.load(head + partner, turning, 0.0) * tl.where(leads, -sin, sin)
    return x


@triton.jit(do_not_specialize=["start", "tokens", "slots"])
def rope_kernel(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, table: tl.tensor, queries: tl.tensor, keys: tl.tensor, values: tl.tensor,
    start: tl.tensor, tokens: tl.tensor, slots: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr,
    ROWS: tl.constexpr, PADDED: tl.constexpr,
) -> None:  # fmt: skip
    """A row is one head of one token. The grid's second axis chooses between the queries and the cache."""
    await_inputs()
    row, feature = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, PADDED)[None, :]
    if tl.program_id(1) == 0:
        inside = (row < tokens * HEADS) & (feature < SIZE)
        query = turned(q + row * SIZE, table, row // HEADS, feature, inside, PAIRS, INTERLEAVED)
        tl.store(queries + row * SIZE + feature, query, inside)
    elif k is not None:
        inside, token = (row < tokens * KV_HEADS) & (feature < SIZE), row // KV_HEADS
        slot = (tl.load(start).to(tl.int32) + token) % slots
        cell = (row % KV_HEADS * slots + slot).to(tl.int64) * SIZE + feature
        tl.store(keys + cell, turned(k + row * SIZE, table, token, feature, inside, PAIRS, INTERLEAVED), inside)
        tl.store(values + cell, tl.load(v + row * SIZE + feature, inside, 0.0), inside)


def rotate_and_store(
    q: Tensor, kv: KV | None, cos_sin: CosSin | None, cache: KVCache, start: Tensor, tiles: Tiles
) -> Tensor:
    """Adds any k, rotated, and v to the cache, and returns q rotated. Without `cos_sin`, nothing rotates."""
    kv_heads, slots, size = cache.keys.shape
    heads, padded, queries = q.shape[1] // size, power_of_two(size), torch.empty_like(q)
    rows = max(1, tiles.elements // padded)
    k, v = kv or (None, None)
    table, interleaved = cos_sin or (None, False)
    launch(
        rope_kernel, (ceil_div(len(q) * heads, rows), 2 if kv else 1), q, k, v, table, queries,
        cache.keys, cache.values, start, len(q), slots, HEADS=heads, KV_HEADS=kv_heads, SIZE=size,
        PAIRS=0 if table is None else table.shape[2], INTERLEAVED=interleaved, ROWS=rows, PADDED=padded,
    )  # fmt: skip
    return queries


@triton.jit(do_not_specialize=["start", "tokens", "slots", "window"])
def prefill_kernel(
    q: tl.tensor, keys: tl.tensor, values: tl.tensor, out: tl.tensor, sinks: tl.tensor,
    start: tl.tensor, tokens: tl.tensor, slots: tl.tensor, window: tl.tensor, scale: tl.tensor,
    SOFTCAP: tl.constexpr, HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, FEATURES: tl.constexpr, OPERAND: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes QUERIES of the (token, head) pairs that share one key head, so a group reads its keys once."""
    await_inputs()
    lead, kv_head = tl.program_id(0) * QUERIES, tl.program_id(1)
    pair = lead + tl.arange(0, QUERIES)[:, None]
    token = tl.minimum(pair // GROUP, tokens - 1)
    row, ring = (token * HEADS + kv_head * GROUP + pair % GROUP) * SIZE, kv_head.to(tl.int64) * slots * SIZE
    past = tl.load(start).to(tl.int32)
    first = tl.maximum(past + lead // GROUP + 1 - window, 0)
    end = past + tl.minimum((lead + QUERIES - 1) // GROUP + 1, tokens)

    peak, mass = tl.full((QUERIES, 1), NO_PEAK, tl.float32), tl.zeros((QUERIES, 1), tl.float32)
    if sinks is not None:  # a first score, with no value
        peak, mass = tl.load(sinks + kv_head * GROUP + pair % GROUP), mass + 1
    total, feature = tl.zeros((QUERIES, PADDED), tl.float32), tl.arange(0, PADDED)
    while first < end:
        position = first + tl.arange(0, KEYS)
        scores = tl.zeros((QUERIES, KEYS), tl.float32)
        for offset in range(0, SIZE, FEATURES):  # whole heads of float32 would not fit in the registers
            some = offset + tl.arange(0, FEATURES)
            query = tl.load(q + row + some[None, :], some[None, :] < SIZE, 0.0)
            key = cached(keys + ring, position, some, end, slots, SIZE)
            scores = tl.dot(query.to(OPERAND), tl.trans(key.to(OPERAND)), scores, input_precision="tf32x3")
        age = past + token - position[None, :]
        scores = tl.where((age >= 0) & (age < window), capped(scores * scale, SOFTCAP), -float("inf"))
        weights, shrinkage, peak, mass = advance(scores, peak, mass)
        value = cached(values + ring, position, feature, end, slots, SIZE)
        total = tl.dot(weights.to(OPERAND), value.to(OPERAND), total * shrinkage, input_precision="tf32x3")
        first += KEYS
    tl.store(out + row + feature[None, :], total / mass, (pair < tokens * GROUP) & (feature[None, :] < SIZE))


def prefill_attention(q: Tensor, cache: KVCache, start: Tensor, scoring: Scoring, tiles: Tiles) -> Tensor:
    kv_heads, slots, size = cache.keys.shape
    heads, out = q.shape[1] // size, torch.empty_like(q)
    group, padded = heads // kv_heads, max(16, power_of_two(size))  # tl.dot takes no less
    narrow = COMPILED and cache.keys.dtype == torch.bfloat16  # the interpreter cannot multiply bfloat16
    # Tiles are tuned for a 16-bit cache and heads of up to 256. With more, the registers have room for less.
    queries, keys = (16, 32) if COMPILED and (padded > 256 or not narrow) else (tiles.queries, tiles.keys)
    launch(
        prefill_kernel, (ceil_div(len(q) * group, queries), kv_heads), q, cache.keys, cache.values, out,
        scoring.sinks, start, len(q), slots, scoring.window or NO_WINDOW, float(scoring.scale),
        SOFTCAP=scoring.softcap or None, HEADS=heads, GROUP=group, SIZE=size, PADDED=padded,
        QUERIES=queries, KEYS=keys, FEATURES=min(padded, 256 if narrow else 64),
        OPERAND=tl.bfloat16 if narrow else tl.float32, num_warps=tiles.prefill_warps if padded > 128 else 4,
        num_stages=2, maxnreg=255,  # left to itself, the assembler spills to stay under a round number
    )  # fmt: skip
    return out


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
