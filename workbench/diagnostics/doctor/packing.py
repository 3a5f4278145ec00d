"""Suspects whose values are all there, in the wrong places: rows of Q and K, a delta-net's heads, and nibbles."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np

from workbench.diagnostics.doctor.suspects import Suspect, Tensors
from workbench.files.conventions import (
    VALUE_COLUMNS,
    VALUE_HEAD_KINDS,
    interleaved_rows,
    reordered,
    reordered_columns,
    value_head_order,
)
from workbench.files.nibbles import GGUF_ORDER, NIBBLES, ORDERS, repacked
from workbench.files.specs import Config
from workbench.kernels.quantized import Quant

MOST_GROUPS = 256  # twice the heads of the widest models
KINDS = (["attn_q", "attn_k"], ["attn_q"], ["attn_k"])


Order = Callable[[int, int], np.ndarray]  # from a tensor's rows and heads to the order that mends it


def reorder(config: Config, kinds: list[str], order: Order, tensors: Tensors) -> Tensors:
    mended = {}
    for (layer, spec), kind, suffix in product(config.attention.items(), kinds, ("weight", "bias")):
        if tensor := tensors.get(name := f"blk.{layer}.{kind}.{suffix}"):
            mended[name] = reordered(tensor, order(tensor.shape[0], tensor.shape[0] // spec.head_dim))
    return mended


def misordered(config: Config, kinds: list[str], order: Order, damage: str) -> Suspect:
    which, undo = " and ".join(kinds), partial(reorder, config, kinds, order)
    return Suspect(which, damage, undo, f"Reordered the rows of {which} in every layer.")


def undone(rows: int, heads: int) -> np.ndarray:
    return np.argsort(interleaved_rows(rows, heads))


def redone(groups: int, interleaved: bool, rows: int, heads: int) -> np.ndarray:
    """Undoes a permutation that took the heads to be so many `groups`, and makes the right one if there is any."""
    return undone(rows, groups)[interleaved_rows(rows, heads)] if interleaved else undone(rows, groups)


def rows_misordered(config: Config, tensors: Tensors) -> Iterator[Suspect]:
    """The converter permutes each head's rows for interleaved RoPE. It may not have, or have taken other heads."""
    specs, interleaved = config.attention, config.family.rope_interleaved
    if any(spec.head_dim % 2 for spec in specs.values()):
        return
    first = next(iter(specs.values()))
    heads = {"attn_q": first.num_heads, "attn_k": first.num_kv_heads}
    why = "once too often" if interleaved else f"for interleaved RoPE, which {config.family.title} does not have"
    for kinds in KINDS:
        suspect = partial(misordered, config, kinds)
        if interleaved:
            damage = "The rows are in the checkpoint's order. This family's GGUFs need them permuted for RoPE."
            yield suspect(interleaved_rows, damage)
        yield suspect(undone, f"The rows were permuted out of order, {why}.")
        names = [f"blk.{layer}.{kind}.weight" for layer in specs for kind in kinds]
        sizes = {tensors[name].rows for name in names if name in tensors}
        for groups in range(1, MOST_GROUPS + 1):
            if any(rows % (2 * groups) or groups in (rows // first.head_dim, rows // 2) for rows in sizes):
                continue
            order = partial(redone, groups, interleaved)
            if interleaved and groups == first.num_heads:
                yield suspect(order, "The rows were reordered with the query head count, not the KV head count.")
            else:
                true = " and ".join(str(heads[kind]) for kind in kinds)
                damage = f"The rows were reordered as if the head count were {groups}, not {true}."
                yield replace(suspect(order, damage), far_fetched=True)


def retile(config: Config, tensors: Tensors) -> Tensors:
    mended = {}
    for layer, spec in config.recurrences.items():
        for kind in VALUE_HEAD_KINDS:
            tensor = tensors[name := f"blk.{layer}.{kind}"]
            order = value_head_order(kind, tensor.shape, spec.num_value_heads, spec.num_key_heads, spec.value_dim)
            mended[name] = reordered_columns(tensor, order) if kind == VALUE_COLUMNS else reordered(tensor, order)
    return mended


def heads_untiled(config: Config, tensors: Tensors) -> Iterator[Suspect]:
    """The converter reorders a delta-net's value heads. Where a block spans several, its bytes cannot be mended."""
    specs = config.recurrences
    if any(1 < spec.num_key_heads < spec.num_value_heads for spec in specs.values()):
        damage = "They are in the checkpoint's order, grouped by key head. A GGUF needs them tiled."
        exact = all(s.value_dim % tensors[f"blk.{i}.{VALUE_COLUMNS}"].block_weights == 0 for i, s in specs.items())
        repair = "Reordered the value heads in every recurrent layer." if exact else None
        yield Suspect("the delta-net's value heads", damage, partial(retile, config), repair)


def repack(quants: list[Quant], order: str, signed: bool, tensors: Tensors) -> Tensors:
    return {
        name: repacked(tensor, order, signed and tensor.quant == Quant.Q4_0)
        for name, tensor in tensors.items()
        if tensor.quant in quants
    }


def nibbles_mispacked(tensors: Tensors) -> Iterator[Suspect]:
    """Each wrong order and sign, for each 4-bit type alone and for all of them together."""
    present = sorted({tensor.quant for tensor in tensors.values()} & NIBBLES.keys())
    for quants in [[quant] for quant in present] + ([present] if len(present) > 1 else []):
        which = f"the {' and '.join(quant.name for quant in quants)} tensors"
        for order in ORDERS:
            for signed in (False, True) if Quant.Q4_0 in quants else (False,):
                if signed or order != GGUF_ORDER:
                    sign = ", as signed numbers" if signed else ""
                    damage = f"The nibbles are packed {order}{sign}. GGUF has a run's halves in the low and high ones."
                    undo = partial(repack, quants, order, signed)
                    yield Suspect(which, damage, undo, f"Repacked the nibbles of {which}.", far_fetched=True)
