"""How two tensors of the same name differ."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

from workbench.engine.parts import Parts
from workbench.files.tensors import EXPANSIONS
from workbench.kernels.quantized import CODEBOOKS, Quant, QuantizedTensor
from workbench.progress import progress
from workbench.runners.rounding import rounding_error

IDENTICAL, NOISE = "identical", "quantization noise"
ALLOWANCE = 2.5  # times the typical error, since real weights have heavier tails than normal ones
GROUPS_OF_16 = {Quant.Q2_K, Quant.Q3_K, Quant.Q6_K, Quant.NVFP4}  # the other types have a scale for 32 weights or more
SAMPLED_WEIGHTS = 1 << 19  # of each tensor. In these, an update of 1% swaps hundreds of pairs, and rounding none.
FEWEST_SWAPS = 3
LEAST_UPDATE = 1e-3  # one weight computed in two ways can differ by a bit of float16


@dataclass(frozen=True)
class WeightDifference:
    name: str
    difference: str
    error: float | None = None  # relative to A
    tolerance: float | None = None  # the most that the two types' rounding explains
    offset: float = 0.0  # B is A plus this,
    scale: float = 1.0  # or A times this,
    update: float = 0.0  # or A with a change of this relative size under the rounding

    @property
    def explained(self) -> bool:
        return self.difference in (IDENTICAL, NOISE)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Scaled(QuantizedTensor):
    """A matrix with its .scale tensor folded in."""

    row_scales: np.ndarray

    def values(self) -> np.ndarray:
        return super().values() * self.row_scales.reshape(*self.shape[:-1], 1)

    def view(self, start: int, stop: int) -> QuantizedTensor:
        part = super().view(start, stop)
        return Scaled(part.quant, part.shape, part.data, row_scales=self.row_scales[start:stop])


def with_scales(tensors: Mapping[str, QuantizedTensor]) -> dict[str, QuantizedTensor]:
    folded = dict(tensors)
    for name in [name for name in tensors if name.endswith(".scale")]:
        matrix = tensors.get(weight := name.removesuffix("scale") + "weight")
        if matrix and tensors[name].columns == math.prod(matrix.shape[:-2]):  # a router's scales its input
            scales = folded.pop(name).values()
            row_scales = scales.repeat(matrix.rows // len(scales))
            folded[weight] = Scaled(matrix.quant, matrix.shape, matrix.read(), row_scales=row_scales)
    return folded


def hidden_update(a: QuantizedTensor, b: QuantizedTensor) -> float:
    """The relative size of a change that lies under the quantization noise, such as a LoRA's; or 0 if there is none.

    Rounding to the nearest level keeps the order of the weights that share a scale, however that scale was chosen.
    An update of deviation s swaps pairs that were on average 0.75 s apart.
    """
    group = 16 if {a.quant, b.quant} & GROUPS_OF_16 else 32
    if a.columns % group or {a.quant, b.quant} & CODEBOOKS:
        return 0.0
    rows = max(1, SAMPLED_WEIGHTS // 8 // a.columns)
    starts = range(0, a.rows, max(rows, a.rows // 8))
    fine, coarse = (
        torch.from_numpy(np.concatenate([each.view(start, start + rows).values() for start in starts])).view(-1, group)
        for each in sorted((a, b), key=lambda each: rounding_error(each.quant))
    )
    fine, order = fine.sort(1)
    gaps = fine.diff(dim=1)[(coarse.gather(1, order).diff(dim=1) < 0) & (fine.diff(dim=1) > 0)]
    size = float(gaps.mean() / 0.75 / fine.square().mean().sqrt()) if len(gaps) >= FEWEST_SWAPS else 0.0
    return size if size > LEAST_UPDATE else 0.0


def row_moments(a: QuantizedTensor, b: QuantizedTensor) -> np.ndarray:
    """For each row, with d = b - a, the sums of a, d, a², ad and d²."""
    sums = []
    for part_a, part_b in zip(a.slices(), b.slices(), strict=True):
        x = torch.from_numpy(part_a.values())
        d = torch.from_numpy(part_b.values()) - x
        sums.append(torch.stack([terms.sum(1) for terms in (x, d, x * x, x * d, d * d)]).double().numpy())
    return np.concatenate(sums, axis=1)


def stray_rows(moments: np.ndarray, tolerance: float) -> np.ndarray:
    """Whether each row is far off. One row's error may be twice the whole tensor's."""
    _, _, size, _, error = moments
    return ~(error <= (2 * tolerance) ** 2 * np.maximum(size, size.mean()))


def rows_moved(a: QuantizedTensor, b: QuantizedTensor, tolerance: float) -> bool:
    """Whether each of B's first rows is some row near the top of A."""
    if len(a.shape) == 1:
        return np.allclose(np.sort(a.values()), np.sort(b.values()), rtol=tolerance, atol=0)
    x, y = torch.from_numpy(a.view(0, 4096).values()).double(), torch.from_numpy(b.view(0, 256).values()).double()
    distances, nearest = torch.cdist(y, x).min(dim=1)
    return bool(distances.norm() <= tolerance * y.norm() and (nearest != torch.arange(len(y))).any())


def same_bytes(a: QuantizedTensor, b: QuantizedTensor) -> bool:
    same = all(np.array_equal(x.read(), y.read()) for x, y in zip(a.slices(), b.slices(), strict=True))
    a.release()
    b.release()
    return same


def classify(name: str, a: QuantizedTensor, b: QuantizedTensor) -> WeightDifference:
    if name in ("token_embd.weight", "per_layer_token_embd.weight", "output.weight") and a.rows != b.rows:  # padding
        a, b = a.view(0, min(a.rows, b.rows)), b.view(0, min(a.rows, b.rows))
    if a.shape != b.shape:
        return WeightDifference(name, f"shape {list(a.shape)} against {list(b.shape)}")
    if a is b or (a.quant == b.quant and Scaled not in (type(a), type(b)) and same_bytes(a, b)):
        return WeightDifference(name, IDENTICAL, 0.0, 0.0)
    rows = row_moments(a, b)
    _, d, aa, ad, dd = map(float, rows.sum(1))
    aa, count, typical = aa or math.ulp(1), a.rows * a.columns, math.hypot(*map(rounding_error, (a.quant, b.quant)))
    error, tolerance, offset, stretch = math.sqrt(dd / aa), ALLOWANCE * typical, d / count, ad / aa

    def within_noise(squares: float, scale: float = 1.0) -> bool:
        return squares <= (tolerance * max(1.0, abs(scale))) ** 2 * aa + 1e-6 * dd

    # An offset or a scale can hide under a coarse type's noise, but noise averages out and they do not.
    chance, scale = 5 * tolerance / math.sqrt(count), 1 + stretch
    found = partial(WeightDifference, name, error=error, tolerance=tolerance)
    if not math.isfinite(error):
        return found("NaN or infinite values")
    if dd == 0:
        return found(IDENTICAL)
    if abs(offset) > (tolerance / 4 + chance) * math.sqrt(aa / count) and within_noise(dd - d * offset):
        return found(f"constant offset of {offset:+.4g}", offset=offset)
    if abs(stretch) > 3 * typical**2 + min(tolerance, 0.002) + chance and within_noise(dd - ad * stretch, scale):
        return found("all zero in B" if abs(scale) < 1e-6 else f"scale of {scale:.4g}", scale=scale)
    if not within_noise(dd):
        return found("row order" if rows_moved(a, b, tolerance) else "other values")
    if strays := stray_rows(rows, tolerance).sum():
        return found(f"other values in {strays:,} row{'s' if strays > 1 else ''}")
    if update := hidden_update(a, b):
        return found(f"an update of about {float(f'{update:.1g}'):.1%} under the rounding", update=update)
    return found(NOISE)


def compare_weights(a: Mapping[str, QuantizedTensor], b: Mapping[str, QuantizedTensor]) -> Iterator[WeightDifference]:
    a, b = with_scales(a), with_scales(b)
    for name in progress({**b, **a}, "Comparing weights") if a and b else ():
        # A tied model's output matrix is its embedding.
        x, y = (each.get(name, each["token_embd.weight"] if name == "output.weight" else None) for each in (a, b))
        if x is not None and y is not None:
            yield classify(name, x, y)
        elif not (name.startswith("rope_") or any(f".{kind}." in name for kind in EXPANSIONS)):
            # A checkpoint has the first in its config, and the others come in two forms.
            yield WeightDifference(name, f"only in {'B' if x is None else 'A'}")


def with_weights(parts: Parts, theirs: Mapping[str, QuantizedTensor], names: Sequence[str]) -> Parts:
    """With another model's tensors of these names, and its scales for them. Its head may be its embedding."""
    scales = [name.replace(".weight", ".scale") for name in names if name.endswith(".weight")]
    kept = {name: tensor for name, tensor in parts.tensors.items() if name not in scales}
    taken = {name: theirs.get(name, theirs["token_embd.weight"]) for name in names}
    return replace(parts, tensors=kept | taken | {name: theirs[name] for name in scales if name in theirs})
