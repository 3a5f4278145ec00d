"""Embedding lookup: out[token] = table[ids[token]], dequantizing only those rows."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from workbench.kernels.gpu.dequantize import dequantize, locate
from workbench.kernels.gpu.launch import ceil_div, launch, power_of_two
from workbench.kernels.gpu.overlap import await_inputs
from workbench.kernels.gpu.planes import Planes
from workbench.kernels.gpu.tiles import Tiles


@triton.jit(do_not_specialize=["tokens"])
def embed_kernel(
    table: tl.tensor, ids: tl.tensor, out: tl.tensor, tokens: tl.tensor,
    L: tl.constexpr, TOKENS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    token = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    octet = tl.program_id(1) * (COLUMNS // 8) + tl.arange(0, COLUMNS // 8)[None, :]
    rows = locate(table, tl.load(ids + token, token < tokens, 0), L)
    weights = dequantize(rows, tl.minimum(octet, L.octets - 1), L)
    tl.store(out + token * L.columns + column, weights, (token < tokens) & (column < L.columns))


def embed(table: Planes, ids: Tensor, tiles: Tiles) -> Tensor:
    out = torch.empty(len(ids), table.layout.columns, device=ids.device)
    columns = min(power_of_two(8 * table.layout.octets), tiles.elements)
    tokens = tiles.elements // columns
    grid = ceil_div(len(ids), tokens), ceil_div(table.layout.columns, columns)
    launch(embed_kernel, grid, table.data, ids, out, len(ids), L=table.layout, TOKENS=tokens, COLUMNS=columns)
    return out
