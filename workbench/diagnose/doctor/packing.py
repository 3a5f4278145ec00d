"""Suspects whose values are all there, in the wrong places: rows of Q and K, and nibbles."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from workbench.diagnose.doctor.suspects import Suspect, Tensors
from workbench.files.config import Config
from workbench.files.conventions import interleaved_rows, reordered
from workbench.files.nibbles import GGUF_ORDER, NIBBLES, ORDERS, repacked
from workbench.kernels.quantized import Quant

MOST_GROUPS = 256  # twice the heads of the widest models
KINDS = (["attn_q", "attn_k"], ["attn_q"], ["attn_k"])


def reorder(orders: Mapping[str, np.ndarray], tensors: Tensors) -> Tensors:
    return {
        name: reordered(tensor, order)
        for name, tensor in tensors.items()
        for kind, order in orders.items()
        if name.endswith((f".{kind}.weight", f".{kind}.bias"))
    }


def misordered(orders: Mapping[str, np.ndarray], damage: str) -> Suspect:
    which = " and ".join(orders)
    return Suspect(which, damage, partial(reorder, orders), f"Reordered the rows of {which} in every layer.")


def rows_misordered(config: Config) -> Iterator[Suspect]:
    """The converter permutes each head's rows for interleaved RoPE. It may not have, or have taken other heads."""
    if config.head_size % 2:
        return
    heads = {"attn_q": config.heads, "attn_k": config.kv_heads}
    rows = {kind: count * config.head_size for kind, count in heads.items()}
    forward = {kind: interleaved_rows(rows[kind], heads[kind]) for kind in heads}
    right = forward if config.rope.interleaved else {kind: np.arange(rows[kind]) for kind in heads}
    why = "once too often" if config.rope.interleaved else f"as for llama, which {config.architecture} does not need"
    for kinds in KINDS:
        if config.rope.interleaved:
            damage = "The rows are in the checkpoint's order. A llama GGUF needs them permuted for interleaved RoPE."
            yield misordered({kind: forward[kind] for kind in kinds}, damage)
        backward = {kind: np.argsort(forward[kind]) for kind in kinds}
        yield misordered(backward, f"The rows were permuted out of order, {why}.")
        for groups in range(1, MOST_GROUPS + 1):
            if any(rows[kind] % (2 * groups) or groups in (heads[kind], rows[kind] // 2) for kind in kinds):
                continue
            orders = {kind: np.argsort(interleaved_rows(rows[kind], groups))[right[kind]] for kind in kinds}
            if config.rope.interleaved and groups == config.heads:
                yield misordered(orders, "The rows were reordered with the query head count, not the KV head count.")
            else:
                true = " and ".join(str(heads[kind]) for kind in kinds)
                damage = f"The rows were reordered as if the head count were {groups}, not {true}."
                yield replace(misordered(orders, damage), far_fetched=True)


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
