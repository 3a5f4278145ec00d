"""A GGUF in the user's own build of llama.cpp. dump.c is compiled against that, and runs in a subprocess."""

import hashlib
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import platformdirs
import torch

from workbench.arguments import PathLike, as_path, public
from workbench.errors import WorkbenchError, explained
from workbench.files.container import GGUFFile, open_gguf
from workbench.files.source import Source
from workbench.kernels.quantized import QuantizedTensor
from workbench.output import draft_beside
from workbench.runners.llama_cpp.graph import Graph, read_dump
from workbench.runners.rounding import in_llama_cpp
from workbench.runners.runner import WINDOW, Activations, Can, Runner

PROGRAM = Path(__file__).with_name("dump.c")
SHARED = ".dylib" if sys.platform == "darwin" else ".so"
# Where libllama lies: in an installed prefix, in a build folder, or in a build folder within a checkout.
PLACES = ("lib*", "lib/*", "bin", "src", "*/bin", "*/src")
LAYOUTS = "Give a source checkout that holds its build, the build folder, or an installed prefix such as conda-forge's."
LAST_LINES = 6  # of a log, in a message
BACKTRACE = re.compile(r"^(?:#\d+ .*|.*\[0x[0-9a-f]+\]|\[(?:New LWP|Inferior|Thread) .*)$", re.M)


def tail(log: str) -> str:
    return " | ".join([line.strip() for line in log.splitlines() if line.strip(". ")][-LAST_LINES:])


@dataclass(frozen=True)
class Build:
    headers: tuple[Path, ...]  # the folders of llama.h and ggml.h
    library: Path

    @property
    def backends(self) -> Path:
        """The folder of the back ends that are loaded at run time."""
        beside = self.library.parent
        return next((each for each in [beside.parent / "bin"] if any(each.glob("libggml-cpu*"))), beside)

    def archives(self) -> list[Path]:
        """Returns what a static build links, where a shared one has nothing."""
        beside = self.library.parent
        found = [self.library, *beside.glob("libggml*.a"), *beside.parent.glob("ggml/src/**/libggml*.a")]
        return found if self.library.suffix == ".a" else []

    def flags(self) -> list[str]:
        folder, included = self.library.parent, [f"-I{each}" for each in self.headers]
        if archives := self.archives():  # twice, since they call one another
            return [*included, *map(str, 2 * archives), "-lstdc++", "-lm", "-fopenmp"]
        # A prefix brings its own C++ runtime, which the system's linker need not understand.
        lenient = [] if sys.platform == "darwin" else ["-Wl,--allow-shlib-undefined"]
        return [*included, f"-L{folder}", "-lllama", "-lggml", "-lggml-base", *lenient]

    def environment(self) -> dict[str, str]:
        """Puts this build's libraries before any other llama.cpp's."""
        name = "DYLD_LIBRARY_PATH" if sys.platform == "darwin" else "LD_LIBRARY_PATH"
        return os.environ | {name: os.pathsep.join(filter(None, [str(self.library.parent), os.environ.get(name)]))}

    def program(self) -> Path:
        """Returns dump.c compiled. It is cached until a header changes, as llama.cpp's structures often do."""
        headers = sorted(path for folder in self.headers for name in ("llama.h", "gg*.h") for path in folder.glob(name))
        with explained("compile a program for llama.cpp"):
            state = [self.flags(), [each.stat().st_mtime_ns for each in self.archives()]]
            digest = hashlib.sha256(b"".join([repr(state).encode(), *map(Path.read_bytes, [PROGRAM, *headers])]))
            path = (
                platformdirs.user_cache_path("gguf-workbench", ensure_exists=True) / f"dump-{digest.hexdigest()[:16]}"
            )
            if not path.exists():
                with draft_beside(path) as draft:
                    self.compile(draft)
                    draft.replace(path)
        return path

    def compile(self, out: Path) -> None:
        compiler = shlex.split(os.environ.get("CC", "")) or ["cc"]
        if not shutil.which(compiler[0]):
            raise WorkbenchError(
                f"No C compiler: {compiler[0]} was not found. Install gcc or clang, or name one in CC. Without one, "
                "compare a log of llama-eval-callback."
            )
        command = [*compiler, "-O2", "-w", str(PROGRAM), "-o", str(out), *self.flags()]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if done.returncode:
            errors = "\n".join(re.findall(r"(?:error|undefined|cannot find).*", done.stderr)) or done.stderr
            raise WorkbenchError(
                f"Cannot compile against the llama.cpp of {self.headers[0]}: {tail(errors)}. Build it again, so that "
                "its libraries match its headers; or, if it is older than September 2025, compare a log of "
                "llama-eval-callback."
            )


def source_of(build_folder: Path) -> list[Path]:
    """Returns the checkout that CMake built this folder from, if it did."""
    cache = build_folder / "CMakeCache.txt"
    text = cache.read_text(errors="replace") if cache.is_file() else ""
    return [Path(each) for each in re.findall(r"^(?:llama.cpp_SOURCE_DIR|CMAKE_HOME_DIRECTORY):\w+=(.+)", text, re.M)]


def find_build(folder: Path) -> Build:
    if not folder.is_dir():
        raise WorkbenchError(f"There is no folder {folder}. {LAYOUTS}")
    folder = folder.resolve()
    root = folder.parent if folder.name in ("bin", "lib") else folder
    found = [path for place in PLACES for kind in (SHARED, ".a") for path in root.glob(f"{place}/libllama{kind}")]
    if not (found := [path for path in found if path.exists()]):
        raise WorkbenchError(f"{folder} holds no libllama. Build it: cmake -B build && cmake --build build. {LAYOUTS}")
    library = max(found, key=lambda path: path.stat().st_mtime)
    for source in root, *source_of(library.parent.parent), root.parent:
        headers = tuple(each for each in (source / "include", source / "ggml/include") if each.is_dir())
        if all(any((each / name).is_file() for each in headers) for name in ("llama.h", "ggml.h")):
            return Build(headers, library)
    raise WorkbenchError(
        f"{folder} has llama.cpp's libraries, and not its headers, llama.h and ggml.h. {LAYOUTS} With only the "
        "programs, compare a log of llama-eval-callback."
    )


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
