"""Finds the user's own build of llama.cpp, and compiles dump.c against it."""

import hashlib
import os
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from workbench.errors import WorkbenchError, explained
from workbench.output import draft_beside

PROGRAM = Path(__file__).with_name("dump.c")
SHARED = ".dylib" if sys.platform == "darwin" else ".so"
# Where libllama lies: in an installed prefix, in a build folder, or in a build folder within a checkout.
PLACES = ("lib*", "lib/*", "bin", "src", "*/bin", "*/src")
LAYOUTS = "Give a source checkout that holds its build, the build folder, or an installed prefix such as conda-forge's."
LAST_LINES = 6  # of a log, in a message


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
