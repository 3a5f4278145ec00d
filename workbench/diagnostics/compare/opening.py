"""Tells what kind of side was given, and opens it."""

import os
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from workbench.arguments import as_path
from workbench.diagnostics.compare.sides import (
    BaseSide,
    CheckpointSide,
    LlamaCppSide,
    LogitsSide,
    LogSide,
    ModelSide,
    SavedSide,
    Side,
    TransformersSide,
)
from workbench.errors import Unsupported, WorkbenchError, explained
from workbench.files.source import decode_text, read_text
from workbench.model import Model, load
from workbench.runners.checkpoint import FAMILY_OF_TYPE, open_checkpoint
from workbench.runners.llama_cpp.build import tail
from workbench.runners.llama_cpp.llama_cpp import LlamaCpp
from workbench.runners.llama_cpp.log import HEADING, as_printed
from workbench.runners.llama_cpp.logits import BASE_MAGIC, read_saved_logits, saved_stem

LOG_START = 1 << 20  # bytes, within which even a verbose log has come to its first node
RUN_IT_YOURSELF = "To compare it as your own llama.cpp runs it, give --llama-cpp DIR, or wb.llama_cpp(gguf, build=DIR)."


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


def written_by_llama_cpp(path: Path) -> Side | None:
    with explained(f"read {path}"):
        if stem := saved_stem(path):
            return LogitsSide(f"{stem.name}.bin", read_saved_logits(stem))
        if not path.is_file():
            return None
        with path.open("rb") as stream:
            start = stream.read(LOG_START)
        if start.startswith(BASE_MAGIC):
            return BaseSide(path)
    if start.startswith(b"GGUF"):
        return None
    if HEADING.search(as_printed(text := decode_text(start, "replace"))):
        return LogSide(path.name, read_text(path, "replace"))
    if path.suffix.lower() in (".log", ".txt"):
        raise WorkbenchError(
            f"{path} shows no node of a graph. Save all that llama-eval-callback prints: > run.log 2>&1. "
            f"The file ends: {tail(text)[-300:]}"
        )
    return None


def checkpoint_side(model: Any) -> Side:
    if not hasattr(model, "get_decoder"):
        raise WorkbenchError(f"A {type(model).__name__} is no model of transformers. Save its activations instead.")
    known = model.config.get_text_config().model_type in FAMILY_OF_TYPE
    return CheckpointSide(model) if known else TransformersSide(model)


def open_side(given: Any) -> Side:
    if isinstance(given, Side):
        return given
    if isinstance(given, Model):
        return ModelSide(given)
    if isinstance(given, Mapping):
        return SavedSide("activations", given)
    if isinstance(given, torch.nn.Module):
        return checkpoint_side(given)
    if isinstance(given, LlamaCpp):
        return LlamaCppSide(given)
    if not isinstance(given, str | os.PathLike):
        raise WorkbenchError(f"Cannot compare a {type(given).__name__}. Give a GGUF, a checkpoint or activations.")
    path = as_path(given)
    if str(given).startswith("hf:"):
        return checkpoint_side(open_checkpoint(str(given).removeprefix("hf:")))
    if (path / "config.json").exists():
        return checkpoint_side(open_checkpoint(str(path)))
    if path.suffix.lower() in (".npz", ".safetensors") or (path.is_file() and is_npz(path)):
        return SavedSide(path.name, read_saved(path))
    try:
        return written_by_llama_cpp(path) or ModelSide(load(given, "reference"))
    except Unsupported as error:
        raise Unsupported(f"{error} {RUN_IT_YOURSELF}") from None
