"""Damage that leaves plausible values. Statistics nominate it here; a run of the model decides, in trial.py."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from workbench.diagnose.doctor.finding import some
from workbench.diagnose.doctor.scan import Scan, describe_wild
from workbench.diagnose.norms import Norm
from workbench.files.config import Config
from workbench.files.conventions import interleaved_rows, reordered
from workbench.kernels.blocks import Blocks

Tensors = Mapping[str, Blocks]
Change = Callable[[Tensors], Tensors]  # from a model's tensors to the changed ones
OUTLYING = 40  # times the typical peak. Healthy models have such values too, and get worse without them.


@dataclass(frozen=True, eq=False)
class Suspect:
    subject: str
    damage: str
    undo: Change
    repair: str | None  # what `undo` does, if it gives the true values back
    rivals: list[Change] = field(default_factory=list)  # milder and harsher changes, which `undo` must beat
    glaring: bool = False  # statistics alone make it likely, so a small gain is enough


def shift(names: list[str], amount: float, tensors: Tensors) -> Tensors:
    return {name: Blocks.of(tensors[name].values() + amount, tensors[name].quant) for name in names}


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


def all_norms_shifted(norms: list[Norm], config: Config) -> list[Suspect]:
    gemma = bool(config.norm_offset)
    return [
        shifted_norms(norms, +1, ": the converter's +1 was added twice" if gemma else ": only Gemma gets a +1"),
        shifted_norms(norms, -1, ": the converter's +1 is missing" if gemma else ""),
    ]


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
        replace(shifted_norms([norm], excess), glaring=rank < 5 and 0.4 < promise(norm, excess) < np.inf)
        for rank, (norm, excess) in enumerate(ranked)
    ]


def reorder(orders: Mapping[str, np.ndarray], tensors: Tensors) -> Tensors:
    return {
        name: reordered(tensor, order)
        for name, tensor in tensors.items()
        for kind, order in orders.items()
        if f".{kind}." in name
    }


def rows_misordered(config: Config) -> Iterator[Suspect]:
    size, key_rows = config.head_size, config.kv_heads * config.head_size
    if size % 2:
        return
    forward = {"attn_q": interleaved_rows(config.heads * size, config.heads)}
    forward["attn_k"] = interleaved_rows(key_rows, config.kv_heads)
    backward = {kind: np.argsort(order) for kind, order in forward.items()}

    def suspect(orders: Mapping[str, np.ndarray], damage: str) -> Suspect:
        which = " and ".join(orders)
        return Suspect(which, damage, partial(reorder, orders), f"Reordered the rows of {which} in every layer.")

    for kinds in (["attn_q", "attn_k"], ["attn_q"], ["attn_k"]):
        if config.rope.interleaved:
            damage = "The rows are in the checkpoint's order. A llama GGUF needs them permuted for interleaved RoPE."
            yield suspect({kind: forward[kind] for kind in kinds}, damage)
        why = (
            "once too often" if config.rope.interleaved else f"as for llama, which {config.architecture} does not need"
        )
        yield suspect({kind: backward[kind] for kind in kinds}, f"The rows were permuted out of order, {why}.")
    if config.rope.interleaved and config.heads != config.kv_heads and key_rows % (2 * config.heads) == 0:
        order = np.argsort(interleaved_rows(key_rows, config.heads))[forward["attn_k"]]
        yield suspect({"attn_k": order}, "The rows were reordered with the query head count, not the KV head count.")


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
        return {name: Blocks(tensor.quant, tensor.shape, data)}

    yield found.peaks.max() / found.typical_peak, Suspect(name, describe_wild(found, limit), blank, None)
