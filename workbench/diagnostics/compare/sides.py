"""The kinds of thing that can be compared, behind one face."""

import re
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from workbench.engine.memory import activation_bytes
from workbench.engine.run import Logits
from workbench.engine.taps import LAYER_TAPS, PRECISION_KEY, TRACE_FORMAT, TRACE_FORMAT_KEY, Trace
from workbench.errors import WorkbenchError
from workbench.kernels.quantized import QuantizedTensor
from workbench.kernels.reference import FLOAT_TYPES
from workbench.kernels.select import BACKENDS
from workbench.model import Model
from workbench.numerics.settings import Settings, settings_of
from workbench.runners import conversion as hooks
from workbench.runners.checkpoint import Checkpoint, checkpoint_ids
from workbench.runners.llama_cpp.llama_cpp import LlamaCpp
from workbench.runners.llama_cpp.log import read_log
from workbench.runners.llama_cpp.logits import as_in_base, read_base
from workbench.runners.rounding import in_llama_cpp

TAP_NAME = re.compile(rf"embed|output_norm|logits|blk\.\d{{1,3}}\.(?:{'|'.join(LAYER_TAPS)})")


Taps = Mapping[str, Tensor | Logits]


def run(model: Model, ids: list[int]) -> Taps:
    taps, logits = model.activations(model.encode(ids))
    return {**taps, "logits": logits}


class Side:
    name: str
    precision: str | None = None  # of its arithmetic, where that is known: see noise.PRECISIONS
    model: Model | None = None  # if the workbench runs it
    ids: list[int] | None = None  # if it was run beforehand
    bytes_per_token = 0  # that running it takes
    finest = "float32"  # that its arithmetic can be

    @cached_property
    def tensors(self) -> Mapping[str, QuantizedTensor]:
        return {}

    def settings(self) -> Settings:
        return {}

    def encode(self, text: str) -> list[int] | None:
        return None

    def trace(self, ids: list[int]) -> Taps:
        raise NotImplementedError

    def kept_of(self, logits: Tensor) -> Tensor:
        """Returns as much of any logits as this side has kept of its own."""
        return logits

    def exactly(self) -> "Side":
        """Returns the same side without any rounding that is ours."""
        return self


class ModelSide(Side):
    model: Model

    def __init__(self, model: Model) -> None:
        self.model, self.name, self.tensors = model, model.name, model.parts.tensors
        if model.backend.name not in BACKENDS:
            self.name += f" on {model.backend.name}"
        self.precision, self.bytes_per_token = model.precision, activation_bytes(model.config)

    def settings(self) -> Settings:
        return settings_of(self.model.config)

    def encode(self, text: str) -> list[int]:
        return self.model.encode(text)

    def trace(self, ids: list[int]) -> Taps:
        check_ids(ids, self.model.config.vocab_size, self.name)
        return run(self.model, ids)

    def exactly(self) -> Side:
        return self if self.precision == "float32" else ModelSide(self.model.on("reference"))


class TransformersSide(Side):
    """Of any architecture. With no table of its names, its only tap is the logits."""

    def __init__(self, model: Any) -> None:
        self.module, self.name = model, f"{Path(model.name_or_path).name or type(model).__name__} (transformers)"
        self.precision = FLOAT_TYPES.get(model.dtype, "float32")

    def encode(self, text: str) -> list[int] | None:
        return checkpoint_ids(self.module, text)

    def trace(self, ids: list[int]) -> Mapping[str, Tensor]:
        check_ids(ids, self.module.get_input_embeddings().num_embeddings, self.name)
        with torch.no_grad():
            logits = self.module(input_ids=torch.tensor([ids], device=self.module.device), use_cache=False).logits
        return {"logits": as_rows(logits)}


class CheckpointSide(TransformersSide):
    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.checkpoint = Checkpoint(model)
        self.bytes_per_token = self.checkpoint.bytes_per_token()

    @cached_property
    def tensors(self) -> Mapping[str, QuantizedTensor]:
        return self.checkpoint.tensors()

    def settings(self) -> Settings:
        return dict(self.checkpoint.settings())

    def trace(self, ids: list[int]) -> Mapping[str, Tensor]:
        return hooks.trace(self.checkpoint, ids)


class SavedSide(Side):
    def __init__(self, name: str, given: Mapping[Any, Any]) -> None:
        self.name, arrays = name, {str(key): array for key, array in given.items()}
        try:
            if int(arrays.pop(TRACE_FORMAT_KEY, TRACE_FORMAT)) > TRACE_FORMAT:
                raise WorkbenchError(f"{name} is a trace of a later release. Upgrade.")
            self.taps = {tap: as_rows(arrays.pop(tap)) for tap in list(arrays) if TAP_NAME.fullmatch(tap)}
            self.ids = torch.as_tensor(arrays.pop("ids")).flatten().tolist() if "ids" in arrays else None
            self.precision = as_word(arrays.pop(PRECISION_KEY)) if PRECISION_KEY in arrays else None
        except (TypeError, ValueError, RuntimeError) as error:
            raise WorkbenchError(f"{name} must hold arrays of numbers: {error}") from None
        if isinstance(given, Trace):
            self.ids, self.precision = given.ids, given.precision
        self.ignored = list(arrays)
        self.misnamed = [key for key, array in arrays.items() if is_activation(array)]
        if empty := [tap for tap, x in self.taps.items() if not x.numel()]:
            raise WorkbenchError(f"The tap {empty[0]} of {name} is empty.")
        if not self.taps:
            found = ", ".join(map(repr, self.ignored[:3])) or "nothing"
            raise WorkbenchError(f"{name} holds no taps, only {found}. Tap names look like embed and blk.0.attn_out.")

    def trace(self, ids: list[int]) -> Mapping[str, Tensor]:
        return self.taps


class LogitsSide(SavedSide):
    """The logits that llama-debug saves."""

    finest = "float16"  # llama.cpp's cache is, unless it is told otherwise


class BaseSide(LogitsSide):
    """The first chunk of llama-perplexity's base file."""

    def __init__(self, path: Path) -> None:
        arrays, self.chunks = read_base(path)
        super().__init__(path.name, arrays)

    def kept_of(self, logits: Tensor) -> Tensor:
        return as_in_base(logits)


class LlamaCppSide(Side):
    """Beside saved logits, its only tap is its own. Beside anything else, its graph is compared."""

    def __init__(self, engine: LlamaCpp) -> None:
        self.engine, self.name, self.precision = engine, repr(engine), in_llama_cpp(engine.file.tensors)

    def encode(self, text: str) -> list[int]:
        return self.engine.tokenize([text])[0]

    def trace(self, ids: list[int]) -> Mapping[str, Tensor]:
        with self.engine.graph(ids, len(ids), exact=False) as graph:
            return {"logits": graph.nodes[-1].rows()}


class LogSide(Side):
    def __init__(self, name: str, text: str) -> None:
        self.name = name
        self.graph, self.ids, self.tokens = read_log(name, text)


def backends_of(*sides: Side) -> str | None:
    return " and ".join(dict.fromkeys(side.model.backend.name for side in sides if side.model)) or None


def check_ids(ids: list[int], count: int, name: str) -> None:
    if beyond := [id for id in ids if not 0 <= id < count]:
        raise WorkbenchError(
            f"{name} has {count:,} tokens, and so no id {beyond[0]}. Are the sides different models? "
            "Both must be the same model."
        )


def as_word(array: Any) -> str:
    """From a string, or from its bytes, which is how safetensors can hold one."""
    value = np.asarray(array).tolist()
    return bytes(value).decode() if isinstance(value, list) else str(value)


def is_activation(array: Any) -> bool:
    """Rather than a mask, a list of positions or a remark."""
    if isinstance(array, Tensor):
        return array.is_floating_point() and array.ndim > 0
    return isinstance(array, list) or (isinstance(array, np.ndarray) and array.dtype.kind == "f" and array.ndim > 0)


def as_rows(array: Any) -> Tensor:
    """[tokens, features], from an array that may have a batch axis of 1 first, or its heads on an axis of their own."""
    x = torch.as_tensor(array).detach().float().cpu()
    return (x[0] if x.ndim > 2 and len(x) == 1 else torch.atleast_2d(x)).flatten(1)
