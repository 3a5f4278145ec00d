"""A GGUF in the user's own build of llama.cpp, which runs in a subprocess: see dump.c."""

import re
import signal
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from torch import Tensor

from workbench.arguments import PathLike, as_path, public
from workbench.engine.cache import CHUNK
from workbench.errors import WorkbenchError, explained
from workbench.files import keys as key
from workbench.files.container import GGUFFile, open_gguf
from workbench.files.source import Source
from workbench.kernels.quantized import QuantizedTensor
from workbench.runners.llama_cpp.build import Build, find_build, tail
from workbench.runners.llama_cpp.graph import Graph, read_dump
from workbench.runners.rounding import PRECISIONS, coarsest, coarsest_type, in_llama_cpp, rounding_error
from workbench.runners.runner import WINDOW, Activations, Can, Runner
from workbench.runners.spelling import Spellings, spellings_of
from workbench.text.pre_tokenizers import DEFAULT
from workbench.text.tokenizer import Tokenizer, read_tokenizer

BACKTRACE = re.compile(r"^(?:#\d+ .*|.*\[0x[0-9a-f]+\]|\[(?:New LWP|Inferior|Thread) .*)$", re.M)


class CannotRun(WorkbenchError):
    """llama.cpp gave up on a file. That may be the file's fault, or the build's."""


def readable_tokenizer(file: GGUFFile) -> Tokenizer | None:
    with suppress(WorkbenchError):
        return read_tokenizer(file)[0]
    return None


class LlamaCpp(Runner):
    takes = "wb.llama_cpp(gguf, build)"
    can = Can.TOKENIZE | Can.SIMULATE | Can.TRACE | Can.GRAPH | Can.LIVE
    file: GGUFFile
    precision: str

    def __init__(self, file: GGUFFile, build: Build) -> None:
        self.file, self.build, self.name = file, build, f"{file.name} (llama.cpp)"
        self.precision, self.experts = in_llama_cpp(file.tensors), bool(self.size(key.EXPERTS))
        # Its rounding may send a token to another expert, which moves the later tokens by more than float16 does.
        self.least_rounding = coarsest(self.precision, "bfloat16" if self.experts else "float32")
        self.changes = {WINDOW: window} if (window := self.size("attention.sliding_window")) else {}
        self.vocab_size = len(file.metadata.get("tokenizer.ggml.tokens", ())) or self.size("vocab_size")
        # Past LongRoPE's limit, engines rightly differ in which factors the earlier tokens get.
        long_rope = "rope_factors_long.weight" in file.tensors
        self.context = self.size("rope.scaling.original_context_length" if long_rope else "context_length")
        build.program()  # so that a missing compiler shows before a checkpoint is loaded

    def size(self, name: str) -> int | None:
        """One of the architecture's keys, if it is a positive number."""
        value = self.file.metadata.get(f"{self.file.architecture}.{name}")
        return value if isinstance(value, int) and value > 0 else None

    @cached_property
    def file_tokenizer(self) -> Tokenizer | None:
        return readable_tokenizer(self.file)

    def spell(self) -> Spellings:
        """What a token prints does not hang on the pre-tokenizer, which the workbench may lack."""
        metadata = self.file.metadata | {"tokenizer.ggml.pre": DEFAULT}
        if not (tokenizer := readable_tokenizer(replace(self.file, metadata=metadata))):
            return {}
        return spellings_of(map(tokenizer.piece, range(len(tokenizer))), tokenizer.space_prefix)

    @property
    def weights(self) -> Mapping[str, QuantizedTensor]:
        return self.file.tensors

    def call(self, folder: Path, *words: object) -> str:
        self.file.check_unchanged()
        command = [self.build.program(), self.file.paths[0].absolute(), self.build.backends, *words]
        environment = self.build.environment() | {"GGML_NO_BACKTRACE": "1"}  # which would bury the cause
        done = subprocess.run(
            list(map(str, command)), cwd=folder, env=environment, capture_output=True, text=True, errors="replace"
        )
        if not done.returncode:
            return done.stdout
        if "unknown model architecture" in done.stderr:
            raise CannotRun(
                f"The llama.cpp of {self.build.library.parent} lacks the architecture {self.file.architecture!r} of "
                f"{self.file.name}. Give a build of the branch that adds it."
            )
        ending = f"crashed ({signal.strsignal(-done.returncode)})" if done.returncode < 0 else "failed"
        log = tail(BACKTRACE.sub("", done.stderr))
        raise CannotRun(f"llama.cpp {ending} on {self.file.name}. Its log ends: {log}")

    def tokenize(self, texts: Sequence[str]) -> list[list[int]]:
        with TemporaryDirectory(prefix="workbench-") as folder:
            for number, text in enumerate(texts):
                Path(folder, str(number)).write_bytes(text.encode(errors="replace"))
            lines = self.call(Path(folder), "tokenize", *range(len(texts))).splitlines()
        return [list(map(int, line.split())) for line in lines[-len(texts) :]]

    def noise_of(self, precision: str | None) -> tuple[float, float]:
        """Returns the relative error to add to what an engine stores, and to what its matrices give."""
        if precision is None:
            return 0, 0
        stored, overall = PRECISIONS[precision]
        if precision == "unquantized":
            return stored, max(stored, rounding_error(coarsest_type(self.weights)))
        # Where llama.cpp rounds so itself, a little noise is enough to draw its own errors anew.
        return stored, stored if precision == self.precision else overall

    def simulate(
        self, texts: Sequence[list[int]], precision: str | None, changed: Mapping[str, QuantizedTensor] = {}
    ) -> Iterator[Tensor]:
        """`changed` stand in for the file's tensors of those names, and have their types and shapes."""
        with TemporaryDirectory(prefix="workbench-") as name:
            folder, tokens = Path(name), sum(map(len, texts))
            with explained(f"write to {folder}"):
                np.concatenate([[len(ids), *ids] for ids in texts]).astype(np.int32).tofile(folder / "texts.bin")
                for number, tensor in enumerate(changed.values()):
                    tensor.read().tofile(folder / str(number))
            longest = max(map(len, texts))
            self.call(folder, "logits", torch.get_num_threads(), longest, *self.noise_of(precision), *changed)
            row_bytes = (folder / "logits.bin").stat().st_size // tokens
            with (folder / "logits.bin").open("rb") as stream:
                for _ in range(0, tokens, CHUNK):
                    rows = np.fromfile(stream, np.float32, CHUNK * row_bytes // 4)
                    yield torch.from_numpy(rows).view(-1, row_bytes // 4)

    @contextmanager
    def graph(self, ids: list[int], prompt_length: int, exact: bool) -> Iterator[Graph]:
        with TemporaryDirectory(prefix="workbench-") as folder:
            self.call(Path(folder), "exact" if exact else "defaults", torch.get_num_threads(), prompt_length, *ids)
            yield read_dump(Path(folder), prompt_length)

    def trace(self, ids: list[int]) -> Activations:
        with self.graph(ids, len(ids), exact=False) as graph:
            return {"logits": graph.nodes[-1].rows()}


@public
def llama_cpp(source: Source, build: PathLike) -> LlamaCpp:
    """A GGUF of any architecture in your own llama.cpp, for `compare`, or as the source of `check`.

    `build` is a source checkout that holds its build, the build folder, or an installed prefix.
    """
    return LlamaCpp(open_gguf(source), find_build(as_path(build)))
