"""Damage that leaves plausible values. It is nominated here; a run of the model decides, in ablation.py."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

import numpy as np

from workbench.diagnostics.doctor.scan import Scan
from workbench.diagnostics.inspect import Norm, find_norms
from workbench.display.document import some
from workbench.files import conventions
from workbench.files.conventions import (
    GGUF_ORDER,
    NIBBLES,
    ORDERS,
    VALUE_COLUMNS,
    VALUE_HEAD_KINDS,
    interleaved_rows,
    reordered,
    reordered_columns,
    repacked,
)
from workbench.files.families import Family
from workbench.files.specs import Config
from workbench.kernels.quantized import Quant, QuantizedTensor

Tensors = Mapping[str, QuantizedTensor]
Change = Mapping[str, Callable[[QuantizedTensor], QuantizedTensor]]  # what to do to each of some tensors, by name
Order = Callable[[int, int], np.ndarray]  # from a tensor's rows and heads to the order that mends it
OUTLYING = 40  # times the typical peak. Healthy models have such values too, and get worse without them.
MOST_WILD_BLOCKS = 256  # more are no accident, but how the tensor is
OUTLIERS, PROMISING = 5, 0.4  # so many norms count as outliers, if they lie about 1 from their neighbours
MOST_GROUPS = 256  # twice the heads of the widest models
FEWEST_NORMS, MOST_WILD = 12, 4  # the suspects of each kind that even a large model is put through


@dataclass(frozen=True, eq=False)
class Suspect:
    subject: str
    damage: str
    undo: Change
    repair: str | None  # what `undo` does, if it gives the true values back
    rivals: Sequence[Change] = ()  # milder and harsher changes, which `undo` must beat
    outlier: bool = False  # statistics alone make it likely, so a small gain is enough
    far_fetched: bool = False  # one of dozens, which a large model is put through only if it predicts poorly


def shifted_norms(norms: list[Norm], excess: int, cause: str = "") -> Suspect:
    """The rivals tell an offset of exactly 1 from a model that merely likes smaller or larger weights."""
    names, kinds = [norm.name for norm in norms], list(dict.fromkeys(norm.kind for norm in norms))
    which = f"all {len(names)} norms" if names[1:] else names[0]

    def less(amount: float) -> Change:
        return dict.fromkeys(names, lambda tensor: QuantizedTensor.of(tensor.values() - amount, tensor.quant))

    subject = f"{which} ({some(kinds, 7)})" if names[1:] else which
    damage = f"The norm weights are 1 too {'high' if excess > 0 else 'low'}{cause}."
    repair = f"{'Subtracted 1 from' if excess > 0 else 'Added 1 to'} {which}."
    return Suspect(subject, damage, less(excess), repair, rivals=[less(0.5 * excess), less(1.5 * excess)])


def all_norms_shifted(norms: list[Norm], family: Family) -> Iterator[Suspect]:
    """Each way in which a converter may have applied its rule, or another family's, to the wrong norms."""
    alike = [norm for norm in norms if not family.is_unshifted(norm.name)]
    if family.norm_offset:
        high, low = ": the converter's +1 was added twice", ": the converter's +1 is missing"
    else:
        high, low = f": a {family.title} checkpoint's norms get no +1", ""
    yield from (shifted_norms(alike, +1, high), shifted_norms(alike, -1, low))
    if apart := [norm for norm in norms if norm not in alike]:
        yield from (shifted_norms(apart, +1, ": this kind alone gets no +1"), shifted_norms(apart, -1))
        yield from (shifted_norms(norms, +1), shifted_norms(norms, -1))
    if (by_ending := [norm for norm in alike if norm.kind.endswith("norm")]) != alike:  # as converters pick them
        yield shifted_norms(by_ending, +1, high)


def one_norm_shifted(norms: list[Norm], most: int) -> Iterator[Suspect]:
    """Each norm, shifted each way. First come those whose mean the shift would bring closest to its neighbours'."""
    means = {norm: float(norm.values.mean()) for norm in norms}

    def promise(norm: Norm, excess: int) -> float:
        siblings = [other for other in norms if other.kind == norm.kind and other is not norm]
        if not siblings:
            return np.inf
        nearest = sorted(siblings, key=lambda other: abs((other.layer or 0) - (norm.layer or 0)))[:4]
        gap = means[norm] - np.median([means[other] for other in nearest])
        return float((abs(gap) - abs(gap - excess)) / (1 + abs(gap - excess)))

    for rank, (norm, excess) in enumerate(sorted(product(norms, (1, -1)), key=lambda pair: -promise(*pair))[:most]):
        outlier = rank < OUTLIERS and PROMISING < promise(norm, excess) < np.inf
        yield replace(shifted_norms([norm], excess), outlier=outlier)


def wild_values(found: Scan) -> Iterator[tuple[float, Suspect]]:
    """A few blocks far above the rest, and how far. Blanking them is a test and no repair: the true values are lost."""
    limit = max(OUTLYING * found.typical_peak, found.peaks.max() / 8)
    (rows, groups), groups_in_row = np.nonzero(found.peaks > limit), found.peaks.shape[1]

    def blank(tensor: QuantizedTensor) -> QuantizedTensor:
        data = tensor.read().copy()
        units = groups_in_row if tensor.block_weights == 1 else tensor.columns // tensor.block_weights
        data.reshape(len(data), units, -1)[rows, groups * units // groups_in_row] = 0
        return QuantizedTensor(tensor.quant, tensor.shape, data)

    if len(found.tensor.shape) > 1 and 0 < len(rows) <= MOST_WILD_BLOCKS:
        yield found.peaks.max() / found.typical_peak, Suspect(found.name, found.wild(limit), {found.name: blank}, None)


def misordered(head_dims: Mapping[str, int], which: str, order: Order, damage: str) -> Suspect:
    def reorder(head_dim: int, tensor: QuantizedTensor) -> QuantizedTensor:
        return reordered(tensor, order(tensor.shape[0], tensor.shape[0] // head_dim))

    undo = {name: partial(reorder, head_dim) for name, head_dim in head_dims.items()}
    return Suspect(which, damage, undo, f"Reordered the rows of {which} in every layer.")


def undone(rows: int, heads: int) -> np.ndarray:
    return np.argsort(interleaved_rows(rows, heads))


def redone(groups: int, interleaved: bool, rows: int, heads: int) -> np.ndarray:
    """Undoes a permutation that took the heads to be so many `groups`, and makes the right one if there is any."""
    return undone(rows, groups)[interleaved_rows(rows, heads)] if interleaved else undone(rows, groups)


def rows_misordered(config: Config, tensors: Tensors) -> Iterator[Suspect]:
    """The converter permutes each head's rows for interleaved RoPE. It may not have, or have taken other heads."""
    specs, interleaved = config.attention, config.family.rope_interleaved
    if any(spec.latent or spec.head_dim % 2 for spec in specs.values()):
        return
    first = next(iter(specs.values()))
    heads = {"attn_q": first.num_heads, "attn_k": first.num_kv_heads}
    why = "once too often" if interleaved else f"for interleaved RoPE, which {config.family.title} does not have"
    for kinds in ["attn_q", "attn_k"], ["attn_q"], ["attn_k"]:
        names = {f"blk.{i}.{kind}.{end}": i for i, kind, end in product(specs, kinds, ("weight", "bias"))}
        head_dims = {name: specs[layer].head_dim for name, layer in names.items() if name in tensors}
        suspect = partial(misordered, head_dims, " and ".join(kinds))
        if interleaved:
            damage = "The rows are in the checkpoint's order. This family's GGUFs need them permuted for RoPE."
            yield suspect(interleaved_rows, damage)
        yield suspect(undone, f"The rows were permuted out of order, {why}.")
        sizes = {tensors[name].shape[0] for name in head_dims}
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


def heads_untiled(config: Config, tensors: Tensors) -> Iterator[Suspect]:
    """The converter reorders a delta-net's value heads. Where a block spans several, its bytes cannot be mended."""
    specs, undo = config.delta_nets, {}
    if not any(spec.tiled and 1 < spec.num_key_heads < spec.num_value_heads for spec in specs.values()):
        return
    for (layer, spec), kind in product(specs.items(), VALUE_HEAD_KINDS):
        shape = tensors[name := f"blk.{layer}.{kind}"].shape
        order = conventions.value_head_order(kind, shape, spec.num_value_heads, spec.num_key_heads, spec.value_dim)
        undo[name] = partial(reordered_columns if kind == VALUE_COLUMNS else reordered, order=order)
    damage = "They are in the checkpoint's order, grouped by key head. A GGUF needs them tiled."
    exact = all(s.value_dim % tensors[f"blk.{i}.{VALUE_COLUMNS}"].block_weights == 0 for i, s in specs.items())
    repair = "Reordered the value heads in every recurrent layer." if exact else None
    yield Suspect("the delta-net's value heads", damage, undo, repair)


def repack(order: str, signed: bool, tensor: QuantizedTensor) -> QuantizedTensor:
    """An earlier change may have turned the tensor into floats."""
    return repacked(tensor, order, signed and tensor.quant == Quant.Q4_0) if tensor.quant in NIBBLES else tensor


def nibbles_mispacked(tensors: Tensors) -> Iterator[Suspect]:
    """Each wrong order and sign, for each 4-bit type alone and for all of them together."""
    present = sorted({tensor.quant for tensor in tensors.values()} & NIBBLES.keys())
    for quants in [[quant] for quant in present] + ([present] if len(present) > 1 else []):
        which = f"the {' and '.join(quant.name for quant in quants)} tensors"
        for order, signed in product(ORDERS, (False, True) if Quant.Q4_0 in quants else (False,)):
            if signed or order != GGUF_ORDER:
                sign = ", as signed numbers" if signed else ""
                damage = f"The nibbles are packed {order}{sign}. GGUF has a run's halves in the low and high ones."
                undo = {name: partial(repack, order, signed) for name in tensors if tensors[name].quant in quants}
                yield Suspect(which, damage, undo, f"Repacked the nibbles of {which}.", far_fetched=True)


def nominees(config: Config, tensors: Tensors, wild: list[Suspect], affordable: int) -> Iterator[Suspect]:
    norms = find_norms(tensors)
    yield from all_norms_shifted(norms, config.family)
    yield from rows_misordered(config, tensors)
    yield from heads_untiled(config, tensors)
    yield from nibbles_mispacked(tensors)
    yield from one_norm_shifted(norms, max(FEWEST_NORMS, affordable))
    yield from [suspect for suspect in wild if suspect.subject in tensors][:MOST_WILD]
