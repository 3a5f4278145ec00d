"""How a tensor of the GGUF relates to the checkpoint's weights, found by content."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from workbench.engine.taps import layer_of
from workbench.kernels.quantized import DECODABLE, FLOATS, QuantizedTensor
from workbench.numerics.weights import ALLOWANCE, classify, row_moments, stray_rows
from workbench.runners.deferred import as_gguf_tensor
from workbench.runners.rounding import rounding_error
from workbench.runners.runner import Runner

EQUAL, NO_PARTNER, REORDERED, IN_PART = "equal", "no partner", "reordered", "equal in part"
PART = "split or joined"
SAMPLED = 1 << 22  # weights from the start of a tensor, by which its partner is found
PADDING = 0.1  # the most by which two models' vocabularies differ in rows
ROWS_SOUGHT = 64


class Relation(NamedTuple):
    kind: str
    partner: str = ""  # the checkpoint's weight
    order: tuple[int, ...] = ()  # where some of its rows came from, if they were moved

    def __str__(self) -> str:
        return f"{self.kind}: {self.partner}" if self.partner else self.kind

    @property
    def pattern(self) -> tuple[object, ...]:
        """What should be the same in every layer."""
        return re.sub(r"\d+", "", str(self)), self.order


def laid_out(weight: Tensor, tensor: QuantizedTensor, most: float = SAMPLED) -> tuple[QuantizedTensor, QuantizedTensor]:
    """Returns the first rows of both, as matrices of the tensor's width."""
    rows = int(min(tensor.rows, weight.numel() // tensor.columns, max(1, most / tensor.columns)))
    values = weight.reshape(-1)[: rows * tensor.columns].view(rows, -1)
    return as_gguf_tensor(values), tensor.view(0, rows)


def tolerance_of(tensor: QuantizedTensor) -> float:
    return max(1e-5, ALLOWANCE * rounding_error(tensor.quant))


def wrong_rows(a: QuantizedTensor, b: QuantizedTensor) -> np.ndarray:
    return stray_rows(row_moments(a, b), tolerance_of(b))


def is_alike(weight: Tensor, tensor: QuantizedTensor) -> bool:
    padded = weight.ndim == 2 and weight.shape[1] == tensor.columns and abs(len(weight) / tensor.rows - 1) < PADDING
    return padded or weight.numel() == tensor.rows * tensor.columns


def origins(weight: Tensor, tensor: QuantizedTensor) -> tuple[int, ...]:
    """Returns where some rows from all over the smaller of the two lie in the larger; nothing if they are not there."""
    if weight.shape[-1] != tensor.columns or min(weight.ndim, len(tensor.shape)) < 2:
        return ()
    most = 16 * SAMPLED // tensor.columns
    if max(tensor.rows, weight.numel() // tensor.columns) > most:  # only the starts are read, so look within them
        both = torch.from_numpy(tensor.view(0, ROWS_SOUGHT).values()), weight.flatten(0, -2)[:most].float().cpu()
    else:
        both = torch.from_numpy(tensor.view(0, most).values()), weight.flatten(0, -2).float().cpu()
    few, many = sorted(both, key=len)
    few = few[torch.linspace(0, len(few) - 1, ROWS_SOUGHT).long()]
    places = torch.cdist(few, many).argmin(1)
    return tuple(places.tolist()) if (many[places] - few).norm() <= tolerance_of(tensor) * few.norm() else ()


def relations(weight: Tensor, tensor: QuantizedTensor) -> Iterator[str | None]:
    """Yields whether each relation holds, by its name: the plainest first, and always in the same order."""

    def equals(x: Tensor) -> bool:
        return not wrong_rows(*laid_out(x, tensor)).any()

    alike = is_alike(weight, tensor)
    found = classify("", *laid_out(weight, tensor)) if alike else None
    offset, scale = (found.offset, found.scale) if found else (0, 1)
    yield EQUAL if alike and (offset, scale) == (0, 1) and equals(weight) else None
    yield f"{offset:+.4g}" if offset else f"scaled by {scale:.4g}" if abs(scale) > 1e-6 and scale != 1 else None
    yield "transposed" if alike and weight.ndim > 1 and equals(weight.mT) else None
    yield "-exp of it" if alike and weight.numel() <= SAMPLED and equals(-weight.exp()) else None
    same_values = alike and tensor.quant in FLOATS and weight.numel() == tensor.rows * tensor.columns <= SAMPLED
    if same_values:  # as many rounded values look alike once sorted, they must be the very same
        rounded = QuantizedTensor.of(weight.float().cpu().numpy().reshape(1, -1), tensor.quant)
        same_values = np.array_equal(np.sort(rounded.values(), None), np.sort(tensor.values(), None))
    yield REORDERED if same_values else None
    yield IN_PART if alike and wrong_rows(*laid_out(weight, tensor)).mean() < 0.9 else None
    yield (REORDERED if alike else PART) if origins(weight, tensor) else None


class Partners:
    """The checkpoint's weights by layer, beside the GGUF's tensors."""

    def __init__(self, reference: Runner, tensors: Mapping[str, QuantizedTensor]) -> None:
        self.tensors = {name: tensor for name, tensor in tensors.items() if tensor.quant in DECODABLE}
        names = {module: name for name, module in reference.module.named_modules()}
        prefixes = [f"{names[layer]}." for layer in reference.layers]
        self.by_layer: dict[int | None, dict[str, Tensor]] = {}
        for name, weight in reference.module.state_dict().items():
            if weight.is_floating_point() and weight.numel():
                layer = next((index for index, prefix in enumerate(prefixes) if name.startswith(prefix)), None)
                self.by_layer.setdefault(layer, {})[name] = torch.atleast_1d(weight)
        self.known: dict[str, Relation] = {}

    def relation(self, name: str) -> Relation:
        if name not in self.known:
            self.known[name] = next(self.possible(name), Relation(NO_PARTNER))
        return self.known[name]

    def possible(self, name: str) -> Iterator[Relation]:
        if not (tensor := self.tensors.get(name)):
            return
        own = self.by_layer.get(layer_of(name), {})
        for kinds in zip(*(relations(weight, tensor) for weight in own.values()), strict=True):
            for kind, (partner, weight) in zip(kinds, own.items(), strict=True):
                if kind:
                    yield Relation(kind, partner, origins(weight, tensor) if kind in (REORDERED, PART) else ())
        for weights in self.by_layer.values():
            for partner, weight in weights.items():
                if is_alike(weight, tensor) and not wrong_rows(*laid_out(weight, tensor, 1)).any():
                    yield Relation("equal to another layer's", partner)

    def module_of(self, name: str) -> str:
        return self.relation(name).partner.rpartition(".")[0]

    def damaged_rows(self, name: str) -> list[int] | None:
        """Returns the rows in which a tensor differs from a partner that it otherwise equals, if it has one."""
        if (relation := self.relation(name)).kind not in (EQUAL, IN_PART):
            return None
        weight = self.by_layer[layer_of(name)][relation.partner]
        return np.flatnonzero(wrong_rows(*laid_out(weight, self.tensors[name], math.inf))).tolist()
