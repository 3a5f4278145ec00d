"""What a GGUF holds. No model is built, so any architecture will do."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
from gguf import LlamaFileType

from workbench.arguments import public
from workbench.diagnostics.norms import NormWeights, find_norms
from workbench.display.document import Part, Row, Table
from workbench.errors import Unsupported, WorkbenchError
from workbench.files.config import read_config
from workbench.files.container import open_gguf
from workbench.files.families import FAMILIES
from workbench.files.publishers import adapted
from workbench.files.settings import Setting
from workbench.files.source import DEFAULT_SOURCE, Source
from workbench.files.tensors import select_tensors
from workbench.result import Result, result
from workbench.text.load_tokenizer import read_tokenizer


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
    return Inspection(
        file=file.name,
        architecture=file.architecture,
        version=file.version,
        size=file.size,
        parameters=sum(math.prod(tensor.shape) for tensor in file.tensors.values())
        + sum(math.prod(tensor.shape) for tensor in file.opaque.values()),
        problem=str(problem) if problem else None,
        unsupported=isinstance(problem, Unsupported),
        metadata={key: abridged(value) for key, value in file.metadata.items()},
        settings=settings,
        tensors=[
            {"name": name, "type": tensor.quant.name, "shape": list(tensor.shape), "bytes": tensor.data.size}
            for name, tensor in file.tensors.items()
        ]
        + [{"name": name, "type": t.kind, "shape": list(t.shape), "bytes": None} for name, t in file.opaque.items()],
        norms=NormWeights(float(family.norm_offset if family else 0), find_norms(loaded.tensors), family),
    )
