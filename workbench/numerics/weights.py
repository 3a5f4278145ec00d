"""How two tensors of the same name differ."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import torch

from workbench.display.progress import progress
from workbench.kernels.quantized import CODEBOOKS, Quant, QuantizedTensor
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
    floor: float | None = None  # the most that the two types' rounding explains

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
        torch.from_numpy(np.concatenate([side.view(start, start + rows).values() for start in starts])).view(-1, group)
        for side in sorted((a, b), key=lambda side: rounding_error(side.quant))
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


def rows_moved(a: QuantizedTensor, b: QuantizedTensor, floor: float) -> bool:
    """Whether each of B's first rows is some row near the top of A."""
    if len(a.shape) == 1:
        return np.allclose(np.sort(a.values()), np.sort(b.values()), rtol=floor, atol=0)
    x, y = torch.from_numpy(a.view(0, 4096).values()).double(), torch.from_numpy(b.view(0, 256).values()).double()
    distances, nearest = torch.cdist(y, x).min(dim=1)
    return bool(distances.norm() <= floor * y.norm() and (nearest != torch.arange(len(y))).any())


def classify(name: str, a: QuantizedTensor, b: QuantizedTensor) -> WeightDifference:
    if name in ("token_embd.weight", "per_layer_token_embd.weight", "output.weight") and a.rows != b.rows:  # padding
        a, b = a.view(0, min(a.rows, b.rows)), b.view(0, min(a.rows, b.rows))
    if a.shape != b.shape:
        return WeightDifference(name, f"shape {list(a.shape)} against {list(b.shape)}")
    if a is b or (a.quant == b.quant and Scaled not in (type(a), type(b)) and np.array_equal(a.read(), b.read())):
        return WeightDifference(name, IDENTICAL, 0.0, 0.0)
    rows = row_moments(a, b)
    _, d, aa, ad, dd = map(float, rows.sum(1))
    aa, count, typical = aa or math.ulp(1), a.rows * a.columns, math.hypot(*map(rounding_error, (a.quant, b.quant)))
    error, floor, offset, stretch = math.sqrt(dd / aa), ALLOWANCE * typical, d / count, ad / aa

    def within_noise(squares: float, scale: float = 1.0) -> bool:
        return squares <= (floor * max(1.0, abs(scale))) ** 2 * aa + 1e-6 * dd

    # An offset or a scale can hide under a coarse type's noise, but noise averages out and they do not.
    chance = 5 * floor / math.sqrt(count)
    if not math.isfinite(error):
        difference = "NaN or infinite values"
    elif dd == 0:
        difference = IDENTICAL
    elif abs(offset) > (floor / 4 + chance) * math.sqrt(aa / count) and within_noise(dd - d * offset):
        difference = f"constant offset of {offset:+.4g}"
    elif abs(stretch) > 3 * typical**2 + min(floor, 0.002) + chance and within_noise(dd - ad * stretch, 1 + stretch):
        difference = "all zero in B" if abs(1 + stretch) < 1e-6 else f"scale of {1 + stretch:.4g}"
    elif within_noise(dd):
        strays = (rows[4] > (2 * floor) ** 2 * np.maximum(rows[2], aa / a.rows)).sum()
        if strays:
            difference = f"other values in {strays:,} row{'s' if strays > 1 else ''}"
        elif update := hidden_update(a, b):
            difference = f"an update of about {float(f'{update:.1g}'):.1%} under the rounding"
        else:
            difference = NOISE
    else:
        difference = "row order" if rows_moved(a, b, floor) else "other values"
    return WeightDifference(name, difference, error, floor)


def compare_weights(a: Mapping[str, QuantizedTensor], b: Mapping[str, QuantizedTensor]) -> Iterator[WeightDifference]:
    a, b = with_scales(a), with_scales(b)
    for name in progress({**b, **a}, "Comparing weights") if a and b else ():
        # A tied model's output matrix is its embedding.
        x, y = (side.get(name, side["token_embd.weight"] if name == "output.weight" else None) for side in (a, b))
        if x is not None and y is not None:
            yield classify(name, x, y)
        elif not name.startswith("rope_"):  # a checkpoint has them in its config
            yield WeightDifference(name, f"only in {'B' if x is None else 'A'}")
