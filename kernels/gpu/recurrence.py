"""The two operations of a gated delta-net layer that carry state from token to token. reference.py has the formulas.

Each program owns a share of the state outright, so it is changed in place, as a CUDA graph needs.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from workbench.kernels.gpu.gate import sigmoid
from workbench.kernels.gpu.launch import await_inputs, ceil_div, launch, power_of_two
from workbench.kernels.gpu.tiles import Tiles
from workbench.kernels.reference import Decay


@triton.jit
def earlier(
    x: tl.tensor, history: tl.tensor, row: tl.tensor, feature: tl.tensor, inside: tl.tensor,
    TAPS: tl.constexpr, FEATURES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Loads rows of x. Those before its first come from the end of the history."""
    new = tl.load(x + row * FEATURES + feature, inside & (row >= 0), 0.0)
    return new + tl.load(history + (row + TAPS - 1) * FEATURES + feature, inside & (row < 0), 0.0)


@triton.jit(do_not_specialize=["tokens"])
def conv_kernel(
    x: tl.tensor, weight: tl.tensor, history: tl.tensor, out: tl.tensor, tokens: tl.tensor,
    TAPS: tl.constexpr, FEATURES: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes COLUMNS features through all the tokens, ROWS at a time."""
    await_inputs()
    feature = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    present, first = feature < FEATURES, tokens * 0
    while first < tokens:
        row, total = first + tl.arange(0, ROWS)[:, None], tl.zeros((ROWS, COLUMNS), tl.float32)
        inside = present & (row < tokens)
        for tap in tl.static_range(TAPS):
            inputs = earlier(x, history, row + tap + 1 - TAPS, feature, inside, TAPS, FEATURES)
            total += inputs * tl.load(weight + tap * FEATURES + feature, present, 0.0)
        tl.store(out + row * FEATURES + feature, total * sigmoid(total), inside)
        first += ROWS

    slot = tl.arange(0, ROWS)[:, None]
    inside = present & (slot < TAPS - 1)
    latest = earlier(x, history, tokens + slot + 1 - TAPS, feature, inside, TAPS, FEATURES)
    tl.debug_barrier()  # other threads may still be reading the old history
    tl.store(history + slot * FEATURES + feature, latest, inside)


def causal_conv(x: Tensor, weight: Tensor, history: Tensor, tiles: Tiles) -> Tensor:
    (taps, features), out = weight.shape, torch.empty_like(x)
    rows = max(16, power_of_two(taps))
    columns = max(1, tiles.elements // rows)
    launch(
        conv_kernel, (ceil_div(features, columns),), x, weight, history, out, len(x),
        TAPS=taps, FEATURES=features, ROWS=rows, COLUMNS=columns,
    )  # fmt: skip
    return out


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))  # log(1 + small) would round it away, where a large rate makes it matter
    return tl.where(x > 0, x, 0.0) + tl.where(small < 1e-3, small - small * small / 2, tl.log(1 + small))


@triton.jit(do_not_specialize=["tokens"])
def delta_kernel(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, alpha: tl.tensor, beta: tl.tensor, rates: tl.tensor, biases: tl.tensor,
    states: tl.tensor, out: tl.tensor, tokens: tl.tensor, HEADS: tl.constexpr, KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, PADDED: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """A column of the state never meets another, so a program keeps COLUMNS of one head in its registers."""
    await_inputs()
    head, row = tl.program_id(0), tl.arange(0, PADDED)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    cells, inside = states + (head * KEY_DIM + row) * VALUE_DIM + column, (row < KEY_DIM) & (column < VALUE_DIM)
    state, rate, bias = tl.load(cells, inside, 0.0), tl.load(rates + head), tl.load(biases + head)
    token = tokens * 0
    while token < tokens:
        gate, key_at = token * HEADS + head, (token * KEY_HEADS + head % KEY_HEADS) * KEY_DIM + row
        query, key = tl.load(q + key_at, row < KEY_DIM, 0.0), tl.load(k + key_at, row < KEY_DIM, 0.0)
        value = tl.load(v + gate * VALUE_DIM + column, column < VALUE_DIM, 0.0)
        state *= tl.exp(rate * softplus(tl.load(alpha + gate) + bias))
        state += key * (sigmoid(tl.load(beta + gate)) * (value - tl.sum(key * state, 0, keep_dims=True)))
        read = tl.sum(query * state, 0, keep_dims=True) * KEY_DIM**-0.5
        tl.store(out + gate * VALUE_DIM + column, read, column < VALUE_DIM)
        token += 1
    tl.store(cells, state, inside)


def delta_rule(
    q: Tensor, k: Tensor, v: Tensor, alpha: Tensor, beta: Tensor, decay: Decay, state: Tensor, tiles: Tiles
) -> Tensor:
    (heads, key_dim, value_dim), out = state.shape, torch.empty_like(v)
    padded = power_of_two(key_dim)
    columns = min(power_of_two(value_dim), max(1, tiles.elements // padded))
    launch(
        delta_kernel, (heads, ceil_div(value_dim, columns)), q, k, v, alpha, beta, *decay, state, out, len(v),
        HEADS=heads, KEY_HEADS=q.shape[1] // key_dim, KEY_DIM=key_dim, VALUE_DIM=value_dim,
        PADDED=padded, COLUMNS=columns, num_warps=1,  # one warp sums a column with no barrier
    )  # fmt: skip
    return out
