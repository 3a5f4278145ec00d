"""The gated activation: act(gate) * up.

silu(x) = x * sigmoid(x), and the tanh form of GELU is x * sigmoid(2 * sqrt(2 / pi) * (x + 0.044715 x^3)).
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from workbench.kernels.gpu.launch import Tiles, ceil_div, launch
from workbench.kernels.reference import Activation


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))  # never overflows
    return tl.where(x < 0, small, 1.0) / (1 + small)


@triton.jit
def activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    return x * sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x) if ACTIVATION == "gelu" else x)


@triton.jit
def gate_kernel(
    gates: tl.tensor, ups: tl.tensor, out: tl.tensor, count: tl.tensor, ACTIVATION: tl.constexpr, ELEMENTS: tl.constexpr
) -> None:
    index = tl.program_id(0).to(tl.int64) * ELEMENTS + tl.arange(0, ELEMENTS)
    inside = index < count
    gated = activate(tl.load(gates + index, inside, 0.0), ACTIVATION) * tl.load(ups + index, inside, 0.0)
    tl.store(out + index, gated, inside)


def gate(gates: Tensor, ups: Tensor, activation: Activation, tiles: Tiles) -> Tensor:
    out = torch.empty_like(gates)
    grid = (ceil_div(out.numel(), tiles.elements),)
    launch(gate_kernel, grid, gates, ups, out, out.numel(), ACTIVATION=activation, ELEMENTS=tiles.elements)
    return out
