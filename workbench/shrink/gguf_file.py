"""A stand-in for a GGUF of any architecture: its header with smaller sizes, and random tensors of the same names."""

import math
import struct
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from workbench.display.document import some
from workbench.files.edit import write_gguf
from workbench.files.header import SCALARS, TensorInfo
from workbench.files.publishers import KNOWN_BY_DEPTH, STATES_HEAD_SIZE
from workbench.shrink import plan as sizes
from workbench.shrink.gguf_header import TOWER_KEYS, Header
from workbench.shrink.gguf_tensors import random_tensors, type_of
from workbench.shrink.shapes import Reshaper, Shape, layer_of
from workbench.shrink.sources import Part
from workbench.shrink.stand_in import VERSION, Made, losses, too_large

MARK = "workbench.tiny.version"
FEWEST_LAYERS = 8  # an architecture may have a pattern that no key states, and the longest known has 8 layers
OF_THE_SOURCE = ("split.", "quantize.", "workbench.", "general.alignment", "general.size_label", "general.parameter_")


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
    tensors, made_up = random_tensors(source, settings, shapes)
    lost += [f"the values of {name}, which lie past the end of this file and are made up" for name in made_up]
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
