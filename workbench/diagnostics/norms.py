"""A file's norm weights."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench.display.document import Part, Row, Table
from workbench.errors import WorkbenchError, unknown
from workbench.files.family import Family
from workbench.kernels.quantized import DECODABLE, QuantizedTensor
from workbench.result import Result, result

NORM_NAME = re.compile(r"(?P<tower>.*?)(?:blk\.(?P<layer>\d{1,4})\.)?(?P<kind>[^.]*(?:norm|ln)[^.]*)\.weight")


@dataclass(frozen=True, eq=False)
class Norm:
    name: str
    kind: str  # the name without its layer: attn_norm
    layer: int | None
    values: np.ndarray

    def statistics(self) -> Row:
        with np.errstate(all="ignore"):
            return {name: float(getattr(self.values, name)()) for name in ("mean", "std", "min", "max")}


def find_norms(tensors: Mapping[str, QuantizedTensor]) -> list[Norm]:
    """Returns the norm weights of any architecture, by layer."""
    norms = [
        Norm(name, match["tower"] + match["kind"], int(match["layer"]) if match["layer"] else None, t.values().ravel())
        for name, t in tensors.items()
        if (match := NORM_NAME.fullmatch(name)) and t.quant in DECODABLE and 0 < t.data.size < 1 << 22
    ]
    return sorted(norms, key=lambda norm: np.inf if norm.layer is None else norm.layer)


@result
class NormWeights(Result):
    checkpoint_offset: float  # what the converter added
    _norms: list[Norm]
    _family: Family | None = None
    _derived = ("statistics",)

    def __len__(self) -> int:
        return len(self._norms)

    @property
    def statistics(self) -> list[Row]:
        return [{"name": n.name, "kind": n.kind, "layer": n.layer, **n.statistics()} for n in self._norms]

    @property
    def layers(self) -> list[int]:
        return sorted({norm.layer for norm in self._norms if norm.layer is not None})

    @property
    def finite(self) -> bool:
        return all(np.isfinite(norm.values).all() for norm in self._norms)

    @property
    def summary(self) -> str:
        if not self._norms:
            return "No norm weights"
        means = [row["mean"] for row in self.statistics]
        spread = f"with means from {np.min(means):.3g} to {np.max(means):.3g}"
        return f"{len(self)} norms, {spread}; {self.convention}"

    @property
    def convention(self) -> str:
        if self._family is None:
            return "what this architecture's converter adds to them is not known"
        stores = f"a sound {self._family.title} GGUF stores the checkpoint's weights"
        if not self.checkpoint_offset:
            return f"{stores} unchanged, and neither holds a +1"
        apart = ", ".join(self._family.unshifted_norms)
        return f"{stores} plus 1, except {apart}" if apart else f"{stores} plus 1"

    def plot(self, layer: int | None = None, *, sound: bool = False) -> Any:
        """Every layer's histograms as stored, or one layer's with and without 1 added.

        Only if the weights are known to be `sound` do the checkpoint's follow from them, and are drawn too.
        """
        from workbench.display import norm_plots

        if not self._norms:
            raise WorkbenchError("This file has no norm weights to plot.")
        if layer is None:
            kinds: dict[str, dict[int | None, np.ndarray]] = {}
            for norm in self._norms:
                kinds.setdefault(norm.kind, {})[norm.layer] = norm.values
            return norm_plots.ridges(kinds)
        if layer not in self.layers:
            raise unknown("layer", layer, map(str, self.layers))
        chosen = {norm.name.removesuffix(".weight"): norm.values for norm in self._norms if norm.layer in (layer, None)}
        offsets = {name: self._family.offset_of(name) if sound and self._family else 0 for name in chosen}
        return norm_plots.conventions(chosen, offsets)

    def _rows(self) -> Sequence[Row]:
        return self.statistics

    def _parts(self) -> Sequence[Part]:
        return [Table("Norm weights as stored", [{"name": n.name, **n.statistics()} for n in self._norms], folded=True)]
