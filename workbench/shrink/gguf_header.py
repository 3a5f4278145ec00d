"""What `tiny` knows of a GGUF: the settings and shapes of its language model."""

from collections.abc import Sequence
from typing import Any

import gguf
import numpy as np

from workbench.errors import WorkbenchError
from workbench.files.families import FAMILIES
from workbench.files.header import TensorInfo
from workbench.files.tensors import DRAFT_HEAD, OTHER_TOWERS
from workbench.kernels.quantized import FLOATS, Quant
from workbench.shrink import plan as sizes
from workbench.shrink.shapes import Reshaper, kind_of, layer_of
from workbench.shrink.sources import Part

NOT_TEXT = (*OTHER_TOWERS, DRAFT_HEAD)
TOWER_KEYS = ("vision.", "audio.", "mm.")


class Header:
    """What the parts of a GGUF say, taken together."""

    def __init__(self, parts: Sequence[Part]) -> None:
        self.parts, self.name, metadata = parts, parts[0].path.name, parts[0].header.metadata
        self.architecture = str(metadata.get("general.architecture", ""))
        self.prefix, self.family = f"{self.architecture}.", FAMILIES.get(self.architecture)
        own = {key.removeprefix(self.prefix): value for key, value in metadata.items() if key.startswith(self.prefix)}
        self.settings = {
            key: value.tolist() if isinstance(value, np.ndarray) else value
            for key, value in own.items()
            if not key.startswith(TOWER_KEYS)
        }
        self.stored = {name: info for part in parts for name, info in part.header.tensors.items()}
        self.tensors = {name: info for name, info in self.stored.items() if not name.startswith(NOT_TEXT)}
        self.depth = sizes.first(self.settings, sizes.DEPTH) - sizes.first(self.settings, sizes.DRAFT_LAYERS)
        self.recurrent = {layer_of(name) or 0 for name in self.tensors if kind_of(name).startswith("ssm_")}
        if "token_embd.weight" not in self.tensors or not sizes.first(self.settings, sizes.WIDTH):
            raise WorkbenchError(
                f"{self.name} is no whole language model: its header lists no token_embd.weight, or no width. "
                "Give the model's own GGUF, of which the header is enough."
            )
        self.is_f32 = getattr(self.tensors["token_embd.weight"], "quant", None) == Quant.F32
        if not 0 < self.depth <= min(len(self.tensors), 1 + max(layer_of(name) or 0 for name in self.tensors)):
            raise WorkbenchError(f"The block_count of {self.name} does not fit its tensors. Run `workbench doctor`.")

    def layer_kinds(self) -> list[str]:
        shapes: list[list[Any]] = [[] for _ in range(self.depth)]
        for name, info in sorted(self.tensors.items()):
            if (layer := layer_of(name)) is not None and layer < self.depth:
                shapes[layer].append((name.split(".", 2)[2], info.shape))
        return sizes.layer_kinds(self.settings, shapes)

    def unknown_kinds(self) -> list[str]:
        reshaper = Reshaper(self.settings, self.settings, self.recurrent)
        names = (name for name in self.tensors if (layer_of(name) or 0) < self.depth and not reshaper.axes(name))
        return list(dict.fromkeys(map(kind_of, names)))

    def values_of(self, name: str) -> np.ndarray | None:
        """Returns a small tensor's values, unless the file is cut off before them."""
        part, info = next(part for part in self.parts if name in part.header.tensors), self.tensors[name]
        if not isinstance(info, TensorInfo) or info.quant not in FLOATS:
            return None
        data = part.read(part.header.data_start + info.offset, info.size)
        if len(data) < info.size:
            return None
        values = gguf.dequantize(np.frombuffer(data, np.uint8), info.quant)
        return values if values.all() else None  # an unfinished download has zeros
