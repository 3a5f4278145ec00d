"""The faults that take more than a line to commit."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from workbench.engine.memory import room
from workbench.engine.parts import Parts
from workbench.engine.taps import QUERIES, RESULTS
from workbench.errors import Unsupported
from workbench.faults.fault import NotApplicable
from workbench.files.conventions import GGUF_ORDER, NIBBLES, PAIRS, interleaved_rows, reordered, repacked
from workbench.files.families import Family
from workbench.files.specs import AttentionSpec
from workbench.kernels.quantized import Quant, QuantizedTensor
from workbench.kernels.select import dequantized

EMBEDDING = "token_embd.weight"
SCALE_ERROR_AT_27B = 1.146  # sqrt(168 / 128): by this much the two attention scales differ in Gemma 3 27B
EARLIER_PROMPT = "Here is a recipe for lentil soup, with two onions and a pinch of cumin."
PROMPTS_ADDED = {"prompt": 1, "-prompt": -1}  # the prompt's length is counted twice, or not at all
PROJECTIONS = (
    "attn_[qkv]", "attn_qkv", "attn_q_[ab]", "attn_kv_a_mqa", "attn_output", "shortconv.*_proj", "ffn_gate", "ffn_up",
    "ffn_down", "ffn_*_exps", "ffn_*_shexp",
)  # fmt: skip
SHARDED_BY_ROW = ("attn_[qkv]", "ffn_gate", "ffn_up", "ffn_gate_exps", "ffn_up_exps")
TRANSPOSED_BYTES = 4  # for each weight: float16, and a back end's packed copy of that


def _embedding_of(parts: Parts, levels: np.ndarray, scale: float) -> Parts:
    """Sets the embedding to scale * levels, int8 [rows, hidden_size]. As Q8_0 it is a quarter the size of floats."""
    if levels.shape[1] % 32:
        return parts.with_tensors({EMBEDDING: QuantizedTensor.of(levels * np.float32(scale))})
    blocks = np.empty((levels.size // 32, 34), np.uint8)
    blocks[:, :2], blocks[:, 2:] = np.array([scale], np.float16).view(np.uint8), levels.view(np.uint8).reshape(-1, 32)
    return parts.with_tensors({EMBEDDING: QuantizedTensor(Quant.Q8_0, levels.shape, blocks.reshape(len(levels), -1))})


def embedding_bytes_as_floats(parts: Parts) -> Parts:
    """Each byte of a row, scales and all, becomes a weight. The row is repeated or cut to fit the width."""
    data = parts.tensors[EMBEDDING].read()
    return _embedding_of(parts, data.take(np.arange(parts.config.hidden_size), axis=1, mode="wrap").view(np.int8), 1.0)


def embedding_not_loaded(parts: Parts) -> Parts:
    """Seeded noise with the usual initial deviation, 0.02. Uniform bytes have a deviation of 73.9."""
    noise = np.random.default_rng(0).integers(-128, 128, parts.tensors[EMBEDDING].shape, np.int8)
    return _embedding_of(parts, noise, 0.02 / 73.9)


def scale_embedding(parts: Parts, power: float) -> Parts:
    return parts.with_config(embedding_scale=parts.config.embedding_scale * parts.config.hidden_size**power)


def gate_up_swapped(parts: Parts) -> Parts:
    other = {"ffn_up": "ffn_gate", "ffn_gate": "ffn_up"}
    either = re.compile(r"ffn_(up|gate)(?!_inp)")  # ffn_gate_inp is the router
    return replace(parts, tensors={either.sub(lambda m: other[m[0]], name): t for name, t in parts.tensors.items()})


def shift_norms(parts: Parts, amount: float) -> Parts:
    """Adds to every norm that the family's checkpoint treats alike."""
    names = [name for name in parts.matching("*norm*.weight") if not parts.config.family.is_unshifted(name)]
    return parts.with_tensors({name: QuantizedTensor.of(parts.tensors[name].values() + amount) for name in names})


def regroup(x: Tensor, outer: int, head_dim: int) -> Tensor:
    return x.view(len(x), outer, -1, head_dim).transpose(1, 2).reshape_as(x)


def kv_heads_tiled(parts: Parts) -> Parts:
    """Moves query head h among the heads that read KV head h % kv_heads, and its result back."""
    for layer, spec in parts.config.attention.items():
        there = partial(regroup, outer=spec.num_heads // spec.num_kv_heads, head_dim=spec.head_dim)
        back = partial(regroup, outer=spec.num_kv_heads, head_dim=spec.head_dim)
        parts = parts.at(f"blk.{layer}.{QUERIES}", there).at(f"blk.{layer}.{RESULTS}", back)
        if sinks := parts.tensors.get(name := f"blk.{layer}.attn_sinks.weight"):  # each stays with its query head
            moved = regroup(torch.from_numpy(sinks.values())[None], spec.num_heads // spec.num_kv_heads, 1)
            parts = parts.with_tensors({name: QuantizedTensor.of(moved[0].numpy())})
    return parts


def requantized(x: Tensor, run: int) -> Tensor:
    """Returns x after Q4_0: the extreme value of each run becomes level -8 of -8 to 7."""
    runs = x.view(-1, run)
    scale = runs.gather(1, runs.abs().argmax(1, keepdim=True)) / -8
    return (torch.where(scale == 0, 0, runs / scale).round().clamp(-8, 7) * scale).view_as(x)


def kv_cache_4bit(parts: Parts) -> Parts:
    for layer, spec in parts.config.attention.items():
        for tap, size in ("k", spec.head_dim), ("v", spec.value_dim):
            parts = parts.at(f"blk.{layer}.{tap}", partial(requantized, run=size if size % 32 else 32))
    return parts


def other_attention_scale(parts: Parts) -> float:
    """Returns the factor from 1/sqrt(head_dim) to 1/sqrt(hidden_size / heads), or from whatever is right to those."""
    spec = next(iter(parts.config.attention.values()))
    factors = [size**-0.5 / spec.scale for size in (spec.head_dim, parts.config.hidden_size / spec.num_heads)]
    return next((factor for factor in factors if abs(factor - 1) > 1e-6), SCALE_ERROR_AT_27B)


def rope_base(parts: Parts, base: float) -> Parts:
    spared = has_local_rope(parts.config.family)
    return parts.with_ropes(where=lambda spec: not (spared and spec.local), base=base)


def global_rope_base(parts: Parts, base: float) -> Parts:
    """As llama.cpp's --rope-freq-base does, which spares the local layers even where the file gives them no base."""
    if has_local_rope(parts.config.family) or not any(spec.local for spec in parts.config.attention.values()):
        raise NotApplicable("No local layer shares the base of the global ones, so that is rope_base without a scope.")
    return parts.with_ropes(where=lambda spec: not spec.local, base=base)


def has_local_rope(family: Family) -> bool:
    return bool(family.window and family.window.rope_base)


def rope_scaling_ignored(parts: Parts) -> Parts:
    return parts.with_ropes(factor=1.0, yarn_context=None, magnitude=1.0, long_after=None, divided=False)


def rope_partial(parts: Parts, share: float) -> Parts:
    def pairs(spec: AttentionSpec) -> int:
        return spec.rope.pairs and max(1, int(min(share, 1) * spec.head_dim) // 2)

    return parts.map_mixers(AttentionSpec, lambda spec: replace(spec, rope=replace(spec.rope, pairs=pairs(spec))))


def frequencies_of_whole_head(parts: Parts) -> Parts:
    def slowed(spec: AttentionSpec) -> AttentionSpec:
        share = 2 * spec.rope.pairs / spec.head_dim
        return replace(spec, rope=replace(spec.rope, base=spec.rope.base ** (share or 1)))

    return parts.map_mixers(AttentionSpec, slowed)


def pairs_of_whole_head(parts: Parts) -> Parts:
    """As well as the frequencies: the right number of pairs turn, but their features lie half a head apart."""
    if (rope := parts.config.rope).interleaved:
        raise NotApplicable("This model pairs neighbours, so that is rope_partial_frequencies without a scope.")

    def angles(position: Tensor, radians: Tensor, _: Tensor) -> Tensor:
        return position * radians * (torch.arange(radians.shape[-1], device=radians.device) < rope.pairs)

    return turning(angles)(rope_partial(parts, 1.0))


def shared_kv_recomputed(parts: Parts) -> Parts:
    """Each layer projects its own input: with the dead weights that some files keep, or else with its source's."""
    for layer, spec in parts.config.attention.items():
        if spec.kv_layer is not None:
            for name, tensor in parts.matching(f"blk.{spec.kv_layer}.attn_[kv][._]*").items():
                own = name.replace(f"blk.{spec.kv_layer}.", f"blk.{layer}.")
                parts = parts.with_tensors({own: parts.unused.get(own, tensor)})
    return parts.with_attention(kv_layer=None)


def attention_gate_dropped(parts: Parts) -> Parts:
    for layer, spec in parts.config.attention.items():
        queries = np.arange(2 * spec.num_heads * spec.head_dim).reshape(spec.num_heads, 2, -1)[:, 0].ravel()
        fused = parts.matching(f"blk.{layer}.attn_q.[wb]*").keys() - parts.spared
        parts = parts.with_tensors({name: reordered(parts.tensors[name], queries) for name in fused})
    return parts.with_attention(gated=False)


def recurrent_state_kept(parts: Parts) -> Parts:
    """A model keeps nothing between calls, so one fixed text stands for the prompt that came before."""
    ids = parts.tokenizer.encode(EARLIER_PROMPT)[: parts.config.context_length]
    return parts.with_config(primed_by=tuple(ids))


def turning(angles: Callable[[Tensor, Tensor, Tensor], Tensor]) -> Callable[[Parts], Parts]:
    """`angles` takes the positions, the radians per position, and the length of each token's prompt."""
    return lambda parts: parts.with_ropes(angles=angles)


def position_offset(parts: Parts, offset: float | str) -> Parts:
    def angles(position: Tensor, radians: Tensor, prompt: Tensor) -> Tensor:
        return (position + (PROMPTS_ADDED[offset] * prompt if isinstance(offset, str) else offset)) * radians

    return turning(angles)(parts)


def nibble_order(parts: Parts) -> Parts:
    return parts.map_matrices(lambda tensor: repacked(tensor, PAIRS) if tensor.quant in NIBBLES else tensor)


def nibble_sign(parts: Parts) -> Parts:
    return parts.map_matrices(lambda t: repacked(t, GGUF_ORDER, signed=True) if t.quant == Quant.Q4_0 else t)


def weights_transposed(parts: Parts) -> Parts:
    """The blocks no longer run along the rows, so the result is kept in float16."""

    def transposed(tensor: QuantizedTensor) -> QuantizedTensor:
        values = dequantized(tensor).half().view(-1, tensor.columns, tensor.shape[-2]).mT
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


def rows_as_in_checkpoint(parts: Parts) -> Parts:
    """Q and K have a checkpoint's rows, which pair by halves, and the engine still pairs neighbours."""
    if not parts.config.rope.interleaved or any(spec.latent for spec in parts.config.attention.values()):
        raise NotApplicable("This file has the checkpoint's order of rows, so that is rope_pairing without a scope.")
    for layer, spec in parts.config.attention.items():
        for name, tensor in parts.matching(f"blk.{layer}.attn_[qk].[wb]*").items():
            order = np.argsort(interleaved_rows(tensor.shape[0], tensor.shape[0] // spec.head_dim))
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
