"""RMSNorm, x / sqrt(mean(x^2) + eps) * weight, alone or fused with the residual sum before it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from workbench.kernels.gpu.launch import await_inputs, ceil_div, launch, power_of_two
from workbench.kernels.gpu.tiles import Tiles


@triton.jit
def normalize(x: tl.tensor, weight: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + eps) * weight


@triton.jit(do_not_specialize=["rows"])
def norm_kernel(
    x: tl.tensor, branch: tl.tensor, branch_weight: tl.tensor, weight: tl.tensor, total: tl.tensor, out: tl.tensor,
    eps: tl.tensor, rows: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr, PADDED: tl.constexpr,
) -> None:  # fmt: skip
    """`branch` and `total` may be None, and so may `branch_weight`."""
    await_inputs()
    row, feature = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, PADDED)[None, :]
    index, inside = row * WIDTH + feature, (row < rows) & (feature < WIDTH)
    values, weights = tl.load(x + index, inside, 0.0), tl.load(weight + feature, feature < WIDTH, 0.0)
    if branch is not None:
        added = tl.load(branch + index, inside, 0.0)
        if branch_weight is not None:
            added = normalize(added, tl.load(branch_weight + feature, feature < WIDTH, 0.0), eps, WIDTH)
        values += tl.where(inside, added, 0.0)
        tl.store(total + index, values, inside)
    tl.store(out + index, normalize(values, weights, eps, WIDTH), inside)


def add_norm(
    x: Tensor, branch: Tensor | None, branch_weight: Tensor | None, weight: Tensor, eps: float, tiles: Tiles
) -> tuple[Tensor, Tensor]:
    """Returns the sum and its norm. With no branch, the sum is x."""
    total, out = None if branch is None else torch.empty_like(x), torch.empty_like(x)
    rows, padded = x.numel() // len(weight), power_of_two(len(weight))
    at_once = max(1, tiles.elements // padded)
    launch(
        norm_kernel, (ceil_div(rows, at_once),), x, branch, branch_weight, weight, total, out, float(eps), rows,
        WIDTH=len(weight), ROWS=at_once, PADDED=padded, num_warps=min(max(4, padded // 256), tiles.norm_warps),
    )  # fmt: skip
    return x if total is None else total, out
