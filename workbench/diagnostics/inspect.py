"""What a GGUF holds. No model is built, so any architecture will do."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from gguf import LlamaFileType

from workbench.arguments import public
from workbench.display.document import Part, Row, Table
from workbench.errors import Unsupported, WorkbenchError, unknown
from workbench.files.config import read_config
from workbench.files.container import open_gguf
from workbench.files.families import FAMILIES, Family
from workbench.files.publishers import adapted
from workbench.files.settings import Setting
from workbench.files.source import DEFAULT_SOURCE, Source
from workbench.files.tensors import select_tensors
from workbench.kernels.quantized import DECODABLE, QuantizedTensor
from workbench.result import Result, result
from workbench.text.tokenizer import read_tokenizer

NORM_NAME = re.compile(r"(?P<tower>.*?)(?:blk\.(?P<layer>\d{1,4})\.)?(?P<kind>[^.]*(?:norm|ln)[^.]*)\.weight")
LARGEST_NORM = 1 << 22  # bytes. A larger tensor only has a name like a norm's.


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
    norms = []
    for name, tensor in tensors.items():
        if (match := NORM_NAME.fullmatch(name)) and tensor.quant in DECODABLE and 0 < tensor.data.size < LARGEST_NORM:
            layer = int(match["layer"]) if match["layer"] else None
            norms.append(Norm(name, match["tower"] + match["kind"], layer, tensor.values().ravel()))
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
        return f"{len(self)} norms, with means from {np.min(means):.3g} to {np.max(means):.3g}; {self.convention}"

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


def abridged(value: Any) -> Any:
    """A key's value, with a long array cut down to its length and first items."""
    if not isinstance(value, list | np.ndarray):
        return value
    first = [abridged(item) for item in value[:8]] if isinstance(value, list) else value[:8].tolist()
    return first if len(value) <= 8 else f"{len(value):,} items: {str(first)[:-1]}, ...]"


@result
class Inspection(Result):
    file: str
    architecture: str
    version: int
    size: int  # bytes
    parameters: int
    problem: str | None  # why `load` would refuse the file
    metadata: dict[str, Any]
    settings: list[Setting]
    tensors: Sequence[Row]
    norms: NormWeights
    unsupported: bool = False  # the problem is something that the workbench lacks, and no fault of the file

    @property
    def summary(self) -> str:
        types = Counter(tensor["type"] for tensor in self.tensors)
        counts = ", ".join(f"{count} {name}" for name, count in types.most_common())
        return (
            f"{self.file}: {self.architecture or 'no architecture'}, {self.parameters:,} weights in "
            f"{len(self.tensors)} tensors{f' ({counts})' if counts else ''}, "
            f"{self.size / 1e6:,.1f} MB, GGUF version {self.version}"
        )

    @property
    def quantization(self) -> str:
        """The recipe that the file names, such as Q4_K_M, or else the type of most of its bytes."""
        named = self.metadata.get("general.file_type")
        recipes = {each.value: each.name.partition("_")[2] for each in LlamaFileType}  # MOSTLY_Q4_0, ALL_F32
        if isinstance(named, int) and recipes.get(named):
            return recipes[named]
        sizes = Counter[str]()
        for tensor in self.tensors:
            sizes[tensor["type"]] += tensor["bytes"] or 0
        return max(sizes, key=sizes.__getitem__, default="")

    def plot(self, layer: int | None = None) -> Any:
        return self.norms.plot(layer)

    def _rows(self) -> Sequence[Row]:
        return self.tensors

    def _parts(self) -> Sequence[Part]:
        texts = {key: f"{value:.7g}" if type(value) is float else str(value) for key, value in self.metadata.items()}
        keys = [{"key": key, "value": f"{text[:100]}…" if len(text) > 100 else text} for key, text in texts.items()]
        return [
            f"It cannot be run. {self.problem}" if self.problem else "",
            Table("Metadata", keys, folded=len(keys) > 80),
            Table("Settings assumed, repaired or ignored", [asdict(s) for s in self.settings if s.origin != "read"]),
            Table("Tensors", self.tensors, folded=True),
            self.norms.summary,
            *self.norms._parts(),
        ]


@public
def inspect(source: Source = DEFAULT_SOURCE) -> Inspection:
    """Returns metadata, settings, tensors and norm statistics."""
    file, problem = open_gguf(source), None
    loaded = adapted(file)
    family, settings = FAMILIES.get(loaded.architecture), list[Setting]()
    try:
        config, settings = read_config(loaded)
        select_tensors(loaded, config)
        settings += read_tokenizer(loaded)[1]
    except WorkbenchError as error:
        problem = error
    tensors: list[Row] = [
        {"name": name, "type": tensor.quant.name, "shape": list(tensor.shape), "bytes": tensor.data.size}
        for name, tensor in file.tensors.items()
    ]
    tensors += [{"name": n, "type": t.kind, "shape": list(t.shape), "bytes": None} for n, t in file.opaque.items()]
    return Inspection(
        file=file.name,
        architecture=file.architecture,
        version=file.version,
        size=file.size,
        parameters=sum(math.prod(row["shape"]) for row in tensors),
        problem=str(problem) if problem else None,
        unsupported=isinstance(problem, Unsupported),
        metadata={key: abridged(value) for key, value in file.metadata.items()},
        settings=settings,
        tensors=tensors,
        norms=NormWeights(float(family.norm_offset if family else 0), find_norms(loaded.tensors), family),
    )
