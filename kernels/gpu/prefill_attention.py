"""Causal attention for many tokens: softmax(cap(scale * q @ keys.T)) @ values, on the tensor cores.

The scores never reach memory. A bfloat16 cache takes bfloat16 products, and a float32 one three of TF32.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from workbench.kernels.gpu.launch import ceil_div, launch, power_of_two
from workbench.kernels.gpu.overlap import COMPILED, await_inputs
from workbench.kernels.gpu.softmax import NO_PEAK, NO_WINDOW, advance, cached, capped
from workbench.kernels.gpu.tiles import Tiles
from workbench.kernels.reference import KVCache, Scoring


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
