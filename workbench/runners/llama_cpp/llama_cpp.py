"""A GGUF in the user's own build of llama.cpp, which runs in a subprocess: see dump.c."""

import re
import signal
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from workbench.arguments import PathLike, as_path, public
from workbench.errors import WorkbenchError
from workbench.files.container import GGUFFile, open_gguf
from workbench.files.source import Source
from workbench.kernels.quantized import QuantizedTensor
from workbench.runners.llama_cpp.build import Build, find_build, tail
from workbench.runners.llama_cpp.graph import Graph, read_dump
from workbench.runners.rounding import in_llama_cpp
from workbench.runners.runner import WINDOW, Activations, Can, Runner

BACKTRACE = re.compile(r"^(?:#\d+ .*|.*\[0x[0-9a-f]+\]|\[(?:New LWP|Inferior|Thread) .*)$", re.M)


class LlamaCpp(Runner):
    takes = "wb.llama_cpp(gguf, build)"
    can = Can.TOKENIZE | Can.TRACE | Can.GRAPH | Can.LIVE
    file: GGUFFile

    def __init__(self, file: GGUFFile, build: Build) -> None:
        self.file, self.build, self.name = file, build, f"{file.name} (llama.cpp)"
        self.precision = in_llama_cpp(file.tensors)
        window = file.metadata.get(f"{file.architecture}.attention.sliding_window")
        self.changes = {WINDOW: window} if isinstance(window, int) else {}
        build.program()  # so that a missing compiler shows before a checkpoint is loaded

    @property
    def weights(self) -> Mapping[str, QuantizedTensor]:
        return self.file.tensors

    def call(self, folder: Path, *words: object) -> str:
        self.file.check_unchanged()
        command = [self.build.program(), self.file.paths[0].absolute(), self.build.backends, *words]
        done = subprocess.run(
            list(map(str, command)), cwd=folder, env=self.build.environment(), capture_output=True, text=True,
            errors="replace",
        )  # fmt: skip
        if not done.returncode:
            return done.stdout
        if "unknown model architecture" in done.stderr:
            raise WorkbenchError(
                f"The llama.cpp of {self.build.library.parent} lacks the architecture {self.file.architecture!r} of "
                f"{self.file.name}. Give a build of the branch that adds it."
            )
        ending = f"crashed ({signal.strsignal(-done.returncode)})" if done.returncode < 0 else "failed"
        log = tail(BACKTRACE.sub("", done.stderr))
        raise WorkbenchError(f"llama.cpp {ending} on {self.file.name}. Its log ends: {log}")

    def tokenize(self, texts: Sequence[str]) -> list[list[int]]:
        with TemporaryDirectory(prefix="workbench-") as folder:
            for number, text in enumerate(texts):
                Path(folder, str(number)).write_bytes(text.encode(errors="replace"))
            lines = self.call(Path(folder), "tokenize", *range(len(texts))).splitlines()
        return [list(map(int, line.split())) for line in lines[-len(texts) :]]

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
    """A runner for `compare`: a GGUF of any architecture, in your own llama.cpp.

    `build` is a source checkout that holds its build, the build folder, or an installed prefix.
    """
    return LlamaCpp(open_gguf(source), find_build(as_path(build)))
