"""The three kinds of thing that can be compared, behind one face."""

import os
import re
import zipfile
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from workbench.arguments import as_path
from workbench.diagnose.compare.checkpoint import Checkpoint, open_checkpoint
from workbench.engine.model import Model, load
from workbench.engine.taps import LAYER_TAPS, TRACE_FORMAT, TRACE_FORMAT_KEY, Trace
from workbench.errors import WorkbenchError, explained
from workbench.kernels.blocks import Blocks

TAP_NAME = re.compile(rf"embed|output_norm|logits|blk\.\d{{1,3}}\.(?:{'|'.join(LAYER_TAPS)})")


class Side:
    name: str
    precision: str | None = None  # of its arithmetic, where that is known: see noise.PRECISIONS
    model: Model | None = None  # if the workbench runs it
    ids: list[int] | None = None  # if it was run beforehand

    @cached_property
    def tensors(self) -> Mapping[str, Blocks]:
        return {}

    def encode(self, text: str) -> list[int] | None:
        return None

    def trace(self, ids: list[int]) -> Mapping[str, Tensor]:
        raise NotImplementedError


class ModelSide(Side):
    model: Model

    def __init__(self, model: Model) -> None:
        self.model, self.name, self.tensors = model, model.name, model.parts.tensors
        self.precision = "float32" if model.backend.name == "reference" or model.decoder.unquantized else "int8"
        self.precision = "bfloat16" if model.backend.name == "triton" else self.precision

    def encode(self, text: str) -> list[int]:
        return self.model.encode(text)

    def trace(self, ids: list[int]) -> Trace:
        return self.model.trace(ids)


class CheckpointSide(Side):
    def __init__(self, model: Any) -> None:
        self.checkpoint = Checkpoint(model)
        self.name = f"{Path(model.name_or_path).name or type(model).__name__} (transformers)"
        self.precision = {torch.float16: "float16", torch.bfloat16: "bfloat16"}.get(model.dtype, "float32")

    @cached_property
    def tensors(self) -> Mapping[str, Blocks]:
        return self.checkpoint.tensors()

    def encode(self, text: str) -> list[int] | None:
        return self.checkpoint.encode(text)

    def trace(self, ids: list[int]) -> Mapping[str, Tensor]:
        return self.checkpoint.trace(ids)


class SavedSide(Side):
    def __init__(self, name: str, arrays: Mapping[str, Any]) -> None:
        if TRACE_FORMAT_KEY in arrays and int(arrays[TRACE_FORMAT_KEY]) > TRACE_FORMAT:
            raise WorkbenchError(f"{name} is a trace of a later release. Upgrade.")
        self.name = name
        self.ignored = [key for key in arrays if not TAP_NAME.fullmatch(key) and key not in ("ids", TRACE_FORMAT_KEY)]
        try:
            self.taps = {tap: as_rows(arrays[tap]) for tap in arrays if TAP_NAME.fullmatch(tap)}
            self.ids = torch.as_tensor(arrays["ids"]).flatten().tolist() if "ids" in arrays else None
        except (TypeError, ValueError, RuntimeError) as error:
            raise WorkbenchError(f"{name} must hold arrays of numbers: {error}") from None
        if isinstance(arrays, Trace):
            self.ids = arrays.ids
        if not self.taps:
            found = ", ".join(map(repr, self.ignored[:3])) or "nothing"
            raise WorkbenchError(f"{name} holds no taps, only {found}. Tap names look like embed and blk.0.attn_out.")

    def trace(self, ids: list[int]) -> Mapping[str, Tensor]:
        return self.taps


def as_rows(array: Any) -> Tensor:
    """[tokens, features], from an array that may have a batch axis of 1 first, or its heads on an axis of their own."""
    x = torch.as_tensor(array).detach().float().cpu()
    return (x[0] if x.ndim > 2 and len(x) == 1 else torch.atleast_2d(x)).flatten(1)


def is_npz(path: Path) -> bool:
    with explained(f"read {path}"), path.open("rb") as stream:
        return stream.read(4) == b"PK\3\4"


def read_saved(path: Path) -> Mapping[str, Any]:
    try:
        with explained(f"read {path}"):
            # The first release wrote an .npz under any name, so the contents decide.
            if path.suffix.lower() == ".safetensors" and not is_npz(path):
                return safetensors.torch.load_file(path)
            with path.open("rb") as stream:
                return dict(np.lib.npyio.NpzFile(stream))
    except (ValueError, zipfile.BadZipFile, safetensors.SafetensorError) as error:
        raise WorkbenchError(f"Cannot read {path} as saved activations: {error}.") from None


def open_side(given: Any) -> Side:
    if isinstance(given, Side):
        return given
    if isinstance(given, Model):
        return ModelSide(given)
    if isinstance(given, Mapping):
        return SavedSide(
            "activations",
            {str(name): array for name, array in given.items()} if not isinstance(given, Trace) else given,
        )
    if isinstance(given, torch.nn.Module):
        return CheckpointSide(given)
    if not isinstance(given, str | os.PathLike):
        raise WorkbenchError(f"Cannot compare a {type(given).__name__}. Give a GGUF, a checkpoint or activations.")
    path = as_path(given)
    if str(given).startswith("hf:"):
        return CheckpointSide(open_checkpoint(str(given).removeprefix("hf:")))
    if (path / "config.json").exists():
        return CheckpointSide(open_checkpoint(str(path)))
    if path.suffix.lower() in (".npz", ".safetensors") or (path.is_file() and is_npz(path)):
        return SavedSide(path.name, read_saved(path))
    return ModelSide(load(given, "reference"))
