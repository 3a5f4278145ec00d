"""A model as its files hold it: where the bytes of each tensor lie, in a GGUF or in a checkpoint."""

import json
import math
import re
import struct
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from workbench.errors import WorkbenchError
from workbench.files.container import GGUFFile

INDEX, LONE_SHARD = "model.safetensors.index.json", "model.safetensors"
WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".gguf", ".onnx", ".h5", ".msgpack")


class Stored(NamedTuple):
    """A tensor, or a setting."""

    name: str
    file: str
    offset: int
    size: int  # in bytes
    shape: tuple[int, ...] = ()
    block: int = 1  # weights of a row that are quantized together

    def rows(self, folder: Path, mode: Literal["r", "r+"]) -> np.ndarray:
        """Its bytes: [*shape[:-1], a row's]."""
        shape = (*self.shape[:-1], self.size // math.prod(self.shape[:-1]))
        return np.memmap(folder / self.file, np.uint8, mode, self.offset, shape)


class StoredModel(NamedTuple):
    folder: Path
    files: list[str]  # all that an engine needs
    opened: str  # the file that an engine is given, or none for the folder
    tensors: list[Stored]
    epsilons: Mapping[Stored, bytes]  # of the norms, each with the bytes that make it 1
    heads: Sequence[int]  # of attention: one number for all layers, or one for each
    recurrent_heads: int

    def heads_in(self, layer: int, recurs: bool) -> int:
        return self.recurrent_heads if recurs else max(1, self.heads[min(layer, len(self.heads) - 1)])


def of_gguf(file: GGUFFile) -> StoredModel:
    file = file.original or file
    names = {id(mapping): path.name for path, mapping in zip(file.paths, file.mappings, strict=True)}
    tensors = [
        Stored(name, names[id(tensor.mapping)], tensor.offset, tensor.data.size, tensor.shape, tensor.block_weights)
        for name, tensor in file.tensors.items()
    ]
    epsilons = {}
    for key in filter(re.compile(r"layer_norm\w*_epsilon").search, file.metadata):
        value = file.mappings[0].find(key.encode(), 0) + len(key) + 4  # past the key and its type
        epsilons[Stored(key, file.name, value, 4)] = struct.pack("<f", 1)
    heads = np.atleast_1d(file.metadata.get(f"{file.architecture}.attention.head_count", 1)).tolist()
    recurrent_heads = file.metadata.get(f"{file.architecture}.ssm.time_step_rank", 1)
    return StoredModel(file.paths[0].parent, list(names.values()), file.name, tensors, epsilons, heads, recurrent_heads)


def of_checkpoint(folder: Path, config: Mapping[str, Any]) -> StoredModel:
    """Weights in any other file are left out, since an engine might load those in place of the muted ones."""
    if (folder / LONE_SHARD).exists():
        shards = [LONE_SHARD]
    elif (folder / INDEX).exists():
        shards = sorted(set(json.loads((folder / INDEX).read_bytes())["weight_map"].values()))
    else:
        raise WorkbenchError(f"{folder} has no {LONE_SHARD}. To launch an engine, save the checkpoint as safetensors.")
    if any(Path(shard).name != shard for shard in shards):
        raise WorkbenchError(f"{folder / INDEX} names a file in another folder. Put the shards beside it.")
    others = [path.name for path in folder.iterdir() if path.is_file() and path.suffix not in WEIGHTS]
    tensors = [tensor for shard in shards for tensor in in_safetensors(folder / shard)]
    settings = re.finditer(rb'"(\w*norm_eps\w*)":\s*([-+.\deE]{3,})', (folder / "config.json").read_bytes())
    epsilons = {
        Stored(each[1].decode(), "config.json", each.start(2), len(each[2])): b"1.0".ljust(len(each[2]))
        for each in settings
    }
    heads, recurrent_heads = [config.get("num_attention_heads", 1)], config.get("linear_num_value_heads", 1)
    return StoredModel(folder, [*shards, *others], "", tensors, epsilons, heads, recurrent_heads)


def in_safetensors(path: Path) -> Iterator[Stored]:
    """The file is a u64, so many bytes of JSON, and the data."""
    with path.open("rb") as stream:
        header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
        header.pop("__metadata__", None)
        for name, entry in header.items():
            start, end = entry["data_offsets"]
            yield Stored(name, path.name, stream.tell() + start, end - start, tuple(entry["shape"]))
