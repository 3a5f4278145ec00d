"""Damage that leaves plausible values. It is nominated here; a run of the model decides, in ablation.py."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product

import numpy as np

from workbench.diagnostics.doctor.scan import Scan, describe_wild
from workbench.diagnostics.inspect import Norm
from workbench.display.document import some
from workbench.files.conventions import (
    VALUE_COLUMNS,
    VALUE_HEAD_KINDS,
    interleaved_rows,
    reordered,
    reordered_columns,
    value_head_order,
)
from workbench.files.family import Family
from workbench.files.nibbles import GGUF_ORDER, NIBBLES, ORDERS, repacked
from workbench.files.specs import Config
from workbench.kernels.quantized import Quant, QuantizedTensor

Tensors = Mapping[str, QuantizedTensor]
Change = Callable[[Tensors], Tensors]  # from a model's tensors to the changed ones
OUTLYING = 40  # times the typical peak. Healthy models have such values too, and get worse without them.

MOST_GROUPS = 256  # twice the heads of the widest models
KINDS = (["attn_q", "attn_k"], ["attn_q"], ["attn_k"])


Order = Callable[[int, int], np.ndarray]  # from a tensor's rows and heads to the order that mends it


@dataclass(frozen=True, eq=False)
class Suspect:
    subject: str
    damage: str
    undo: Change
    repair: str | None  # what `undo` does, if it gives the true values back
    rivals: list[Change] = field(default_factory=list)  # milder and harsher changes, which `undo` must beat
    outlier: bool = False  # statistics alone make it likely, so a small gain is enough
    far_fetched: bool = False  # one of dozens, which a large model is put through only if it predicts poorly


def shift(names: list[str], amount: float, tensors: Tensors) -> Tensors:
    return {name: QuantizedTensor.of(tensors[name].values() + amount, tensors[name].quant) for name in names}


def shifted_norms(norms: list[Norm], excess: int, cause: str = "") -> Suspect:
    """The rivals tell an offset of exactly 1 from a model that merely likes smaller or larger weights."""
    names, kinds = [norm.name for norm in norms], list(dict.fromkeys(norm.kind for norm in norms))
    which = f"all {len(names)} norms" if names[1:] else names[0]
    return Suspect(
        f"{which} ({some(kinds, 7)})" if names[1:] else which,
        f"The norm weights are 1 too {'high' if excess > 0 else 'low'}{cause}.",
        partial(shift, names, -excess),
        f"{'Subtracted 1 from' if excess > 0 else 'Added 1 to'} {which}.",
        [partial(shift, names, -excess * share) for share in (0.5, 1.5)],
    )


def all_norms_shifted(norms: list[Norm], family: Family) -> list[Suspect]:
    """Returns each way in which a converter may have applied its rule, or another family's, to the wrong norms."""
    alike = [norm for norm in norms if not family.is_unshifted(norm.name)]
    if family.norm_offset:
        high, low = ": the converter's +1 was added twice", ": the converter's +1 is missing"
    else:
        high, low = f": a {family.title} checkpoint's norms get no +1", ""
    suspects = [shifted_norms(alike, +1, high), shifted_norms(alike, -1, low)]
    if apart := [norm for norm in norms if norm not in alike]:
        suspects += [shifted_norms(apart, +1, ": this kind alone gets no +1"), shifted_norms(apart, -1)]
        suspects += [shifted_norms(norms, excess) for excess in (+1, -1)]
    if (by_ending := [norm for norm in alike if norm.kind.endswith("norm")]) != alike:  # as converters pick them
        suspects.append(shifted_norms(by_ending, +1, high))
    return suspects


def one_norm_shifted(norms: list[Norm]) -> list[Suspect]:
    """Each norm, shifted each way. First come those whose mean the shift would bring closest to its neighbours'."""
    means = {norm.name: float(norm.values.mean()) for norm in norms}

    def promise(norm: Norm, excess: int) -> float:
        siblings = [other for other in norms if other.kind == norm.kind and other is not norm]
        if not siblings:
            return np.inf
        nearest = sorted(siblings, key=lambda other: abs((other.layer or 0) - (norm.layer or 0)))[:4]
        neighbours = np.array([means[other.name] for other in nearest])
        gap = means[norm.name] - np.median(neighbours)
        return float((abs(gap) - abs(gap - excess)) / (1 + abs(gap - excess)))

    ranked = sorted(((norm, excess) for norm in norms for excess in (1, -1)), key=lambda pair: -promise(*pair))
    return [
        replace(shifted_norms([norm], excess), outlier=rank < 5 and 0.4 < promise(norm, excess) < np.inf)
        for rank, (norm, excess) in enumerate(ranked)
    ]


def wild_values(found: Scan) -> Iterator[tuple[float, Suspect]]:
    """A few blocks far above the rest, and how far. Blanking them is a test and no repair: the true values are lost."""
    limit = max(OUTLYING * found.typical_peak, found.peaks.max() / 8)
    rows, groups = np.nonzero(found.peaks > limit)
    if len(found.tensor.shape) < 2 or not 0 < len(rows) <= 256:
        return
    name, groups_in_row = found.name, found.peaks.shape[1]

    def blank(tensors: Tensors) -> Tensors:
        tensor = tensors[name]
        data = tensor.read().copy()
        units = groups_in_row if tensor.block_weights == 1 else tensor.columns // tensor.block_weights
        data.reshape(len(data), units, -1)[rows, groups * units // groups_in_row] = 0
        return {name: QuantizedTensor(tensor.quant, tensor.shape, data)}

    yield found.peaks.max() / found.typical_peak, Suspect(name, describe_wild(found, limit), blank, None)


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
