"""The gated activation: act(gate) * up.

silu(x) = x * sigmoid(x), and the tanh form of GELU is x * sigmoid(2 * sqrt(2 / pi) * (x + 0.044715 x^3)).
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from workbench.kernels.gpu.launch import await_inputs, ceil_div, launch
from workbench.kernels.gpu.tiles import Tiles
from workbench.kernels.reference import SWIGLU_ALPHA, SWIGLU_LIMIT, Activation

ALPHA, LIMIT = tl.constexpr(SWIGLU_ALPHA), tl.constexpr(SWIGLU_LIMIT)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))  # never overflows
    return tl.where(x < 0, small, 1.0) / (1 + small)


@triton.jit
def gated(x: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "clamped_swiglu":  # with `where`, since a minimum would drop NaN
        x = tl.where(x > LIMIT, LIMIT, x)
        up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up)) + 1
        logit = ALPHA * x
    elif ACTIVATION == "gelu":
        logit = 1.5957691216057308 * (x + 0.044715 * x * x * x)
    else:
        logit = x
    return x * sigmoid(logit) * up


@triton.jit
def gate_kernel(
    gates: tl.tensor, ups: tl.tensor, out: tl.tensor, count: tl.tensor, ACTIVATION: tl.constexpr, ELEMENTS: tl.constexpr
) -> None:
    await_inputs()
    index = tl.program_id(0).to(tl.int64) * ELEMENTS + tl.arange(0, ELEMENTS)
    inside = index < count
    x, up = tl.load(gates + index, inside, 0.0), tl.load(ups + index, inside, 0.0)
    tl.store(out + index, gated(x, up, ACTIVATION), inside)


def gate(gates: Tensor, ups: Tensor, activation: Activation, tiles: Tiles) -> Tensor:
    out = torch.empty_like(gates)
    grid = (ceil_div(out.numel(), tiles.elements),)
    launch(gate_kernel, grid, gates, ups, out, out.numel(), ACTIVATION=activation, ELEMENTS=tiles.elements)
    return out
