"""Damage that leaves plausible values. Statistics nominate it here; a run of the model decides, in ablation.py."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from workbench.diagnostics.doctor.scan import Scan, describe_wild
from workbench.diagnostics.norms import Norm
from workbench.display.document import some
from workbench.files.family import Family
from workbench.kernels.quantized import QuantizedTensor

Tensors = Mapping[str, QuantizedTensor]
Change = Callable[[Tensors], Tensors]  # from a model's tensors to the changed ones
OUTLYING = 40  # times the typical peak. Healthy models have such values too, and get worse without them.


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
