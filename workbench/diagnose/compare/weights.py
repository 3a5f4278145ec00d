"""How two tensors of the same name differ."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import torch

from workbench.display.progress import progress
from workbench.kernels.blocks import Blocks, Quant

IDENTICAL, NOISE = "identical", "quantization noise"
FLOAT_ERRORS = {Quant.F32: 1e-7, Quant.F16: 2.5e-4, Quant.BF16: 2e-3, Quant.MXFP4: 0.12, Quant.NVFP4: 0.1}
ALLOWANCE = 2.5  # times the typical error, since real weights have heavier tails than normal ones


def rounding_error(quant: Quant) -> float:
    """The typical relative error of a type. It doubles with each bit lost, from 0.55% at 8 bits."""
    if quant in FLOAT_ERRORS:
        return FLOAT_ERRORS[quant]
    bits = re.match(r"[IT]?Q(\d)", quant.name)
    return min(0.5, 0.0055 * 2.0 ** (8 - int(bits[1]))) if bits else 0.1


@dataclass(frozen=True)
class WeightDifference:
    name: str
    difference: str
    error: float | None = None  # relative to A
    floor: float | None = None  # the most that the two types' rounding explains

    @property
    def explained(self) -> bool:
        return self.difference in (IDENTICAL, NOISE)


def row_moments(a: Blocks, b: Blocks) -> np.ndarray:
    """For each row, with d = b - a, the sums of a, d, a², ad and d²."""
    sums = []
    for part_a, part_b in zip(a.slices(), b.slices(), strict=True):
        x = torch.from_numpy(part_a.values())
        d = torch.from_numpy(part_b.values()) - x
        sums.append(torch.stack([terms.sum(1) for terms in (x, d, x * x, x * d, d * d)]).double().numpy())
    return np.concatenate(sums, axis=1)


def rows_moved(a: Blocks, b: Blocks, floor: float) -> bool:
    """Whether each of B's first rows is some row near the top of A."""
    if len(a.shape) == 1:
        return np.allclose(np.sort(a.values()), np.sort(b.values()), rtol=floor, atol=0)
    x, y = torch.from_numpy(a.view(0, 4096).values()).double(), torch.from_numpy(b.view(0, 256).values()).double()
    distances, nearest = torch.cdist(y, x).min(dim=1)
    return bool(distances.norm() <= floor * y.norm() and (nearest != torch.arange(len(y))).any())


def classify(name: str, a: Blocks, b: Blocks) -> WeightDifference:
    if name in ("token_embd.weight", "output.weight") and a.rows != b.rows:  # padding
        a, b = a.view(0, min(a.rows, b.rows)), b.view(0, min(a.rows, b.rows))
    if a.shape != b.shape:
        return WeightDifference(name, f"shape {list(a.shape)} against {list(b.shape)}")
    if a is b or (a.quant == b.quant and np.array_equal(a.read(), b.read())):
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
        difference = f"other values in {strays:,} row{'s' * int(strays > 1)}" if strays else NOISE
    else:
        difference = "row order" if rows_moved(a, b, floor) else "other values"
    return WeightDifference(name, difference, error, floor)


def compare_weights(a: Mapping[str, Blocks], b: Mapping[str, Blocks]) -> Iterator[WeightDifference]:
    for name in progress({**b, **a}, "Comparing weights") if a and b else ():
        # A tied model's output matrix is its embedding.
        x, y = (side.get(name, side["token_embd.weight"] if name == "output.weight" else None) for side in (a, b))
        if x is not None and y is not None:
            yield classify(name, x, y)
        elif name != "rope_freqs.weight":  # a checkpoint has it in its config
            yield WeightDifference(name, f"only in {'B' if x is None else 'A'}")
