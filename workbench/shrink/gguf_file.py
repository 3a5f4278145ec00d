"""A stand-in for a GGUF of any architecture: its header with smaller sizes, and random tensors of the same names."""

import math
import struct
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from workbench.display.document import some
from workbench.errors import WorkbenchError
from workbench.files.edit import write_gguf
from workbench.files.families import FAMILIES, Has
from workbench.files.header import SCALARS, TensorInfo
from workbench.files.publishers import KNOWN_BY_DEPTH, STATES_HEAD_SIZE, scales_by_hidden_size
from workbench.files.tensors import DRAFT_HEAD, OTHER_TOWERS
from workbench.kernels.quantized import FLOATS, Quant, QuantizedTensor
from workbench.shrink import plan as sizes
from workbench.shrink import weights
from workbench.shrink.plan import Settings
from workbench.shrink.shapes import Reshaper, Shape, kind_of, layer_of
from workbench.shrink.sources import Part
from workbench.shrink.stand_in import VERSION, Made, losses, too_large

MARK = "workbench.tiny.version"
FEWEST_LAYERS = 8  # an architecture may have a pattern that no key states, and the longest known has 8 layers
OF_THE_SOURCE = ("split.", "quantize.", "workbench.", "general.alignment", "general.size_label", "general.parameter_")
NOT_TEXT = (*OTHER_TOWERS, DRAFT_HEAD)
TOWER_KEYS = ("vision.", "audio.", "mm.")
SWIGLU_LIMIT = 7.0  # of the clamped activation, for which a GGUF has no key
STILL = 1e30  # the divisor of a pair of features that RoPE does not turn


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


def candidates(source: Header) -> Iterator[tuple[dict[str, Any], dict[str, Shape], list[str]]]:
    """Yields each plan's settings and shapes, and what it loses."""
    old, kinds, unknown = source.settings, source.layer_kinds(), source.unknown_kinds()
    least = source.depth if source.depth in KNOWN_BY_DEPTH.get(source.architecture, ()) else FEWEST_LAYERS
    is_stated = bool(sizes.named(old, sizes.HEAD_SIZE))
    is_free = is_stated or source.architecture in STATES_HEAD_SIZE
    for plan in sizes.PLANS:
        depth = sizes.layers_to_keep(kinds, plan.repeats, least)
        # A tensor of an unknown kind may have a row for each head, so then their number stays.
        heads = {} if unknown and is_free else sizes.fewer_heads(old, plan)
        new = old | sizes.shrunk(old, plan, depth, heads, is_free)
        if is_free and not is_stated:
            head_size = sizes.first(old, sizes.WIDTH) // (sizes.query_heads(old) or 1)
            new |= {"attention.key_length": head_size, "attention.value_length": head_size}
        reshaper = Reshaper(old, new, source.recurrent)
        kept = {name: info for name, info in source.tensors.items() if (layer_of(name) or 0) < depth}
        shapes = {name: reshaper.shape(name, info.shape) for name, info in kept.items()}
        yield new, shapes, losses(old, new, kinds, depth)


def type_of(source: Header, name: str, shape: Shape) -> Quant:
    """llama.cpp takes some tensors only in F32, and no quantizer touches those."""
    stored = getattr(source.tensors[name], "quant", None)
    is_matrix = len(shape) > 1 and name.endswith("weight") and not kind_of(name).endswith(("gate_inp", "norm"))
    is_wide = is_matrix and "conv" not in name and (stored != Quant.F32 or source.is_f32)
    return Quant.I32 if weights.is_table(name) else Quant.F16 if is_wide else Quant.F32


def scales_of(source: Header, settings: Settings) -> weights.Scales:
    family, width, heads = source.family, sizes.first(settings, sizes.WIDTH), sizes.query_heads(settings) or 1
    head_size = settings.get("attention.key_length_swa") or sizes.first(settings, sizes.HEAD_SIZE) or width // heads
    scale = settings.get("attention.scale") or (family and family.attention_scale) or head_size**-0.5
    if family and scales_by_hidden_size(family, sizes.first(settings, sizes.DEPTH)):
        scale = (width / heads) ** -0.5
    logit_scale = settings.get("logit_scale") or 1.0  # one architecture multiplies by it and another divides, to damp
    return weights.Scales(
        width=width,
        embedding=settings.get("embedding_scale") or (width**0.5 if family and family.scales_embedding else 1.0),
        scores=scale * head_size**0.5,
        logits=min(logit_scale, 1 / logit_scale),
        clamp=SWIGLU_LIMIT if family and family.activation == "clamped_swiglu" else 0.0,
        tied="output.weight" not in source.tensors,
        hybrid=bool(source.recurrent),
    )


def made_up_divisors(source: Header, pairs: int) -> np.ndarray:
    """Returns RoPE's scaling in its usual form: the fast pairs turn as ever, and the slow ones less or not at all."""
    if source.family and source.family.has(Has.PROPORTIONAL_ROPE):
        return np.where(np.arange(pairs) < pairs // 4, 1.0, STILL)
    return np.interp(np.arange(pairs) / pairs, [0.45, 0.55], [1, 8])


def random_tensor(name: str, shape: Shape, quant: Quant, scales: weights.Scales, last_norm: str) -> QuantizedTensor:
    if quant == Quant.I32:
        return QuantizedTensor(quant, shape, weights.weight(name, shape, scales).astype(np.int32).view(np.uint8))
    if "embd" in kind_of(name) and len(shape) == 2:
        return QuantizedTensor.of(weights.embedding(name, shape, scales), quant)
    if "norm" in kind_of(name) and name.endswith("weight"):
        return QuantizedTensor.of(weights.gain(name, shape, scales, name == last_norm), quant)
    return QuantizedTensor.of(weights.weight(name, shape, scales), quant)


def in_stored_type(value: Any, stored: Any, encoded: memoryview | None) -> Any:
    """llama.cpp refuses a number of another type than it expects."""
    if isinstance(stored, np.ndarray):
        return np.array(value, stored.dtype)
    if encoded is None or not isinstance(value, int):
        return value
    return memoryview(bytes(encoded[:4]) + struct.pack(SCALARS[struct.unpack("<I", encoded[:4])[0]], value))


def metadata_of(source: Header, changed: Mapping[str, tuple[Any, Any]]) -> dict[str, Any]:
    header, left_out = source.parts[0].header, (*OF_THE_SOURCE, *(source.prefix + key for key in TOWER_KEYS))
    metadata: dict[str, Any] = {"general.architecture": source.architecture, MARK: VERSION}
    metadata |= {key: value for key, value in header.encoded.items() if not key.startswith(left_out)}
    metadata["general.file_type"] = int(gguf.LlamaFileType.MOSTLY_F16)
    for key, (_, value) in changed.items():
        metadata[key] = in_stored_type(value, header.metadata.get(key), header.encoded.get(key))
    return metadata


def fitting(source: Header) -> tuple[dict[str, Any], dict[str, Shape], list[str]]:
    needs = []
    for settings, shapes, lost in candidates(source):
        item_sizes = {name: gguf.GGML_QUANT_SIZES[type_of(source, name, shape)][1] for name, shape in shapes.items()}
        needs.append(source.parts[0].header.data_start + sum(math.prod(shapes[n]) * item_sizes[n] for n in shapes))
        if needs[-1] <= sizes.MOST_BYTES:
            return settings, shapes, lost
    raise too_large(source.name, min(needs))


def write_file(parts: Sequence[Part], path: Path) -> Made:
    source = Header(parts)
    settings, shapes, lost = fitting(source)
    scales, tensors = scales_of(source, settings), {}
    last_norm = "output_norm.weight" if "output_norm.weight" in shapes else "token_embd_norm.weight"
    for name, shape in shapes.items():
        if not name.startswith("rope_"):
            tensors[name] = random_tensor(name, shape, type_of(source, name, shape), scales, last_norm)
            continue
        if (divisors := source.values_of(name)) is None:  # settings, though they lie among the weights
            divisors = made_up_divisors(source, shape[0])
            lost.append(f"the values of {name}, which lie past the end of this file and are made up")
        tensors[name] = QuantizedTensor.of(divisors)
    types = {info.quant.name if isinstance(info, TensorInfo) else info.kind for info in source.tensors.values()}
    if coarse := sorted(types - {"F32", "F16", "I32"}):
        lost.append(f"the types {', '.join(coarse)}: every matrix is in F16")
    if source.stored.keys() != source.tensors.keys():
        lost.append("the encoders and draft heads that the file holds beside the model, which are left out")
    if unknown := source.unknown_kinds():
        lost.append(f"that an engine takes the shapes of {some(unknown, 8)}, which follow from their sizes alone")
    old = source.settings
    changed = {source.prefix + key: (old.get(key), new) for key, new in settings.items() if new is not old.get(key)}
    write_gguf(path, metadata_of(source, changed), tensors)
    return Made(source.architecture, changed, lost)
