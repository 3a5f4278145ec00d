"""A model as its files hold it: where the bytes of each tensor lie, in a GGUF or in a checkpoint."""

import math
import re
import struct
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from workbench.errors import WorkbenchError
from workbench.files.container import GGUFFile
from workbench.runners.pretrained import shards_of, transformers_for
from workbench.runners.shards import read_shard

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


def of_checkpoint(name: str, config: Mapping[str, Any]) -> StoredModel:
    """Weights in any other file are left out, since an engine might load those in place of the muted ones."""
    with transformers_for(name) as hf:
        shards, folder = shards_of(hf, name), Path(hf.utils.cached_file(name, "config.json")).parent
    if not shards or any(shard.parent != folder for shard in shards):
        raise WorkbenchError(f"To launch an engine on {name}, save it as safetensors, beside its config.json.")
    files = [
        path.name for path in folder.iterdir() if path in shards or (path.is_file() and path.suffix not in WEIGHTS)
    ]
    tensors = [
        Stored(key, shard.name, each.offset, math.prod(each.shape) * each.kind.itemsize, tuple(each.shape))
        for shard in shards
        for key, each in read_shard(shard)
    ]
    settings = re.finditer(rb'"(\w*norm_eps\w*)":\s*([-+.\deE]{3,})', (folder / "config.json").read_bytes())
    epsilons = {
        Stored(each[1].decode(), "config.json", each.start(2), len(each[2])): b"1.0".ljust(len(each[2]))
        for each in settings
    }
    heads, recurrent_heads = [config.get("num_attention_heads", 1)], config.get("linear_num_value_heads", 1)
    return StoredModel(folder, files, "", tensors, epsilons, heads, recurrent_heads)
