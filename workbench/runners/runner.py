"""One face for anything that runs a model, or holds what a run gave."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from enum import Flag, auto
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from workbench.arguments import PathLike, as_path
from workbench.engine.run import Chunks, Logits
from workbench.errors import Unsupported, explained
from workbench.files.container import GGUFFile
from workbench.kernels.quantized import QuantizedTensor
from workbench.model import Model
from workbench.result import Skipped
from workbench.runners.layers import Rounding, Settle
from workbench.runners.llama_cpp.graph import Graph
from workbench.runners.spelling import Spellings
from workbench.text.tokenizer import Tokenizer

Activations = Mapping[str, Tensor | Logits]  # [tokens, features], by tap
Settings = Mapping[tuple[str, int | None], Any]  # by name and layer, which is None for one of the whole model
WINDOW, ORIGINAL_CONTEXT = "the sliding window", "the original context"


class Can(Flag):
    """A runner's methods, and two traits. A tool asks what it can do, and lists the rest as not checked."""

    TOKENIZE = auto()
    LOGITS = auto()
    SIMULATE = auto()
    TRACE = auto()
    WALK = auto()
    GRAPH = auto()
    COMPLETE = auto()
    LIVE = auto()  # it can be asked anything, where a file has only the answers that were saved
    TOP_K_ONLY = auto()  # its logits are the log-probabilities of its likeliest tokens


class Options(NamedTuple):
    backend: str = "reference"  # for a GGUF
    served_model: str | None = None
    timeout: float = 120
    llama_cpp: PathLike | None = None  # the build that runs a GGUF as a reference, in place of the workbench's engine


class Runner:
    """A subclass is made from what the user gave and the Options. It overrides the methods that it `can`."""

    takes: ClassVar[str]  # what it recognizes, in words
    can: Can
    name: str
    precision: str | None = None  # of its arithmetic, where that is known: see rounding.PRECISIONS
    finest = "float32"  # that its arithmetic can be
    least_rounding = "float32"  # that is left in what it simulates as exact
    bytes_per_token = 0  # that a trace takes

    model: Model | None = None  # if the workbench runs it
    module: Any = None  # if PyTorch does
    layers: Sequence[Any] = ()  # of that module
    config: Mapping[str, Any] = {}  # a checkpoint's own
    file: GGUFFile | None = None  # that it runs
    vocab_size: int | None = None
    context: int | None = None  # the longest text on which sound engines agree
    changes: Mapping[str, int] = {}  # the lengths past which the model does something new, such as its WINDOW
    experts = False
    penalty = 1.0  # of repetition, which the model's publisher tells servers to apply by default

    ids: list[int] | None = None  # that it was run on, if it is not live
    tail = False  # it has the logits of the last tokens alone
    skipped: Sequence[Skipped] = ()  # what it lacks or holds in vain, whatever it is compared with
    notes: Sequence[str] = ()

    def __init__(self, given: Any, options: Options) -> None: ...

    def __repr__(self) -> str:
        return self.name

    @staticmethod
    def recognizes(given: Any) -> bool:
        """Whether it would open this. It loads nothing, and asks no server."""
        return False

    @property
    def weights(self) -> Mapping[str, QuantizedTensor]:
        """By their GGUF names; none if they are not known."""
        return {}

    @property
    def settings(self) -> Settings:
        return {}

    @property
    def file_tokenizer(self) -> Tokenizer | None:
        """That of its GGUF, if the workbench can read it."""
        return self.model.tokenizer if self.model else None

    @property
    def quick_model(self) -> Model | None:
        """Its model, on the back end for a search that takes hundreds of runs."""
        return self.model

    def beside(self, other: Runner) -> None:
        """Takes what it does not know of itself from the runner that it is compared with."""

    def expect(self, probes: Sequence[Chunks], vocab_size: int, spellings: Callable[[], Spellings]) -> None:
        """Learns what `logits` is about to be asked, and in which vocabulary."""

    def spell(self) -> Spellings:
        """Returns the ids of its vocabulary by what they print, if it has a tokenizer."""
        return {}

    def tokenize(self, texts: Sequence[str]) -> list[list[int]]:
        raise Unsupported(f"{self.name} has no tokenizer.")

    def conventions(self, texts: Sequence[str]) -> Mapping[str, list[list[int]]]:
        """Returns the ids that a sound port may give in place of its own, by what that port puts first."""
        return {}

    def logits(self, chunks: Chunks) -> Tensor:
        """Runs the chunks on one fresh cache. Returns a row for each token, or for each chunk's last."""
        raise Unsupported(f"{self.name} cannot be asked for logits.")

    def simulate(self, texts: Sequence[list[int]], precision: str | None) -> Iterator[Tensor | Logits]:
        """Yields the texts' logits, a few rows at a time or on demand: exact, or with the rounding of a precision."""
        raise Unsupported(f"{self.name} cannot be a reference.")

    def trace(self, ids: list[int]) -> Activations:
        raise Unsupported(f"{self.name} has no taps.")

    def walk(self, ids: list[int], widths: set[int], rounding: Rounding, settle: Settle) -> None:
        """Gives `settle` one layer at a time, with every value of these widths, and goes on from what it returns."""
        raise Unsupported(f"{self.name} cannot be run a layer at a time.")

    def graph(self, ids: list[int], prompt_length: int, exact: bool) -> AbstractContextManager[Graph]:
        """Runs the prompt at once and the other ids one by one. `exact` is on the CPU, in float32 where it can be."""
        raise Unsupported(f"{self.name} has no graph.")

    def complete(self, prompt: str | list, tokens: int = 1, **settings: Any) -> Any:
        """Returns the Completion of a text, of ids or of chat messages."""
        raise Unsupported(f"{self.name} cannot be asked for text.")

    def kept_of(self, logits: Tensor) -> Tensor:
        """Returns as much of any logits as it has kept of its own."""
        return logits


def path_of(given: Any) -> Path | None:
    """Returns the file or folder that this names, if there is one."""
    return path if isinstance(given, str | os.PathLike) and os.path.exists(path := as_path(given)) else None  # noqa: PTH110


def start_of(given: Any, size: int = 8) -> bytes:
    """Returns the first bytes of the file that this names, if there is one."""
    if not ((path := path_of(given)) and path.is_file()):
        return b""
    with explained(f"read {path}"), path.open("rb") as stream:
        return stream.read(size)


def as_rows(array: Any) -> Tensor:
    """[tokens, features], from an array that may have a batch axis of 1 first, or its heads on an axis of their own."""
    x = torch.as_tensor(array).detach().float().cpu()
    return (x[0] if x.ndim > 2 and len(x) == 1 else torch.atleast_2d(x)).flatten(1)
