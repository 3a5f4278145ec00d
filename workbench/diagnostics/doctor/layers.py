"""Checks of the tensor list that hold in any architecture, for the files whose own list is not known."""

import re
from collections import defaultdict
from collections.abc import Iterator

from workbench.diagnostics.doctor.finding import Finding
from workbench.display.document import some, spans
from workbench.files.container import GGUFFile

Shapes = dict[str, tuple[int, ...]]  # of one layer's tensors, by their names within it
IN_A_LAYER = re.compile(r"blk\.(\d{1,4})\.(.+)")
MOST_LAYERS = 512  # as in llama.cpp


def shapes_by_layer(file: GGUFFile) -> dict[int, Shapes]:
    layers = defaultdict[int, Shapes](dict)
    for name in [*file.tensors, *file.opaque]:
        if found := IN_A_LAYER.fullmatch(name):
            layers[int(found[1])][found[2]] = file.tensors[name].shape if name in file.tensors else ()
    return dict(layers)


def check_sizes(file: GGUFFile, layers: dict[int, Shapes]) -> Iterator[Finding]:
    key = f"{file.architecture}.block_count"
    if layers and type(count := file.metadata.get(key)) is int:
        if beyond := sorted(layer for layer in layers if layer >= count):
            yield Finding("error", key, f"It is {count}, but there are tensors of layer {spans(beyond)}.")
        # The layers that predict further tokens are counted, and may be left out.
        spare = file.metadata.get(f"{file.architecture}.nextn_predict_layers")
        needed = min(count - (spare if type(spare) is int else 0), MOST_LAYERS)
        if absent := [layer for layer in range(needed) if layer not in layers]:
            yield Finding("warning", key, f"It is {count}, but layer {spans(absent)} has no tensors of its own.")
    key, table = f"{file.architecture}.embedding_length", file.tensors.get("token_embd.weight")
    norm = file.tensors.get("output_norm.weight")
    if table and norm and type(width := file.metadata.get(key)) is int and table.columns == norm.columns != width:
        yield Finding("error", key, f"It is {width}, but the embedding and the last norm have {table.columns}.")


def check_odd_layers(layers: dict[int, Shapes]) -> Iterator[Finding]:
    """Layers come in kinds, and the first and last are often special. One of its own in between is seldom meant."""
    for layer, own in layers.items():
        others = [shapes for other, shapes in layers.items() if other != layer]
        if layer in (min(layers), max(layers)) or own in others:
            continue
        for usual in (shapes for shapes in others if others.count(shapes) > 1 and own.keys() <= shapes.keys()):
            odd = [kind for kind, shape in usual.items() if own.get(kind) != shape and own.get(kind) != () != shape]
            if len(odd) == 1 or (odd and not own.keys() & odd and len({kind.split(".")[0] for kind in odd}) == 1):
                found = f"has the shape {list(own[odd[0]])}" if odd[0] in own else "is missing"
                message = f"It {found}, where the layers that are otherwise alike have {list(usual[odd[0]])}."
                yield Finding("warning", some([f"blk.{layer}.{kind}" for kind in odd]), message)
                break


def check_layers(file: GGUFFile) -> Iterator[Finding]:
    layers = shapes_by_layer(file)
    yield from check_sizes(file, layers)
    yield from check_odd_layers(layers)
