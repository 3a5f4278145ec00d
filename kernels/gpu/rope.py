"""RoPE fused with the cache write. A pair (a, b) turns to (a cos - b sin, a sin + b cos)."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from workbench.kernels.gpu.launch import ceil_div, launch, power_of_two
from workbench.kernels.gpu.overlap import await_inputs
from workbench.kernels.gpu.tiles import Tiles
from workbench.kernels.reference import KV, CosSin, KVCache


@triton.jit
def turned(
    head: tl.tensor, table: tl.tensor, token: tl.tensor, feature: tl.tensor, inside: tl.tensor,
    PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Loads heads, rotated. Each feature fetches its partner, so that one formula serves both ways of pairing."""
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
