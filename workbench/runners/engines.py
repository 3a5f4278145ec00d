"""The things that `check` can question, behind one face: a function from chunks of ids to logits."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from workbench.errors import WorkbenchError, explained
from workbench.kernels.reference import FLOAT_TYPES
from workbench.model import Model

Chunks = Sequence[Sequence[int]]
CACHE_FIELDS = ("cache", "past_key_values")  # transformers has called it both
NPY_MAGIC, ZIP_MAGIC = b"\x93NUMPY", b"PK\3\4"
RAW_FLOATS = {2: "float16 or bfloat16", 8: "float64", 4: "float32"}  # by bytes. Where two sizes agree, the last wins.


class Engine(NamedTuple):
    name: str
    run: Callable[[list[list[int]]], Any]
    precision: str | None = None  # where that is known
    sparse: bool = False  # it gives the log-probabilities of its likeliest tokens, and NaN for the rest
    live: bool = True  # it can be asked more than was planned


def own_engine(model: Model) -> Engine:
    def run(chunks: Chunks) -> Tensor:
        logits = model.run([chunks], stepwise=True)
        return torch.cat([logits[rows] for rows in torch.arange(logits.shape[0]).split(list(map(len, chunks)))])

    return Engine(f"{model.name} on {model.backend.name}", run, model.precision)


def transformers_engine(model: Any) -> Engine:
    @torch.no_grad()
    def run(chunks: Chunks) -> Tensor:
        cache, logits = dict[str, Any](), []
        for chunk in chunks:
            output = model(input_ids=torch.tensor([chunk], device=model.device), use_cache=True, **cache)
            cache = {name: value for name, value in output.items() if name in CACHE_FIELDS}
            logits.append(output.logits[0])
        return torch.cat(logits)

    return Engine(f"{type(model).__name__} (transformers)", run, FLOAT_TYPES.get(model.dtype))


def read_answers(path: Path, rows: Sequence[int], vocab_size: int) -> np.ndarray:
    """[rows, width], from raw little-endian float32 or from one .npy array, whatever the file is called."""
    try:
        with explained(f"read {path}"), path.open("rb") as stream:
            start = stream.read(len(NPY_MAGIC))
            values = np.load(path, mmap_mode="r") if start == NPY_MAGIC else np.memmap(path, np.uint8, "r")
    except (ValueError, EOFError) as error:
        raise WorkbenchError(f"Cannot read {path} as logits: {error}.") from None
    if start.startswith(ZIP_MAGIC):
        raise WorkbenchError(f"{path} is a zip archive, as an .npz is. Write one array, with numpy.save or .tofile.")
    if start != NPY_MAGIC:
        sizes = {count * vocab_size * size: kind for size, kind in RAW_FLOATS.items() for count in rows}
        if (kind := sizes.get(len(values), "float32")) != "float32":
            raise WorkbenchError(
                f"{path} has the size of logits in {kind}. Write them as float32, or as an .npy array."
            )
        if len(values) % 4:
            raise WorkbenchError(f"{path} has {len(values):,} bytes, so it is cut off or holds no float32.")
        values = values.view("<f4")
    if not values.size:
        raise WorkbenchError(f"{path} holds no logits: its array has the shape {list(values.shape)}.")
    width = values.shape[-1] if values.ndim > 1 else vocab_size
    if values.size / width not in rows or values.dtype.kind != "f":
        raise WorkbenchError(
            f"{path} holds {values.size / width:,.10g} rows of {width:,} {values.dtype}. The probes need {min(rows):,} "
            f"rows of floats, one for each chunk, or {max(rows):,}, one for each token. Use the source and the "
            "context that they were written with."
        )
    return values.reshape(-1, width)


def answered(path: Path, probes: Sequence[Chunks], vocab_size: int) -> Engine:
    """An engine's logits for each probe in turn: for every token, or for each chunk's last."""
    every, last = [sum(map(len, chunks)) for chunks in probes], list(map(len, probes))
    values = read_answers(path, [sum(every), sum(last)], vocab_size)
    counts = every if len(values) == sum(every) else last
    rows = dict(zip(map(str, probes), np.split(values, np.cumsum(counts)[:-1]), strict=True))
    return Engine(path.name, lambda chunks: np.array(rows[str(chunks)], np.float32), live=False)
