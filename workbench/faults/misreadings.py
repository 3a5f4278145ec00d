"""The faults that garble matrices as they are loaded."""

import numpy as np
import torch
from torch import Tensor

from workbench.engine.memory import room
from workbench.engine.parts import Parts
from workbench.errors import Unsupported
from workbench.faults.scopes import NotApplicable
from workbench.files.conventions import GGUF_ORDER, NIBBLES, PAIRS, interleaved_rows, reordered, repacked
from workbench.kernels.quantized import Quant, QuantizedTensor

PROJECTIONS = ("attn_[qkv]", "attn_qkv", "attn_output", "ffn_gate", "ffn_up", "ffn_down", "ffn_*_exps", "ffn_*_shexp")
SHARDED_BY_ROW = ("attn_[qkv]", "ffn_gate", "ffn_up", "ffn_gate_exps", "ffn_up_exps")
TRANSPOSED_BYTES = 4  # for each weight: float16, and a back end's packed copy of that


def nibble_order(parts: Parts) -> Parts:
    return parts.map_matrices(lambda tensor: repacked(tensor, PAIRS) if tensor.quant in NIBBLES else tensor)


def nibble_sign(parts: Parts) -> Parts:
    return parts.map_matrices(lambda t: repacked(t, GGUF_ORDER, signed=True) if t.quant == Quant.Q4_0 else t)


def weights_transposed(parts: Parts) -> Parts:
    """The blocks no longer run along the rows, so the result is kept in float16."""

    def transposed(tensor: QuantizedTensor) -> QuantizedTensor:
        values = torch.from_numpy(tensor.values()).half().view(-1, tensor.columns, tensor.shape[-2]).mT
        data = values.reshape(tensor.rows, -1).contiguous().numpy().view(np.uint8)
        return QuantizedTensor(Quant.F16, tensor.shape, data)

    weights = sum(t.rows * t.columns for name, t in parts.matching("blk.*").items() if name not in parts.spared)
    if (needed := TRANSPOSED_BYTES * weights) > room():
        raise Unsupported(f"The transposed weights would take {needed / 1e9:.3g} GB, more memory than can be had.")
    for kind in PROJECTIONS:
        parts = parts.map_matrices(transposed, f"blk.*.{kind}.weight")
    return parts


def qk_row_order(letters: str, parts: Parts, heads: float) -> Parts:
    """The engine undoes the converter's interleaving with so many heads, and then pairs features by halves."""
    for layer, spec in parts.config.attention.items():
        for name, tensor in parts.matching(f"blk.{layer}.attn_[{letters}].[wb]*").items():
            rows = tensor.shape[0]
            if heads < 0 or rows % (2 * heads):
                raise NotApplicable(f"The {rows} rows of {name} do not divide into {heads:g} heads of pairs.")
            order = np.argsort(interleaved_rows(rows, int(heads)))
            if spec.rope.interleaved:
                order = order[interleaved_rows(rows, rows // spec.head_dim)]
            if (order == np.arange(rows)).all():
                raise NotApplicable(f"{heads:g} is the right number of heads for {name}.")
            if name not in parts.spared:
                parts = parts.with_tensors({name: reordered(tensor, order)})
    return parts


def shard_size(size: int, ranks: float) -> int:
    if ranks < 2 or size % ranks:
        raise NotApplicable(f"{size} features cannot be shared among {ranks:g} ranks.")
    return int(size // ranks)


def shard_repeated(parts: Parts, ranks: float) -> Parts:
    def repeated(tensor: QuantizedTensor) -> QuantizedTensor:
        rows, index = tensor.shape[-2], np.arange(tensor.rows)
        order = index // rows * rows + index % shard_size(rows, ranks)
        return QuantizedTensor(tensor.quant, tensor.shape, tensor.read()[order])

    for kind in SHARDED_BY_ROW:
        parts = parts.map_matrices(repeated, f"blk.*.{kind}.weight")
        for name, bias in parts.matching(f"blk.*.{kind}.bias").items():
            first = np.arange(bias.columns) % shard_size(bias.columns, ranks)
            parts = parts.with_tensors({name: QuantizedTensor.of(bias.values()[..., first])})
    return parts


def first_shard_alone(parts: Parts, ranks: float) -> Parts:
    """If the columns of the output and down projections are repeated too, every rank adds the first one's result."""

    def first(x: Tensor) -> Tensor:
        return ranks * x * (torch.arange(x.shape[1], device=x.device) < x.shape[1] / ranks)

    shard_size(next(iter(parts.config.attention.values())).num_heads, ranks)
    return parts.at("*.attn_heads", first).at("*.ffn_act", first)
